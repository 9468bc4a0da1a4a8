"""Sparse-dLLM (github.com/OpenMOSS/Sparse-dLLM): each layer keeps only the keys that the block looks at."""

import dataclasses
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from diffulex import Forward, KeptKeys, Prediction, Sequence, UsageError, Wants, option
from diffulex.samplers import Score, best, quota, schedule

from .templates import Block, Blocks, Layerwise


def pooled(logits: Tensor, size: int) -> Tensor:
    return F.max_pool1d(logits, size, stride=1, padding=size // 2)


@dataclass(frozen=True, kw_only=True)
class SparseDLLM(Layerwise):
    """A block's first two steps compute the whole canvas, and the second chooses the keys for the others."""

    steps_per_block: int | None = option(None, "Most steps for a block. By default its size.", low=1, high=1024)
    score: Score = option("confidence", "What ranks the positions that a step must write.")
    keep_ratio: float = option(0.5, "The share of the keys outside the block that each layer keeps.", low=0, high=1)
    pool_size: int = option(3, "A key scores as the best of so many neighbours. It is odd, and 1 is off.", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pool_size % 2 == 0:
            raise UsageError(f"pool_size must be odd, not {self.pool_size}.", field="pool_size")

    def plan(self, seq: Sequence, state: Blocks) -> Forward:
        block, whole = state.blocks[-1], super().plan(seq, state)
        inside, outside = range(block.start, block.end), [*range(block.start), *range(block.end, seq.limit)]
        kept = int(len(outside) * self.keep_ratio)
        if block.steps == 0:
            return whole
        if block.steps == 1 or not state.cached:
            keys = KeptKeys(queries=inside, among=outside, count=kept, function=pooled, arguments=(self.pool_size,))
            return dataclasses.replace(whole, layers=keys)
        # The kept keys lie at the front now, and the block follows them.
        end, predict = kept + len(inside), [position - block.start + kept for position in whole.predict]
        placed = {"tokens": seq.tokens[block.start : block.end], "position_ids": inside, "predict_as": whole.predict}
        return Forward(kept, end, end, predict, wants=whole.wants, **placed)  # type: ignore[arg-type]

    def wants(self, seq: Sequence) -> Wants:
        return self.wants_as_published(seq, self.score)

    def denoise(self, seq: Sequence, block: Block, prediction: Prediction) -> None:
        masked, size = seq.masked(block.start, block.end), block.end - block.start
        steps = self.steps_per_block or self.block_size
        if seq.model.alignment != "shift":
            chosen = best(prediction, masked, quota(size, steps, block.steps), self.score)
        elif block.steps == 0:  # the row that predicts it lies outside the block
            chosen = [block.start]
        else:
            chosen = best(prediction, masked, schedule(size - 1, max(steps, 2), 1)[block.steps - 1], self.score)
        seq.accept(prediction, chosen, forced=True)
