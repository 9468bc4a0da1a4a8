"""`key=value` words in Hydra's syntax, and the points that they span."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Transformer
from hydra.errors import HydraException

from diffulex.contract.engine_options import EngineOptions
from diffulex.contract.errors import UsageError
from diffulex.contract.options import options_of

from .settings import EvalOptions

REMOVED = object()
"""The value of `~key`."""

_FOLDERS = ("eval.output_dir", "eval.resume", "hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir")
_FREE_TEXT = {"engine.model_path", *_FOLDERS} | {
    f"{section}.{name}"
    for section, cls in (("engine", EngineOptions), ("eval", EvalOptions))
    for name, declared in options_of(cls).items()
    if declared.kind is str and not declared.choices
}

Asked = tuple[dict[str, Any], dict[str, Any]]
"""All of a point's overrides, and those among them that are swept."""


class Globbed(str):
    """A name that `glob(...)` matched, and so one that the user didn't ask for by itself."""


def key_of(word: str) -> str:
    return word.partition("=")[0].lstrip("+~")


def expand(words: Sequence[str], multirun: bool, options: Callable[[str], Sequence[str]]) -> list[Asked]:
    """A later word wins. `options` gives the names that a key's glob may match."""
    axes = {key_of(word): values_of(word, multirun, options) for word in words}
    swept = [key for key in axes if len(axes[key]) > 1]
    points = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    return [(point, {key: point[key] for key in swept}) for point in points]


def values_of(word: str, multirun: bool, options: Callable[[str], Sequence[str]] = lambda _: ()) -> list[Any]:
    key, (_, equals, text) = key_of(word), word.partition("=")
    if word.startswith("~"):
        return [REMOVED]
    if not equals or not key:
        raise UsageError(f"Expected key=value, not {word!r}. A recipe or a file goes after --config.")
    if key in _FREE_TEXT and not text.startswith(("'", '"')):
        # Paths and prompts hold brackets, digits and accents that mean something else to Hydra, or nothing.
        parts = text.split(",") if multirun and key not in _FOLDERS else [text]
        return [None if part == "null" else part for part in parts]
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
        if isinstance(value := override.value(), Glob):
            values: list[Any] = [*map(Globbed, value.filter(list(options(key))))]
        else:
            values = list(override.sweep_iterator(Transformer.encode)) if override.is_sweep_override() else [value]
    except HydraException as error:
        if ".py:" not in text:
            raise UsageError(f"Can't read {word!r}: {str(error).splitlines()[0]}.") from None
        values = text.split(",")
    if not values:
        raise UsageError(f"{word} has no values.")
    if len(values) > 1 and key.startswith(("hydra.", "hydra/")):
        raise UsageError(f"{key} can't be swept. If the commas are part of its value, put that in quotes.")
    if len(values) > 1 and not multirun:
        raise UsageError(f"{word} has several values. Add -m to sweep over them.")
    return values
