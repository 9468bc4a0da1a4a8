"""LLaDA's own sampler (arXiv:2502.09992): full attention, no cache, and a fixed quota for each step."""

import dataclasses
from dataclasses import dataclass

from diffulex import Forward, Hook, Prediction, Sequence, Wants, option
from diffulex.samplers import best, guide, quota

from .templates import Block, Blocks, Canvas


@dataclass(frozen=True, kw_only=True)
class SemiAR(Canvas):
    """The canvas is filled block by block from the left, the most confident positions first."""

    block_size: int = option(32, "Positions in a block.", low=1)
    steps_per_block: int | None = option(None, "Most steps for a block. By default its size.", low=1)
    cfg_scale: float = option(0.0, "Guidance against a masked prompt. It doubles the rows.", low=0, high=100)

    def block_end(self, seq: Sequence, start: int) -> int:
        origin = 0 if seq.holes else seq.prompt_len
        return min(start + self.block_size - (start - origin) % self.block_size, seq.limit)

    def branch_rows(self, seq: Sequence) -> int:
        return seq.limit if self.cfg_scale else 0

    def plan(self, seq: Sequence, state: Blocks) -> Forward:
        forward = super().plan(seq, state)
        if not self.cfg_scale:
            return forward
        tokens = [seq.mask_id or 0] * seq.limit
        for position in seq.writable(0, seq.limit):
            tokens[position] = seq.tokens[position]
        unprompted = dataclasses.replace(forward, tokens=tokens)
        return dataclasses.replace(forward, branches=[unprompted], hook=Hook(guide, (self.cfg_scale,)))

    def wants(self, seq: Sequence) -> Wants:
        return Wants(distribution="untempered")

    def denoise(self, seq: Sequence, block: Block, prediction: Prediction) -> None:
        count = quota(len(seq.writable(block.start, block.end)), self.steps_per_block or self.block_size, block.steps)
        seq.accept(prediction, best(prediction, seq.masked(block.start, block.end), count), forced=True)
