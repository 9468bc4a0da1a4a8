"""The settings of one request."""

import json
import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from diffulex.contract.errors import UsageError
from diffulex.contract.facts import ModelFacts
from diffulex.contract.options import Checked, option

PYTHON_ONLY = ("trace", "output_hidden_states", "output_attentions", "max_activations_gib", "compare_exact")
"""The fields whose results have no place in an HTTP answer or on a terminal."""
LOGIT_CONTROLS = ("stop_token_ids", "min_tokens", "logit_bias", "allowed_token_ids", "structured_outputs")
"""The fields that say which tokens an answer may have. Flags and benchmarks take them too."""
_LONGEST_PATTERN = 1 << 19


@dataclass(frozen=True)
class SamplingParams(Checked):
    """How one request is drawn, and when it ends."""

    temperature: float = option(1.0, "0 decodes greedily.", low=0)
    max_tokens: int = option(512, "Most tokens to generate.", low=1)
    max_nfe: int | None = option(None, "Stop after this many steps of the strategy.", low=1)
    max_repetition_run: int | None = option(None, "Stop on this many equal tokens in a row.", low=1)
    ignore_eos: bool = option(False, "Treat the EOS as an ordinary token.")
    _: KW_ONLY
    n: int = option(1, "Answers for each prompt. With a seed, they get seed, seed + 1 and so on.", low=1)
    logprobs: int | None = option(
        None, "Record each token's step, log-probability and entropy, and this many of the best tokens.", low=0
    )
    top_p: float | None = option(None, "Draw from the fewest tokens that hold this much probability.", low=0, high=1)
    top_k: int | None = option(None, "Draw from this many best tokens. 0 is off.", low=0)
    seed: int | None = option(None, "Seed of this request's draws. By default a fresh one.")
    stop: Sequence[str] | str | None = option((), "The text ends before the first of these strings.")
    stop_token_ids: Sequence[int] | None = option(None, "The text ends before these ids, also under ignore_eos.")
    min_tokens: int = option(0, "Draw no end token at the first so many positions.", low=0)
    logit_bias: Mapping[int, float] | None = option(
        None, "Add to these ids' logits, up to 100 either way. Minus infinity bans one."
    )
    allowed_token_ids: Sequence[int] | None = option(None, "Draw only these ids.")
    structured_outputs: Mapping[str, Any] | None = option(
        None, "What the answer must match: a `regex`, a `json` schema, or a `choice` from a list of strings."
    )
    suffix: str | None = option(None, "Text that follows the answer, which becomes a gap of max_tokens.")
    speculative_steps: int | None = option(
        None, "Guessed steps in each forward. By default the engine's.", low=0, high=64
    )
    adapter: str | None = option(None, "The name of a loaded adapter, which takes the place of the engine's own.")
    trace: bool = option(False, "Record when and why each token was written.")
    output_hidden_states: bool | Sequence[int] = option(
        False, "Keep these hidden states of every step, or all. 0 is the embedding, and -1 the final norm's output."
    )
    output_attentions: bool | Sequence[int] = option(False, "Keep these layers' attention weights, or all layers'.")
    max_activations_gib: float = option(2.0, "Most memory for the hidden states and attention weights.", low=0)
    compare_exact: bool = option(
        False, "Run the exact forward beside each approximate one, and record how they differ."
    )
    decoding_strategy: str | type | None = option(None, "A strategy for this request, in place of the engine's.")
    decoding_options: Mapping[str, Any] | None = option(None, "Strategy options for this request.")

    def __post_init__(self) -> None:
        super().__post_init__()
        stop = (self.stop,) if isinstance(self.stop, str) else () if self.stop is None else self.stop
        if not all(stop):
            raise UsageError(f"stop must be a non-empty string or a list of them, not {self.stop!r}.", field="stop")
        object.__setattr__(self, "stop", tuple(stop))
        if self.decoding_options is not None:
            object.__setattr__(self, "decoding_options", dict(self.decoding_options))
        if self.min_tokens > self.max_tokens:
            raise UsageError(f"min_tokens {self.min_tokens} is over max_tokens {self.max_tokens}.", field="min_tokens")
        if self.allowed_token_ids is not None and not len(self.allowed_token_ids):
            raise UsageError("allowed_token_ids must list at least one id.", field="allowed_token_ids")
        for name in ("stop_token_ids", "allowed_token_ids"):
            if (ids := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(map(int, ids)))
        if self.logit_bias is not None:
            bounded = {key: v if v == -math.inf else min(max(v, -100.0), 100.0) for key, v in self.logit_bias.items()}
            object.__setattr__(self, "logit_bias", bounded)
        if self.structured_outputs is not None:
            object.__setattr__(self, "structured_outputs", _pattern(self.structured_outputs))

    def stop_ids(self, model: ModelFacts, has_holes: bool) -> frozenset[int]:
        """The ids that end an answer."""
        return (frozenset() if self.ignore_eos or has_holes else model.stop_ids).union(self.stop_token_ids or ())


def _pattern(given: Mapping[str, Any]) -> dict[str, Any]:
    """As plain JSON. A schema may come as text, as in vLLM."""
    pattern = {key: value for key, value in given.items() if value is not None}
    try:
        if isinstance(pattern.get("json"), str):
            pattern["json"] = json.loads(pattern["json"])
        pattern = json.loads(text := json.dumps(pattern, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"structured_outputs must be JSON: {error}.", field="structured_outputs") from None
    if len(text) > _LONGEST_PATTERN:
        raise UsageError(f"structured_outputs is over {_LONGEST_PATTERN} characters long.", field="structured_outputs")
    match list(pattern.items()):
        case [("regex", str())] | [("json", dict() | bool())]:
            return pattern
        case [("choice", [_, *_] as texts)] if all(isinstance(text, str) for text in texts):
            return pattern
    raise UsageError(
        "structured_outputs takes one of regex (a string), json (a schema) and choice (a list of strings), "
        f"not {reprlib.repr(pattern)}.",
        field="structured_outputs",
    )


def each_answer(params: SamplingParams) -> list[SamplingParams]:
    """The settings of each of the `n` answers."""
    if params.n == 1:
        return [params]
    return [replace(params, n=1, seed=None if params.seed is None else params.seed + i) for i in range(params.n)]
