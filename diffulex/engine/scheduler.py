"""Chooses what each step computes, and who holds which pages."""

from collections import OrderedDict, deque
from collections.abc import Iterator

from diffulex.engine.pages import PagePool
from diffulex.engine.request import Piece, Request
from diffulex.engine_options import EngineOptions
from diffulex.strategy import Forward


class Scheduler:
    """Requests take turns at the token budget, and the oldest has first call on the pages.

    A round gives one turn to each running request, oldest first, and then to newcomers. It usually fits in one step.
    Otherwise the next step goes on where the budget ran out.
    """

    def __init__(self, options: EngineOptions, num_pages: int) -> None:
        self.pool = PagePool(num_pages)
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.running: OrderedDict[Request, None] = OrderedDict()
        self.ended: dict[Request, None] = {}
        """Retired requests, until the engine collects them."""
        self._options = options
        self._round: deque[Request] = deque()
        """The running requests whose turn in this round is still to come."""
        self._newcomers = 0
        """How many more requests this round may admit."""

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def schedule(self) -> list[Piece]:
        """The pieces of the next step, each with its pages in place."""
        pieces: list[Piece] = []
        budget = self._options.max_num_batched_tokens
        under_way: set[bytes] = set()  # the keys of pages that other requests are computing
        for request in self._turns():
            if (forward := self._plan(request)) is None:
                continue
            unpublished = request.prefix.keys[request.published :]
            if unpublished and unpublished[0] in under_way and self._can_share(request):
                continue  # sharing those pages next step is cheaper than computing them twice
            piece = request.piece(forward, budget)
            if piece.size > budget and pieces:
                self._round.appendleft(request)  # it opens the next step, where a piece of any size may run
                break
            missing = self._missing_pages(request, forward)
            if missing > self.pool.available:
                self._make_room(request, missing)
                pieces = [kept for kept in pieces if kept.request in self.running]
            if request in self.running:
                request.pages.extend(self.pool.take() for _ in range(missing))
                pieces.append(piece)
                budget -= piece.size
                under_way.update(unpublished)
        return pieces

    def publish(self, request: Request) -> None:
        """Offer the pages that have just become final to the prefix cache."""
        keys, page_size = request.prefix.keys, self._options.page_size
        while (index := request.published) < len(keys) and (index + 1) * page_size <= request.final:
            self.pool.publish(request.pages[index], keys[index])
            request.published += 1

    def preempt(self, request: Request) -> None:
        del self.running[request]
        self._release(request)
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)
        request.preempt()

    def retire(self, request: Request) -> None:
        """Take back the pages of a request that has ended, wherever it was."""
        if request.output.finish_reason == "error":
            self.pool.forget(request.pages)  # they may hold the NaN that ended it
        self._release(request)
        self.running.pop(request, None)
        self.waiting.pop(request, None)
        self.ended[request] = None

    def _turns(self) -> Iterator[Request]:
        """The rest of the last round and then a new one, until everyone has had a turn in this step."""
        had: set[Request] = set()
        for request in self._rest_of_round():
            had.add(request)
            yield request
        self._round, self._newcomers = deque(self.running), self._options.max_num_reqs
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
        """Start the next waiting request, if that takes no page from a running one."""
        while self.waiting and self._newcomers and len(self.running) < self._options.max_num_reqs:
            request = next(iter(self.waiting))
            if (forward := self._plan(request)) is None:
                continue
            # Leave each running request a page to grow into, or the newcomer would be preempted at once.
            if self._missing_pages(request, forward) + len(self.running) > self.pool.available:
                self._release(request)
                return None
            del self.waiting[request]
            self.running[request] = None
            self._newcomers -= 1
            return request
        return None

    def _plan(self, request: Request) -> Forward | None:
        """The request's forward, with as much of it as possible taken from the prefix cache."""
        forward = request.plan()
        if forward is None:
            self.retire(request)
        elif self._options.enable_prefix_caching and forward.final > request.final:
            request.prefix.extend(request.ids, request.see, forward.final)
            shareable = min(len(request.prefix.keys), forward.final // self._options.page_size)
            while self._can_share(request) and len(request.pages) < shareable:
                if (page := self.pool.share(request.prefix.keys[len(request.pages)])) is None:
                    break
                request.pages.append(page)
                request.published = len(request.pages)
                request.computed = request.final = len(request.pages) * self._options.page_size
        return forward

    def _can_share(self, request: Request) -> bool:
        return request.published == len(request.pages)

    def _missing_pages(self, request: Request, forward: Forward) -> int:
        return -(-forward.end // self._options.page_size) - len(request.pages)

    def _make_room(self, request: Request, missing: int) -> None:
        """Preempt the newest requests until there are enough pages, or until that reaches this request."""
        self._newcomers = 0
        while missing > self.pool.available and request in self.running:
            self.preempt(next(reversed(self.running)))

    def _release(self, request: Request) -> None:
        self.pool.release(request.pages)
        del request.pages[:]
        request.computed = request.final = request.published = 0
