"""Rules that pick positions from a prediction. Any strategy can use them, on any model."""

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from diffulex.contract.strategy import Prediction, Wants

if TYPE_CHECKING:
    from torch import Tensor

Score = Literal["confidence", "margin", "entropy", "position"]
"""What `best` can rank positions by."""
_LAST_NOISE_LEVEL = 1e-3


@functools.lru_cache(maxsize=256)
def wants_for(score: Score, **others: Any) -> Wants:
    """A `Wants` that holds what `best` needs for this score."""
    return Wants(margin=score == "margin", entropy=score == "entropy", **others)


def above(prediction: Prediction, positions: Iterable[int], threshold: float, *, inclusive: bool = False) -> list[int]:
    """The positions whose confidence exceeds the threshold, or with `inclusive` reaches it."""
    confidence = prediction.confidence
    if inclusive:
        return [position for position in positions if confidence[position] >= threshold]
    return [position for position in positions if confidence[position] > threshold]


def best(prediction: Prediction, positions: Iterable[int], count: int = 1, score: Score = "confidence") -> list[int]:
    """The `count` best positions, best first: highest confidence or margin, lowest entropy, or leftmost.

    Ties go to the leftmost.
    """
    ranked = sorted(positions)
    if score == "entropy":
        ranked.sort(key=prediction.entropy.__getitem__)
    elif score != "position":
        values = {"confidence": prediction.confidence, "margin": prediction.margin}[score]
        ranked.sort(key=values.__getitem__, reverse=True)
    return ranked[:count]


def quota(size: int, steps: int, step: int) -> int:
    """How many of `size` positions step number `step` of `steps` writes. Earlier steps take the remainder."""
    return size // steps + (step < size % steps)


@functools.lru_cache(maxsize=256)
def schedule(masks: int, steps: int, first: int = 0) -> tuple[int, ...]:
    """How many of `masks` positions each step from `first` on writes, under Dream's linear noise. Some write none.

    Going from noise level t to s writes the share 1 - s / t of the masks that are left, and the last step writes all.
    """
    import numpy as np
    import torch

    # In float32, as the authors compute it: the counts are rounded down, so the last bit can matter.
    levels = torch.linspace(1, _LAST_NOISE_LEVEL, steps + 1, dtype=torch.float32).numpy()
    counts = []
    for share in (1 - levels[1:] / levels[:-1])[first:-1]:
        counts.append(int(np.float32(masks) * share))
        masks -= counts[-1]
    return *counts, masks


def guide(logits: "Tensor", scale: float) -> "Tensor":
    """A `Hook` for classifier-free guidance. The one branch predicts the same positions without the prompt."""
    prompted, unprompted = logits.chunk(2)
    return unprompted + (scale + 1) * (prompted - unprompted)
