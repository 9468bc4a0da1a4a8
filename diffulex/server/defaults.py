"""What applies where a request is silent, in place of the declared defaults."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diffulex.contract.errors import UsageError
from diffulex.contract.options import options_of
from diffulex.contract.params import SamplingParams
from diffulex.loading.files import read_json

logger = logging.getLogger("diffulex")

# Together, the keys that vLLM reads.
_TAKEN = {"temperature": "temperature", "top_k": "top_k", "top_p": "top_p", "max_new_tokens": "max_tokens"}
_NEUTRAL = {"repetition_penalty": 1, "min_p": 0}
# A benchmark's seed is for its documents. As a default it would give every client the same draws.
_NOT_FOR_REQUESTS = ("seed", "trace", "n", "logprobs", "adapter")


@dataclass(frozen=True)
class RequestDefaults:
    origin: str = ""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)


def of_config(recipe: Any) -> RequestDefaults:
    """From a config's `eval:` section. One that names no temperature is greedy, as its benchmark is."""
    declared = options_of(SamplingParams).keys() - _NOT_FOR_REQUESTS
    given = {name: value for name, value in vars(recipe).items() if name in declared and value is not None}
    return RequestDefaults("--config", {"temperature": 0.0} | given, recipe.chat_template_kwargs or {})


def of_checkpoint(folder: Path) -> RequestDefaults:
    path, declared = folder / "generation_config.json", options_of(SamplingParams)
    given = read_json(path) if path.exists() else {}
    if given.get("top_k") == -1:  # vLLM's way to write off
        given["top_k"] = 0
    if others := [key for key, neutral in _NEUTRAL.items() if given.get(key) not in (None, neutral)]:
        logger.warning("%s sets %s, which this server does not apply.", path.name, " and ".join(others))
    try:
        taken = {name: declared[name].parse(given[key]) for key, name in _TAKEN.items() if given.get(key) is not None}
    except UsageError as error:
        raise UsageError(f"{path}: {error} Mend it, or start with --generation-config none.") from None
    return RequestDefaults(path.name, taken)
