"""A strategy's course through one request. It holds no page and no output, so a copy can run ahead as a guess."""

import copy
import dataclasses
import pickle
from dataclasses import dataclass
from typing import Any

from diffulex.contract.errors import StrategyError
from diffulex.contract.strategy import Forward, Prediction
from diffulex.engine.run.probe import Seen
from diffulex.engine.schedule.intake import Job
from diffulex.engine.schedule.plan_checks import Outline, check_module_can_run, checked_plan, checked_repeat, outline_of
from diffulex.engine.schedule.span import AdapterSlots, Inputs, Span, rows_from
from diffulex.kernels.sampling import Draw
from diffulex.models.adapters import OWN


@dataclass(eq=False, slots=True)
class Step:
    """One plan, real or guessed, on its way through a model call."""

    decoding: "Decoding"
    spans: list[Span]
    """The plan's own, and then its branches."""
    size: int
    """The rows of all its spans."""
    path: tuple[Span, ...] = ()
    """For a guess: the spans whose K/V it takes for granted, in the order in which they would be written."""
    prediction: Prediction | Exception | None = None
    """Once it has run. An exception is its hook's."""
    seen: Seen | None = None
    """Once it has run, for a request that asks for activations."""

    @property
    def end(self) -> int:
        return max(span.forward.end for span in self.spans)

    @property
    def predicted(self) -> int:
        return sum(len(span.predict) for span in self.spans)


