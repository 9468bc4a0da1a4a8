"""`key=value` words in Hydra's syntax, and the points that they span."""

import itertools
from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Transformer
from hydra.errors import HydraException

from diffulex.engine_options import EngineOptions
from diffulex.errors import UsageError
from diffulex.options import options_of

from .interpolation import as_templates
from .settings import EvalOptions

REMOVED = object()
"""The value of `~key`."""

_FREE_TEXT = {"engine.model_path"} | {
    f"{section}.{name}"
    for section, cls in (("engine", EngineOptions), ("eval", EvalOptions))
    for name, declared in options_of(cls).items()
    if declared.kind is str and not declared.choices
}


def expand(words: Sequence[str], multirun: bool) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """For each point, all of its overrides, and those among them that are swept. A later word wins."""
    axes = dict(_parse(word, multirun) for word in words)
    # The folder to resume is opened before there is any setting for it to refer to.
    axes = {key: values if key == "eval.resume" else as_templates(values) for key, values in axes.items()}
    swept = [key for key in axes if len(axes[key]) > 1]
    points = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    return [(point, {key: point[key] for key in swept}) for point in points]


def _parse(word: str, multirun: bool) -> tuple[str, list[Any]]:
    key, equals, text = word.partition("=")
    if key.startswith("~"):
        return key[1:], [REMOVED]
    key = key.lstrip("+")
    if not equals or not key:
        raise UsageError(f"Expected key=value, not {word!r}. A recipe or a file goes after --config.")
    if key in _FREE_TEXT and not text.startswith(("'", '"')):
        # Paths and prompts hold brackets, digits and accents that mean something else to Hydra, or nothing.
        parts = text.split(",") if multirun and key not in ("eval.output_dir", "eval.resume") else [text]
        return key, [None if part == "null" else part for part in parts]
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
        sweeps = override.is_sweep_override()
        values: list[Any] = list(override.sweep_iterator(Transformer.encode)) if sweeps else [override.value()]
    except HydraException as error:
        if ".py:" not in text:
            raise UsageError(f"Can't read {word!r}: {str(error).splitlines()[0]}.") from None
        values = text.split(",")
    if not values:
        raise UsageError(f"{word} has no values.")
    if len(values) > 1 and not multirun:
        raise UsageError(f"{word} has several values. Add -m to sweep over them.")
    return key, values
