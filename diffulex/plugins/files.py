"""Imports a strategy's or a family's file with its neighbours.

Each file's folder becomes a package of its own, so two folders can each have a `helper.py`, and nothing joins
`sys.path`. The package is named by what it holds and is served from memory: an edit gives a new one, a running engine
keeps the old one, and another machine can be sent it.
"""

import builtins
import hashlib
import importlib
import sys
from dataclasses import dataclass
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from diffulex.contract.errors import UsageError, warn
from diffulex.plugins.imports import Module, find, loaded, reached

_HOME = "_diffulex_strategy_"


class Sources(NamedTuple):
    """A file and the neighbours that it imports, as they were read."""

    path: Path
    main: str
    files: dict[str, Module]
    """By module name, in a package that is called `_HOME` until its contents are known."""

    @property
    def package(self) -> str:
        return _HOME + hashlib.sha256(repr(sorted(self.files.items())).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Imported:
    """Travels ahead of objects from a user's file, so that another process can unpickle them."""

    sources: Sources

    def __post_init__(self) -> None:
        import_sources(self.sources)

    def __reduce__(self) -> tuple[Any, ...]:
        return Imported, (self.sources,)


def import_file(path: Path) -> ModuleType:
    folder, file = [str(path.parent)], Module(str(path), [])
    main = path.stem if find(path.stem, folder) == file else "_strategy"  # a dot in its name, or a package has the same

    def meant(name: str, importer: str) -> str | None:
        top = name.partition(".")[0]
        if not (beside := find(top, folder)):
            return name if top == _HOME else None
        if _comes_first(top, beside):
            return f"{_HOME}.{name}"
        if beside.path and beside != find(top) and importer != f"{_HOME}.{top}":
            advice = f"To get that one, rename it or write `from . import {top}`."
            warn(f"`import {top}` gives the installed module, and not {beside.path}. {advice}")
        return None

    try:
        files = reached({_HOME: Module(None, folder), f"{_HOME}.{main}": file}, meant)
    except OSError as error:
        raise UsageError(f"Cannot read the file {error.filename}: {error.strerror}.") from None
    return import_sources(Sources(path, main, files))


def import_sources(sources: Sources) -> ModuleType:
    if (name := sources.package) not in _PACKAGES:
        _PACKAGES[name] = package = _Package(sources)
        sys.meta_path.insert(0, package)
    try:
        return importlib.import_module(f"{name}.{sources.main}")
    except Exception as error:
        raise UsageError(f"The file {sources.path} failed to load: {type(error).__name__}: {error}") from error


def sources_of(module: str) -> Sources | None:
    """For a file's module or a neighbour's, what `import_sources` needs to give it in another process."""
    package = _PACKAGES.get(module.partition(".")[0])
    return package.sources if package else None


def own_files(module: str) -> dict[str, bytes]:
    """The user's code behind a module that is loaded: its folder's files by their path there, and others by module."""
    sources = sources_of(module)
    start = sources.files if sources else {name: each for name, each in loaded(module).items() if _is_own(name)}

    def meant(name: str, importer: str) -> str | None:
        top = name.partition(".")[0]
        # A fork's task folder lies within the installed lm-eval's package.
        is_own = _is_own(top) or any(each in sys.modules and _is_own(each) for each in (name, name.rpartition(".")[0]))
        return name if is_own and not (importer.startswith(_HOME) and f"{_HOME}.{top}" in start) else None

    return {
        Path(each.path).relative_to(sources.path.parent).as_posix() if sources and name in start else name: each.source
        for name, each in sorted(reached(start, meant).items())
        if each.path
    }


def _is_own(name: str) -> bool:
    return name.partition(".")[0] != "diffulex" and (module := find(name)) is not None and not module.is_installed


def _comes_first(name: str, neighbour: Module) -> bool:
    """A neighbour hides nothing that is installed, and a plain folder, which may just hold data, hides no module."""
    other = find(name)
    return other is None or (_is_own(name) and bool(neighbour.path or not other.path))


def _is_imported(name: str, neighbour: Module) -> bool:
    """If the program has imported this very module itself, the file must share its classes and its state."""

    def places(module: Module) -> set[Path]:
        return {Path(place).resolve() for place in [module.path, *module.folders] if place}

    return name in sys.modules and (theirs := find(name)) is not None and bool(places(theirs) & places(neighbour))


class _Package(MetaPathFinder, Loader):
    def __init__(self, sources: Sources) -> None:
        self.sources, self._name = sources, sources.package
        self._modules = {name.replace(_HOME, self._name, 1): each for name, each in sources.files.items()}
        beside = {name.partition(".")[2]: each for name, each in sources.files.items() if name.count(".") == 1}
        self._neighbours = {n for n, each in beside.items() if _comes_first(n, each) and not _is_imported(n, each)}

    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        module = self._modules.get(fullname)
        if module is None or not (module.path or ".py").endswith(".py"):  # Python loads a compiled module from its file
            return None
        spec = ModuleSpec(fullname, self, origin=module.path)
        spec.submodule_search_locations, spec.has_location = list(module.folders) or None, bool(module.path)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        # `sys.modules` holds one `helper` for the whole process, and no finder is asked once it is there. So only a
        # module's own builtins can make `import helper` relative, also in a function that runs much later.
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        path, _, source = self._modules[module.__name__]
        exec(compile(source, path or "", "exec"), vars(module))

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if level == 0 and name.partition(".")[0] in self._neighbours:
            globals, level = {"__package__": self._name}, 1
        return __import__(name, globals, locals, fromlist, level)


_PACKAGES: dict[str, _Package] = {}