class Decoding:
    """The only caller of the strategy. Whatever the strategy raises comes through."""

    def __init__(self, job: Job, shift: int, slots: AdapterSlots) -> None:
        self.seq, self.strategy = job.seq, job.strategy
        self.state: Any = None
        self.inputs = Inputs()
        self.computed = 0
        """The positions below have K/V."""
        self.final = 0
        """The positions below have K/V that will not change."""
        self.steps = 0
        """The plans that predicted something, and have been applied."""
        self.forward: Forward | None = None
        """The plan that is under way."""
        if job.seq.model.has_draft_adapter and slots.on == OWN and not job.strategy.drafts_with_adapter:
            slots = slots._replace(on=slots.off)
        self._job, self._shift, self._slots = job, shift, slots
        self._branches: list[Inputs] = []
        self._outline: Outline | None = None
        self._cursor = 0
        self._seed: int | None = None

    def plan(self) -> Forward:
        if self.forward is None:
            forward = self.strategy.plan(self.seq, self.state)
            outline = outline_of(forward) if self.seq.model.offers is None else None
            if outline is not None and outline == self._outline:
                first = self._cursor = max(forward.start, self.final)
                self.inputs.ids[first : forward.end] = checked_repeat(forward, self.seq, first, self._shift)
            else:
                self._take_in(forward)
            self.forward, self._outline = forward, outline
        return self.forward

    def step(self, path: tuple[Span, ...] = ()) -> Step:
        """All that is left of the plan."""
        forward, shift, block = self.plan(), self._shift, self.seq.model.routing_block
        own = Span.of(forward, self.inputs, max(self._cursor, self.final), shift, block, path[-1] if path else None)
        spans, size = [own], len(own.rows)
        for index, branch in enumerate(forward.branches):
            spans.append(Span.of(branch, self._branches[index], branch.start, shift, block, own))
            size += len(spans[-1].rows)
        return Step(self, spans, size, path)

    def first_part(self, budget: int) -> Step | None:
        """The longest start of the plan within the budget that no later row is needed for, or else the shortest."""
        forward, first = self.plan(), max(self._cursor, self.final)
        end, reach, again = None, 0, first % self.seq.model.routing_block
        for cut in range(first + 1, min([*forward.predict, forward.end - 1]) + 1):
            if end is not None and again + cut - first > budget:
                break
            reach = max(reach, self.inputs.see[cut - 1])
            if reach <= cut:
                end = cut
        if end is None or not (rows := rows_from(forward, first, end)):
            return None
        span = Span(forward, self.inputs, rows, range(first - again, end) if again else rows)
        return Step(self, [span], len(span.rows))

    def seed(self) -> int:
        """Of the next step's draws. It is taken from the request's generator once, whatever happens to the plan."""
        if self._seed is None:
            forward = self.plan()
            sampled = any(each.predict and self._temperature(each) for each in (forward, *forward.branches))
            if not sampled:
                return 0
            self._seed = self.seq.rng.getrandbits(62)
        return self._seed

    def draw(self, span: Span) -> Draw:
        params, wants, temperature = self.seq.params, span.forward.wants, self._temperature(span.forward)
        # A strategy may write any token that it asked to see, so those need their log-probabilities too.
        listed = None if params.logprobs is None else max(params.logprobs, wants.top_k, int(wants.argmax))
        if params.trace and wants.top_k < 2:
            wants = dataclasses.replace(wants, top_k=2)
        if (hook := self.plan().hook) is not None and hook.filters:
            params = dataclasses.replace(params, top_p=None, top_k=None)
        seed = self.seed() if temperature else 0
        return Draw(span.forward.listed, wants, temperature, params.top_p, params.top_k, seed, self.seq.mask_id, listed)

    def ran(self, end: int) -> None:
        """The plan's own rows have run up to here."""
        self._cursor, final = end, self.plan().final
        if end > self.computed:
            self.computed = end
        if final > self.final:
            self.final = max(self.final, min(end, final))

    def apply(self, prediction: Prediction) -> tuple[int, int | None]:
        """Hand the strategy its prediction. Gives how far the text is settled now, and the branch that it kept."""
        seq, forward = self.seq, self.plan()
        self.ran(forward.end)
        self.forward = None
        if forward.predict or any(branch.predict for branch in forward.branches):
            self.steps, self._seed = self.steps + 1, None
        seq.observe(self.steps, prediction)
        self.strategy.apply(seq, self.state, prediction)
        settled = self.strategy.settled(seq, self.state)
        if settled > seq.first_masked:
            raise StrategyError(f"It settled up to {settled}, but position {seq.first_masked} is not filled.")
        if (kept := seq.kept) is not None:
            if kept not in range(len(forward.branches)):
                raise StrategyError(f"It kept branch {kept!r}, but its plan had {len(forward.branches)} branches.")
            if forward.branches[kept].start < self.final:
                raise StrategyError(f"It kept a branch that reaches below {self.final}, where the K/V are final.")
            self.inputs, self.computed = self._branches[kept], max(self.computed, forward.branches[kept].end)
        return int(settled), kept

    def lose_kv(self) -> None:
        self.computed = self.final = 0
        self._outline = None

    def preempt(self) -> None:
        self.forward = None
        self.strategy.preempt(self.seq, self.state)

    def fork(self) -> "Decoding":
        """A copy that shares nothing which a step changes."""
        other = copy.copy(self)
        other.seq, other.inputs = self.seq.fork(), self.inputs.copy()
        other._branches = [inputs.copy() for inputs in self._branches]
        try:
            other.state = pickle.loads(pickle.dumps(self.state))  # ten times as fast as deepcopy
        except (pickle.PicklingError, AttributeError):  # its class was made inside a function
            other.state = copy.deepcopy(self.state)
        return other

    def _take_in(self, forward: Forward) -> None:
        """Check a plan, and feed it and its branches their inputs."""
        own, *others = checked_plan(forward, self.seq, self._job, self.computed, self.final, self._shift)
        if self._slots.merged and not all(each.adapter for each in (forward, *forward.branches)):
            raise StrategyError(
                f"It needs forwards without the adapter, but that is merged into the weights: {self._slots.merged}."
            )
        self._cursor = max(forward.start, self.final)  # what is final stays as it was computed
        self.inputs.feed(forward, *own, self._cursor, self._slots)
        self._branches = []
        for index, its in enumerate(others):
            self._branches.append(inputs := self.inputs.copy())
            inputs.feed(branch := forward.branches[index], *its, branch.start, self._slots)
        if self.seq.model.offers is not None:
            for each, inputs in zip((forward, *forward.branches), (self.inputs, *self._branches), strict=True):
                check_module_can_run(each, inputs.see, self.seq.model)

    def _temperature(self, forward: Forward) -> float:
        return self.seq.params.temperature if forward.wants.temperature is None else forward.wants.temperature
