"""The settings of one request."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from diffulex.contract.errors import UsageError
from diffulex.contract.options import Checked, option

PYTHON_ONLY = ("trace", "output_hidden_states", "output_attentions", "max_activations_gib", "compare_exact")
"""The fields whose results have no place in an HTTP answer or on a terminal."""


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


def each_answer(params: SamplingParams) -> list[SamplingParams]:
    """The settings of each of the `n` answers."""
    if params.n == 1:
        return [params]
    return [replace(params, n=1, seed=None if params.seed is None else params.seed + i) for i in range(params.n)]
