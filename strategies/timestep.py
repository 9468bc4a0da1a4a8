"""Dream's own sampler (arXiv:2508.15487): the whole canvas at once, on a linear noise schedule."""

from dataclasses import dataclass

from diffulex import Prediction, Sequence, Wants, option
from diffulex.samplers import Score, best, schedule, wants_for

from .templates import Block, Canvas


@dataclass(frozen=True, kw_only=True)
class Timestep(Canvas):
    """The whole canvas is one block, and a schedule says how many of its masks each step fills."""

    steps: int | None = option(None, "Steps for the whole canvas. By default one for each token.", low=1, high=16384)
    score: Score = option("confidence", "What ranks the positions that a step must write.")

    def wants(self, seq: Sequence) -> Wants:
        return wants_for(self.score, distribution="filtered", top_p_first=True, filter_greedy=True)

    def denoise(self, seq: Sequence, block: Block, prediction: Prediction) -> None:
        size = len(seq.writable(block.start, block.end))
        count = [count for count in schedule(size, self.steps or size) if count][block.steps]  # no step writes nothing
        seq.accept(prediction, best(prediction, seq.masked(block.start, block.end), count, self.score), forced=True)
