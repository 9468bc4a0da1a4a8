"""Several blocks denoised at once, in a window that moves along the text."""

from dataclasses import dataclass

from diffulex import Prediction, Sequence, option
from diffulex.samplers import Score, above, best

from .blocks import Block, Blocks
from .multi_block import MultiBlock


@dataclass(frozen=True, kw_only=True)
class Window(MultiBlock):
    """Several blocks are active at once. The next one opens when enough of the last is filled, and a slot is free."""

    buffer_size: int = option(4, "Most blocks that are active or waiting to be stored.", low=1)
    add_block_threshold: float = option(0.1, "Open a block once this share of the last one is filled.", low=0, high=1)
    semi_complete_threshold: float = option(
        0.9, "A block is forced to write once this share of the one before it is filled.", low=0, high=1
    )
    accept_threshold: float = option(0.9, "Write the tokens whose confidence passes this.", low=0, high=1)

    def progress(self, seq: Sequence, end: int) -> float:
        """The filled share of the block that ends here. Prompt tokens count as filled."""
        return (self.block_size - len(seq.masked(end - self.block_size, end))) / self.block_size

    def may_open(self, seq: Sequence, state: Blocks) -> bool:
        has_slot = sum(block.in_window for block in state.uncached) < self.buffer_size
        return has_slot and self.progress(seq, state.blocks[-1].end) >= self.add_block_threshold and not seq.has_eos()

    def forced_by(self) -> Score:
        """The score that picks a forced position."""
        return "confidence"

    def denoise(self, seq: Sequence, block: Block, prediction: Prediction) -> None:
        masked = seq.masked(block.start, block.end)
        if confident := above(prediction, masked, self.accept_threshold):
            seq.accept(prediction, confident)
        elif self.progress(seq, block.start) >= self.semi_complete_threshold:
            seq.accept(prediction, best(prediction, masked, 1, self.forced_by()), forced=True)
