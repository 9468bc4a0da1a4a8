"""One request inside the engine: its strategy's state, its K/V, and its ending."""

import dataclasses
import logging
import math
from array import array
from typing import Any, NamedTuple

from diffulex.engine.contract import checked_span
from diffulex.engine.intake import Job
from diffulex.engine.pages import PrefixKeys
from diffulex.engine.stopping import Decode, Stopper
from diffulex.errors import StrategyError
from diffulex.outputs import FinishReason
from diffulex.sampling import Draw
from diffulex.strategy import Forward, Prediction

logger = logging.getLogger("diffulex")


class Piece(NamedTuple):
    """The part of a plan that one step computes: all of it, unless the span is split."""

    request: "Request"
    forward: Forward
    start: int
    store_from: int
    """Rows before this one have their K/V already, and run again only because a prediction needs them.

    That is how a shifted model reads the row before its span, be it in a stored block or in a prefix-cache hit.
    """
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def is_last(self) -> bool:
        return self.end == self.forward.end


class Request:
    """Every call into the strategy goes through here, and whatever it raises fails this request alone."""

    def __init__(self, job: Job, decode: Decode, page_size: int, shift: int) -> None:
        self.seq, self.strategy = job.seq, job.strategy
        self.output = job.new_output()
        self.state: Any = None
        self.pages = array("q")
        self.ids, self.see = array("q"), array("q")  # what each position was last fed, and what it saw
        self.prefix = PrefixKeys(page_size)
        self.computed = 0
        """The positions below have K/V."""
        self.final = 0
        """The positions below have K/V that will not change."""
        self.published = 0
        """The pages below have been offered to the prefix cache."""
        self._forward: Forward | None = None
        self._cursor = 0
        self._shift = shift
        self._watched = job.watched
        self._stopper = Stopper(job.seq, self.output, decode, job.watched)
        self._idle_forwards = 0
        self._extent, self._blame = job.extent, job.blame
        if job.error is not None:
            self.fail(job.error)
            return
        try:
            self.state = self.strategy.start(self.seq)
        except Exception as error:
            self.fail(self._blame(error))

    def plan(self) -> Forward | None:
        """The forward that the request is at, or None if it has failed."""
        if self._forward is None and not self.output.is_finished:
            try:
                forward = self.strategy.plan(self.seq, self.state)
                ids, see = checked_span(
                    forward, self.seq, extent=self._extent, computed=self.computed, final=self.final, shift=self._shift
                )
            except Exception as error:
                self.fail(self._blame(error))
                return None
            self._forward, self._cursor = forward, max(forward.start, self.final)
            if self._cursor > forward.start:  # what is final stays as it was computed
                ids, see = ids[self._cursor - forward.start :], see[self._cursor - forward.start :]
            self.ids[self._cursor : forward.end], self.see[self._cursor : forward.end] = ids, see
        return self._forward

    def piece(self, forward: Forward, budget: int) -> Piece:
        """The longest next piece within the budget, or else the shortest one that there is."""
        store_from = max(self._cursor, self.final)
        first_predicted = min(forward.predict) if forward.predict else forward.end
        first_row = first_predicted - self._shift if forward.predict else forward.end - 1
        whole = Piece(self, forward, min(store_from, first_row), store_from, forward.end)
        if forward.end - whole.start <= budget:
            return whole
        end, reach = None, 0
        for cut in range(store_from + 1, min(first_predicted, forward.end - 1) + 1):
            if end is not None and cut - store_from > budget:
                break
            reach = max(reach, self.see[cut - 1])
            if reach <= cut:
                end = cut
        return whole if end is None else Piece(self, forward, store_from, store_from, end)

    def draw(self, forward: Forward) -> Draw:
        params, wants = self.seq.params, forward.wants
        temperature = params.temperature if wants.temperature is None else wants.temperature
        if params.trace and wants.top_k < 2:
            wants = dataclasses.replace(wants, top_k=2)
        seed = self.seq.rng.getrandbits(62) if temperature else 0
        return Draw(forward.predict, wants, temperature, params.top_p, params.top_k, seed, self.seq.mask_id)

    def advance(self, piece: Piece, prediction: Prediction) -> None:
        """The piece has run. After a plan's last piece the strategy takes the prediction."""
        _, forward, start, store_from, end = piece
        output = self.output
        if not output.positions_computed:
            output.cached_tokens = store_from
        output.positions_computed += end - start
        output.new_tokens = 0
        self._cursor = end
        if end > self.computed:
            self.computed = end
        if forward.final > self.final:
            self.final = min(end, forward.final)
        if end < forward.end:
            return
        self._forward = None
        output.nfe += bool(forward.predict)
        if math.isnan(sum(prediction.confidence.values())):
            self.fail(f"The model gave logits that are NaN or infinite, in forward {self.output.nfe}.")
            return
        try:
            settled = self._apply(prediction)
        except Exception as error:
            self.fail(self._blame(error))
            return
        self._settle(settled)

    def preempt(self) -> None:
        """Forget the K/V. The scheduler has taken the pages back."""
        self._forward = None
        self.prefix.clear()
        self.output.preemptions += 1
        try:
            self.strategy.preempt(self.seq, self.state)
        except Exception as error:
            self.fail(self._blame(error))

    def finish(self, reason: FinishReason) -> None:
        self._forward = None
        self.output.finish_reason = self._stopper.close(reason)
        self._update_draft()

    def fail(self, message: str) -> None:
        logger.warning("Request %d failed. %s", self.output.req_id, message)
        self.output.error = message
        self.finish("error")

    def _apply(self, prediction: Prediction) -> int:
        seq, filled = self.seq, self.seq.num_filled
        if seq.trace is not None:
            seq.observe(self.output.nfe, prediction)
        self.strategy.apply(seq, self.state, prediction)
        settled = self.strategy.settled(seq, self.state)
        if settled > seq.first_masked:
            raise StrategyError(f"It settled up to {settled}, but position {seq.first_masked} is not filled.")
        self.output.new_tokens = seq.num_filled - filled
        self._idle_forwards = 0 if self.output.new_tokens or settled > seq.settled else self._idle_forwards + 1
        if self._idle_forwards > self.strategy.patience:
            raise StrategyError(f"It made no progress in {self.strategy.patience} forwards.")
        return int(settled)

    def _settle(self, settled: int) -> None:
        seq, reason = self.seq, None
        if settled > seq.settled:
            reason = self._stopper.feed(seq.tokens[seq.settled : settled])
            seq.settled = settled
        if reason is None and seq.result is not None:
            self.output.result, reason = seq.result, "eos"
        if reason is None and self.output.nfe == seq.params.max_nfe:
            reason = "max_nfe"
        if reason is not None:
            self.finish(reason)
        elif self._watched:
            self._update_draft()

    def _update_draft(self) -> None:
        self.output.draft_ids = self.seq.draft(self.seq.prompt_len + len(self.output.token_ids))
