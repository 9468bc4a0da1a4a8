"""Discrete Diffusion Forcing (arXiv:2508.09192): a window of blocks, for LLaDA and Dream with a D2F adapter."""

from dataclasses import dataclass

from diffulex import Sequence, Wants, option
from diffulex.samplers import Score, wants_for

from .templates import Window


@dataclass(frozen=True, kw_only=True)
class D2F(Window):
    """The prompt is one block that sees all of itself, and the grid starts where it ends."""

    whole_blocks = False

    score: Score = option("confidence", "What ranks the positions that a step must write.")

    def origin(self, seq: Sequence) -> int:
        return seq.prompt_len

    def prompt_see(self, end: int) -> list[int]:
        return [end] * end

    def forced_by(self) -> Score:
        return self.score

    def wants(self, seq: Sequence) -> Wants:
        return wants_for(self.score, distribution="filtered", top_p_first=True, filter_greedy=True)
