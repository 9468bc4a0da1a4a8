"""Chooses what each step computes, and who holds which pages."""

import itertools
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterator

import numpy as np

from diffulex.contract.engine_options import EngineOptions
from diffulex.contract.strategy import Forward
from diffulex.engine.schedule.decoding import Step
from diffulex.engine.schedule.flatten import slots_of
from diffulex.engine.schedule.pages import PagePool
from diffulex.engine.schedule.request import Piece, Request
from diffulex.engine.schedule.waiting import Waiting


class Scheduler:
    """Requests take turns at the token budget, and the oldest has first call on the pages.

    A round gives one turn to each running request, oldest first, and then to newcomers. It usually fits in one step.
    Otherwise the next step goes on where the budget ran out. The requests of a group share one turn, of at most one
    budget, and the largest group is the first to give up seats and pages.
    """

    def __init__(self, options: EngineOptions, num_pages: int) -> None:
        self.pool = PagePool(num_pages)
        self.waiting = Waiting[Request]()
        self.running: OrderedDict[Request, None] = OrderedDict()
        self.ended: dict[Request, None] = {}
        """Retired requests, until the engine collects them."""
        self._options = options
        self._round: deque[Request] = deque()
        """The running requests whose turn in this round is still to come."""
        self._newcomers = 0
        """How many more requests this round may admit."""
        self._seats = Counter[Hashable]()
        """The running requests of each group."""
        self._spent: dict[Hashable, int] = {}
        """The rows that each group has had in this round."""
        self._served: set[Hashable] = set()
        """The groups whose turn in this round is over."""
        self._pieces: dict[Request, Piece] = {}

    def add(self, request: Request) -> None:
        self.waiting.add(request)

    def schedule(self) -> list[Piece]:
        """The pieces of the next step, each with its pages in place."""
        pieces = self._pieces = {}
        budget = whole_budget = self._options.max_num_batched_tokens
        under_way: set[bytes] = set()  # the keys of pages that other requests are computing
        for request in self._turns():
            if request.group in self._served or self._plan(request) is None:
                continue
            unpublished = request.prefix.keys[request.published :]
            if unpublished and unpublished[0] in under_way and self._can_share(request):
                continue  # sharing those pages next step is cheaper than computing them twice
            piece = request.piece(budget)
            size, spent = piece.step.size, self._spent.get(request.group, 0)
            if spent and spent + size > whole_budget:
                self._served.add(request.group)
                continue
            if size > budget and pieces:
                self._round.appendleft(request)  # it opens the next step, where a piece of any size may run
                break
            if (missing := self._missing_pages(request, [piece.step])) > self.pool.available:
                self._make_room(request, missing)
            if request in self.running:
                if missing:
                    self._take_pages(request, [piece.step])
                pieces[request], self._spent[request.group] = piece, spent + size
                budget -= size
                under_way.update(unpublished)
        for piece in pieces.values():
            if piece.request.speculative_steps and not self._round:
                budget = self._add_guesses(piece, budget)
        return list(pieces.values())

    def conclude(self, request: Request) -> None:
        """After a model call: take back what was lent, and offer the pages that became final to the prefix cache."""
        self._take_back(request)
        keys, page_size = request.prefix.keys, self._options.page_size
        while (index := request.published) < len(keys) and (index + 1) * page_size <= request.decoding.final:
            self.pool.publish(request.pages[index], keys[index])
            request.published += 1

    def preempt(self, request: Request) -> None:
        self._unseat(request)
        self.waiting.add(request, in_front=True)
        request.preempt()

    def retire(self, request: Request) -> None:
        """Take back the pages of a request that has ended, wherever it was."""
        if request.output.finish_reason == "error":
            self.pool.forget(request.pages)  # they may hold the NaN that ended it
        self._unseat(request)
        self.waiting.discard(request)
        self.ended[request] = None

    def _turns(self) -> Iterator[Request]:
        """The rest of the last round and then a new one, until everyone has had a turn in this step."""
        had: set[Request] = set()
        for request in self._rest_of_round():
            had.add(request)
            yield request
        self._round, self._newcomers = deque(self.running), self._options.max_num_reqs
        self._spent, self._served = {}, set()
        for request in self._rest_of_round():
            if request in had:
                break
            yield request
        self._round, self._newcomers = deque(), 0

    def _rest_of_round(self) -> Iterator[Request]:
        while request := self._round.popleft() if self._round else self._admit():
            if request in self.running:
                yield request

    def _admit(self) -> Request | None:
        """Start the next waiting request, if that takes a seat or a page from none but a larger group."""
        while self._newcomers and (request := self.waiting.first(self._seats, self._served)):
            if len(self.running) < self._options.max_num_reqs:
                if self._plan(request) is None:
                    continue
                # Leave each running request a page to grow into, or the newcomer would be preempted at once.
                if self._missing_pages(request, [request.decoding.step()]) + len(self.running) <= self.pool.available:
                    self.waiting.discard(request)
                    self.running[request] = None
                    self._seats[request.group] += 1
                    self._newcomers -= 1
                    return request
                self._release(request)
            if max(self._seats.values(), default=0) <= self._seats[request.group] + 1:
                break
            self.preempt(self._first_to_go())
        return None

    def _plan(self, request: Request) -> Forward | None:
        """The request's forward, with as much of it as possible taken from the prefix cache."""
        self._take_back(request)  # if the last model call was interrupted
        forward, decoding = request.plan(), request.decoding
        if forward is None:
            self.retire(request)
        elif self._options.enable_prefix_caching and forward.final > len(request.prefix.keys) * self._options.page_size:
            request.prefix.extend(decoding.inputs.ids, decoding.inputs.see, forward.final, decoding.inputs.adapters)
        if forward is not None and forward.final > decoding.final:
            shareable = min(len(request.prefix.keys), forward.final // self._options.page_size)
            while self._can_share(request) and len(request.pages) < shareable:
                if (page := self.pool.share(request.prefix.keys[len(request.pages)])) is None:
                    break
                request.pages.append(page)
                request.published = len(request.pages)
                decoding.computed = decoding.final = len(request.pages) * self._options.page_size
        return forward

    def _add_guesses(self, piece: Piece, budget: int) -> int:
        """As many as the rows and the pages that are left allow. Gives the rest of the budget."""
        request = piece.request
        for guess in itertools.islice(request.guesses(piece), request.speculative_steps):
            if (
                guess.size > budget
                or self._missing_pages(request, [piece.step, *piece.guesses, guess]) > self.pool.available
            ):
                break
            piece.guesses.append(guess)
            budget -= guess.size
        self._take_pages(request, [piece.step, *piece.guesses])
        return budget

    def _can_share(self, request: Request) -> bool:
        """A request that asks for activations needs its prompt's too, and so computes it."""
        return request.published == len(request.pages) and request.collector is None

    def _needs(self, request: Request, steps: list[Step]) -> tuple[int, int]:
        """The pages that these steps lack: the request's own, up to where they reach, and those for private K/V."""
        end = private = 0
        for step in steps:
            for span in step.spans:
                end = max(end, span.forward.end)
                private += 0 if span.parent is None else len(span.stored)
        page_size = self._options.page_size
        return max(0, -(-end // page_size) - len(request.pages)), -(-private // page_size) - len(request.lent)

    def _missing_pages(self, request: Request, steps: list[Step]) -> int:
        spans = steps[0].spans
        if len(steps) == len(spans) == 1 and spans[0].forward.end <= len(request.pages) * self._options.page_size:
            return 0  # most steps: no branch, and no new page
        return sum(self._needs(request, steps))

    def _take_pages(self, request: Request, steps: list[Step]) -> None:
        for pages, count in zip((request.pages, request.lent), self._needs(request, steps), strict=True):
            pages.extend(self.pool.take() for _ in range(count))
        if not request.lent:
            return
        slots = slots_of(np.array(request.lent, np.int64), self._options.page_size)
        for span in (span for step in steps for span in step.spans if span.parent is not None):
            span.slots, slots = slots[: len(span.stored)], slots[len(span.stored) :]

    def _take_back(self, request: Request) -> None:
        if request.lent:
            self.pool.release(request.lent)
            del request.lent[:]

    def _make_room(self, request: Request, missing: int) -> None:
        """Preempt requests until there are enough pages, or until that reaches this request."""
        self._newcomers = 0
        while missing > self.pool.available and request in self.running:
            self.preempt(self._first_to_go())

    def _first_to_go(self) -> Request:
        """The newest request of the largest group."""
        return max(reversed(self.running), key=lambda request: self._seats[request.group])

    def _unseat(self, request: Request) -> None:
        self._release(request)
        self._pieces.pop(request, None)
        if request in self.running:
            del self.running[request]
            self._seats -= Counter([request.group])

    def _release(self, request: Request) -> None:
        self._take_back(request)
        self.pool.release(request.pages)
        del request.pages[:]
        request.published = 0
        request.decoding.lose_kv()
