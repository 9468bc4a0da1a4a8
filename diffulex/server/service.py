"""Admits calls, hands them to the engine's thread, and sees that each gets exactly one ending."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal, TypeVar

from diffulex.api import Diffulex
from diffulex.contract.errors import UsageError
from diffulex.contract.outputs import Stats
from diffulex.contract.params import SamplingParams
from diffulex.profiler import Profiler
from diffulex.server.call import Call, Snapshot, Watch
from diffulex.server.defaults import RequestDefaults, of_checkpoint
from diffulex.server.encoding import Encoder
from diffulex.server.errors import HttpError, unless
from diffulex.server.metrics import Metrics
from diffulex.server.options import ServerOptions
from diffulex.server.worker import Update, Worker

T = TypeVar("T")

logger = logging.getLogger("diffulex")

_SMALL_BODY = 64 << 10
_ENTRIES_PER_PLACE = 8192
"""Log-probabilities that take about 1 MiB, as a long answer without them does."""
_REFUSALS = {
    "loading": "The model is still loading.",
    "draining": "The server is shutting down.",
    "failed": "The engine has failed, and the server is shutting down.",
}


@dataclass(frozen=True)
class Order:
    """What a request asks for, checked as far as that is cheap."""

    encode: Callable[[], Sequence[Sequence[int | None]]]
    """Gives one prompt for each of `params`. It is slow, so it runs on another thread, and only once admitted."""
    params: list[SamplingParams]
    copies: int
    """How many answers in a row share a prompt."""
    timeout: float
    body_bytes: int
    hides_answers: bool = False
    """It asks for no token."""
    shape: Callable[[Sequence[Sequence[int | None]]], list[SamplingParams]] | None = None
    """Given the prompts, it compiles the request's pattern, and gives the params with the whole reply's."""


class Service:
    """Everything here runs on the event loop. Of the engine it reads only the config and the tokenizer."""

    def __init__(
        self,
        load: Callable[[], Diffulex],
        options: ServerOptions,
        profiler: Profiler | None,
        defaults: RequestDefaults,
    ) -> None:
        self._loop = asyncio.get_event_loop()
        self.options = options
        self.defaults = defaults
        self.profiler = profiler
        self.state: Literal["loading", "ready", "draining", "failed"] = "loading"
        self.error: BaseException | None = None
        self.started = int(time.time())
        self.closed: asyncio.Future[HttpError] = self._loop.create_future()
        """Set once nothing more will be admitted."""
        self.metrics = Metrics(lambda: self.queue_depth)
        self.worker = Worker(load, self, self.post, profiler)
        self.encoder: Encoder
        self.model_name: str
        self.adapters: list[str] = []
        self.capacity = 0
        self._calls: dict[Call, asyncio.TimerHandle] = {}
        self._open = self._taken = 0
        # Large bodies queue up behind each other, never in front of an ordinary prompt.
        self._small_lane, self._large_lane = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        self._pattern_lane = ThreadPoolExecutor(2)

    @property
    def queue_depth(self) -> int:
        return max(0, self._open - self.metrics.stats.running)

    @property
    def max_branch_rows(self) -> int:
        """The default admits guidance at any length, and whatever else fits in one forward."""
        config, given = self.encoder.config, self.options.max_branch_rows
        return max(config.max_model_len, config.options.max_num_batched_tokens) if given is None else given

    def require_ready(self) -> None:
        if self.state != "ready":
            raise HttpError("not_ready", _REFUSALS[self.state])

    async def start(self, order: Order, watch: Watch, beside: Call | None = None) -> Call:
        """Returns once the engine has accepted every prompt. The call lasts no longer than the task that made it."""
        places = self._admit(order.params)
        call = Call(order.params, order.copies, watch, order.hides_answers)
        if beside is not None:  # of the same request, with which it shares a turn
            call.id = beside.id
        late = HttpError("timeout", f"The request did not end within its {order.timeout:g} s.")
        self._calls[call] = self._loop.call_later(order.timeout, self._fail, call, late)
        task = asyncio.current_task()
        assert task is not None
        task.add_done_callback(lambda _: self._release(call, places))
        try:
            call.prompts = await unless(call.failure, self.off_loop(order.encode, order.body_bytes))
            if order.shape is not None:
                shaping = self._loop.run_in_executor(self._pattern_lane, order.shape, call.prompts)
                call.params = await unless(call.failure, shaping)
            if call in self._calls:  # its abort may have gone ahead
                await unless(call.failure, asyncio.wrap_future(self.worker.add(call, self.max_branch_rows)))
        except (HttpError, UsageError) as error:
            self._fail(call, error if isinstance(error, HttpError) else HttpError("invalid_request", str(error)))
            raise
        return call

    def off_loop(self, task: Callable[[], T], body_bytes: int) -> "asyncio.Future[T]":
        """Run a task on one of the tokenising threads."""
        return self._loop.run_in_executor(self._small_lane if body_bytes <= _SMALL_BODY else self._large_lane, task)

    async def between_steps(self, task: Callable[[], T]) -> T:
        """Run a task on the engine's thread."""
        self.require_ready()
        return await unless(self.closed, asyncio.wrap_future(self.worker.submit(task)))

    def drain(self) -> None:
        """Admit nothing more."""
        if not self.closed.done():
            self.state = "draining"
            self.closed.set_result(HttpError("not_ready", _REFUSALS["draining"]))

    def end_all(self, error: HttpError) -> None:
        for call in list(self._calls):
            self._fail(call, error)

    def on_ready(self, llm: Diffulex, stats: Stats) -> None:
        engine = llm.config.options
        try:
            if not self.defaults.origin and self.options.generation_config == "auto":
                self.defaults = of_checkpoint(llm.config.model.location.folder)
            variables = self.defaults.chat_template_kwargs
            self.encoder = Encoder(llm.tokenizer, llm.config, self.options.max_chat_values, variables)
        except Exception as error:  # the loop would only log it, and leave the server loading for good
            self.on_failure(error)
            return
        self.model_name = self.options.served_model_name or llm.config.model.name
        self.adapters = llm.adapters
        self.capacity = engine.max_num_reqs * engine.data_parallel_size + self.options.max_queue
        self.metrics.stats = self.metrics.warm_up = stats
        if self.state == "loading":
            self.state = "ready"
            if settings := {**self.defaults.sampling, **self.defaults.chat_template_kwargs}:
                listed = ", ".join(f"{key}={value!r}" for key, value in settings.items())
                logger.info("Requests default to %s, from %s.", listed, self.defaults.origin)
            logger.info("Ready: serving %s.", self.model_name)

    def on_step(self, updates: list[Update], stats: Stats) -> None:
        self.metrics.stats = stats
        for call, index, snapshot in updates:
            if call not in self._calls:
                continue
            if snapshot.error is not None:
                self._fail(call, HttpError("error", snapshot.error))
            else:
                self._deliver(call, index, snapshot)

    def on_failure(self, error: BaseException) -> None:
        self.state, self.error = "failed", error
        if not isinstance(error, UsageError):
            logger.critical("The engine has failed.", exc_info=error)
        failure = HttpError("engine_failed", f"The engine has failed: {type(error).__name__}: {error}")
        self.end_all(failure)
        if not self.closed.done():
            self.closed.set_result(failure)

    def post(self, function: Callable[..., None], *args: object) -> None:
        try:
            self._loop.call_soon_threadsafe(function, *args)
        except RuntimeError:
            if not self._loop.is_closed():  # a last step may outlast the loop
                raise

    def _admit(self, answers: list[SamplingParams]) -> int:
        """Take places for the most that these answers can hold, and give their number."""
        self.require_ready()
        longest, most = self.encoder.config.max_model_len, self.options.max_logprob_entries
        entries = sum(min(p.max_tokens, longest) * (p.logprobs + 1) for p in answers if p.logprobs is not None)
        if entries > most:
            advice = "Ask for fewer answers, tokens or top log-probabilities."
            raise UsageError(f"The answers may list {entries} log-probabilities, over the limit of {most}. {advice}")
        places = len(answers) + entries // _ENTRIES_PER_PLACE
        if places > self.capacity:
            raise UsageError(f"The request's answers take {places} places, and the server has at most {self.capacity}.")
        if self._taken + places > self.capacity:
            raise HttpError("queue_full", f"The queue is full: {self._taken} of {self.capacity} places are taken.")
        self._taken += places
        self._open += len(answers)
        return places

    def _release(self, call: Call, places: int) -> None:
        """An answer is held until its client has read it or has left, which may be long after it ended."""
        self._taken -= places
        self._fail(call, HttpError("disconnected", "The client has left."))

    def _deliver(self, call: Call, index: int, snapshot: Snapshot) -> None:
        elapsed = time.perf_counter() - call.began
        if snapshot.token_ids and not call.latest[index].token_ids:
            self.metrics.first_token.observe(elapsed)
        call.push(index, snapshot)
        if snapshot.finish_reason is not None:
            self._open -= 1
            self.metrics.latency.observe(elapsed)
            self.metrics.prompt_tokens.inc(snapshot.prompt_tokens)
            self.metrics.outcomes.labels(snapshot.finish_reason).inc()
            if not call.unfinished:
                self._calls.pop(call).cancel()

    def _fail(self, call: Call, error: HttpError) -> None:
        """End a call that is still open. This does not wait for its reader, who may be stuck."""
        if call in self._calls:
            self._calls.pop(call).cancel()
            self._open -= call.unfinished
            self.metrics.outcomes.labels(error.code).inc(call.unfinished)
            self.worker.abort(call)
            call.fail(error)
