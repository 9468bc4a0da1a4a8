"""YAML, JSON and JSON Lines, read as people save them, with errors that name the file and the line."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from diffulex.contract.errors import UsageError
from diffulex.loading.files import read_text


def read_mapping(path: Path, *, may_be_empty: bool = False) -> tuple[dict[str, Any], dict[str, int]]:
    """The mapping in a YAML or JSON file, and the line of each dotted key."""
    text = read_text(path)
    is_json = text.lstrip().startswith("{")
    if is_json:
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not
    try:
        node, document = yaml.compose(text, yaml.SafeLoader), yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}, line {line}: not valid YAML or JSON ({error.problem}).") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{path}, line {line}: it holds the control character {error.character:#x}.") from None
    except ValueError as error:  # what looks like a date but is none
        raise UsageError(f"{path}: {error}. Put that value in quotes.") from None
    if is_json:
        with contextlib.suppress(json.JSONDecodeError):  # then it is YAML in braces
            document = json.loads(text)  # YAML would leave an escaped emoji as two halves
    if document is None and may_be_empty:
        return {}, {}
    if not isinstance(document, dict):
        raise UsageError(f"{path}, line 1: expected a mapping with the sections engine and eval.")
    return document, dict(_key_lines(node, "", path))


def _key_lines(node: yaml.Node | None, prefix: str, path: Path) -> Iterator[tuple[str, int]]:
    if not isinstance(node, yaml.MappingNode) or prefix.count(".") > 2:  # an alias can nest a mapping in itself
        return
    seen: dict[str, int] = {}
    for key, value in node.value:
        name, line = f"{prefix}{key.value}", key.start_mark.line + 1
        if name in seen:
            raise UsageError(f"{path}, line {line}: {name} is set on line {seen[name]} already.")
        seen[name] = line
        yield name, line
        yield from _key_lines(value, f"{name}.", path)


def read_rows(path: Path) -> list[tuple[int, dict[str, Any]]]:
    """The objects of JSON Lines or of one JSON array, each with the line that it starts on."""
    text, rows, decoder = read_text(path), [], json.JSONDecoder()
    position, end, line, between = 0, len(text), 1, " \t\r\n"
    try:
        if text.lstrip().startswith("["):
            decoder.decode(text)
            position, end, between = text.index("[") + 1, text.rindex("]"), between + ","
        counted = 0
        while position < end:
            if text[position] in between:
                position += 1
                continue
            line, counted = line + text.count("\n", counted, position), position
            row, position = decoder.raw_decode(text, position)
            if not isinstance(row, dict):
                raise UsageError(f"{path}, line {line}: expected a JSON object.")
            rows.append((line, row))
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: not valid JSON ({error.msg.removesuffix(' at')}).") from None
    return rows
