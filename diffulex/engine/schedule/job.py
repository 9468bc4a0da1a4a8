"""A request on its way into an engine, and who is to blame when it fails."""

import logging
import traceback
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diffulex.contract.errors import StrategyError
from diffulex.contract.layers import Plane
from diffulex.contract.outputs import Output
from diffulex.contract.sequence import Sample, Sequence
from diffulex.contract.strategy import Strategy
from diffulex.engine.schedule.collecting import Collector
from diffulex.engine.schedule.constraint import Constraint
from diffulex.engine.schedule.controls import Controls

logger = logging.getLogger("diffulex")


@dataclass
class Job:
    """A request that is known to fit. Its generator is seeded, so a copy gives the same tokens anywhere."""

    id: int
    seq: Sequence
    strategy: Strategy[Any]
    strategy_name: str
    """Of the user's class, even where something has wrapped it."""
    group: Hashable
    """Requests that have the same share one turn."""
    watched: bool = True
    """Its caller reads the output before it ends."""
    extent: int = 0
    """No forward ends past this position."""
    branch_rows: int = 0
    """No plan's branches have more rows."""
    plane_pages: dict[Plane, int] = field(default_factory=dict)
    layers: int = 1
    """The model's, by which a row that skips some is counted."""
    speculative_steps: int = 0
    collector: Collector | None = None
    """If the request asks for activations."""
    controls: Controls | None = None
    constraint: Constraint | None = None
    error: str | None = None
    """Why the request fails at once, if its strategy couldn't give an extent."""

    def new_output(self) -> Output:
        seq, holes = self.seq, len(self.seq.holes)
        given = seq.limit - holes if holes else seq.prompt_len
        samples: list[Sample] | None = None if seq.samples is None else []
        output = Output(self.id, given, max_tokens=holes or seq.params.max_tokens, trace=seq.trace, samples=samples)
        output.gapped_prompt = seq.draft(0) if holes else None
        output.counters, output.divergences = seq.counters, [] if seq.params.compare_exact else None
        return output

    def blame(self, error: Exception) -> str:
        """The request's error, for an exception from its strategy."""
        logger.debug("The strategy's traceback:", exc_info=error)
        cause = str(error) if isinstance(error, StrategyError) else f"{type(error).__name__}: {error}"
        if isinstance(error, KeyError) and str(error).isdecimal():
            cause += ". A prediction holds only the predicted positions, and only the parts that `wants` asks for."
        return f"The strategy {self.strategy_name} is at fault{_place_of(error)}. {cause}"


def _place_of(error: Exception) -> str:
    """The last line of the user's own package. Its folder is left out, since a server's clients read this."""
    own, place = None, ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if own is None and package != "diffulex":
            own = package
        if package == own:
            place = f", in {Path(frame.f_code.co_filename).name}, line {line}"
    return place
