"""DPad (github.com/Crys-Chen/DPad): Fast-dLLM with most of the masks after the block left out."""

import dataclasses
import math
from dataclasses import dataclass

from diffulex import Forward, Need, Sequence, option

from .fast_dllm_v1 import FastDLLMv1
from .templates import Block, Blocks


@dataclass(frozen=True, kw_only=True)
class DPad(FastDLLMv1):
    """The masks that a block keeps lie right after it, under their own position ids."""

    fills_holes = False

    suffix_window: int = option(256, "Masks after the block that may be kept.", low=0)
    suffix_sigma: float | None = option(
        None, "Keep them by a Gaussian that spans this many deviations. By default all are kept.", low=0
    )
    suffix_scale: float = option(2.0, "Multiplies the Gaussian's density into the chance of being kept.", low=0)

    def open_block(self, seq: Sequence, state: Blocks) -> None:
        super().open_block(seq, state)
        block = state.blocks[-1]
        if state.active and "kept" not in block.notes:
            window = range(block.end, min(block.end + self.suffix_window, seq.limit))
            block.notes["kept"] = [position for position in window if self.keeps(seq, position - block.end)]

    def keeps(self, seq: Sequence, offset: int) -> bool:
        """Whether the mask this far after the block is kept."""
        if self.suffix_sigma is None:
            return True
        deviations = self.suffix_sigma * offset / max(1, self.suffix_window - 1)
        return seq.rng.random() < self.suffix_scale * math.exp(-(deviations**2) / 2) / math.sqrt(2 * math.pi)

    def refresh(self, seq: Sequence, state: Blocks) -> Forward:
        block = state.blocks[-1]
        end = block.end + len(block.notes["kept"])
        turned_as = None if self.suffix_sigma is None else [*range(block.end), *block.notes["kept"]]
        return dataclasses.replace(super().refresh(seq, state), end=end, see=end, position_ids=turned_as)

    def partial(self, seq: Sequence, block: Block) -> range | None:
        rows = super().partial(seq, block)
        return rows and range(rows.start, min(rows.stop, block.end + len(block.notes["kept"])))

    def needs(self) -> set[Need]:
        return super().needs() if self.suffix_sigma is None else {*super().needs(), "positions"}
