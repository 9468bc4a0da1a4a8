"""Runs program.py of the current folder, and prints its outcome. Its argument is the time limit in seconds.

It is a process of its own, so that it can end the program and clean up however the benchmark ends: its standard input
closes even when the benchmark gets SIGKILL. It starts once for each program, so it imports little.
"""

import contextlib
import ctypes
import glob
import os
import resource
import select
import shutil
import signal
import sys

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def supervise(timeout: float) -> str:
    # A scheduler signals all processes of a job at once, and this one must be the last to go.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    outcome, report = os.pipe()
    if not (program := os.fork()):
        try:
            _isolate()
            os.write(report, _run())
        finally:
            os._exit(0)
    os.close(report)
    ready, _, _ = select.select([outcome, sys.stdin.fileno()], [], [], timeout)
    _end_all(program)
    shutil.rmtree(os.getcwd(), ignore_errors=True)
    # Only a program that runs to its end reports, so `os._exit(0)` passes nothing.
    return (os.read(outcome, 100).decode().partition("\n")[0] or "exception") if outcome in ready else "time"


def _isolate() -> None:
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for stream in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))


def _run() -> bytes:
    try:
        with open("program.py", "rb") as file:
            code = compile(file.read(), "program.py", "exec")
    except (SyntaxError, ValueError):
        return b"syntax\n"
    try:
        exec(code, {})
    except AssertionError:
        return b"assertion\n"
    except BaseException:
        return b"exception\n"
    return b"passed\n"


def _end_all(program: int) -> None:
    """On Linux each orphan becomes a child of this process, also one that has left the program's process group."""
    os.kill(program, signal.SIGKILL)
    with contextlib.suppress(OSError):
        os.killpg(program, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):  # none is left
        while True:
            os.wait()
            os.waitpid(-1, os.WNOHANG)
            for path in glob.glob("/proc/[0-9]*/stat"):
                with contextlib.suppress(OSError), open(path, "rb") as stat:
                    if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                        os.kill(int(path.split("/")[2]), signal.SIGKILL)


if __name__ == "__main__":
    print(supervise(float(sys.argv[1])))
