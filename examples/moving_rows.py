from dataclasses import dataclass, replace

from torch.nn import functional as F

from diffulex import FreshRows, option
from diffulex.strategies.block import BlockDiffusion


def movement(new, stored):
    return -F.cosine_similarity(new, stored, dim=-1)


@dataclass(frozen=True, kw_only=True)
class MovingRows(BlockDiffusion):
    """Within a block, each layer recomputes only the rows whose values have moved most."""

    planes = ("deltas",)
    swaps = True

    share: float = option(0.5, "The share of a block that each layer recomputes.", low=0, high=1)

    def is_exact(self, seq, state):
        """While the forward stores earlier blocks, or a shifted model runs the row before the block again."""
        reads_back = seq.model.alignment == "shift" and seq.first_masked == state.blocks[-1].start
        return len(state.uncached) > 1 or reads_back

    def plan(self, seq, state):
        plan, block = super().plan(seq, state), state.blocks[-1]
        rows = range(block.start, block.end)
        if self.is_exact(seq, state):
            return plan
        if not block.notes.get("has_deltas"):
            return replace(plan, layers=FreshRows(always=rows))
        count = round(self.share * len(rows))
        return replace(plan, layers=FreshRows(always=range(0), among=rows, count=count, function=movement))

    def apply(self, seq, state, prediction):
        state.blocks[-1].notes["has_deltas"] = not self.is_exact(seq, state)
        super().apply(seq, state, prediction)

    def preempt(self, seq, state):  # the model has changed, so the deltas are gone
        state.blocks[-1].notes["has_deltas"] = False
        super().preempt(seq, state)
