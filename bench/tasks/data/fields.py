"""The fields that a task reads from its documents, and the columns of a user's table that stand for them."""

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, nodes

from diffulex.contract.errors import UsageError, unknown


class Fields:
    """A task declares none, so they are the variables of its templates and the words that its functions quote."""

    def __init__(self, definition: Mapping[str, Any], columns: Mapping[str, str]) -> None:
        """`columns` gives, for a task's field, the user's column that holds it."""
        readers = {key: value for key, value in definition.items() if key.startswith(("doc_to", "process_"))}
        self._choices, self._columns = definition.get("doc_to_choice"), columns
        texts = [each for each in readers.values() if isinstance(each, str)]  # a template, or a field's bare name
        templates = nodes.Template([Environment().parse(text) for text in texts])
        text, target = (str(readers.get(key)) for key in ("doc_to_text", "doc_to_target"))
        self.names = {*texts, *_variables(templates.find_all(nodes.Name))}.union(*map(_quoted, readers.values()))
        self.in_scorer = _quoted(readers.get("process_results"))
        self.printed = {text, target}.union(*(_variables(each.nodes) for each in templates.find_all(nodes.Output)))
        """Those that the prompt or the target shows as they stand."""
        self.labels = _variables(each.arg for each in templates.find_all(nodes.Getitem))
        """Those that pick one of several choices."""
        if self._choices is not None:
            self.labels.add(target)
        self._spellings = {_spelling(name): name for name in sorted(self.names)}
        self._known = self._spellings.keys() | {_spelling(column) for column in columns.values()}

    def count_in(self, header: Iterable[str]) -> int:
        return len(self._known.intersection(map(_spelling, header)) - {""})

    def renamed(self, header: Sequence[str], path: Path) -> dict[str, str]:
        """The column for each field of the documents. A column that the task doesn't read keeps its name."""
        chosen = {field: self._column(field, column, header, path) for field, column in self._columns.items()}
        found: dict[str, str] = {}
        for column in header:
            field = self._spellings.get(_spelling(column), column)
            if column in self.names or field in header:
                field = column
            if column not in chosen.values() and field not in chosen and found.setdefault(field, column) != column:
                raise UsageError(
                    f"{path}: both {found[field]!r} and {column!r} may be the field {field!r}. "
                    f"Choose with eval.dataset_columns.{field}=COLUMN."
                )
        return found | chosen

    def choices(self, row: Mapping[str, Any]) -> Sequence[Any]:
        """As far as they can be told without running the task."""
        found = row.get(self._choices.strip("{} ")) if isinstance(self._choices, str) else self._choices
        return found if isinstance(found, list) else []

    def _column(self, field: str, column: str, header: Sequence[str], path: Path) -> str:
        alike = [column] if column in header else [name for name in header if _spelling(name) == _spelling(column)]
        if len(alike) != 1:
            raise UsageError(f"{path}, for eval.dataset_columns.{field}: {unknown('column', column, header)}")
        return alike[0]


def _spelling(name: str) -> str:
    return "_".join(re.findall(r"[^\s_-]+", name.casefold()))


def _variables(expressions: Iterable[nodes.Node]) -> set[str]:
    return {each.name for each in expressions if isinstance(each, nodes.Name)}


def _quoted(reader: object) -> set[str]:
    return set(re.findall(r"""["'](\w[\w .-]*)["']""", inspect.getsource(reader) if inspect.isfunction(reader) else ""))
