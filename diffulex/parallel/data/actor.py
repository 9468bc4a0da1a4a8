"""The Ray actor around a replica: two mailboxes, and a thread for the engine."""

import threading
from queue import SimpleQueue
from typing import TypeVar

from diffulex.parallel.environment import OWN_PROCESS, defaults
from diffulex.parallel.process import Failure

T = TypeVar("T")


class DiffulexReplica:
    def __init__(self) -> None:
        self._inbox: SimpleQueue[bytes] = SimpleQueue()
        self._outbox: SimpleQueue[bytes | Failure] = SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def put(self, messages: list[bytes]) -> None:
        for message in messages:
            self._inbox.put(message)

    def take(self) -> list[bytes | Failure]:
        return drain(self._outbox)

    def _run(self) -> None:
        try:
            from diffulex.parallel.data.replica import Replica  # with torch, which the gateway does without

            with defaults(OWN_PROCESS):
                Replica(self._inbox, self._outbox).run()
        except BaseException as error:
            self._outbox.put(Failure.of(error))


def drain(queue: "SimpleQueue[T]") -> list[T]:
    """Wait for one item, and take all that there are. The queue has no other reader."""
    items = [queue.get()]
    while not queue.empty():
        items.append(queue.get())
    return items
