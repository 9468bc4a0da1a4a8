"""Block-causal decoding with an exact cache."""

from dataclasses import dataclass

from diffulex import Forward, Need, Sequence, option
from diffulex.contract.engine_options import MAX_BLOCK_SIZE

from .blocks import Blocks, BlockStatus, Blockwise


@dataclass(frozen=True, kw_only=True)
class MultiBlock(Blockwise):
    """Each block sees itself and all before it. The grid starts at position 0, and one block is active at a time.

    A forward runs from the first block that is not IN_CACHE to the last one opened. So storing a finished block
    rides on the next denoising step, and the same rule reads the prompt and rebuilds a preempted request.
    """

    block_size: int = option(32, "Positions in a block.", low=1, high=MAX_BLOCK_SIZE)

    def origin(self, seq: Sequence) -> int:
        return seq.prompt_len - seq.prompt_len % self.block_size

    def block_end(self, seq: Sequence, start: int) -> int:
        return start + self.block_size

    def prompt_see(self, end: int) -> list[int]:
        """What each position before the origin sees: blocks, counted back from there."""
        return [end - (end - 1 - position) // self.block_size * self.block_size for position in range(end)]

    def extent(self, seq: Sequence) -> int:
        return self.block_end(seq, seq.limit - 1 - (seq.limit - 1 - self.origin(seq)) % self.block_size)

    def plan(self, seq: Sequence, state: Blocks) -> Forward:
        blocks = state.uncached
        if len(blocks) == 1:  # most steps: one active block, and nothing to store
            start, end = blocks[0].start, blocks[0].end
            return Forward(start, end, end, self.to_predict(seq, blocks[0]), start, wants=self.wants(seq))
        see: list[int] = []
        predict: list[int] = []
        final = blocks[0].start
        for block in blocks:
            see += self.prompt_see(block.end) if block is state.blocks[0] else [block.end] * (block.end - block.start)
            if block.status is BlockStatus.ACTIVE:
                predict += self.to_predict(seq, block)
            else:
                final = block.end
        return Forward(blocks[0].start, blocks[-1].end, see, predict, final, wants=self.wants(seq))

    def needs(self) -> set[Need]:
        return {"mask"}
