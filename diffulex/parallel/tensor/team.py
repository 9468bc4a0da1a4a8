"""Rank 0's hold on the other ranks: it starts them, sends them calls, and notices when one fails."""

import contextlib
import os
import queue
import signal
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

import torch

from diffulex.config import Config
from diffulex.parallel.process import Child, Failure
from diffulex.parallel.tensor.group import Group

_CAUSE_SECONDS = 0.5
"""How long rank 0's own error waits for a worker's, which would be its cause."""


class Team:
    """Once any rank fails, the ranks are out of step for good, and every later call raises the cause."""

    def __init__(self) -> None:
        self._children: list[Child] = []
        self._group: Group | None = None
        self._folder = tempfile.TemporaryDirectory(prefix="diffulex-")
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._failure: tuple[str, Failure] | None = None
        self._failed = threading.Event()
        self._failing = threading.RLock()  # a finalizer may call `close` in any thread, at any point

    def start(self, configs: list[Config], threads: int) -> Group:
        """Start a worker for each config but the first. Each replies when it has loaded its weights."""
        for rank in range(1, len(configs)):
            self._children.append(child := Child("diffulex.parallel.tensor.follower", {}))
            threading.Thread(target=self._listen, args=(rank, child), daemon=True).start()
        self.replies()
        rendezvous = os.path.join(self._folder.name, "rendezvous")
        with self._in_step():
            for rank, child in enumerate(self._children, 1):
                child.connection.send((configs[rank], rendezvous, rank, threads))
            self._group = Group(rendezvous, 0, len(configs), torch.device(str(configs[0].options.device)))
        return self._group

    @contextlib.contextmanager
    def calling(self, method: str, *args: object, wants_reply: bool = False) -> Iterator[None]:
        """Start a call on the workers' runners. The block makes the same call on rank 0. Nothing waits for them."""
        self.check()
        assert self._group is not None
        message, large = self._group.pack((method, args, wants_reply))
        with _interrupt_deferred(), self._in_step():
            for child in self._children:
                child.connection.send_bytes(message)
            for tensor in large:
                self._group.broadcast(tensor)
            yield

    def replies(self) -> list[Any]:
        """One from each worker, in any order."""
        replies = []
        for _ in self._children:
            self.check()
            replies.append(self._replies.get())
        self.check()
        return replies

    def check(self) -> None:
        if self._failure is not None:
            lead, failure = self._failure
            raise failure.error(lead)

    def close(self) -> None:
        self._fail("The tensor-parallel workers have been stopped.", Failure(""))
        self._group = None
        self._folder.cleanup()

    @contextlib.contextmanager
    def _in_step(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if isinstance(error, Exception) and self._failed.wait(_CAUSE_SECONDS):
                self.check()
            self._fail("The tensor-parallel engine stopped after an error on rank 0.", Failure.of(error))
            raise

    def _listen(self, rank: int, child: Child) -> None:
        for message in child.messages():
            if isinstance(message, Failure):
                self._fail(f"The tensor-parallel worker of rank {rank} failed.", message)
            else:
                self._replies.put(message)

    def _fail(self, lead: str, failure: Failure) -> None:
        with self._failing:
            if self._failure is not None:
                return
            self._failure = lead, failure
            self._failed.set()
            self._replies.put(None)
            for child in self._children:
                child.kill()
            if self._group is not None:
                self._group.abort()


@contextlib.contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Let a first Ctrl-C wait for the end of the block, so that the engine can be used after it."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, signal.default_int_handler))
    try:
        yield
    finally:
        was_pressed = signal.signal(signal.SIGINT, signal.default_int_handler) is signal.default_int_handler
    if was_pressed:
        raise KeyboardInterrupt
