"""DMax (arXiv:2604.08302): fill boldly, feed each token back blended with the mask, and revise on every step."""

import dataclasses
import itertools
from dataclasses import dataclass

from diffulex import Embeds, Forward, Need, Prediction, Sequence, Wants, option
from diffulex.samplers import above

from .templates import Block, Blocks, Editing

_CONVERGED = 0.9


@dataclass(frozen=True, kw_only=True)
class DMax(Editing):
    """Tokens already written go back in as soft inputs, and may change until the block ends."""

    rewrites_all = True

    accept_threshold: float = option(0.5, "Write the tokens whose confidence passes this.", low=0, high=1)
    token_merge_top_k: int = option(1, "Tokens in each blend.", low=1, high=64)

    def wants(self, seq: Sequence) -> Wants:
        return Wants(distribution="untempered", top_k=self.token_merge_top_k)

    def revise(self, seq: Sequence, block: Block, prediction: Prediction) -> bool:
        masked = seq.masked(block.start, block.end)
        filled = sorted(prediction.token.keys() - masked)
        confident = set(above(prediction, masked, self.accept_threshold, inclusive=True))
        run = list(itertools.takewhile(confident.__contains__, masked))
        changed = seq.accept(prediction, filled + run) + seq.accept(prediction, masked[:1], forced=True)
        # The blends can't be rebuilt from the tokens, so they are part of the state.
        block.notes["blends"] = {
            position: prediction.top_k[position][: self.token_merge_top_k] for position in filled + (run or masked[:1])
        }
        converged = all(top[0][1] >= _CONVERGED for top in prediction.top_k.values())
        return converged or not changed or block.steps + 1 >= self.block_size

    def plan(self, seq: Sequence, state: Blocks) -> Forward:
        forward, blends = super().plan(seq, state), state.blocks[-1].notes.get("blends")
        if not blends:
            return forward
        assert seq.mask_id is not None
        # The probability that the top k leave over goes to the mask.
        parts = [[*top, (seq.mask_id, max(0.0, 1 - sum(p for _, p in top)))] for top in blends.values()]
        return dataclasses.replace(forward, embeds=Embeds(list(blends), parts))

    def needs(self) -> set[Need]:
        return {"mask", "soft"}
