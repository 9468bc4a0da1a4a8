"""The one thread that owns the engine."""

import gc
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from diffulex.api import Diffulex
from diffulex.contract.errors import UsageError
from diffulex.contract.outputs import Output, Stats
from diffulex.contract.params import SamplingParams
from diffulex.profiler import Profiler
from diffulex.server.call import Call, Snapshot
from diffulex.server.errors import HttpError, invalid

T = TypeVar("T")
Update = tuple[Call, int, Snapshot]

logger = logging.getLogger("diffulex")

_IDLE_SECONDS = 1.0  # an idle engine still steps this often, so that one whose processes have died is noticed


class Listener(Protocol):
    def on_ready(self, llm: Diffulex, stats: Stats) -> None: ...

    def on_step(self, updates: list[Update], stats: Stats) -> None: ...

    def on_failure(self, error: BaseException) -> None: ...


@dataclass
class _Answer:
    call: Call
    index: int
    sent: Snapshot

    def has_news(self, output: Output) -> bool:
        if output.is_finished:
            return True
        if self.call.watch == "steps":
            return output.nfe > self.sent.nfe
        if self.call.watch == "ending":
            return bool(output.token_ids) and not self.sent.token_ids  # for the time to the first token
        return len(output.token_ids) > len(self.sent.token_ids) or len(output.text) > len(self.sent.text)


class Worker(threading.Thread):
    """Loads the engine, then alternates between its inbox and a step. It never waits for a client.

    `post(function, *args)` calls a method of the listener on the listener's own thread.
    """

    def __init__(
        self, load: Callable[[], Diffulex], listener: Listener, post: Callable[..., Any], profiler: Profiler | None
    ) -> None:
        super().__init__(name="diffulex-engine", daemon=True)
        self._load, self._listener, self._post, self._profiler = load, listener, post, profiler
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._answers: dict[int, _Answer] = {}
        self._llm: Diffulex

    def submit(self, task: Callable[[], T]) -> "Future[T]":
        """Run a task before the next step. What it raises goes to the future alone."""
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(task())
                except Exception as error:
                    future.set_exception(error)

        self._inbox.put(run)
        return future

    def add(self, call: Call, max_branch_rows: int) -> "Future[None]":
        """Queue one prompt for each of the call's params. If one is refused, none runs."""
        return self.submit(lambda: self._add(call, max_branch_rows))

    def abort(self, call: Call) -> None:
        self._inbox.put(lambda: self._abort(call))

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        try:
            self._llm = self._load()
        except BaseException as error:
            self._post(self._listener.on_failure, error)
            return
        try:
            self._warm_up()
            self._post(self._listener.on_ready, self._llm, self._llm.stats())
            while self._read_inbox():
                self._step()
            if self._profiler is not None and self._profiler.is_started:
                self._profiler.stop()
        except BaseException as error:
            self._post(self._listener.on_failure, error)
        finally:
            self._llm.exit()

    def _warm_up(self) -> None:
        replicas = range(self._llm.config.options.data_parallel_size)
        params = [SamplingParams(temperature, max_tokens=1, seed=0) for temperature in (0, 1) for _ in replicas]
        try:
            outputs = self._llm.generate([[0]] * len(params), params, use_tqdm=False)
        except UsageError as error:
            raise UsageError(f"Even a request for one token is refused. {error}") from None
        if errors := [output.error for output in outputs if output.error]:
            logger.warning("The warm-up request failed, and others may too. %s", errors[0])
        # A full collection holds every thread up while it walks torch's and transformers' objects. Leave those out.
        gc.collect()
        gc.freeze()

    def _read_inbox(self) -> bool:
        """Run the tasks that are there now. Later ones wait a step, or a flood of them would starve the batch."""
        try:
            first = self._inbox.get(block=not self._answers, timeout=_IDLE_SECONDS)
        except queue.Empty:
            return True
        for task in [first, *(self._inbox.get() for _ in range(self._inbox.qsize()))]:
            if task is None:
                return False
            task()
        self._post(self._listener.on_step, [], self._llm.stats())
        return True

    def _step(self) -> None:
        had_work = bool(self._answers)
        updates = []
        for output in self._llm.step()[0]:
            answer = self._answers.get(output.req_id)
            if answer is not None and answer.has_news(output):
                answer.sent = Snapshot.of(output)
                updates.append((answer.call, answer.index, answer.sent))
                if output.is_finished:
                    del self._answers[output.req_id]
        self._post(self._listener.on_step, updates, self._llm.stats())
        if had_work and self._profiler is not None:
            try:
                self._profiler.step()
            except (OSError, RuntimeError) as error:
                logger.error("The profile is lost: %s", error)

    def _add(self, call: Call, most_rows: int) -> None:
        # A request that nobody watches can be rerun whole if its replica dies.
        stream = call.watch != "ending" or self._llm.config.options.data_parallel_size == 1
        for index, (prompt, params) in enumerate(zip(call.prompts, call.params, strict=True)):
            try:
                req_id = self._llm.add_request(prompt, params, stream=stream, max_branch_rows=most_rows, group=call.id)
            except Exception as error:  # a strategy's own checks run here, and may raise anything
                self._abort(call)
                if isinstance(error, ValueError):
                    which = f"Prompt {index // call.copies}: " * (len(call.prompts) > call.copies)
                    raise invalid(getattr(error, "field", None), f"{which}{error}") from None
                logger.exception("A request could not be added.")
                raise HttpError("error", f"The request could not be added: {type(error).__name__}: {error}") from None
            self._answers[req_id] = _Answer(call, index, Snapshot())

    def _abort(self, call: Call) -> None:
        for req_id in [req_id for req_id, answer in self._answers.items() if answer.call is call]:
            del self._answers[req_id]
            self._llm.abort_request(req_id)
