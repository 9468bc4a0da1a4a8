"""BD3-LM (arXiv:2503.09573) as the Tiny-A2D models are decoded: a fixed number of steps for each block."""

import functools
from dataclasses import dataclass

from diffulex import Prediction, Sequence, Wants, option
from diffulex.contract.engine_options import MAX_BLOCK_SIZE
from diffulex.samplers import best

from .templates import Block, MultiBlock


@dataclass(frozen=True, kw_only=True)
class BD3LM(MultiBlock):
    """The grid is anchored at the prompt's end, and the last block stops at the limit."""

    whole_blocks = False

    steps_per_block: int | None = option(
        None, "Most steps for a block. By default its size.", low=1, high=MAX_BLOCK_SIZE
    )

    def origin(self, seq: Sequence) -> int:
        return seq.prompt_len

    def block_end(self, seq: Sequence, start: int) -> int:
        return min(start + self.block_size, seq.limit)

    def wants(self, seq: Sequence) -> Wants:
        return Wants(distribution="untempered")

    def denoise(self, seq: Sequence, block: Block, prediction: Prediction) -> None:
        count = _schedule(block.end - block.start, self.steps_per_block or self.block_size)[block.steps]
        seq.accept(prediction, best(prediction, seq.masked(block.start, block.end), count), forced=True)


@functools.lru_cache(maxsize=256)
def _schedule(masks: int, steps: int) -> list[int]:
    """Each step writes an even share of what is left. Steps whose share rounds to nothing are skipped."""
    counts = []
    for left in range(steps, 0, -1):
        counts.append(round(masks / left))
        masks -= counts[-1]
    return [count for count in counts if count]
