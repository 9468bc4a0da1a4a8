"""`diffulex doctor`: whether this machine runs the engine rightly, in a report to paste into a bug report."""

import functools
import multiprocessing
import platform
import queue
import time
import traceback
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from diffulex.devices import ask_the_driver, cpu_name
from diffulex.doctor.checks import TIMED, Check, Skipped


class Finding(NamedTuple):
    name: str
    verdict: str
    """ "ok", "skipped" or "FAILED"."""
    detail: str
    seconds: float = 0.0

    def __str__(self) -> str:
        return f"{self.verdict:8}{self.name} ({self.seconds:.0f} s){': ' * bool(self.detail)}{self.detail}"


def describe_machine() -> list[str]:
    installed = {
        name: next(iter(metadata.distributions(name=name)), None) for name in ("diffulex", "triton", "transformers")
    }
    versions = [f"{name} {found.version if found else 'missing'}" for name, found in installed.items()]
    lines = [
        ", ".join([*versions, f"torch {torch.__version__}", f"CUDA {torch.version.cuda or 'none'}"]),
        f"Python {platform.python_version()} on {platform.platform()}, {cpu_name()}",
    ]
    card, driver = ask_the_driver()
    return [*lines, f"{card}, driver {driver}"] if card else lines


def examine(checks: Mapping[str, Check], device: str) -> Iterator[Finding]:
    """Run every check, whatever becomes of the others, and give the findings in order."""
    # On a GPU most of the time goes to compiling kernels, for which several cores help. Timing has the card to itself.
    count = 1 if device == "cpu" else max(1, min(4, (psutil.cpu_count() or 1) // 2))
    workers, idle = [_Worker() for _ in range(count)], queue.SimpleQueue[_Worker]()
    for worker in workers:
        idle.put(worker)

    def run(name: str) -> Finding:
        worker = idle.get()
        try:
            return worker.run(name, checks[name], device)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(count)
    try:
        yield from threads.map(run, [name for name in checks if name != TIMED])
        if TIMED in checks:
            yield run(TIMED)
    finally:
        threads.shutdown(cancel_futures=True)
        for worker in workers:
            worker.stop()


class _Worker:
    """A process of its own, since a crash would end this one, and after a CUDA error a process can't use the card."""

    @functools.cached_property
    def _process(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def run(self, name: str, check: Check, device: str) -> Finding:
        began = time.perf_counter()
        try:
            verdict, detail = self._process.submit(_outcome, check, device).result()
        except BrokenProcessPool:
            verdict, detail = "FAILED", "Its process died."
            self.stop()
        if verdict == "FAILED" and device != "cpu":
            self.stop()
        return Finding(name, verdict, detail, time.perf_counter() - began)

    def stop(self) -> None:
        if process := vars(self).pop("_process", None):
            process.shutdown()


def _outcome(check: Check, device: str) -> tuple[str, str]:
    try:
        if (where := torch.device(device)).type == "cuda":
            torch.cuda.set_device(where.index or 0)
        return "ok", check(device) or ""
    except Skipped as reason:
        return "skipped", str(reason)
    except Exception as error:
        frame, words = traceback.extract_tb(error.__traceback__)[-1], " ".join(str(error).split())
        # A compiler's message has its point at the end.
        message = words if len(words) <= 600 else f"{words[:300]} ... {words[-300:]}"
        return "FAILED", f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}. {message}"
