"""Calls a function in a process of its own, since a short pattern can take any amount of time and memory."""

import os
import pickle
import resource
import subprocess
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from diffulex.contract.errors import UsageError

T = TypeVar("T")

SECONDS, GIB = 5, 1


def capped(function: Callable[..., T], *arguments: Any) -> T:
    """The function's module is imported there, so it must be light. Its `UsageError` comes through."""
    own = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    command, task = [sys.executable, "-P", "-m", __name__, str(SECONDS)], pickle.dumps((function, arguments))
    child = subprocess.run(command, input=task, capture_output=True, env=os.environ | own, check=False)
    if child.returncode < 0:  # the kernel ends it for its time, and it aborts when it gets no memory
        raise UsageError(f"The pattern is too large: it takes over {SECONDS} s of CPU time or {GIB} GiB to compile.")
    if child.returncode:
        raise RuntimeError(f"Compiling the pattern failed.\n{child.stderr.decode(errors='replace')}")
    if isinstance(result := pickle.loads(child.stdout), UsageError):
        raise result
    return result


def _main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (int(sys.argv[1]),) * 2)
    if sys.platform == "linux":  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (GIB << 30, GIB << 30))
    function, arguments = pickle.load(sys.stdin.buffer)
    try:
        result = function(*arguments)
    except UsageError as error:
        result = error
    except MemoryError:
        os.abort()
    except RecursionError:
        result = UsageError("The pattern is nested too deeply.")
    pickle.dump(result, sys.stdout.buffer)


if __name__ == "__main__":
    _main()
