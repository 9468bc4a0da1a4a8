"""One split of local data, from whatever format, as a data set that knows where each row was written."""

import bisect
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from diffulex.contract.errors import UsageError
from diffulex.loading.files import lfs_hint, read_text

from .fields import Fields
from .spreadsheets import read_sheet, restore_types

SUFFIXES = (".jsonl", ".json", ".parquet", ".csv", ".tsv")
_ARCHIVES = (".gz", ".zip", ".zst", ".bz2", ".xz")
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_NOT_BLANK = re.compile(r"\S")

Row = dict[str, Any]


@dataclass(frozen=True)
class Table:
    dataset: datasets.Dataset
    places: list[str]
    """For each row, its file and its line or number."""

    def row_of(self, doc: Mapping[str, Any], index: int) -> int:
        """A task may filter, reorder and rewrite the rows, so this is the one that agrees most with its document."""
        agreement = [sum(doc.get(name) == value for name, value in row.items()) for row in self.dataset]
        return max(range(len(agreement)), key=lambda row: (agreement[row], row == index))

    def blame(self, row: int, error: Exception, task: str) -> UsageError:
        """For what a task's templates or functions raised on a row."""
        cause = f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"
        if isinstance(error, KeyError) or cause.endswith("is undefined"):
            return self.lacking(row, cause, task)
        return UsageError(f"{self.places[row]}: the task {task} can't use this row ({cause}).")

    def lacking(self, row: int, cause: str, task: str) -> UsageError:
        file, _, position = self.places[row].rpartition(", ")
        return UsageError(
            f"{file} lacks a field that the task {task} needs ({cause}, on {position}). Its columns are "
            f"{', '.join(self.dataset.column_names)}. eval.dataset_columns.FIELD=COLUMN gives one the task's name."
        )


class _Part(NamedTuple):
    rows: list[Row]
    places: list[str]
    features: datasets.Features | None = None


def read_table(paths: Sequence[Path], fields: Fields) -> Table:
    """Each path is a file, or a folder that `Dataset.save_to_disk` wrote."""
    parts = [_renamed(_read(path, fields), path, fields) for path in paths]
    rows, places = [row for part in parts for row in part.rows], [place for part in parts for place in part.places]
    if not rows:
        raise UsageError(f"{paths[0]} holds no documents.")
    if all(map(_is_sheet, paths)):
        empty = dict.fromkeys(_names(rows), "")
        rows = [empty | row for row in rows]
        restore_types(rows, places, fields)
    columns = {name: [row.get(name) for row in rows] for name in _names(rows)}
    features = parts[0].features if all(part.features == parts[0].features for part in parts) else None
    if features is None:
        # A scorer of the task's own compares numbers as it sees fit.
        as_written = fields.names - fields.in_scorer
        columns = {name: _column(name, values, places, name in as_written) for name, values in columns.items()}
    return Table(datasets.Dataset.from_dict(columns, features), places)


def _column(name: str, values: list[Any], places: list[str], as_written: bool) -> list[Any]:
    if as_written and float in (kinds := _kinds(values)) and kinds & {int, bool}:
        values = _with_numbers_as_text(values)  # one float would make Arrow store 4 as 4.0
    try:
        pa.array(values)
    except (pa.ArrowException, OverflowError) as error:
        place = places[first_failing(lambda count: pa.array(values[:count]), len(values))]
        raise UsageError(f"{place}: its {name!r} is of another type than in the rows before it ({error}).") from None
    return values


def first_failing(attempt: Callable[[int], object], rows: int) -> int:
    """The row from which on `attempt(count)`, which takes the first `count` rows, raises."""

    def fails(row: int) -> bool:
        try:
            attempt(row + 1)
        except Exception:
            return True
        return False

    return bisect.bisect_left(range(rows - 1), True, key=fails)


def _is_sheet(path: Path) -> bool:
    if path.suffix.lower() == ".txt":  # what Excel calls a sheet with tabs
        return not read_text(path).lstrip().startswith(("{", "["))
    return path.suffix.lower() in (".csv", ".tsv")


