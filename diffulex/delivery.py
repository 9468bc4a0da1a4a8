"""Gets each request's news to whoever waits for it, whichever thread's step it came from."""

from typing import NamedTuple

from diffulex.contract.outputs import Output
from diffulex.engine.schedule.job import Job


class _Open(NamedTuple):
    output: Output
    adapter: str | None
    is_watched: bool
    ended: list[Output] | None
    """Where a call of `generate` looks for its endings."""


class Delivery:
    def __init__(self) -> None:
        self.open: dict[int, _Open] = {}
        self._unreported: dict[int, Output] = {}

    def expect(self, job: Job, output: Output, ended: list[Output] | None = None) -> Output:
        self.open[job.id] = _Open(output, job.seq.params.adapter, job.watched, ended)
        return output

    def report(self, outputs: list[Output]) -> None:
        """These requests have advanced or ended."""
        for output in outputs:
            request = self.open.pop(output.req_id) if output.finish_reason else self.open[output.req_id]
            if request.ended is not None:
                request.ended.extend([output] if output.finish_reason else ())
            elif output.finish_reason or request.is_watched:
                self._unreported[output.req_id] = output

    def collect(self) -> list[Output]:
        """What `step` has yet to give."""
        outputs, self._unreported = list(self._unreported.values()), {}
        return outputs

    def is_done(self) -> bool:
        return not self.open and all(output.finish_reason == "aborted" for output in self._unreported.values())
