"""A request's tokens, as a strategy sees them."""

import bisect
import copy
import itertools
import math
import operator
import random
from collections import abc
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from diffulex.contract.errors import StrategyError
from diffulex.contract.facts import ModelFacts
from diffulex.contract.params import SamplingParams
from diffulex.contract.strategy import Drawn, Prediction

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from torch import Tensor

How = Literal["accepted", "forced", "edited", "erased"]


class Write(NamedTuple):
    """One entry of a trace."""

    step: int
    """The strategy's step, counted from 1."""
    offset: int
    """Counted from the prompt's end, or in a prompt with holes the number of the hole."""
    token: int
    """The id that was written, or erased."""
    how: How
    """It passed the strategy's test; it was written only to make progress; it replaced another token; or it went."""
    confidence: float | None
    """The token's probability in that step, if the prediction held it."""
    runner_up: int | None
    """The likeliest other token."""
    runner_up_confidence: float | None
    """The probability of `runner_up`."""


class Sample(NamedTuple):
    """How a position got its token, under `SamplingParams.logprobs`."""

    token: int
    """The id that was written last."""
    step: int
    """The strategy's step that wrote it, counted from 1."""
    logprob: float
    """Tempered but not filtered. NaN if the strategy chose a token that the model neither drew nor listed."""
    entropy: float
    """Of the same distribution, in nats."""
    top_logprobs: dict[int, float]
    """Its best tokens with their log-probabilities, best first."""


