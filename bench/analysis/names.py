"""What settings are called in a table or a legend. A path would say whose paper it is, so it gives way to a name."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from diffulex.contract.errors import unknown

from ..store import Record
from .fingerprint import OF_DATA, STRATEGY

_PATH = re.compile(r"(~|\.\.?)?/|.*\.py:")
_STEP = re.compile(r"(.*(?:checkpoint|ckpt|steps?|iter))[-_=]?(\d+)(?![^\W_]|\.\d)|(.*/|)(\d+)$", re.IGNORECASE)


def short(key: str) -> str:
    return "strategy" if key == STRATEGY else key.split(".", 1)[-1]


def key_named(word: str, keys: Collection[str], what: str) -> str:
    """The key that a user means, with or without its section."""
    names = {name: key for key in keys for name in (short(key), key.rpartition(".")[2])} | {key: key for key in keys}
    if word not in names:
        raise unknown(what, word, names)
    return names[word]


def named(settings: Sequence[Record]) -> list[Record]:
    """Each path is cut to its class, file or folder, with as much before that as tells it from the others."""
    paths: dict[str, set[str]] = {}
    for key, value in (item for each in settings for item in each.items() if isinstance(item[1], str)):
        paths.setdefault(key, set()).add(value)
    return [
        {key: _name(value, paths[key]) if _is_path(key, value) else value for key, value in each.items()}
        for each in settings
    ]


def split_step(name: str) -> tuple[str, int | None]:
    """A checkpoint's name without its training step, and that step: `a/checkpoint-500` is `a/checkpoint` at 500."""
    if found := _STEP.match(name):
        return (found[1] or found[3]) + name[found.end() :], int(found[2] or found[4])
    return name, None


def _is_path(key: str, value: Any) -> bool:
    is_text = key.startswith(("eval.", "task.")) and key not in OF_DATA
    return isinstance(value, str) and not is_text and _PATH.match(value) is not None


def _name(path: str, others: Collection[str]) -> str:
    # Two trainings must differ in more than their steps, or their checkpoints would pass for those of one.
    rivals = [other for other in others if split_step(other)[0] != split_step(path)[0]]
    taken = {split_step(tail)[0] for other in rivals for tail in _tails(other)}
    taken |= {tail for other in others if other != path for tail in _tails(other)}
    return next((tail for tail in _tails(path) if taken.isdisjoint([tail, split_step(tail)[0]])), path)


def _tails(path: str) -> list[str]:
    """From the shortest. A name that is no path stays whole."""
    if not _PATH.match(path):
        return [path]
    return [path[cut.end() :].rstrip("/") for cut in re.finditer(r"^|/(?=.)|\.py:", path)][::-1]
