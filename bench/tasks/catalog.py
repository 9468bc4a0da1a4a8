"""Finds lm-eval's tasks by name, without the minute that it takes to index all of them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from lm_eval.tasks import TaskManager

from diffulex.contract.errors import UsageError, nearest

from .private import BUILT_IN, Entry, Kind, load_yaml

_SHIPPED = [Path(__file__).parent / name for name in ("puzzles", "records", "gsm8k")]
_NAME = re.compile(rb"""^["']?(?:task|group)["']?: *["']?([\w.-]+)""", re.MULTILINE)


def manager_for(name: str, include_path: str | None, also: Iterable[str] = ()) -> TaskManager:
    """A task manager that knows `name` and its members. `also` are further names to suggest for a typo."""
    own = [*_SHIPPED, *([Path(include_path).expanduser()] if include_path else [])]
    if include_path and not own[-1].is_dir():
        raise UsageError(f"eval.include_path is {include_path}, which is not a folder.")
    named = [[folder] for folder in sorted(BUILT_IN.iterdir(), reverse=True) if name.startswith(folder.name)]
    for folders in ([], *named):
        if manager := _manager(name, folders, own):
            return manager
    known, mentions = _search(name)
    if manager := _manager(name, [known[name]] if name in known else mentions, own):
        return manager
    for path in sorted(own[-1].rglob("*.yaml")):  # lm-eval passes over a broken file in silence
        try:
            load_yaml(path, resolve_func=False)
        except (yaml.YAMLError, OSError, ValueError) as error:
            raise UsageError(f"There is no task {name!r}, and {path} can't be read: {error}") from None
    names = [*known, *TaskManager(include_path=own, include_defaults=False).all_tasks, *also]
    close = nearest(name, names)
    hint = f"Did you mean {close!r}?" if close else "`lm-eval ls tasks` lists them."
    hint += "" if include_path else " For a task of your own, give its folder as eval.include_path."
    raise UsageError(f"Unknown task {name!r}. {hint}")


def _manager(name: str, folders: list[Path], own: list[Path]) -> TaskManager | None:
    manager = TaskManager(include_path=[*folders, *own], include_defaults=False)
    if (entry := manager.task_index.get(name)) is None:
        return None
    # The members of a group, and the tasks of a built-in tag, may lie in any folder.
    lacking = any(definition is None for _, definition in members(name, manager.task_index))
    return TaskManager(include_path=own) if lacking or (entry.kind is Kind.TAG and folders) else manager


def members(name: str, index: Mapping[str, Entry]) -> Iterator[tuple[str, dict[str, Any] | None]]:
    """A name and all below it, each with its definition, or with None if the index lacks it."""
    entry = index.get(name)
    yield name, entry and (entry.cfg or {})
    if entry and entry.kind in (Kind.GROUP, Kind.TAG):
        listed = sorted(entry.tags) if entry.kind is Kind.TAG else (entry.cfg or {}).get("task") or []
        for child in _names([listed] if isinstance(listed, str) else listed):
            yield from members(child, index)


def _names(listed: list[Any]) -> Iterator[str]:
    for item in listed:
        inner = item if isinstance(item, str) else item.get("task", item.get("group"))
        yield from _names(inner) if isinstance(inner, list) else [inner]


def _search(name: str) -> tuple[dict[str, Path], list[Path]]:
    """Without parsing YAML: the folder of each built-in task or group, and those that may have the tag `name`."""
    known, mentions = dict[str, Path](), set[Path]()
    tag = re.compile(rb"""(?:tag["']?:|-) *["']?""" + re.escape(name.encode()) + rb"""["']?\s""")
    for folder in (each for each in BUILT_IN.iterdir() if each.is_dir()):
        text = b"\n".join(path.read_bytes() for path in folder.rglob("*yaml") if path.is_file())
        known |= dict.fromkeys(map(bytes.decode, _NAME.findall(text)), folder)
        if tag.search(text):
            mentions.add(folder)
    return known, sorted(mentions)
