"""LLaDA's own sampler (arXiv:2502.09992): full attention, no cache, and a fixed quota for each step."""

from dataclasses import dataclass

from diffulex import Prediction, Sequence, Wants, option
from diffulex.samplers import best, quota

from .templates import Block, Canvas


@dataclass(frozen=True, kw_only=True)
class SemiAR(Canvas):
    """The canvas is filled block by block from the left, the most confident positions first."""

    block_size: int = option(32, "Positions in a block.", low=1)
    steps_per_block: int | None = option(None, "Most steps for a block. By default its size.", low=1)

    def block_end(self, seq: Sequence, start: int) -> int:
        return min(start + self.block_size, seq.limit)

    def wants(self, seq: Sequence) -> Wants:
        return Wants(distribution="untempered")

    def denoise(self, seq: Sequence, block: Block, prediction: Prediction) -> None:
        count = quota(block.end - block.start, self.steps_per_block or self.block_size, block.steps)
        seq.accept(prediction, best(prediction, seq.masked(block.start, block.end), count), forced=True)
