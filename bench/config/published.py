"""The score that a config's `published:` section records, and whether a run may be held against it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from diffulex.contract.engine_options import EngineOptions
from diffulex.contract.errors import UsageError, unknown
from diffulex.contract.options import Checked, option, options_of

from ..store import Record
from .settings import OUTPUT_OPTIONS, BenchConfig, origin_of

# Of the engine's own options, the others change nothing but the speed and the rounding.
_DECISIVE = (
    *("model_name", "revision", "lora_path", "quantization", "quantize_activations"),
    *("tokenizer_path", "mask_token_id", "max_model_len", "kv_cache_dtype"),
)
_HARMLESS = {
    *(f"engine.{name}" for name in options_of(EngineOptions) if name not in _DECISIVE),
    *(f"eval.{name}" for name in (*OUTPUT_OPTIONS, "trace", "compare_exact")),
    *("eval.confirm_run_unsafe_code", "eval.allow_faulty_data"),
}
_DATA = ("eval.dataset_data_files", "eval.dataset_columns")


@dataclass(frozen=True, kw_only=True)
class Published(Checked):
    accuracy: float = option(dataclasses.MISSING, "From 0 to 1.", low=0, high=1)  # type: ignore[assignment]
    source: str = option(dataclasses.MISSING, "Where it was published.")  # type: ignore[assignment]
    data_hash: str | None = option(None, "The start of a run's data_hash, by which a local copy is recognised.")
    script: Mapping[str, Any] | None = option(None, "By dotted key, where the authors' script differs.")


def published_in(section: Any, origins: Mapping[str, str]) -> Published:
    declared = options_of(Published)
    try:
        if not isinstance(section, dict) or not section.keys() >= {"accuracy", "source"}:
            raise UsageError("published must be a mapping with an accuracy and a source.")
        for key in section.keys() - declared.keys():
            raise unknown("key of published", key, declared)
        return Published(**section)
    except UsageError as error:
        raise UsageError(f"{origin_of(f'published.{error.field}', origins)}: {error}") from None


def standing(published: Published, recipe: BenchConfig, point: BenchConfig) -> Record:
    """The section, with the settings that keep the point from being a reproduction."""
    theirs, ours, script = _settings(recipe), _settings(point), published.script or {}
    changed = [key for key in theirs | ours if key not in _HARMLESS and ours.get(key) != theirs.get(key)]
    return {
        "accuracy": published.accuracy,
        "source": published.source,
        "data_hash": published.data_hash,
        "changed": [key for key in changed if key not in script or ours.get(key) != script[key]],
        "to_follow_script": {key: value for key, value in script.items() if ours.get(key) != value},
    }


def on_data(standing: Mapping[str, Any], data_hash: str) -> Record:
    """A local copy of the authors' data is no change."""
    is_theirs = standing["data_hash"] and data_hash.startswith(standing["data_hash"])
    changed = [key for key in standing["changed"] if not (is_theirs and key in _DATA)]
    return {key: value for key, value in standing.items() if key != "data_hash"} | {"changed": changed}


def _settings(config: BenchConfig) -> Record:
    sections = {"engine": {"model_path": config.model, **config.engine}, "eval": vars(config.eval)}
    return {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}
