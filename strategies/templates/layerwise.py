"""A canvas in blocks, for methods that keep something on the device from one step to the next."""

from dataclasses import dataclass
from typing import Any

from diffulex import Need, Sequence, Wants, option
from diffulex.samplers import Score, wants_for

from .blocks import Blocks
from .canvas import Canvas


@dataclass(frozen=True, kw_only=True)
class Layerwise(Canvas):
    """Blocks are counted from the prompt's end. Preemption swaps the K/V and the planes out, so nothing is replayed.

    `state.cached` is 0 whenever the request has neither: at its start, and after a change to the model.
    """

    swaps = True
    fills_holes = False

    block_size: int = option(32, "Positions in a block.", low=1)

    def block_end(self, seq: Sequence, start: int) -> int:
        return min(start + self.block_size, seq.limit)

    def notes(self, state: Blocks) -> dict[str, Any]:
        """Whatever the strategy must remember for longer than a block."""
        return state.blocks[0].notes

    def wants_as_published(self, seq: Sequence, score: Score = "confidence", **others: Any) -> Wants:
        """Probabilities as the model's authors read them: Dream's after top-p and top-k, and LLaDA's untempered."""
        if seq.model.alignment == "shift":
            return wants_for(score, distribution="filtered", top_p_first=True, filter_greedy=True, **others)
        return wants_for(score, distribution="untempered", **others)

    def needs(self) -> set[Need]:
        return {"stale"}
