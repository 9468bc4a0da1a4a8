"""What the engine asks of a sampler, and what a sampler may ask of the model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, get_args

import numpy as np
from torch import Tensor

from diffulex.contract.strategy import Prediction, Wants


class Draw(NamedTuple):
    """One request's share of a step's sampling."""

    positions: Sequence[int]
    wants: Wants
    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    seed: int = 0
    """Below 2**62. With the position, it fixes a row's noise, whatever else is in the batch."""
    banned: int | None = None
    logprobs: int | None = None
    """Fill `Prediction.drawn`, with this many of the best tokens."""


DISTRIBUTIONS = get_args(Wants.__annotations__["distribution"])


class Settings(NamedTuple):
    """How `Head.sample` treats one row. The kernels read it as 32-bit words, in this order."""

    temperature: float = 0.0
    """0 is greedy, and leaves the probabilities as they are at 1."""
    top_p: float = 1.0
    top_k: int = 0
    """0 is off. Both filters keep the tokens that tie with the last one kept, and top-p the one that crosses p."""
    top_p_first: bool = False
    distribution: int = 0
    """Where probabilities are read, as an index into `DISTRIBUTIONS`."""
    banned: int = -1
    seed_low: int = 0
    seed_high: int = 0
    """The seed's two halves, of 31 bits each."""
    margin: bool = False
    entropy: bool = False
    drawn: bool = False
    """Give `drawn_logprob`, `drawn_entropy` and the best tokens' log-probabilities, all tempered but unfiltered."""
    best: int = 0
    """How many of the best tokens to list."""
    probs: bool = False
    """Replace the row's logits by its probabilities."""
    position: int = 0
    scored: int = -1
    """The token whose `logprob` is wanted, on the raw logits: nothing is banned or cut off."""


SETTINGS = np.dtype([(name, "f4" if kind is float else "i4") for name, kind in Settings.__annotations__.items()])

RESULTS = ("token", "confidence", "argmax", "margin", "entropy", "logprob", "drawn_logprob", "drawn_entropy")
"""The columns that `Head.sample` gives. The `BEST` columns follow, once for each of the best tokens."""
BEST = ("id", "probability", "logprob")


class Head(Protocol):
    """The end of the model, on its device."""

    def upload(self, tensor: Tensor) -> Tensor: ...

    def logits(self, hidden: Tensor) -> Tensor: ...

    def sample(self, logits: Tensor, num_tokens: int, settings: Tensor, best: int) -> Tensor:
        """As `Ops.sample`."""

    def expected_embedding(self, probs: Tensor) -> Tensor: ...


class Sampler(Protocol):
    shift: int
    """Position p is predicted by row p - shift."""

    def predict(self, runner: Head, hidden: Tensor, draws: Sequence[Draw]) -> list[Prediction]:
        """`hidden` has one row for each position of each draw, in order. Non-finite logits give a NaN confidence."""

    def worst_case(self, runner: Head, hidden: Tensor) -> None:
        """Sample these rows in the way that takes the most memory."""
