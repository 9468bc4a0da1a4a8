"""Child processes that start from a module, talk over a socket pair, and end with their parent.

Unlike multiprocessing's, they never import the user's `__main__`, so scripts need no guard.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple, NoReturn

import psutil

from diffulex.contract.errors import UsageError, WorkerError

_ORPHAN_CHECK_SECONDS = 0.2


class Failure(NamedTuple):
    """An exception on its way to another process, which may not know its class."""

    cause: str
    details: str = ""
    is_usage: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, UsageError):
            return cls(str(error), is_usage=True)
        return cls(f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))

    def error(self, lead: str) -> Exception:
        error = (UsageError if self.is_usage else WorkerError)(f"{lead} {self.cause}".strip())
        if self.details:
            error.add_note(f"In the other process:\n{self.details}")
        return error


class Child:
    """`python -m module`, whose main function goes through `run_child`."""

    def __init__(self, module: str, env: Mapping[str, str]) -> None:
        self.connection, theirs = Pipe()
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": path, **env},
                start_new_session=True,  # Ctrl-C is for the parent alone, which may want to go on
            )

    def messages(self) -> Iterator[Any]:
        """What the child sends. The last message is a Failure, which says why it ended."""
        try:
            while not isinstance(message := self.connection.recv(), Failure):
                yield message
        except (EOFError, OSError):
            if self._process.returncode is None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)  # what it started and had no time to end
            status = self._process.wait()
            how = f"exited with status {status}" if status >= 0 else f"was killed by {signal.Signals(-status).name}"
            message = Failure(f"Process {self._process.pid} {how}.")
        yield message

    def kill(self) -> None:
        """End the child and all that it started, and wait until their memory is free."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process.poll() is None:
                _kill_descendants(psutil.Process(self._process.pid))
        self._process.kill()
        self._process.wait()


def run_child(main: Callable[[Connection], None]) -> NoReturn:
    """The child's side. Whatever `main` raises goes to the parent."""
    connection, parent = Connection(int(sys.argv[1])), int(sys.argv[2])
    threading.Thread(target=_leave_if_orphaned, args=(parent,), daemon=True).start()
    try:
        main(connection)
    except BaseException as error:
        with contextlib.suppress(OSError):
            connection.send(Failure.of(error))
        _leave(1)
    _leave(0)


def _leave_if_orphaned(parent: int) -> None:
    # The kernel's own notice comes when the starting *thread* ends, and a pipe stays open in the parent's forks.
    while os.getppid() == parent:
        time.sleep(_ORPHAN_CHECK_SECONDS)
    _leave(1)


def _leave(status: int) -> NoReturn:
    try:
        _kill_descendants(psutil.Process())
    finally:
        os._exit(status)  # a process group's destructor may wait for peers that are gone


def _kill_descendants(process: psutil.Process) -> None:
    descendants = process.children(recursive=True)
    for each in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    deadline = time.monotonic() + 10
    for each in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            while each.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)
