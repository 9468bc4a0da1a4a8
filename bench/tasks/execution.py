"""Runs generated code against a task's tests. The process is separate and timed, but it is no sandbox."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

TIMEOUT_SECONDS = 10.0

# Only a program that runs to its end leaves the mark, so `sys.exit(0)` passes nothing.
_HARNESS = """
import os, pathlib, resource, sys
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
mark = pathlib.Path("passed").absolute()
exec(compile(pathlib.Path("program.py").read_bytes(), "program.py", "exec"), {})
mark.touch()
os._exit(0)
"""


def passes(program: str, timeout: float = TIMEOUT_SECONDS) -> bool:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "program.py").write_text(program, encoding="utf-8", errors="replace")
        with subprocess.Popen(
            [sys.executable, "-I", "-c", _HARNESS],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=folder,
            env={"OMP_NUM_THREADS": "1"},  # and none of the user's tokens
            start_new_session=True,
        ) as process:
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(timeout)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        return Path(folder, "passed").exists()


class CodeEval:
    """The interface of the `code_eval` metric, which lm-eval's code tasks would fetch from the Hub."""

    def compute(
        self, references: Sequence[str], predictions: Sequence[Sequence[str]], k: Sequence[int]
    ) -> tuple[dict[str, float], None]:
        counts = [
            (len(candidates), sum(not passes(f"{candidate}\n{tests}") for candidate in candidates))
            for tests, candidates in zip(references, predictions, strict=True)
        ]
        scores = {
            f"pass@{n}": sum(1 - math.comb(failed, n) / math.comb(total, n) for total, failed in counts) / len(counts)
            for n in k
            if all(total >= n for total, _ in counts)
        }
        return scores, None


@contextlib.contextmanager
def local_code_eval() -> Iterator[None]:
    """Task modules that are imported inside this block get `CodeEval`. They load their metric on import."""
    import evaluate

    load = evaluate.load

    def load_locally(path: str, *args: Any, **kwargs: Any) -> Any:
        return CodeEval() if path == "code_eval" else load(path, *args, **kwargs)

    with mock.patch.object(evaluate, "load", load_locally):
        yield
