"""Dream's own sampler (arXiv:2508.15487): the whole canvas at once, on a linear noise schedule."""

import functools
from dataclasses import dataclass

import numpy as np
import torch

from diffulex import Prediction, Sequence, Wants, option
from diffulex.samplers import Score, best, wants_for

from .templates import Block, Canvas

_LAST_NOISE_LEVEL = 1e-3


@dataclass(frozen=True, kw_only=True)
class Timestep(Canvas):
    """The whole canvas is one block, and a schedule says how many of its masks each step fills."""

    steps: int | None = option(None, "Steps for the whole canvas. By default one for each token.", low=1, high=16384)
    score: Score = option("confidence", "What ranks the positions that a step must write.")

    def wants(self, seq: Sequence) -> Wants:
        return wants_for(self.score, distribution="filtered", top_p_first=True, filter_greedy=True)

    def denoise(self, seq: Sequence, block: Block, prediction: Prediction) -> None:
        size = len(seq.writable(block.start, block.end))
        count = _schedule(size, self.steps or size)[block.steps]
        seq.accept(prediction, best(prediction, seq.masked(block.start, block.end), count, self.score), forced=True)


@functools.lru_cache(maxsize=256)
def _schedule(masks: int, steps: int) -> list[int]:
    """Going from noise level t to s writes the share 1 - s / t of the masks. Steps that write none are skipped."""
    # In float32, as the authors compute it: the counts are rounded down, so the last bit can matter.
    levels = torch.linspace(1, _LAST_NOISE_LEVEL, steps + 1, dtype=torch.float32).numpy()
    counts = []
    for share in (1 - levels[1:] / levels[:-1])[:-1]:
        counts.append(int(np.float32(masks) * share))
        masks -= counts[-1]
    return [count for count in [*counts, masks] if count]
