"""Lets a user's task import the files beside it: by their bare names, or as the fork of lm-eval that it came from."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import lm_eval.tasks

from .private import BUILT_IN

_PACKAGE = "lm_eval.tasks."
_FOLDERS: list[str] = []
"""What has been added to `sys.path`. It stays, since a scorer may import only when it runs."""


@contextlib.contextmanager
def importable(task_files: Iterable[Path]) -> Iterator[None]:
    """While the block runs, a fork's file takes the place of lm-eval's. A bare name hides nothing that is installed."""
    folders = [each for each in {file.resolve().parent for file in task_files} if not _is_built_in(each)]
    roots = [next((up for up in each.parents if up.name == "tasks"), each.parent) for each in folders]
    _forget_namesakes(folders, [*roots, BUILT_IN.resolve()])
    others = [each for each in sys.path if each not in _FOLDERS]
    _FOLDERS[:] = [each for each in dict.fromkeys([*map(str, folders), *_FOLDERS]) if each not in others]
    sys.path[:] = others + _FOLDERS
    before = list(lm_eval.tasks.__path__)
    lm_eval.tasks.__path__ = [*map(str, roots), *before]
    try:
        yield
    finally:
        lm_eval.tasks.__path__ = list(dict.fromkeys([*before, *map(str, roots)]))


def _is_built_in(folder: Path) -> bool:
    return folder.is_relative_to(BUILT_IN.resolve()) or folder.is_relative_to(Path(__file__).resolve().parent)


def _forget_namesakes(folders: list[Path], roots: list[Path]) -> None:
    """An earlier task's module would answer for the file of the same name that this task means."""
    stale = set()
    for name, module in list(sys.modules.items()):
        if not isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
            continue
        if name.startswith(_PACKAGE) and name.count(".") > 2:
            top, places = ".".join(name.split(".")[:3]), roots
        elif file.rpartition("/")[0] in _FOLDERS and name.isidentifier():
            top, places = name, folders
        else:
            continue
        meant = (place / (name.removeprefix(_PACKAGE).replace(".", "/") + ".py") for place in places)
        if next(filter(Path.is_file, meant), Path(file).resolve()) != Path(file).resolve():
            stale.add(top)
    for name in [name for name in sys.modules if ".".join(name.split(".")[:3]) in stale]:
        del sys.modules[name]
