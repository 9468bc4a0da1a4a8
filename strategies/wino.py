"""WINO (arXiv:2507.18578): draft tokens boldly, and take back those that the rest of the text doesn't bear out."""

import math
from dataclasses import dataclass

from diffulex import Forward, Need, Prediction, Sequence, Wants, option
from diffulex.samplers import above, best

from .templates import Block, Blocks, Canvas


@dataclass(frozen=True, kw_only=True)
class WINO(Canvas):
    """After the canvas comes a shadow of the block: masks at its position ids, each blind to its own token."""

    block_size: int = option(128, "Positions in a block.", low=1, high=1024)
    accept_threshold: float = option(0.6, "Draft the tokens whose confidence passes this.", low=0, high=1)
    revoke_threshold: float = option(0.9, "Erase the tokens whose shadow gives them less than this.", low=0, high=1)

    def block_end(self, seq: Sequence, start: int) -> int:
        return min(start + self.block_size, seq.limit)

    def extent(self, seq: Sequence) -> int:
        return seq.limit + self.block_end(seq, seq.prompt_len) - seq.prompt_len

    def settled(self, seq: Sequence, state: Blocks) -> int:
        """Even an EOS can be erased, so nothing streams or stops before its block ends."""
        return state.active[0].start if state.active else seq.limit

    def shadows(self, seq: Sequence, block: Block) -> dict[int, int]:
        """For each token written in the block, the position of the row that checks it."""
        written = (at for at in seq.writable(block.start, block.end) if seq.is_filled(at, at + 1))
        return {position: seq.limit + position - block.start for position in written}

    def plan(self, seq: Sequence, state: Blocks) -> Forward:
        block = state.blocks[-1]
        masked, shadows = seq.masked(block.start, block.end), self.shadows(seq, block)
        if not shadows:
            return Forward(0, seq.limit, seq.limit, masked, wants=Wants(distribution="untempered"))
        shadowed = range(block.start, block.end)
        end = seq.limit + len(shadowed)
        return Forward(
            0,
            end,
            see=[seq.limit] * seq.limit + [end] * len(shadowed),
            predict=[*masked, *shadows.values()],
            tokens=seq.tokens + [seq.mask_id or 0] * len(shadowed),
            wants=Wants(distribution="untempered", logprob_of=[seq.tokens[at] for at in [*masked, *shadows]]),
            position_ids=[*range(seq.limit), *shadowed],
            hide=dict(enumerate(shadowed, seq.limit)),
        )

    def denoise(self, seq: Sequence, block: Block, prediction: Prediction) -> None:
        masked, shadows = seq.masked(block.start, block.end), self.shadows(seq, block)
        most = min(max(int(0.7 * len(masked)), 5), 20)
        drafted = seq.accept(prediction, best(prediction, above(prediction, masked, self.accept_threshold), most))
        drafted += seq.accept(prediction, best(prediction, masked), forced=True)
        if drafted > 1 and shadows:
            support = {position: math.exp(prediction.logprob[shadow]) for position, shadow in shadows.items()}
            failing = sorted((at for at in support if support[at] < self.revoke_threshold), key=support.__getitem__)
            # Fewer than the step before wrote, so that the block ends.
            for position in failing[: block.notes["drafted"] - 1]:
                seq.erase(position)
        block.notes["drafted"] = drafted

    def needs(self) -> set[Need]:
        return {"mask", "positions"}