class Sequence:
    """The prompt and the positions after it. Positions count from the first prompt token.

    Which positions are still to fill is tracked apart from the ids, so a prompt may quote the mask token.
    """

    embed: Callable[[list[int]], "Tensor"]
    """The model's input embeddings of some ids. The engine that runs the request sets it."""
    tokenizer: "Tokenizer"
    """The model's, from the `tokenizers` library: `encode(text).ids` and `decode(ids)`. Don't change it."""
    eos_token_id: int | None = None
    """The tokenizer's own EOS, which is one of `model.stop_ids`."""

    def __init__(
        self, prompt: Iterable[int | None], params: SamplingParams, model: ModelFacts, limit: int, mask_id: int | None
    ) -> None:
        given = list(prompt)
        self.tokens = [mask_id or 0 if token is None else token for token in given]
        """Read it freely, but change it only through `write`."""
        self.holes = [position for position, token in enumerate(given) if token is None]
        """The positions of the prompt that are to be filled. If there are any, nothing follows the prompt."""
        self.prompt_len = self.holes[0] if self.holes else len(given)
        """The first generated position."""
        self.limit = limit
        """The output ends before this position."""
        self.params = params
        """The request's settings."""
        self.model = model
        """What is known of the model."""
        self.mask_id = mask_id
        """None if the strategy uses no mask."""
        self.stop_ids = params.stop_ids(model, bool(self.holes))
        """The ids that end the text. Under `ignore_eos` and in holes, only `stop_token_ids` do."""
        # A string, since Random takes the absolute value of an integer seed.
        self.rng = random.Random(None if params.seed is None else str(params.seed))
        """The request's own generator. Draw from it in `start` and `apply` only."""
        self.settled = self.prompt_len
        """Tokens below this position can't be written. The engine takes it from `Strategy.settled`."""
        self.num_filled = 0
        """How many masked positions have been written."""
        self.num_erased = 0
        """How many of those have been erased again."""
        self.kept: int | None = None
        """What `keep` was given in this step."""
        self.trace: list[Write] | None = [] if params.trace else None
        """The writes so far, if the request asked for a trace."""
        self.samples: dict[int, Sample] | None = None if params.logprobs is None else {}
        """By filled position, if the request asked for log-probabilities."""
        self.result: Any = None
        """What `finish` was given."""
        self.counters: dict[str, float] = {}
        """What `count` has added up."""
        self._is_masked = bytearray(token is None for token in given)
        self._step = 0
        self._prediction = Prediction()
        self._drawn_before: dict[int, Drawn] = {}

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

    def writable(self, start: int, end: int) -> abc.Sequence[int]:
        """The positions in this range that the prompt doesn't give, whether they are filled or not."""
        if not self.holes:
            return range(max(start, self.prompt_len), end)
        return self.holes[bisect.bisect_left(self.holes, start) : bisect.bisect_left(self.holes, end)]

    def answer(self, start: int, end: int) -> list[int]:
        """The tokens at the writable positions in this range."""
        if not self.holes:
            return self.tokens[max(start, self.prompt_len) : end]
        return [self.tokens[position] for position in self.writable(start, end)]

    def draft_answer(self, offset: int) -> list[int | None]:
        """The answer from this offset on, with None where no token is written yet."""
        if not self.holes:
            return self.draft(self.prompt_len + offset)
        return [None if self._is_masked[position] else self.tokens[position] for position in self.holes[offset:]]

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

    def write(self, position: int, token: int, *, forced: bool = False, drawn: Drawn | Sample | None = None) -> bool:
        """Fill a position or edit it, and say whether that changed anything. `forced` goes into the trace.

        For a token that was drawn in another step or for another position, pass its entry of `Prediction.drawn`. For
        one that only moves, pass its entry of `samples`.
        """
        token = operator.index(token)
        if self.holes or not self.settled <= position < len(self.tokens):
            self._check_writable("wrote", position)
        if token == self.mask_id or not 0 <= token < self.model.vocab_size:
            raise StrategyError(f"It wrote {token} at position {position}, which is the mask or not a token.")
        fills = self._is_masked[position]
        if fills:
            self._is_masked[position] = 0
            self.num_filled += 1
        elif self.tokens[position] == token:
            return False
        self.tokens[position] = token
        if self.samples is not None:
            self.samples[position] = drawn if isinstance(drawn, Sample) else self._sample(position, token, drawn)
        if self.trace is not None:
            self.trace.append(
                self._record(position, token, ("forced" if forced else "accepted") if fills else "edited")
            )
        return True

    def accept(self, prediction: Prediction, positions: Iterable[int], *, forced: bool = False) -> int:
        """Write the predicted token at each position, and count those that changed."""
        changed, tokens, is_masked, size, mask = 0, self.tokens, self._is_masked, self.model.vocab_size, self.mask_id
        plain = range(self.settled, len(tokens)) if self.samples is self.trace is None else ()
        for position in positions:
            token = prediction.token[position]
            # Most writes fill a mask and record nothing, and every step of every request has some.
            if position in plain and is_masked[position] and type(token) is int and 0 <= token < size and token != mask:
                tokens[position], is_masked[position] = token, 0
                self.num_filled += 1
                changed += 1
            else:
                changed += self.write(position, token, forced=forced, drawn=prediction.drawn.get(position))
        return changed

    def erase(self, position: int) -> bool:
        """Mask a position again, and say whether it held a token. `Strategy.settled` must stay below it."""
        self._check_writable("erased", position)
        if self._is_masked[position]:
            return False
        if self.trace is not None:
            self.trace.append(self._record(position, self.tokens[position], "erased"))
        self._is_masked[position], self.tokens[position] = 1, self.mask_id or 0
        self.num_erased += 1
        if self.samples is not None:
            del self.samples[position]
        return True

    def keep(self, branch: int) -> None:
        """In `apply`: the K/V of this branch of the forward become the request's, and the trace takes its view."""
        self.kept = branch
        if branch in range(len(self._prediction.branches)):
            self._prediction = self._prediction.branches[branch]

    def count(self, name: str, amount: float = 1) -> None:
        """Add to a counter of the strategy's own. It reaches the output, and a benchmark's samples and summary."""
        if not (isinstance(name, str) and math.isfinite(amount)):
            raise StrategyError(f"A counter needs a name and a finite amount, not {name!r} and {amount!r}.")
        self.counters[name] = self.counters.get(name, 0) + float(amount)

    def finish(self, result: Any) -> None:
        """End a request that computes something other than text. `result`, not None, becomes the output's."""
        self.result = result

    def observe(self, nfe: int, prediction: Prediction) -> None:
        """The engine's call before `apply`, with the step's number, so that a trace can say what the model thought."""
        self.kept = None
        if self.trace is not None or self.samples is not None:
            self._drawn_before = self._prediction.drawn or self._drawn_before
            self._step, self._prediction = nfe, prediction

    def fork(self) -> "Sequence":
        """The engine's copy for a guess. It records nothing."""
        other = object.__new__(type(self))
        own = {"tokens": self.tokens[:], "_is_masked": self._is_masked[:], "rng": copy.copy(self.rng)}
        vars(other).update(vars(self), **own, trace=None, samples=None, counters={})
        return other

    def _check_writable(self, did: str, position: int) -> None:
        if position >= len(self.tokens):
            raise StrategyError(f"It {did} position {position}, which is past the end.")
        if position < self.prompt_len or (self.holes and not self.writable(position, position + 1)):
            raise StrategyError(f"It {did} position {position}, which is in the prompt.")
        if position < self.settled:
            raise StrategyError(f"It {did} position {position}, which is in settled text and may have been streamed.")

    def _sample(self, position: int, token: int, given: Drawn | None) -> Sample:
        """From the first distribution that knows the token: the strategy's word, this step's, or the last step's."""
        for drawn in (given, self._prediction.drawn.get(position), self._drawn_before.get(position)):
            if drawn is not None and (logprob := drawn.logprob_of(token)) is not None:
                best = dict(drawn.best[: self.params.logprobs])
                if -math.inf in best.values():  # fewer tokens were allowed than are to be listed
                    best = {each: its for each, its in best.items() if its > -math.inf}
                return Sample(token, self._step, logprob, drawn.entropy, best)
        return Sample(token, self._step, math.nan, math.nan, {})

    def _record(self, position: int, token: int, how: How) -> Write:
        prediction = self._prediction
        best = dict(prediction.top_k.get(position, ()))
        confidence = best.pop(token, None)
        if prediction.token.get(position) == token:
            confidence = prediction.confidence[position]
        runner_up = next(iter(best.items()), (None, None))
        return Write(self._step, len(self.writable(0, position)), token, how, confidence, *runner_up)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("embed", "tokenizer")}
