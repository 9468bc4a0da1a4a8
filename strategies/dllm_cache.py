"""dLLM-Cache (arXiv:2506.06295): each layer recomputes the rows whose values have moved most."""

import dataclasses
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from diffulex import Forward, FreshRows, Prediction, Sequence, Wants, option
from diffulex.samplers import Score, best, quota, schedule

from .templates import Block, Blocks, Layerwise


def movement(new: Tensor, stored: Tensor) -> Tensor:
    return -F.cosine_similarity(new, stored, dim=-1)


@dataclass(frozen=True, kw_only=True)
class DLLMCache(Layerwise):
    """It writes as `semi_ar` does, or on a shifted model as `timestep` does. Steps that write nothing count too."""

    planes = ("deltas",)

    block_size: int = option(8, "Positions in a block. A shifted model has no blocks.", low=1)
    steps_per_block: int | None = option(None, "Steps for a block. By default its size.", low=1, high=1024)
    steps: int | None = option(
        None, "On a shifted model, steps for the whole canvas. By default one for each token.", low=1, high=16384
    )
    score: Score = option("confidence", "What ranks the positions that a step must write.")
    prompt_refresh_every: int = option(50, "Every layer recomputes the prompt once in so many steps.", low=1)
    refresh_every: int = option(7, "Every layer recomputes the answer once in so many steps.", low=1)
    refresh_ratio: float = option(0.25, "The share of the answer that a layer recomputes in between.", low=0, high=1)

    def block_end(self, seq: Sequence, start: int) -> int:
        return seq.limit if seq.model.alignment == "shift" else super().block_end(seq, start)

    def steps_of(self, seq: Sequence, block: Block) -> int:
        """How many steps the block takes."""
        return (self.steps if seq.model.alignment == "shift" else self.steps_per_block) or block.end - block.start

    def plan(self, seq: Sequence, state: Blocks) -> Forward:
        step, prompt, end = sum(block.steps for block in state.blocks), seq.prompt_len, seq.limit
        # Layer 0 gives the prompt the same K/V every time, so until it is due it can stay out of the forward.
        start = 0 if step % self.prompt_refresh_every == 0 or not state.cached else prompt
        if step % self.refresh_every == 0 or not state.cached:
            rows = FreshRows(always=range(start, end))
        else:
            among, count = (
                range(prompt, end if self.refresh_ratio else prompt),
                int((end - prompt) * self.refresh_ratio),
            )
            rows = FreshRows(always=range(start, prompt), among=among, count=count, function=movement)
        return dataclasses.replace(super().plan(seq, state), start=start, layers=rows)

    def to_predict(self, seq: Sequence, block: Block) -> list[int]:
        return seq.masked(block.start, block.end) or [block.start]  # or a step that writes nothing wouldn't be one

    def wants(self, seq: Sequence) -> Wants:
        return self.wants_as_published(seq, self.score)

    def denoise(self, seq: Sequence, block: Block, prediction: Prediction) -> None:
        size, steps = block.end - block.start, self.steps_of(seq, block)
        is_shifted = seq.model.alignment == "shift"
        count = schedule(size, steps)[block.steps] if is_shifted else quota(size, steps, block.steps)
        seq.accept(prediction, best(prediction, seq.masked(block.start, block.end), count, self.score), forced=True)

    def is_finished(self, seq: Sequence, block: Block) -> bool:
        return block.steps == self.steps_of(seq, block)
