"""One request inside the engine: its course, its pages, and its ending."""

import logging
from array import array
from collections.abc import Iterator

from diffulex.contract.errors import StrategyError
from diffulex.contract.layers import FreshRows
from diffulex.contract.outputs import Divergence, FinishReason
from diffulex.contract.strategy import Prediction
from diffulex.engine.schedule import speculation
from diffulex.engine.schedule.course import Course, NotFiniteError, Step
from diffulex.engine.schedule.job import Job
from diffulex.engine.schedule.pages import PrefixKeys
from diffulex.engine.schedule.span import Span
from diffulex.engine.work import AdapterSlots
from diffulex.text.stopping import Decode, Stopper

logger = logging.getLogger("diffulex")


class Request:
    """Whatever the strategy raises fails this request alone."""

    def __init__(self, job: Job, decode: Decode, page_size: int, shift: int, slots: AdapterSlots) -> None:
        self.course = Course(job, shift, slots)
        self.output = job.new_output()
        self.group = job.group
        self.pages = array("q")
        self.lent = array("q")
        """The pages of its branches and guesses, which it holds for one launch."""
        self.planes = {name: array("q") for name in job.plane_pages}
        self.plane_pages = job.plane_pages
        """How many pages each plane has while the request runs."""
        self.prefix = PrefixKeys(page_size)
        self.published = 0
        """The pages below have been offered to the prefix cache."""
        self.rebuilt_at = -1
        """Its steps when a change to the model last cost it its K/V."""
        self.speculative_steps = job.speculative_steps
        self.collector = job.collector
        self._watched, self._blame, self._layers = job.watched, job.blame, job.layers
        self._stopper = Stopper(job.seq, self.output, decode, job.watched)
        self._last: Prediction | None = None
        self._idle_forwards = self._most_filled = 0
        if job.error is not None:
            self.fail(job.error)
            return
        try:
            self.course.start()
        except Exception as error:
            self.fail(self._blame(error))

    def plan(self) -> Step | None:
        """All that is left of the forward that the request is at, or None if it has ended."""
        try:
            return None if self.output.finish_reason else self.course.plan()
        except Exception as error:
            self.fail(self._blame(error))
            return None

    def guesses(self, step: Step) -> Iterator[Step]:
        return speculation.guesses(step, self._last) if step.is_last and self._last else iter(())

    def advance(self, step: Step) -> list[Span]:
        """The step has run. Gives the spans whose private K/V are to become the request's, in order."""
        output, course, own, guesses = self.output, self.course, step.spans[0], step.guesses
        if not output.positions_computed:
            output.cached_tokens = own.stored[0] if own.stored else own.forward.end
        output.positions_computed += step.size
        if step.exact or step.forward.layers:
            output.positions_computed -= self._uncounted(step)
        output.new_tokens = 0
        if step.seen and self.collector and (excess := self.collector.take(own, step.seen, step.is_last)):
            self.fail(excess)
            return []
        if not step.is_last:
            course.has_kv(own.rows[-1] + 1)
            return []
        divergence, kept = step.divergence, self._take(step)
        if guesses:
            output.positions_computed += sum(guess.size for guess in guesses)
            while guesses and self.plan() and (guess := speculation.matching(course, [own, *kept], guesses)):
                guesses = tuple(each for each in guesses if each is not guess)
                kept += [guess.spans[0], *self._take(guess)]
        if course.steps > output.steps:
            output.steps = course.steps
            output.nfe += 1
            if output.divergences is not None:
                output.divergences.append(Divergence(course.steps, *divergence))
        if self._watched and not output.finish_reason:
            self._update_draft()
        return kept

    def replay(self) -> None:
        """The scheduler has taken the pages back and the K/V are lost, so have the strategy plan them again."""
        self.prefix.clear()
        try:
            if self.collector is not None:
                self.collector.preempt(self.course.next_start())
            self.course.replay()
        except Exception as error:
            self.fail(self._blame(error))

    def finish(self, reason: FinishReason) -> None:
        reason, constraint = self._stopper.close(reason), self.course.constraint
        is_whole = reason == "length" and constraint is not None and constraint.is_closed
        self.output.finish_reason = "stop" if is_whole else reason
        self._update_draft()
        self._update_samples(len(self.output.completion_ids))
        if self.collector is not None:
            self.output.activations = self.collector.steps

    def fail(self, message: str) -> None:
        logger.warning("Request %d failed. %s", self.output.req_id, message)
        self.output.error = message
        self.finish("error")

    def _uncounted(self, step: Step) -> int:
        """Of the step's rows: the exact forward's, which only measure, and the share that layers skipped."""
        stage, skipped = step.forward.layers, 0
        if isinstance(stage, FreshRows):
            skipped = round((len(step.spans[0].rows) - len(stage.always) - stage.count) * (1 - 1 / self._layers))
        return skipped + (len(step.exact.rows) if step.exact else 0)

    def _take(self, step: Step) -> list[Span]:
        """Apply the step's prediction. Gives the branch that the strategy kept, if any."""
        course, seq, prediction, step.outcome = self.course, self.course.seq, step.outcome, None
        if type(prediction) is not Prediction:
            assert isinstance(prediction, Exception)
            if isinstance(prediction, NotFiniteError):
                course.steps += 1
                self.fail(f"The model gave logits that are NaN or infinite, in forward {course.steps}.")
            else:
                self.fail(self._blame(prediction))
            return []
        before = seq.num_filled
        try:
            settled, kept = course.apply(prediction)
            # Filling counts only beyond the most that was ever filled, so that writing and erasing must end.
            if (filled := seq.num_filled - seq.num_erased) > self._most_filled:
                self._idle_forwards, self._most_filled = 0, filled
            else:
                self._idle_forwards = 0 if settled > seq.settled else self._idle_forwards + 1
                if self._idle_forwards > course.strategy.patience:
                    raise StrategyError(f"It made no progress in {course.strategy.patience} forwards.")
        except Exception as error:
            self.fail(self._blame(error))
            return []
        if self.speculative_steps and prediction.token:
            self._last = prediction
        self.output.new_tokens += seq.num_filled - before
        if settled > seq.settled or seq.result is not None or course.steps == seq.params.max_nfe:
            self._settle(settled)
        return [] if kept is None else [step.spans[kept + 1]]

    def _settle(self, settled: int) -> None:
        seq, reason = self.course.seq, None
        if settled > seq.settled:
            reason = self._stopper.feed(seq.answer(seq.settled, settled))
            seq.settled = settled
            if seq.samples is not None:
                self._update_samples(len(self.output.token_ids))
        if reason is None and seq.result is not None:
            self.output.result, reason = seq.result, "eos"
        if reason is None and self.course.steps == seq.params.max_nfe:
            reason = "max_nfe"
        if reason is not None:
            self.finish(reason)

    def _update_samples(self, count: int) -> None:
        seq, output = self.course.seq, self.output
        if seq.samples is None or output.samples is None:
            return
        positions = seq.writable(0, len(seq.tokens))
        output.samples += [seq.samples[position] for position in positions[len(output.samples) : count]]
        if output.is_finished:
            output.tail = [seq.samples.get(position) for position in positions[count:]]

    def _update_draft(self) -> None:
        self.output.draft_ids = self.course.seq.draft_answer(len(self.output.token_ids))
