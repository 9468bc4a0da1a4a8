"""One request inside the engine: its decoding, its pages, and its ending."""

import logging
import math
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from diffulex.contract.errors import StrategyError
from diffulex.contract.outputs import FinishReason
from diffulex.contract.strategy import Forward, Prediction
from diffulex.engine.schedule import speculation
from diffulex.engine.schedule.decoding import Decoding, Step
from diffulex.engine.schedule.intake import Job
from diffulex.engine.schedule.pages import PrefixKeys
from diffulex.engine.schedule.span import AdapterSlots, Span
from diffulex.text.stopping import Decode, Stopper

logger = logging.getLogger("diffulex")


class Piece(NamedTuple):
    """A request's share of one model call."""

    request: "Request"
    step: Step
    is_last: bool
    """It is all that is left of the plan, and not only the first part of a long span."""
    guesses: list[Step]


class Request:
    """Whatever the strategy raises fails this request alone."""

    def __init__(self, job: Job, decode: Decode, page_size: int, shift: int, slots: AdapterSlots) -> None:
        self.decoding = Decoding(job, shift, slots)
        self.output = job.new_output()
        self.group = job.group
        self.pages = array("q")
        self.lent = array("q")
        """The pages of its branches and guesses, which it holds for one model call."""
        self.prefix = PrefixKeys(page_size)
        self.published = 0
        """The pages below have been offered to the prefix cache."""
        self.speculative_steps = job.speculative_steps
        self.collector = job.collector
        self._watched, self._blame = job.watched, job.blame
        self._stopper = Stopper(job.seq, self.output, decode, job.watched)
        self._last: Prediction | None = None
        self._idle_forwards = self._most_filled = 0
        if job.error is not None:
            self.fail(job.error)
            return
        try:
            self.decoding.state = job.strategy.start(job.seq)
        except Exception as error:
            self.fail(self._blame(error))

    def plan(self) -> Forward | None:
        """The forward that the request is at, or None if it has ended."""
        try:
            return None if self.output.is_finished else self.decoding.plan()
        except Exception as error:
            self.fail(self._blame(error))
            return None

    def piece(self, budget: int) -> Piece:
        """The longest next piece within the budget, or else the shortest one that there is."""
        whole = self.decoding.step()
        part = self.decoding.first_part(budget) if whole.size > budget else None
        return Piece(self, part or whole, part is None, [])

    def guesses(self, piece: Piece) -> Iterator[Step]:
        return speculation.guesses(piece.step, self._last) if piece.is_last and self._last else iter(())

    def advance(self, piece: Piece) -> list[Span]:
        """The piece has run. Gives the spans whose private K/V are to become the request's, in order."""
        output, steps, own = self.output, self.decoding.steps, piece.step.spans[0]
        if not output.positions_computed:
            output.cached_tokens = own.stored[0] if own.stored else own.forward.end
        output.positions_computed += piece.step.size
        for guess in piece.guesses:
            output.positions_computed += guess.size
        output.new_tokens = 0
        collector, seen = self.collector, piece.step.seen
        if collector and seen and (excess := collector.take(own, seen, piece.is_last)):
            self.fail(excess)
            return []
        if not piece.is_last:
            self.decoding.ran(own.rows[-1] + 1)
            return []
        path, unused = self._take(piece.step), piece.guesses
        while unused and self.plan() and (step := speculation.matching(self.decoding, path, unused)) is not None:
            unused = [guess for guess in unused if guess is not step]
            path += self._take(step)
        output.steps = self.decoding.steps
        output.nfe += output.steps > steps
        if self._watched and not output.is_finished:
            self._update_draft()
        return path[1:]

    def preempt(self) -> None:
        """Forget the K/V. The scheduler has taken the pages back."""
        self.prefix.clear()
        self.output.preemptions += 1
        if self.collector is not None:
            self.collector.preempt()
        try:
            self.decoding.preempt()
        except Exception as error:
            self.fail(self._blame(error))

    def finish(self, reason: FinishReason) -> None:
        self.output.finish_reason = self._stopper.close(reason)
        self._update_draft()
        self._update_samples(len(self.output.completion_ids))
        if self.collector is not None:
            self.output.activations = self.collector.steps

    def fail(self, message: str) -> None:
        logger.warning("Request %d failed. %s", self.output.req_id, message)
        self.output.error = message
        self.finish("error")

    def _take(self, step: Step) -> list[Span]:
        """Apply the step's prediction. Gives its own span, and the branch that the strategy kept."""
        decoding, prediction = self.decoding, step.prediction
        if not isinstance(prediction, Prediction):
            assert prediction is not None
            self.fail(self._blame(prediction))
            return step.spans[:1]
        total = sum(prediction.confidence.values())
        for branch in prediction.branches:
            total += sum(branch.confidence.values())
        if math.isnan(total):
            decoding.steps += 1
            self.fail(f"The model gave logits that are NaN or infinite, in forward {decoding.steps}.")
            return step.spans[:1]
        filled = decoding.seq.num_filled
        try:
            settled, kept = decoding.apply(prediction)
            self._check_progress(settled)
        except Exception as error:
            self.fail(self._blame(error))
            return step.spans[:1]
        if self.speculative_steps and prediction.token:
            self._last = prediction
        self.output.new_tokens += decoding.seq.num_filled - filled
        self._settle(settled)
        return step.spans[:1] if kept is None else [step.spans[0], step.spans[kept + 1]]

    def _check_progress(self, settled: int) -> None:
        """Filling counts only beyond the most that was ever filled, so that writing and erasing must end."""
        seq, patience = self.decoding.seq, self.decoding.strategy.patience
        filled = seq.num_filled - seq.num_erased
        if filled > self._most_filled:
            self._idle_forwards, self._most_filled = 0, filled
        else:
            self._idle_forwards = 0 if settled > seq.settled else self._idle_forwards + 1
        if self._idle_forwards > patience:
            raise StrategyError(f"It made no progress in {patience} forwards.")

    def _settle(self, settled: int) -> None:
        seq, reason = self.decoding.seq, None
        if settled > seq.settled:
            reason = self._stopper.feed(seq.answer(seq.settled, settled))
            seq.settled = settled
            self._update_samples(len(self.output.token_ids))
        if reason is None and seq.result is not None:
            self.output.result, reason = seq.result, "eos"
        if reason is None and self.decoding.steps == seq.params.max_nfe:
            reason = "max_nfe"
        if reason is not None:
            self.finish(reason)

    def _update_samples(self, count: int) -> None:
        seq, output = self.decoding.seq, self.output
        if seq.samples is None or output.samples is None:
            return
        positions = seq.writable(0, len(seq.tokens))
        output.samples += [seq.samples[position] for position in positions[len(output.samples) : count]]
        if output.is_finished:
            output.tail = [seq.samples.get(position) for position in positions[count:]]

    def _update_draft(self) -> None:
        self.output.draft_ids = self.decoding.seq.draft_answer(len(self.output.token_ids))
