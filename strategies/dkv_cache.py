"""dKV-Cache (github.com/horseee/dKV-Cache): `semi_ar`, with a token's K/V frozen a step after it is written."""

from dataclasses import dataclass

from diffulex import Need, Prediction, Sequence, Wants, option
from diffulex.samplers import best, quota

from .templates import Block, Canvas, StaleCache


@dataclass(frozen=True, kw_only=True)
class DKVCache(StaleCache, Canvas):
    """Between refreshes, a step computes only the positions that were masks in the input of the step before."""

    block_size: int = option(32, "Positions in a block.", low=1)
    steps_per_block: int | None = option(None, "Most steps for a block. By default its size.", low=1)
    refresh_every: int = option(8, "Compute the whole canvas at every such step of a block.", low=1)

    def block_end(self, seq: Sequence, start: int) -> int:
        return min(start + self.block_size, seq.limit)

    def partial(self, seq: Sequence, block: Block) -> list[int] | None:
        if block.steps < 2 or block.steps % self.refresh_every == 0:
            return None
        were_masks = block.notes["written"] + seq.masked(block.start, seq.limit)
        # A shifted model reads each position from the row before it.
        return sorted({max(0, position - (seq.model.alignment == "shift")) for position in were_masks})

    def wants(self, seq: Sequence) -> Wants:
        return Wants(distribution="untempered")

    def denoise(self, seq: Sequence, block: Block, prediction: Prediction) -> None:
        count = quota(len(seq.writable(block.start, block.end)), self.steps_per_block or self.block_size, block.steps)
        block.notes["written"] = best(prediction, seq.masked(block.start, block.end), count)
        seq.accept(prediction, block.notes["written"], forced=True)

    def needs(self) -> set[Need]:
        return {"full" if self.refresh_every == 1 else "stale"}