def _read(path: Path, fields: Fields) -> _Part:
    if path.suffix.lower() in _WORKBOOKS:
        raise UsageError(f"{path} is a workbook. Save its sheet as CSV in UTF-8.")
    if path.suffix.lower() in _ARCHIVES:
        raise UsageError(f"{path} is compressed. Unpack it first.")
    if path.is_dir() or path.suffix.lower() in (".parquet", ".arrow"):
        table = _arrow(path)
        return _numbered(table.to_list(), path)._replace(features=table.features)
    found = read_sheet(path, fields) if _is_sheet(path) else _json_values(path)
    if len(found) == 1 and (rows := _whole_table(found[0][1], path, fields)) is not None:
        return _numbered(rows, path)
    return _Part([row for _, row in found], [f"{path}, line {line}" for line, _ in found])


def _numbered(rows: list[Row], path: Path) -> _Part:
    return _Part(rows, [f"{path}, row {number}" for number in range(1, len(rows) + 1)])


def _json_values(path: Path) -> list[tuple[int, Any]]:
    """Each with the line that it starts on. pandas and datasets would retype numbers and dates, and name no line."""
    text, values, line, start, end = read_text(path), [], 1, 0, 0
    while found := _NOT_BLANK.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UsageError(
                f"{path}, line {error.lineno}: not valid JSON ({error.msg.removesuffix(' at')})."
            ) from None
        values.append((line, value))
    return values


def _arrow(path: Path) -> datasets.Dataset:
    try:
        if path.is_dir():
            return datasets.Dataset.load_from_disk(str(path))
        if path.suffix.lower() == ".arrow":
            return datasets.Dataset.from_file(str(path))
        return datasets.Dataset(parquet.ParquetFile(path).read())
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        hint = ""
        if path.is_file() and not isinstance(error, PermissionError):
            with path.open("rb") as file:
                hint = lfs_hint(file.read(64).decode(errors="replace"))
        raise UsageError(f"Can't read {path}: {str(error).rstrip('.')}.{hint}") from None


def _whole_table(value: Any, path: Path, fields: Fields) -> list[Row] | None:
    """The rows, if a file's only value is an array or a table in one of pandas' orientations, and no document."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    inner, kinds, known = list(value.values()), set(map(type, value.values())), fields.count_in(value)
    records = [each for each in inner if isinstance(each, list) and each and isinstance(each[0], dict)]
    if len(records) == 1 and fields.count_in(records[0][0]) > known:  # under a key such as "data"
        return records[0]
    if kinds == {dict} and (fields.count_in(inner[0]) > known or all(map(str.isdecimal, value))):
        return inner
    if kinds != {list} and (kinds != {dict} or (len(inner) == 1 and not all(map(str.isdecimal, inner[0])))):
        return None
    try:
        is_split = value.keys() - {"index"} == {"columns", "data"}
        frame = pd.DataFrame(**(value if is_split else {"data": value}), dtype=object)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path}: its columns don't form a table ({error}).") from None
    return frame.where(frame.notna(), None).rename(columns=str).to_dict("records")


def _names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _renamed(part: _Part, path: Path, fields: Fields) -> _Part:
    if odd := [place for row, place in zip(part.rows, part.places, strict=True) if not isinstance(row, dict)]:
        raise UsageError(f"{odd[0]}: expected a JSON object.")
    if not part.rows:
        return part
    columns = fields.renamed(_names(part.rows), path).items()
    rows = [{field: row.get(column) for field, column in columns} for row in part.rows]
    features = part.features and datasets.Features({field: part.features[column] for field, column in columns})
    return _Part(rows, part.places, features)


def _kinds(value: Any) -> set[type]:
    return set().union(*map(_kinds, value)) if isinstance(value, list) else {type(value)}


def _with_numbers_as_text(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_numbers_as_text(inner) for inner in value]
    if isinstance(value, float) and math.isnan(value):
        return None
    return str(value) if type(value) in (int, float) else value
