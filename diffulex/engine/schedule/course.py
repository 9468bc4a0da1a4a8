"""A strategy's course through one request. It holds no page and no output, so a copy can run ahead as a guess."""

import copy
import dataclasses
import pickle
from array import array
from dataclasses import dataclass
from typing import Any

from diffulex.contract.errors import StrategyError
from diffulex.contract.layers import FreshRows, Plane
from diffulex.contract.strategy import Forward, Prediction
from diffulex.engine.schedule import needs
from diffulex.engine.schedule.exact import Exact
from diffulex.engine.schedule.job import Job
from diffulex.engine.schedule.plan_checks import can_repeat, checked_plan, outline_of
from diffulex.engine.schedule.span import Inputs, Span, rows_from
from diffulex.engine.work import AdapterSlots, Chain, Seen
from diffulex.models.adapters import OWN
from diffulex.samplers.sampler import Draw


class NotFiniteError(ArithmeticError):
    """The model's logits hold a NaN or an infinity."""


@dataclass(eq=False, slots=True)
class Step:
    """One plan, real or guessed, on its way through a launch. A plan that repeats keeps its step."""

    course: "Course"
    forward: Forward
    spans: list[Span]
    """The plan's own, and then its branches."""
    size: int
    """The rows of all its spans."""
    is_last: bool = True
    """It is all that is left of the plan, and not only the first part of a long span."""
    is_sampled: bool = False
    """It draws at a temperature, and so needs a seed."""
    changes_logits: bool = False
    """A hook, the request's controls or its constraint come before the draw."""
    has_stages: bool = False
    """It asks more of the device than a forward and a draw."""
    has_pages: bool = False
    """The scheduler has given it all that it needs, which a repeat need not ask for again."""
    guesses: "tuple[Step, ...]" = ()
    outcome: Prediction | Exception | None = None
    """Once it has run: the prediction, or what kept it from having one."""
    seen: Seen | None = None
    """Once it has run, for a request that asks for activations."""
    exact: Span | None = None
    """Under `compare_exact`, the last of `spans`, unless the plan is exact itself."""
    divergence: tuple[float, float] = (0.0, 1.0)
    """Once that has run, as in `Divergence`."""


