"""Finds strategies and other packages' families. Built-in strategies come the same way as a third party's."""

import functools
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from diffulex.contract.errors import UsageError, unknown
from diffulex.contract.strategy import Strategy
from diffulex.plugins.files import Imported, import_file, sources_of


@functools.cache
def _entry_points(group: str) -> dict[str, metadata.EntryPoint]:
    found = {entry.name: entry for entry in metadata.entry_points(group=f"diffulex.{group}")}
    if not found:
        raise UsageError(
            f"No {group} are registered, so Diffulex is not installed. Run `pip install -e .` in its folder."
        )
    return found


def strategy_names() -> list[str]:
    return sorted(_entry_points("strategies"))


def is_built_in(name: str | type) -> bool:
    return find_strategy(name).__module__.startswith("diffulex.strategies.")


def find_strategy(name: str | type) -> type[Strategy[Any]]:
    """The class behind a registered name or `path/to/file.py:ClassName`. A class stands for itself."""
    if isinstance(name, type):
        found: Any = name
    elif isinstance(name, str) and names_a_file(name):
        found = from_file(name, type, "class")
    elif isinstance(name, str) and name in _entry_points("strategies"):
        found = _entry_points("strategies")[name].load()
    else:
        raise unknown("decoding strategy", name, strategy_names(), field="decoding_strategy")
    if not (isinstance(found, type) and issubclass(found, Strategy)):
        raise UsageError(f"{name} is not a subclass of diffulex.Strategy.")
    if found.__abstractmethods__:
        raise UsageError(f"{name} does not define {', '.join(sorted(found.__abstractmethods__))}.")
    return found


@functools.cache
def family_entry_points() -> dict[str, metadata.EntryPoint]:
    return {entry.name: entry for entry in metadata.entry_points(group="diffulex.families")}


def names_a_file(name: str) -> bool:
    return name.endswith(".py") or ".py:" in name


def module_of(name: str) -> ModuleType:
    """The file of `path/to/file.py:NAME`, imported."""
    return import_file(Path(name.rpartition(":")[0]).expanduser().resolve())


def code_of(name: str) -> Imported | None:
    """The sources behind a name, if it is that of a file."""
    sources = sources_of(module_of(name).__name__) if names_a_file(name) else None
    return sources and Imported(sources)


def from_file(name: str, kind: type, what: str) -> Any:
    if name.endswith(".py"):
        raise UsageError(f"Name the {what} too: {name}:{what.title()}Name.")
    (file, _, member), members = name.rpartition(":"), vars(module_of(name))
    if member not in members:
        raise unknown(f"{what} in {file},", member, (key for key in members if isinstance(members[key], kind)))
    return members[member]
