"""Full attention over a canvas that holds every mask from the start."""

from dataclasses import dataclass

from diffulex import Forward, Need, Sequence

from .blocks import Blocks, Blockwise


@dataclass(frozen=True, kw_only=True)
class Canvas(Blockwise):
    """Every position sees all others, so no K/V is ever final, and `max_tokens` affects every token.

    Blocks only limit where a step may write. By default the whole canvas is one. In a prompt with holes, each
    block starts at the next hole.
    """

    fills_holes = True
    whole_blocks = False

    def block_end(self, seq: Sequence, start: int) -> int:
        return seq.limit

    def start(self, seq: Sequence) -> Blocks:
        seq.grow(seq.limit)
        return super().start(seq)

    def plan(self, seq: Sequence, state: Blocks) -> Forward:
        return Forward(0, seq.limit, seq.limit, self.to_predict(seq, state.blocks[-1]), wants=self.wants(seq))

    def needs(self) -> set[Need]:
        return {"full"}
