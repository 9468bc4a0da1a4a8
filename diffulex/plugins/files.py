"""Imports a strategy's or a family's file with its neighbours.

Each file's folder becomes a package of its own, in which `import helper` means the `helper.py` next to it. So two
folders can each have one, and nothing joins `sys.path`. The package is named by what it holds and is served from
memory: an edit gives a new one, a running engine keeps the old one, and another machine can be sent it.
"""

import builtins
import functools
import hashlib
import importlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from diffulex.contract.errors import UsageError, warn
from diffulex.plugins.imports import along, find_in, find_on_path, is_installed, walk

_PREFIX = "_diffulex_strategy_"


class _File(NamedTuple):
    path: str | None
    """None for a plain folder."""
    source: bytes
    folders: list[str] | None
    """For a package, where its modules are."""


class Sources(NamedTuple):
    """A strategy file and the neighbours that it imports, as they were read."""

    path: Path
    main: str
    files: dict[str, _File]
    """By module name within the package. `main` is the strategy file's, and "" the folder's."""

    @property
    def package(self) -> str:
        return _PREFIX + hashlib.sha256(repr(sorted(self.files.items())).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Imported:
    """Travels ahead of objects from a user's file, so that another process can unpickle them."""

    sources: Sources

    def __post_init__(self) -> None:
        import_sources(self.sources)

    def __reduce__(self) -> tuple[Any, ...]:
        return Imported, (self.sources,)


def import_file(path: Path) -> ModuleType:
    try:
        specs = _with_imports(path, beyond_folder=False)
        files = {name.partition(".")[2]: _read(spec) for name, spec in specs.items()}
    except OSError as error:
        raise UsageError(f"Cannot read the file {error.filename}: {error.strerror}.") from None
    return import_sources(Sources(path, next(name for name in files if files[name].path == str(path)), files))


def import_sources(sources: Sources) -> ModuleType:
    if (name := sources.package) not in _PACKAGES:
        _PACKAGES[name] = package = _Package(sources)
        sys.meta_path.insert(0, package)
    try:
        return importlib.import_module(f"{name}.{sources.main}")
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise UsageError(f"The file {sources.path} failed to load: {cause}") from error


def sources_of(module: str) -> Sources | None:
    """For a strategy file's module or a neighbour's, what `import_sources` needs to give it in another process."""
    package = _PACKAGES.get(module.partition(".")[0])
    return package.sources if package else None


def own_files(module: str) -> dict[str, Path]:
    """The user's files that a module's code comes from: its folder's by their path there, and others by module."""
    if sources := sources_of(module):
        specs = _with_imports(sources.path, beyond_folder=True)
    else:
        specs = walk(along(module, ModuleSpec("", None), _find_own), _find_own)
    paths = {name: Path(spec.origin) for name, spec in sorted(specs.items()) if spec.origin}
    return {
        path.relative_to(sources.path.parent).as_posix() if sources and name.startswith(_PREFIX) else name: path
        for name, path in paths.items()
    }


def _find_own(name: str, importer: ModuleSpec) -> ModuleSpec | None:
    spec = find_on_path(name)
    return None if spec is None or is_installed(spec) else spec


def _with_imports(path: Path, *, beyond_folder: bool) -> dict[str, ModuleSpec]:
    folder = ModuleSpec(_PREFIX, None)
    folder.submodule_search_locations = [str(path.parent)]
    main = find_in(folder, path.stem)
    if main is None or main.origin != str(path):  # its name has a dot, or a package next to it has the same
        main = ModuleSpec(f"{_PREFIX}._strategy", None, origin=str(path))

    def find(name: str, importer: ModuleSpec) -> ModuleSpec | None:
        if name == _PREFIX:
            return folder
        if importer.name.startswith(_PREFIX) and (beside := find_in(folder, name)):
            if _comes_first(name, beside.origin):
                return beside
            if beside.origin not in (None, importer.origin, (find_on_path(name) or beside).origin):
                warn(
                    f"In {importer.origin}, `import {name}` gives the installed module, and not {beside.origin}. "
                    f"To get that one, rename it or write `from . import {name}`."
                )
        return _find_own(name, importer) if beyond_folder else None

    return walk([folder, main], find)


def _comes_first(name: str, path: str | None) -> bool:
    """A neighbour hides nothing that is installed, and a plain folder, which may just hold data, hides no module."""
    other = find_on_path(name)
    return other is None or not (is_installed(other) or (path is None and other.origin))


def _read(spec: ModuleSpec) -> _File:
    return _File(spec.origin, Path(spec.origin).read_bytes() if spec.origin else b"", spec.submodule_search_locations)


class _Package(MetaPathFinder, Loader):
    def __init__(self, sources: Sources) -> None:
        self.sources, self._name = sources, sources.package
        self._neighbours = {
            name
            for name, file in sources.files.items()
            if name.isidentifier() and _comes_first(name, file.path) and not _is_imported(name, file)
        }
        self._builtins = vars(builtins) | {"__import__": self._import}
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(
            import_module=self._import_module, __getattr__=functools.partial(getattr, importlib)
        )

    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        file = self.sources.files.get(name) if package == self._name else None
        if file is None or not (file.path or ".py").endswith(".py"):  # Python loads a compiled module from its file
            return None
        spec = ModuleSpec(fullname, self, origin=file.path)
        spec.submodule_search_locations, spec.has_location = file.folders and list(file.folders), bool(file.path)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        file = self.sources.files[module.__name__.partition(".")[2]]
        if file.path:
            # Its functions keep these builtins, so their imports find the same neighbours whenever they run.
            vars(module)["__builtins__"] = self._builtins
            exec(compile(file.source, file.path, "exec"), vars(module))

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        if level == 0 and name.partition(".")[0] in self._neighbours:
            globals, level = {"__package__": self._name}, 1
        module = builtins.__import__(name, globals, locals, fromlist, level)
        return self._importlib if module is importlib else module

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        is_neighbour = name.partition(".")[0] in self._neighbours
        return importlib.import_module(f"{self._name}.{name}" if is_neighbour else name, package)


def _is_imported(name: str, file: _File) -> bool:
    """If the program has imported this very module itself, the strategy must share its classes and its state."""
    spec = find_on_path(name) if name in sys.modules else None
    if spec is None:
        return False
    theirs = {Path(place).resolve() for place in [spec.origin, *(spec.submodule_search_locations or ())] if place}
    return any(Path(place).resolve() in theirs for place in [file.path, *(file.folders or ())] if place)


_PACKAGES: dict[str, _Package] = {}
