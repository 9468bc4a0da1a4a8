"""Chooses what each step computes, and who holds which pages."""

import itertools
from collections import Counter, deque
from collections.abc import Hashable, Sequence

import numpy as np
import torch

from diffulex.contract.engine_options import EngineOptions
from diffulex.engine.schedule.course import Step
from diffulex.engine.schedule.flatten import slots_of
from diffulex.engine.schedule.pages import PagePool
from diffulex.engine.schedule.request import Request
from diffulex.engine.schedule.waiting import Waiting
from diffulex.engine.work import Swap


class Scheduler:
    """Requests take turns at the token budget, and the oldest has first call on the pages.

    A round gives one turn to each running request, oldest first, and then to newcomers. It usually fits in one step.
    Otherwise the next step goes on where the budget ran out. The requests of a group share one turn, of at most one
    budget, and the largest group is the first to give up seats and pages.
    """

    def __init__(self, options: EngineOptions, num_pages: int) -> None:
        self.pool = PagePool(num_pages)
        self.waiting = Waiting[Request]()
        self.running: dict[Request, None] = {}
        self.ended: dict[Request, None] = {}
        """Retired requests, until the engine collects them."""
        self.copies: dict[int, int] = {}
        """The slots that are to take a kept branch's K/V, each with its source. The next launch does that first."""
        self.swaps: list[Swap] = []
        """Those that the next launch is to make."""
        self.shares = options.enable_prefix_caching
        """Whether the prefix cache is in use."""
        self._options, self._page_size = options, options.page_size
        self._seats = Counter[Hashable]()
        """The running requests of each group."""
        self._outdated: set[Request] = set()
        self._swapped: dict[Request, int] = {}
        """Those whose K/V and planes are in the host's memory, with how many pages of K/V they had."""

        self._round: deque[Request] = deque()
        """The running requests whose turn in this round is still to come."""
        self._newcomers = 0
        """How many more requests this round may admit."""
        self._spent: dict[Hashable, int] = {}
        """The rows that each group has had in this round."""
        self._served: set[Hashable] = set()
        """The groups whose turn in this round is over."""

        self._steps: dict[Request, Step] = {}
        """Those of the launch that is under way."""
        self._is_open = False
        """It has begun and not ended. An abort may have emptied its steps, but not undone its swaps and copies."""
        self._budget = 0
        """The rows that it still has room for."""
        self._under_way: set[bytes] = set()
        """The keys of the pages that it computes."""

    def add(self, request: Request) -> None:
        self.waiting.add(request)

    def schedule(self) -> dict[Request, Step]:
        """The steps of the next launch, each with its pages in place."""
        if self._is_open:
            self._recover()
        self._is_open = True
        for request in reversed([*self.running]) if self._outdated else ():
            # One step between two rebuilds, or a model that changes all the time would keep it from ever ending.
            if request in self._outdated and request.output.steps > request.rebuilt_at:
                request.rebuilt_at = request.output.steps
                self.preempt(request, may_swap=False)
        self._budget, self._under_way = self._options.max_num_batched_tokens, set()
        if self._take_turns():  # the rest of the last round, and then a new one
            self._round, self._newcomers = deque(self.running), self._options.max_num_reqs
            self._spent, self._served = {}, set()
            if self._take_turns():
                self._round, self._newcomers = deque(), 0
        for request, step in self._steps.items() if not self._round else ():
            if request.speculative_steps:
                self._add_guesses(request, step)
        self._is_open = bool(self._steps)
        return dict(self._steps)

    def advance(self) -> None:
        """The launch has run. Let each request take its step, and see to its pages."""
        self.copies, self.swaps = {}, []
        for request, step in [*self._steps.items()]:
            final = request.course.final
            if kept := request.advance(step):
                own = slots_of(np.array(request.pages, np.int64), self._page_size)
                for span in kept:  # later ones overwrite earlier ones
                    self.copies.update(
                        zip(own[np.asarray(span.stored, np.int64)].tolist(), span.slots.tolist(), strict=True)
                    )
            if request.lent or step.guesses:
                self._take_back(request, step)
            if request.course.final > final:
                self._publish(request)
            if request.plan() is None:  # now, while the processor's cache holds the request
                self.retire(request)
        self._steps, self._is_open = {}, False

    def outdate(self) -> None:
        """The model has changed, so no K/V may be used again."""
        self.pool.forget_all()
        self._outdated = set(self.running)
        for request in [*self._swapped]:
            self._release(request)
            request.replay()

    def preempt(self, request: Request, may_swap: bool = True) -> None:
        request.output.preemptions += 1
        has_run = request.pages and all(request.planes.values())  # a hit in the prefix cache gives pages, but no planes
        if may_swap and request.course.strategy.swaps and has_run and request not in self._outdated:
            self._swapped[request] = len(request.pages)
            self.swaps.append(Swap(request.output.req_id, self._slots(request, len(request.pages)), is_out=True))
            if step := request.plan():
                step.has_pages, step.guesses = False, ()
        keeps = may_swap and request in self._swapped  # also one that was admitted again, and has no pages yet
        self._unseat(request, keeps_kv=keeps)
        self.waiting.add(request, in_front=True)
        if not keeps:
            request.replay()

    def retire(self, request: Request) -> None:
        """Take back the pages of a request that has ended, wherever it was."""
        if request.output.finish_reason == "error":
            self.pool.forget(request.pages)  # they may hold the NaN that ended it
        self._unseat(request)
        self.waiting.discard(request)
        self.ended[request] = None

    def _take_turns(self) -> bool:
        """Until the round is over or someone has had a turn in this step already. False if the budget ran out first."""
        queue, steps, spent_by = self._round, self._steps, self._spent
        while request := queue.popleft() if queue else self._admit():
            if request in steps:
                break
            if request not in self.running or request.group in self._served:
                continue
            if (step := request.plan()) is None:
                self.retire(request)
                continue
            if not step.has_pages:
                step = self._with_prefix(request)
                if self._waits_for_prefix(request):
                    continue
            if step.size > self._budget:
                step = request.course.first_part(self._budget) or step
            spent = step.size + (spent_by[request.group] if request.group in spent_by else 0)  # noqa: SIM401
            if spent > self._options.max_num_batched_tokens and spent > step.size:
                self._served.add(request.group)
            elif step.size > self._budget and steps:
                queue.appendleft(request)  # it opens the next step, where a step of any size may run
                return False
            elif step.has_pages or self._find_pages(request, step):
                steps[request], spent_by[request.group] = step, spent
                self._budget -= step.size
        return True

    def _admit(self) -> Request | None:
        """Start the next waiting request, if that takes a seat or a page from none but a larger group."""
        while self._newcomers and (request := self.waiting.first(self._seats, self._served)):
            if len(self.running) < self._options.max_num_reqs:
                if request.plan() is None:
                    self.retire(request)
                    continue
                # Leave each running request a page to grow into, or the newcomer would be preempted at once.
                if sum(self._needs(request, [self._with_prefix(request)])) + len(self.running) <= self.pool.available:
                    self.waiting.discard(request)
                    self.running[request] = None
                    self._seats[request.group] += 1
                    self._newcomers -= 1
                    return request
                if request.pages:
                    self._release(request)
            if max(self._seats.values(), default=0) <= self._seats[request.group] + 1:
                break
            self.preempt(self._first_to_go())
        return None

    def _with_prefix(self, request: Request) -> Step:
        """The request's step, less what the prefix cache has of it."""
        course, prefix, page_size = request.course, request.prefix, self._page_size
        step = course.plan()
        if request in self._swapped or not (self.shares and (final := step.forward.final) > course.final):
            return step
        prefix.extend(course.inputs.ids, course.inputs.see, final, course.inputs.adapters)
        held = len(request.pages)
        for key in prefix.keys[held : final // page_size] if self._can_share(request) else ():
            if (page := self.pool.share(key)) is None:
                break
            request.pages.append(page)
            request.published += 1
        if len(request.pages) > held:
            course.has_kv(len(request.pages) * page_size)
        return course.plan()

    def _waits_for_prefix(self, request: Request) -> bool:
        """Sharing the pages that another request is computing, a step later, is cheaper than computing them twice."""
        return not self._under_way.isdisjoint(request.prefix.keys[request.published :][:1]) and self._can_share(request)

    def _can_share(self, request: Request) -> bool:
        """A request that asks for activations needs its prompt's too, and so computes it."""
        return self.shares and request.published == len(request.pages) and request.collector is None

    def _publish(self, request: Request) -> None:
        """Offer the pages that have become final to the prefix cache."""
        keys = request.prefix.keys[: request.course.final // self._page_size]
        if self.shares and request not in self._outdated:
            for index in range(request.published, len(keys)):
                self.pool.publish(request.pages[index], keys[index])
                request.published += 1

    def _find_pages(self, request: Request, step: Step) -> bool:
        """Preempt requests until there are enough pages. False if that reaches this request."""
        own, private = self._needs(request, [step])
        while own + private > self.pool.available:
            self._newcomers = 0
            self.preempt(self._first_to_go())
            if request not in self.running:
                return False
        self._take_pages(request, [step], own, private)
        self._under_way.update(request.prefix.keys[request.published :])
        step.has_pages = len(step.spans) == 1 and step.forward.final <= request.course.final
        return True

    def _add_guesses(self, request: Request, step: Step) -> None:
        """As many as the rows and the pages that are left allow."""
        steps = [step]
        for guess in itertools.islice(request.guesses(step), request.speculative_steps):
            if guess.size > self._budget or sum(self._needs(request, [*steps, guess])) > self.pool.available:
                break
            steps.append(guess)
            self._budget -= guess.size
        step.guesses = tuple(steps[1:])
        self._take_pages(request, steps, *self._needs(request, steps))

    def _needs(self, request: Request, steps: Sequence[Step]) -> tuple[int, int]:
        """The pages that these steps lack: the request's own, up to where they reach, and those for private K/V."""
        end, private = self._swapped.get(request, 0) * self._page_size, 0
        for step in steps:
            for span in step.spans:
                end = max(end, span.forward.end)
                private += 0 if span.parent is None else len(span.stored)
        own = max(0, -(-end // self._page_size) - len(request.pages))
        for name, pages in request.planes.items():
            own += request.plane_pages[name] - len(pages)
        return own, -(-private // self._page_size) - len(request.lent)

    def _take_pages(self, request: Request, steps: Sequence[Step], own: int, private: int) -> None:
        for name, pages in request.planes.items():
            own -= (missing := request.plane_pages[name] - len(pages))
            pages.extend(self.pool.take() for _ in range(missing))
        for pages in [request.pages] * own + [request.lent] * private:
            pages.append(self.pool.take())
        if request in self._swapped:
            self.swaps.append(Swap(request.output.req_id, self._slots(request, self._swapped.pop(request))))
        if request.lent:
            slots = slots_of(np.array(request.lent, np.int64), self._page_size)
            for span in (span for step in steps for span in step.spans if span.parent is not None):
                span.slots, slots = slots[: len(span.stored)], slots[len(span.stored) :]

    def _take_back(self, request: Request, step: Step) -> None:
        self.pool.release(request.lent)
        del request.lent[:]
        step.guesses = ()

    def _recover(self) -> None:
        """The last launch was interrupted. Its steps can run again, unless it may have changed what they read."""
        for request, step in self._steps.items():
            self._take_back(request, step)
        if self.copies or self.swaps or any(it.forward.layers or it.forward.wants.kl for it in self._steps.values()):
            self.outdate()
            for request in reversed([*self.running]):
                self.preempt(request, may_swap=False)
        self._steps, self.copies, self.swaps = {}, {}, [swap._replace(slots=None) for swap in self.swaps]

    def _first_to_go(self) -> Request:
        """The newest request of the largest group."""
        return max(reversed(self.running), key=lambda request: self._seats[request.group])

    def _slots(self, request: Request, count: int) -> torch.Tensor:
        """Of the first so many of its pages, and of its planes."""
        pages = np.array([*request.pages[:count], *itertools.chain(*request.planes.values())], np.int64)
        return torch.from_numpy(slots_of(pages, self._page_size))

    def _unseat(self, request: Request, keeps_kv: bool = False) -> None:
        self._release(request, keeps_kv)
        self._steps.pop(request, None)
        self._outdated.discard(request)
        if request in self.running:
            del self.running[request]
            self._seats[request.group] -= 1
            if not self._seats[request.group]:
                del self._seats[request.group]

    def _release(self, request: Request, keeps_kv: bool = False) -> None:
        for pages in (request.lent, request.pages, *request.planes.values()):
            self.pool.release(pages)
            del pages[:]
        request.published = 0
        if not keeps_kv:
            request.course.lose_kv()
            if self._swapped.pop(request, None) is not None:
                self.swaps.append(Swap(request.output.req_id, None))
