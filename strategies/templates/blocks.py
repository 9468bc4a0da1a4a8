"""The life of a request's blocks, which every mask-filling template shares.

ACTIVE --finished, and so is every earlier block--> TO_CACHE --a forward over its final tokens--> IN_CACHE
                                                        ^-------------------preempt-----------------'
"""

import enum
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any

from diffulex import Prediction, Sequence, Strategy, Wants

_PLAIN = Wants()


class BlockStatus(enum.Enum):
    """Where a block is in its life."""

    ACTIVE = enum.auto()
    """It is being denoised."""
    TO_CACHE = enum.auto()
    """Its tokens are final, and the next forward stores their K/V."""
    IN_CACHE = enum.auto()
    """Its K/V are stored."""


@dataclass
class Block:
    """A run of positions that are denoised together."""

    start: int
    """Its first position, which may lie in the prompt."""
    end: int
    """The position after its last, which may lie past the request's limit."""
    status: BlockStatus = BlockStatus.ACTIVE
    """The template moves it on."""
    steps: int = 0
    """Forwards that have denoised it."""
    in_window: bool = True
    """It takes a slot from when it opens until it is first stored. A block that preemption demotes takes none."""
    notes: dict[str, Any] = field(default_factory=dict)
    """Whatever the strategy must remember while the block is active."""


@dataclass
class Blocks:
    """The state of a request under any `Blockwise` strategy."""

    blocks: list[Block]
    """The prompt as one block, then those opened so far."""
    cached: int = 0
    """How many of them are IN_CACHE."""

    @property
    def uncached(self) -> list[Block]:
        """The blocks that are not IN_CACHE, from the left."""
        return self.blocks[self.cached :]

    @property
    def active(self) -> list[Block]:
        """The blocks that are being denoised, from the left."""
        return [block for block in self.uncached if block.status is BlockStatus.ACTIVE]

    def mark_stored(self) -> None:
        """A forward has run over the uncached blocks."""
        for block in self.uncached:
            if block.status is BlockStatus.TO_CACHE:
                block.status, block.in_window = BlockStatus.IN_CACHE, False
                self.cached += 1


@dataclass(frozen=True, kw_only=True)
class Blockwise(Strategy[Blocks]):
    """Opens blocks from the left and has `denoise` fill them. A subclass says what each forward computes."""

    @abstractmethod
    def denoise(self, seq: Sequence, block: Block, prediction: Prediction) -> None:
        """Write this step's tokens in one active block."""

    @abstractmethod
    def block_end(self, seq: Sequence, start: int) -> int:
        """Where the block that starts here ends."""

    def origin(self, seq: Sequence) -> int:
        """Where the first generated block starts."""
        return seq.prompt_len

    def to_predict(self, seq: Sequence, block: Block) -> list[int]:
        """The positions of an active block that need a prediction. By default its masks."""
        return seq.masked(block.start, block.end)

    def wants(self, seq: Sequence) -> Wants:
        """What predictions must hold besides a token and a confidence."""
        return _PLAIN

    def is_finished(self, seq: Sequence, block: Block) -> bool:
        """Whether the block's tokens are final. By default they are once it has no mask."""
        return seq.is_filled(block.start, block.end)

    def may_open(self, seq: Sequence, state: Blocks) -> bool:
        """Whether another block joins those that are active. With none active, the next one always opens."""
        return False

    def start(self, seq: Sequence) -> Blocks:
        state = Blocks([Block(0, self.origin(seq), BlockStatus.TO_CACHE, in_window=False)])
        self.open_block(seq, state)
        return state

    def apply(self, seq: Sequence, state: Blocks, prediction: Prediction) -> None:
        state.mark_stored()
        active = state.active
        # From the right, so that each block is judged on its predecessor as it was before this step.
        for block in reversed(active):
            if not self.is_finished(seq, block):
                self.denoise(seq, block, prediction)
                block.steps += 1
        for block in active:
            if not self.is_finished(seq, block):
                break
            block.status, block.notes = BlockStatus.TO_CACHE, {}
        self.open_block(seq, state)

    def preempt(self, seq: Sequence, state: Blocks) -> None:
        for block in state.blocks[: state.cached]:
            block.status = BlockStatus.TO_CACHE
        state.cached = 0

    def open_block(self, seq: Sequence, state: Blocks) -> None:
        """Open at most one block. Only `start` and `apply` do this, so a rebuild opens none."""
        last = state.blocks[-1]
        start = next(iter(seq.writable(last.end, seq.limit)), seq.limit) if seq.holes else last.end
        if start >= seq.limit:
            return
        if not self.may_open(seq, state):
            if last.status is BlockStatus.ACTIVE:
                return
            # The next step would only store. Fold it into the one after, which finds the window empty.
            for block in state.uncached:
                block.in_window = False
        state.blocks.append(Block(start, self.block_end(seq, start)))
        seq.grow(state.blocks[-1].end)
