"""A run's folder. A kill at any moment leaves it readable."""

import csv
import io
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import ValidationError

from diffulex.contract.errors import UsageError
from diffulex.loading.files import read_text

from . import shapes

FORMAT = 1
CONFIG, RUN, SAMPLES, TRACES, SUMMARY = "config.yaml", "run.json", "samples.jsonl", "traces.jsonl", "summary.json"
SWEEP, LAUNCHER = "sweep.json", "launcher.json"
_SHAPES: dict[str, type[shapes.Shape]] = {
    **{RUN: shapes.Run, SAMPLES: shapes.Sample, TRACES: shapes.Trace, SUMMARY: shapes.Summary},
    **{SWEEP: shapes.Sweep, LAUNCHER: shapes.Launcher},
}

Record = dict[str, Any]


def new_folder(parent: Path, kind: str, label: str, fill: Callable[[Path], None]) -> Path:
    """A folder with a fresh name, which appears only once `fill` has written its first files."""
    draft = parent / f".{kind}_{os.getpid()}_{time.time_ns()}"
    draft.mkdir(parents=True)
    try:
        fill(draft)
        name = f"{kind}_{time.strftime('%Y%m%d_%H%M%S')}_{label}"
        folder, count = parent / name, 1
        while True:
            try:
                return draft.rename(folder)
            except OSError:
                if not folder.exists():
                    raise
            folder = parent / f"{name}_{(count := count + 1)}"
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    try:
        held = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise UsageError(f"Another process is still running {folder}.") from None
    with held:
        yield


def write_whole(path: Path, text: str) -> None:
    """Whenever the process dies, the file is either as it was or complete."""
    draft = path.with_name(f".{path.name}.part")
    try:
        with _naming(path), draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        with suppress(OSError):
            draft.unlink()  # on a full disk it holds the last free space
        raise


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    write_whole(path, csv_text(rows))


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it. Numbers stay numbers."""
    lines = []
    for row in rows:
        # With its own line end, the writer quotes a lone carriage return too, which would start a new row.
        csv.writer(line := io.StringIO()).writerow(f"'{cell}" if _is_formula(cell) else cell for cell in row)
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)


def _is_formula(cell: Any) -> bool:
    return isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))


def write_record(path: Path, record: Record) -> None:
    write_whole(path, json.dumps(record, indent=2) + "\n")


def write_lines(path: Path, records: Iterable[Record]) -> None:
    write_whole(path, "".join(json.dumps(record) + "\n" for record in records))


def append_line(path: Path, record: Record) -> None:
    with _naming(path), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """A failed write doesn't say which file it was."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


def read_record(path: Path) -> Record:
    return _parse(read_text(path), path, 1)


def read_lines(path: Path, *, may_be_torn: bool = False) -> list[Record]:
    """With `may_be_torn`, a missing file is an empty one, and a last line that a kill cut short is left out."""
    if may_be_torn and not path.exists():
        return []
    lines = read_text(path).split("\n")
    whole = lines[:-1] if may_be_torn else lines
    return [_parse(line, path, number) for number, line in enumerate(whole, 1) if line.strip()]


def config_in(folder: Path) -> Path:
    """Cut between two lines, a run's config is still a config, but of another run."""
    if (folder / RUN).exists() and "resume" not in read_text(folder / CONFIG):
        raise UsageError(f"{folder / CONFIG} is damaged: it ends before its last setting, eval.resume.")
    return folder / CONFIG


def _parse(text: str, path: Path, line: int) -> Record:
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {line + error.lineno - 1}: not valid JSON ({error.msg}).") from None
    where = f"{path}, line {line}" if path.suffix == ".jsonl" else path
    if (found := record.get("format") if isinstance(record, dict) else None) != FORMAT:
        raise UsageError(f"{where}: the format is {found!r}, and this version of Diffulex reads {FORMAT}.")
    try:
        _SHAPES.get(path.name, shapes.Shape).model_validate(record)
    except ValidationError as error:
        fault = error.errors()[0]
        raise UsageError(f"{where}: {'.'.join(map(str, fault['loc'])) or 'it'} is damaged. {fault['msg']}.") from None
    return record