class Course:
    """It alone calls the strategy for a request that is under way. Whatever the strategy raises comes through."""

    def __init__(self, job: Job, shift: int, slots: AdapterSlots) -> None:
        self.seq, self.strategy = job.seq, job.strategy
        self.controls, self.constraint = job.controls, job.constraint
        self.chains: list[Chain] = []
        """Of the present plan and its branches, with rows counted from its first."""
        self.state: Any = None
        self.inputs = Inputs()
        self.computed = 0
        """The positions below have K/V."""
        self.final = 0
        """The positions below have K/V that will not change."""
        self.steps = 0
        """The plans that predicted something, and have been applied."""
        self.remembered: dict[Plane, set[int]] = {name: set() for name in job.plane_pages}
        """The positions that each plane holds."""
        self.path: tuple[Span, ...] = ()
        """For a guess: the spans whose K/V it takes for granted, in the order in which they would be written."""
        if job.seq.model.has_draft_adapter and slots.on == OWN and not job.strategy.drafts_with_adapter:
            slots = slots._replace(on=slots.off)
        self._job, self._shift, self._slots = job, shift, slots
        self._exact = Exact() if job.seq.params.compare_exact else None
        self._step: Step
        self._is_planned = False
        self._first = 0
        """The first position that the step stores."""
        self._branches: list[Inputs] = []
        self._outline: object = None
        """Of the last plan, if one with the same may keep its step."""
        self._seed: int | None = None

    def start(self) -> None:
        self.state = self.strategy.start(self.seq)

    def plan(self) -> Step:
        """All that is left of the strategy's present plan."""
        if not self._is_planned:
            forward = self.strategy.plan(self.seq, self.state)
            if self._outline is None or not self._repeats(forward):
                self._take_in(forward)
            if self.constraint is not None:
                self.chains = self.constraint.chains(self.seq, forward)
            self._is_planned = True
        return self._step

    def first_part(self, budget: int) -> Step | None:
        """The longest start of the plan within the budget that no later row is needed for, or else the shortest."""
        forward, first = self._step.forward, self._first
        if forward.layers is not None:
            return None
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
        return Step(self, forward, [span], len(span.rows), is_last=False)

    def seed(self) -> int:
        """Of the next step's draws. It is taken from the request's generator once, whatever happens to the plan."""
        if self._seed is None and self.plan().is_sampled:
            self._seed = self.seq.rng.getrandbits(62)
        return self._seed or 0

    def has_kv(self, end: int) -> None:
        """The plan's own rows below `end` have run, or have come from the prefix cache."""
        forward = self._step.forward
        self.computed, self.final = max(self.computed, end), max(self.final, min(end, forward.final))
        self._lay_out(forward, max(self._first, end))

    def apply(self, prediction: Prediction) -> tuple[int, int | None]:
        """Hand the strategy its prediction. Gives how far the text is settled now, and the branch that it kept."""
        seq, forward = self.seq, self._step.forward
        self._is_planned = False
        if forward.end > self.computed:
            self.computed = forward.end
        if forward.final > self.final:
            self.final, self._outline = forward.final, None
        if isinstance(forward.layers, FreshRows):
            self.remembered["deltas"].update(forward.layers.always)
        if forward.wants.kl:
            self.remembered["outputs"].update(forward.listed)
        if forward.predict or any(branch.predict for branch in forward.branches):
            self.steps, self._seed = self.steps + 1, None
        seq.observe(self.steps, prediction)
        self.strategy.apply(seq, self.state, prediction)
        settled = self.strategy.settled(seq, self.state)
        if settled > seq.settled and settled > seq.first_masked:
            raise StrategyError(f"It settled up to {settled}, but position {seq.first_masked} is not filled.")
        if self.constraint is not None and settled > seq.settled:
            self.constraint = self.constraint.after(seq.answer(seq.settled, min(settled, seq.limit)))
        if (kept := seq.kept) is not None:
            if kept not in range(len(forward.branches)):
                raise StrategyError(f"It kept branch {kept!r}, but its plan had {len(forward.branches)} branches.")
            if forward.branches[kept].start < self.final:
                raise StrategyError(f"It kept a branch that reaches below {self.final}, where the K/V are final.")
            self.inputs, self.computed = self._branches[kept], max(self.computed, forward.branches[kept].end)
        return int(settled), kept

    def lose_kv(self) -> None:
        self.computed = self.final = 0
        self._outline, self._is_planned = None, False
        self.remembered = {name: set() for name in self.remembered}

    def replay(self) -> None:
        self.strategy.preempt(self.seq, self.state)

    def next_start(self) -> int:
        return self.strategy.plan(self.seq, self.state).start

    def fork(self) -> "Course":
        """A copy that shares nothing which a step changes."""
        other = copy.copy(self)
        other.seq, other.inputs, other._outline = self.seq.fork(), self.inputs.copy(), None
        other._branches = [inputs.copy() for inputs in self._branches]
        try:
            other.state = pickle.loads(pickle.dumps(self.state))  # ten times as fast as deepcopy
        except (pickle.PicklingError, AttributeError):  # its class was made inside a function
            other.state = copy.deepcopy(self.state)
        return other

    def _repeats(self, forward: Forward) -> bool:
        """Most plans differ from the last only in what they predict. Then write just that and the tokens anew."""
        step, first = self._step, self._first
        span = step.spans[0]
        try:
            end, ordered = forward.end, sorted(forward.predict)
            if not (
                outline_of(forward) == self._outline
                and type(forward.start) is type(end) is type(forward.see) is type(forward.final) is int
                and type(forward.predict) in (list, range)
                and first <= ordered[0] - span.shift <= ordered[-1] - span.shift < end
            ):
                return False
            predict, ids = array("q", forward.predict), array("q", self.seq.tokens[first:end])
        except Exception:  # the full check says what is wrong
            return False
        assert span.draw is not None
        step.forward = span.forward = forward
        span.predict, span.draw.positions = predict, forward.predict
        self.inputs.ids[first:end] = span.ids = ids
        return True

    def _take_in(self, forward: Forward) -> None:
        """Check a plan, and feed it and its branches their inputs."""
        own, *others = checked_plan(forward, self.seq, self._job, self.computed, self.final, self._shift)
        if self._slots.merged and not all(each.adapter for each in (forward, *forward.branches)):
            raise StrategyError(
                f"It needs forwards without the adapter, but that is merged into the weights: {self._slots.merged}."
            )
        first = max(forward.start, self.final)  # what is final stays as it was computed
        self.inputs.feed(forward, *own, first, self._slots)
        needs.check_plan(forward, self.inputs.see, self.seq.model)
        self._branches = []
        for branch, its in zip(forward.branches, others, strict=True) if others else ():
            self._branches.append(inputs := self.inputs.copy())
            inputs.feed(branch, *its, branch.start, self._slots)
            needs.check_plan(branch, inputs.see, self.seq.model)
        span = self._lay_out(forward, first)
        if isinstance(stage := forward.layers, FreshRows) and (
            lacking := {*span.rows}.difference(stage.always, self.remembered["deltas"])
        ):
            raise StrategyError(
                f"It reuses the deltas of position {min(lacking)}, which were never computed or are lost."
            )
        if span.draw and span.rows == span.stored and can_repeat(forward) and not self._exact:
            self._outline = outline_of(forward)

    def _lay_out(self, forward: Forward, first: int) -> Span:
        """Make the step that stores the plan's rows from `first` on. Gives its own span."""
        shift, block, parent = self._shift, self.seq.model.routing_block, self.path[-1] if self.path else None
        own = Span.of(forward, self.inputs, first, self._draw(forward, forward), shift, block, parent)
        self._step = step = Step(self, forward, [own], 0)
        self._first, self._outline = first, None
        for branch, inputs in zip(forward.branches, self._branches, strict=True) if self._branches else ():
            step.spans.append(Span.of(branch, inputs, branch.start, self._draw(branch, forward), shift, block, own))
        if self._exact and (exact := self._exact.beside(own, self.seq, self.final, shift)):
            step.exact = exact
            step.spans.append(exact)
        step.changes_logits = bool(forward.hook or self.controls or self.constraint)
        step.has_stages = bool(step.changes_logits or forward.layers or forward.wants.kl or step.exact)
        for span in step.spans:
            step.size += len(span.rows)
            step.is_sampled |= span.draw is not None and span.draw.temperature != 0
        return own

    def _draw(self, forward: Forward, plan: Forward) -> Draw | None:
        if not forward.predict:
            return None
        params, wants = self.seq.params, forward.wants
        temperature = params.temperature if wants.temperature is None else wants.temperature
        # A strategy may write any token that it asked to see, so those need their log-probabilities too.
        listed = None if params.logprobs is None else max(params.logprobs, wants.top_k, int(wants.argmax))
        if params.trace and wants.top_k < 2:
            wants = dataclasses.replace(wants, top_k=2)
        top_p, top_k = (None, None) if plan.hook is not None and plan.hook.filters else (params.top_p, params.top_k)
        return Draw(forward.listed, wants, temperature, top_p, top_k, 0, self.seq.mask_id, listed)
