"""The fields that a task reads from its documents, and the columns of a user's table that stand for them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

from diffulex.contract.errors import UsageError, unknown


class Fields:
    """A task declares none, so they are the words of its templates and the strings in its functions."""

    def __init__(self, definition: Mapping[str, Any], columns: Mapping[str, str]) -> None:
        """`columns` gives, for a task's field, the user's column that holds it."""
        readers = {key: value for key, value in definition.items() if key.startswith(("doc_to", "process_"))}
        self._definition, self._columns = definition, columns
        self._code = " ".join(
            expression
            for template in readers.values()
            if isinstance(template, str)
            for expression in re.findall(r"(?s)\{[{%].*?[%}]\}|\A[^{]+\Z", template)
        )
        self.in_scorer = set(_strings(getattr(readers.get("process_results"), "__code__", None)))
        self.names = set(re.findall(r"\w+", self._code))
        self.names |= {text for each in readers.values() for text in _strings(getattr(each, "__code__", None))}
        self.names |= {each for each in readers.values() if isinstance(each, str)}
        self._spellings = {_spelling(name): name for name in sorted(self.names)}
        self._known = self._spellings.keys() | {_spelling(column) for column in columns.values()}

    def count_in(self, header: Sequence[str]) -> int:
        return len(self._known.intersection(map(_spelling, header)) - {""})

    def renamed(self, header: Sequence[str], path: Path) -> dict[str, str]:
        """The column for each field of the documents. A column that the task doesn't read keeps its name."""
        chosen = {field: self._column(field, column, header, path) for field, column in self._columns.items()}
        found: dict[str, str] = {}
        for column in header:
            field = self._spellings.get(_spelling(column), column)
            if column in self.names or field in header:
                field = column
            if column in chosen.values() or field in chosen:
                continue
            if found.setdefault(field, column) != column:
                raise UsageError(
                    f"{path}: both {found[field]!r} and {column!r} may be the field {field!r}. "
                    f"Choose with eval.dataset_columns.{field}=COLUMN."
                )
        return found | chosen

    def is_label(self, field: str) -> bool:
        """Whether the field picks one of several choices."""
        if self._definition.get("doc_to_choice") is not None and field == self._definition.get("doc_to_target"):
            return True
        return bool(re.search(rf"\[\s*{re.escape(field)}\s*\]", self._code))

    def is_printed(self, field: str) -> bool:
        """Whether the prompt or the target shows the field as it stands."""
        named = field in (self._definition.get("doc_to_text"), self._definition.get("doc_to_target"))
        return named or bool(re.search(rf"\{{\{{\s*{re.escape(field)}\s*\}}\}}", self._code))

    def choices(self, row: Mapping[str, Any]) -> Sequence[Any]:
        """As far as they can be told without running the task."""
        source = self._definition.get("doc_to_choice")
        found = row.get(source.strip("{} ")) if isinstance(source, str) else source
        return found if isinstance(found, list) else []

    def _column(self, field: str, column: str, header: Sequence[str], path: Path) -> str:
        for same in (lambda name: name == column, lambda name: _spelling(name) == _spelling(column)):
            if len(found := list(filter(same, header))) == 1:
                return found[0]
        if field in header and column in self.names:
            raise UsageError(f"eval.dataset_columns goes from the task's field to your column: {column}={field}.")
        raise UsageError(f"{path}, for eval.dataset_columns.{field}: {unknown('column', column, header)}")


def _spelling(name: str) -> str:
    return "_".join(re.findall(r"[^\s_-]+", name.casefold()))


def _strings(code: CodeType | None) -> Iterator[str]:
    for constant in code.co_consts if code else ():
        if isinstance(constant, CodeType):
            yield from _strings(constant)
        elif isinstance(constant, str):
            yield constant
