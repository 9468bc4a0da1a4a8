"""What the engine asks of a sampler, and what a sampler may ask of the model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from diffulex.strategy import Prediction, Wants


class Draw(NamedTuple):
    """One request's share of a step's sampling."""

    positions: Sequence[int]
    wants: Wants
    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    seed: int = 0
    """With the position, it fixes a row's noise, whatever else is in the batch."""
    banned: int | None = None


class Head(Protocol):
    """The end of the model, on its device."""

    def upload(self, tensor: Tensor) -> Tensor: ...

    def logits(self, hidden: Tensor) -> Tensor: ...

    def argmax_confidence(self, logits: Tensor, num_tokens: int, banned: Tensor) -> tuple[Tensor, Tensor]: ...

    def expected_embedding(self, probs: Tensor) -> Tensor: ...


class Sampler(Protocol):
    shift: int
    """Position p is predicted by row p - shift."""

    def predict(self, head: Head, hidden: Tensor, draws: Sequence[Draw]) -> list[Prediction]:
        """`hidden` has one row for each position of each draw, in order. Non-finite logits give a NaN confidence."""

    def worst_case(self, head: Head, hidden: Tensor) -> None:
        """Sample these rows in the way that takes the most memory."""
