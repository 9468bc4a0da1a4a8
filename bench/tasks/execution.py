"""Runs generated code against a task's tests. The process is separate and timed, but it is no sandbox."""

import contextlib
import math
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from unittest import mock

from .private import replace_in_task

TIMEOUT_SECONDS = 10.0
FENCE = "```"

_OUTCOMES = ContextVar[Counter[str] | None]("outcomes", default=None)


def outcome(program: str, timeout: float = TIMEOUT_SECONDS) -> str:
    """Either "passed", if the program runs to its end, or why it didn't: syntax, assertion, exception or time."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "program.py").write_text(program, encoding="utf-8", errors="replace")
        with subprocess.Popen(
            [sys.executable, "-I", str(Path(__file__).with_name("supervisor.py")), str(timeout)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=folder,
            env={"OMP_NUM_THREADS": "1"},  # and none of the user's tokens
            start_new_session=True,
            text=True,
        ) as supervisor:
            assert supervisor.stdout is not None
            if not (said := supervisor.stdout.readline().strip()):
                raise RuntimeError(f"The process that runs the program ended with status {supervisor.wait()}.")
            return said


def passes(program: str, timeout: float = TIMEOUT_SECONDS, copies: int = 1) -> bool:
    found = outcome(program, timeout)
    if (recorded := _OUTCOMES.get()) is not None:
        recorded[found] += copies
    return found == "passed"


@contextlib.contextmanager
def recorded_outcomes() -> Iterator[Counter[str]]:
    """Those of the programs that a scorer runs within the block, which itself gives only a number."""
    token = _OUTCOMES.set(outcomes := Counter[str]())
    try:
        yield outcomes
    finally:
        _OUTCOMES.reset(token)


class CodeEval:
    """The interface of the `code_eval` metric, which lm-eval's code tasks would fetch from the Hub."""

    def compute(
        self, references: Sequence[str], predictions: Sequence[Sequence[str]], k: Sequence[int]
    ) -> tuple[dict[str, float], None]:
        counts = []
        for tests, candidates in zip(references, predictions, strict=True):
            programs = Counter(f"{code}\n{tests}" for code in candidates)
            counts.append((len(candidates), sum(n for each, n in programs.items() if not passes(each, copies=n))))
        scores = {
            f"pass@{n}": sum(1 - math.comb(failed, n) / math.comb(total, n) for total, failed in counts) / len(counts)
            for n in k
            if all(total >= n for total, _ in counts)
        }
        return scores, None


@contextlib.contextmanager
def local_code_eval() -> Iterator[None]:
    """Code tasks that are loaded inside this block run their programs here, and lm-eval's own get their scorers mended.

    A task's module loads its metric on import.
    """
    import evaluate

    load = evaluate.load

    def load_locally(path: str, *args: Any, **kwargs: Any) -> Any:
        return CodeEval() if path == "code_eval" else load(path, *args, **kwargs)

    with mock.patch.object(evaluate, "load", load_locally):
        yield
    replace_in_task("mbpp", extract_code_blocks=_rest_of_the_fence)
    replace_in_task("cruxeval", check_correctness=passes, extract_code_output=_asserted_output)


def _rest_of_the_fence(reply: str) -> str:
    """The prompt has opened it. lm-eval takes the first word for its language, and finds nothing if it stays open."""
    code, _, rest = reply.partition(FENCE)
    return code if code.strip() else rest.partition("\n")[2].partition(FENCE)[0]


def _asserted_output(doc: Mapping[str, Any], reply: str, cot: bool) -> str:
    """lm-eval strips a string of its quotes and cuts it at a #, which fails every right answer that is a string."""
    call, answer = f"assert f({doc['input']})", reply.rpartition("[ANSWER]")[2].partition("[/ANSWER]")[0]
    value = answer.rpartition(call)[2].split("==", 1)[-1] if "assert f" in answer else answer
    return f"{doc['code']}\n{call} == " + value.strip().partition("\n")[0]
