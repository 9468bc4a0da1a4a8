"""A request's tokens, as a strategy sees them."""

import itertools
import operator
import random
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from diffulex.errors import StrategyError
from diffulex.facts import ModelFacts
from diffulex.params import SamplingParams
from diffulex.strategy import Prediction

if TYPE_CHECKING:
    from torch import Tensor


class Write(NamedTuple):
    """One entry of a trace."""

    step: int
    """The request's `nfe` once the forward that led to this write had run."""
    offset: int
    """Counted from the prompt's end."""
    token: int
    """The id that was written."""
    how: Literal["accepted", "forced", "edited"]
    """It passed the strategy's test; it was written only to make progress; or it replaced another token."""
    confidence: float | None
    """The token's probability in that step, if the prediction held it."""
    runner_up: int | None
    """The likeliest other token."""
    runner_up_confidence: float | None
    """The probability of `runner_up`."""


class Sequence:
    """The prompt and the positions after it. Positions count from the first prompt token.

    Which positions are still to fill is tracked apart from the ids, so a prompt may quote the mask token.
    """

    embed: Callable[[list[int]], "Tensor"]
    """The model's input embeddings of some ids. The engine that runs the request sets it."""

    def __init__(
        self, prompt: list[int], params: SamplingParams, model: ModelFacts, limit: int, mask_id: int | None
    ) -> None:
        self.tokens = list(prompt)
        """Read it freely, but change it only through `write`."""
        self.prompt_len = len(prompt)
        """The first generated position."""
        self.limit = limit
        """The output ends before this position."""
        self.params = params
        """The request's settings."""
        self.model = model
        """What is known of the model."""
        self.mask_id = mask_id
        """None if the strategy uses no mask."""
        self.stop_ids = frozenset() if params.ignore_eos else model.stop_ids
        """The ids that end the text. There are none under `ignore_eos`."""
        # A string, since Random takes the absolute value of an integer seed.
        self.rng = random.Random(None if params.seed is None else str(params.seed))
        """The request's own generator. Draw from it in `start` and `apply` only."""
        self.settled = self.prompt_len
        """Tokens below this position can't be written. The engine takes it from `Strategy.settled`."""
        self.num_filled = 0
        """How many masked positions have been written."""
        self.trace: list[Write] | None = [] if params.trace else None
        """The writes so far, if the request asked for a trace."""
        self.result: Any = None
        """What `finish` was given."""
        self._is_masked = bytearray(len(prompt))
        self._nfe = 0
        self._prediction = Prediction()

    @property
    def first_masked(self) -> int:
        """The leftmost position still to fill, or else the end of the sequence."""
        found = self._is_masked.find(1, self.settled)
        return len(self.tokens) if found < 0 else found

    def masked(self, start: int, end: int) -> list[int]:
        """The positions in this range that are still to fill, from the left."""
        if start < 0:
            start = 0
        return list(itertools.compress(range(start, end), self._is_masked[start:end]))

    def is_filled(self, start: int, end: int) -> bool:
        """Whether no position in this range is still to fill."""
        return self._is_masked.find(1, start, end) < 0

    def draft(self, start: int) -> list[int | None]:
        """The tokens from `start` up to the limit, with None where none is written yet."""
        tokens = zip(self.tokens[start : self.limit], self._is_masked[start : self.limit], strict=False)
        return [None if is_masked else token for token, is_masked in tokens]

    def has_eos(self) -> bool:
        """Whether an EOS has been written among the tokens that haven't settled."""
        return not self.stop_ids.isdisjoint(self.draft(self.settled))

    def grow(self, end: int) -> None:
        """Append masked positions up to `end`."""
        self._is_masked += b"\1" * (end - len(self.tokens))
        self.tokens += [self.mask_id or 0] * (end - len(self.tokens))

    def write(self, position: int, token: int, *, forced: bool = False) -> bool:
        """Fill a position or edit it, and say whether that changed anything. `forced` goes into the trace."""
        token = operator.index(token)
        if not self.settled <= position < len(self.tokens):
            where = "past the end" if position >= len(self.tokens) else "in the prompt or in settled text"
            raise StrategyError(f"It wrote position {position}, which is {where}.")
        if token == self.mask_id or not 0 <= token < self.model.vocab_size:
            raise StrategyError(f"It wrote {token} at position {position}, which is the mask or not a token.")
        fills = self._is_masked[position]
        if fills:
            self._is_masked[position] = 0
            self.num_filled += 1
        elif self.tokens[position] == token:
            return False
        self.tokens[position] = token
        if self.trace is not None:
            self.trace.append(
                self._record(position, token, ("forced" if forced else "accepted") if fills else "edited")
            )
        return True

    def accept(self, prediction: Prediction, positions: Iterable[int], *, forced: bool = False) -> int:
        """Write the predicted token at each position, and count those that changed."""
        changed = 0
        for position in positions:
            changed += self.write(position, prediction.token[position], forced=forced)
        return changed

    def finish(self, result: Any) -> None:
        """End a request that computes something other than text. `result`, not None, becomes the output's."""
        self.result = result

    def observe(self, nfe: int, prediction: Prediction) -> None:
        """The engine's call before `apply` when tracing, so that the trace can say what the model thought."""
        self._nfe, self._prediction = nfe, prediction

    def _record(self, position: int, token: int, how: Literal["accepted", "forced", "edited"]) -> Write:
        prediction = self._prediction
        best = dict(prediction.top_k.get(position, ()))
        confidence = best.pop(token, None)
        if prediction.token.get(position) == token:
            confidence = prediction.confidence[position]
        runner_up = next(iter(best.items()), (None, None))
        return Write(self._nfe, position - self.prompt_len, token, how, confidence, *runner_up)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "embed"}
