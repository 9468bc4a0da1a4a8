"""Records engine steps with torch's profiler."""

import re
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from diffulex.contract.errors import UsageError
from diffulex.contract.options import Checked, option

_PLAIN_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")


@dataclass(frozen=True, kw_only=True)
class ProfilerOptions(Checked):
    torch_profiler_dir: str | None = option(None, "Folder for traces. Profiling is off without it.")
    profiler: Literal["torch"] | None = option(None, "The only profiler there is.")
    profiler_record_shapes: bool = option(False, "Record the shapes of each op's inputs.")
    profiler_memory: bool = option(False, "Record allocations.")
    profiler_with_stack: bool = option(False, "Record Python stacks.")
    profiler_delay_iterations: int = option(0, "Steps to let pass before recording.", low=0)
    profiler_max_iterations: int = option(1000, "Most steps in a trace. 0 is no limit.", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.profiler and not self.torch_profiler_dir:
            raise UsageError("The profiler needs a folder for its traces: set torch_profiler_dir.")


def check_prefix(prefix: object) -> str:
    if prefix is None:
        return "diffulex"
    if not isinstance(prefix, str) or not _PLAIN_NAME.fullmatch(prefix) or ".." in prefix:
        raise UsageError("profile_prefix must be a plain name: up to 100 letters, digits, '_', '-' and single dots.")
    return prefix


class Profiler:
    """torch records only the thread that starts it, so every method belongs on the one that steps the engine."""

    def __init__(self, options: ProfilerOptions) -> None:
        assert options.torch_profiler_dir
        self._options = options
        self._folder = Path(options.torch_profiler_dir).expanduser().resolve()
        self._trace: Path | None = None
        self._recording: torch.profiler.profile | None = None
        self._steps = 0
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError as error:
            raise UsageError(f"Cannot write to torch_profiler_dir {self._folder}: {error.strerror}.") from None

    @property
    def is_started(self) -> bool:
        return self._trace is not None

    def start(self, prefix: str | None = None) -> None:
        if self.is_started:
            raise UsageError("A profile is being recorded already.")
        self._trace = self._folder / f"{check_prefix(prefix)}.{time.time_ns()}.pt.trace.json"
        self._steps = -self._options.profiler_delay_iterations
        if not self._steps:
            self._record()

    def step(self) -> None:
        """Call it after each engine step."""
        if self.is_started:
            self._steps += 1
            if not self._steps:
                self._record()
            elif self._steps == self._options.profiler_max_iterations:
                self._write()

    def stop(self) -> Path | None:
        """The trace's file, or None if the delay had not passed."""
        if self._trace is None:
            raise UsageError("No profile is being recorded.")
        try:
            self._write()
            return self._trace if self._steps >= 0 else None
        finally:
            self._trace = None

    def _record(self) -> None:
        self._recording = torch.profiler.profile(
            record_shapes=self._options.profiler_record_shapes,
            profile_memory=self._options.profiler_memory,
            with_stack=self._options.profiler_with_stack,
        )
        self._recording.start()

    def _write(self) -> None:
        recording, self._recording = self._recording, None
        if recording is not None:
            recording.stop()
            self._folder.mkdir(parents=True, exist_ok=True)
            recording.export_chrome_trace(str(self._trace))
