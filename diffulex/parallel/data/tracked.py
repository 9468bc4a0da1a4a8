"""The driver's record of one request, which outlasts any replica that runs it."""

import pickle

from diffulex.contract.errors import UsageError
from diffulex.contract.outputs import Output
from diffulex.contract.sequence import Write
from diffulex.engine.schedule.job import Job
from diffulex.parallel.data.messages import Progress, pack_job

_DIVERGED = "Its replica died, and on another one it did not repeat the text already given. Rounding can do that."


class Tracked:
    def __init__(self, job: Job, page_size: int) -> None:
        try:
            self.command = pack_job(job)
        except Exception as error:
            raise UsageError(
                f"The strategy {type(job.strategy).__name__} can't be sent to a replica: {error}"
            ) from error
        self.output = job.new_output()
        self.group = job.group
        self.prompt_pages = job.seq.prompt_len // page_size + 1
        self.has_started = False
        """On its present replica, whose reports then count its pages."""
        self.deaths = 0
        """Of replicas that held it."""
        self._watched = job.watched
        self._trace: list[Write] = []

    def update(self, update: Progress) -> bool:
        """Bring the live output up to date. False if this is a rerun that has yet to catch up."""
        new, old = update.output, self.output
        if isinstance(new, str):
            self._fail(new)
            return True
        if new.trace is not None:
            if update.trace_from == 0:
                self._trace = []
            self._trace += new.trace
            new.trace = self._trace
        if self.deaths and not new.is_finished and (new.steps <= old.steps or len(new.token_ids) < len(old.token_ids)):
            return False
        if self.deaths and self._watched and not _extends(new, old):
            self._fail(new.error or _DIVERGED)
            return True
        if new.result is not None:
            new.result = pickle.loads(new.result)
        vars(old).update(vars(new), new_tokens=old.new_tokens + new.new_tokens)
        return True

    def _fail(self, cause: str) -> None:
        self.output.finish_reason, self.output.error = "error", cause


def _extends(new: Output, old: Output) -> bool:
    return new.token_ids[: len(old.token_ids)] == old.token_ids and new.text.startswith(old.text)
