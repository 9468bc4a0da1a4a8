"""CSV and TSV as spreadsheets and pandas save them. A cell stays text, so that 007 and 1,000 keep their form."""

import ast
import csv
import io
import itertools
import json
import operator
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from diffulex.contract.errors import UsageError, warn
from diffulex.loading.files import read_text

from .fields import Fields

_SEPARATORS = (",", ";", "\t", "|")
_MOST_LINES_ABOVE_HEADER = 50
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_GROUPED_BY_POINTS = re.compile(r"-?[1-9]\d{0,2}(\.\d{3})+")
_BOOLEANS = {"true": True, "false": False}


def read_sheet(path: Path, fields: Fields) -> list[tuple[int, dict[str, str]]]:
    """The rows below the header, each with the line that it starts on."""
    lines = list(io.StringIO(read_text(path), newline=None))
    if not any(map(str.strip, lines)):
        return []
    start, separator = _find_header(lines, path, fields)
    # A table that is laid out for the eye shows it in its header.
    padded = f"{separator} " in lines[start] or f" {separator}" in lines[start]
    (_, header), *records = _records(lines, start, separator, padded, path)
    names = [name.strip() for name in header]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise UsageError(f"{path}, line {start + 1}: the header has {twice!r} twice.")
    width = max((index for index, name in enumerate(names, 1) if name), default=0)
    rows = []
    for line, cells in records:
        if any(map(str.strip, cells[width:])):
            raise UsageError(
                f"{path}, line {line}: it has more cells than the header on line {start + 1}. "
                f"Put text that holds {separator!r} in double quotes."
            )
        if any(map(str.strip, cells)) and cells != header:  # files that were joined repeat their header
            named = itertools.zip_longest(names, cells, fillvalue="")
            rows.append((line, {name: cell for name, cell in named if name}))
    _warn_of_layout(rows, separator, path, fields)
    return rows


def _warn_of_layout(rows: list[tuple[int, dict[str, str]]], separator: str, path: Path, fields: Fields) -> None:
    """What is likelier a habit of spreadsheets than data. It is read as it stands."""
    cells = [(line, cell) for line, row in rows for name, cell in row.items() if fields.count_in([name])]
    if line := next((line for line, cell in cells if cell.strip() and cell != cell.strip(" ")), None):
        warn(f"{path}, line {line}: a cell has spaces around its text, and the task gets them too.")
    # Semicolons separate the cells where a comma is the decimal mark.
    grouped = ((line, cell) for line, cell in cells if separator == ";" and _GROUPED_BY_POINTS.fullmatch(cell))
    if found := next(grouped, None):
        warn(f"{path}, line {found[0]}: {found[1]} is read with a decimal point. If that groups thousands, remove it.")
    if rows and re.fullmatch(r"(?i)(grand )?(totals?|sum):?", next(iter(rows[-1][1].values())).strip()):
        warn(f"{path}, line {rows[-1][0]}: this row looks like a total, and is scored as a document.")


def _find_header(lines: list[str], path: Path, fields: Fields) -> tuple[int, str]:
    """The first line that names most of the task's fields, and the separator under which it does."""
    declared = re.match(r'"?sep=(.)', lines[0], re.IGNORECASE)

    def likeness(place: tuple[int, str]) -> tuple[int, bool, bool]:
        cells = list(filter(None, next(csv.reader([lines[place[0]]], delimiter=place[1], skipinitialspace=True))))
        return fields.count_in(cells), len(cells) > 1, bool(cells)

    csv.field_size_limit(2**31 - 1)  # by default a long context would be an error
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    starts = range(bool(declared), min(len(lines), _MOST_LINES_ABOVE_HEADER))
    places = list(itertools.product(starts, [declared[1]] if declared else [usual, *_SEPARATORS]))
    return max(places, key=likeness, default=(0, ","))


def _records(lines: list[str], start: int, separator: str, padded: bool, path: Path) -> Iterator[tuple[int, list[str]]]:
    # pandas would not say on which line a row starts, and its fast parser drops a stray quote without a word.
    reader, line = csv.reader(lines[start:], delimiter=separator, skipinitialspace=padded, strict=True), start + 1
    try:
        for cells in reader:
            yield line, [cell.strip(" ") for cell in cells] if padded else cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {line}: its quotes don't pair up ({error}). A quote inside a cell is written twice."
        ) from None


def restore_types(rows: list[dict[str, Any]], places: list[str], fields: Fields) -> None:
    """Give back the lists, labels and truth values that a task computes with, and that saving turned into text."""
    for name in sorted(fields.names & rows[0].keys(), key=lambda name: name in fields.labels):
        cells = [row[name] for row in rows]
        choices = [fields.choices(row) for row in rows] if name in fields.labels else None
        values: list[Any] = [_BOOLEANS.get(cell.strip().lower()) for cell in cells]
        if choices is None and name in fields.printed:
            continue
        if choices and all(map(operator.contains, choices, cells)):
            _check_labels(name, cells, choices, places)
            continue
        if None in values:
            values = [_number(cell) if choices else _structure(cell) for cell in cells]
        if 2 * values.count(None) > len(values):
            continue
        if None in values:
            odd, kind = values.index(None), "choice's number" if choices else "list or object"
            raise UsageError(f"{places[odd]}: the {name} {cells[odd]!r} is no {kind}, as it is in other rows.")
        for row, value in zip(rows, values, strict=True):
            row[name] = value


def _check_labels(name: str, cells: list[str], choices: list[Sequence[Any]], places: list[str]) -> None:
    """A choice's text can't be told from its number where the choices are small numbers."""
    if all(_number(cell) in range(len(among)) for cell, among in zip(cells, choices, strict=True)):
        for cell, among, place in zip(cells, choices, places, strict=True):
            if among.index(cell) != int(cell):
                raise UsageError(f"{place}: the {name} {cell} may be a choice or a choice's number. Save it as JSON.")


def _number(cell: str) -> int | None:
    return int(cell) if cell.strip().isdecimal() else None


def _structure(cell: str) -> list[Any] | dict[str, Any] | None:
    """A list or an object as JSON, Python or NumPy writes it."""
    text = cell.strip()
    if not text.startswith(("[", "{")):
        return None
    if re.fullmatch(rf"\[(?:(?:{_QUOTED})\s*)+\]", text):  # with no commas, Python would join the strings
        text = f"[{', '.join(re.findall(_QUOTED, text))}]"
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError):
            continue
        return value if isinstance(value, list | dict) else None
    return None
