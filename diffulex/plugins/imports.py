"""Which modules a module imports, at the top or inside a function. Source is read, and none of it is run."""

import functools
import itertools
import pkgutil
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib import util
from importlib.machinery import PathFinder
from modulefinder import ModuleFinder
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple


class Module(NamedTuple):
    path: str | None
    """None for a plain folder, and for a module that is built into Python."""
    folders: list[str]
    """For a package, where its modules are."""
    source: bytes = b""

    @property
    def is_installed(self) -> bool:
        """Whether it is part of Python or of site-packages. An editable install is the user's own."""
        places, library = map(Path, [self.path] if self.path else self.folders), sysconfig.get_path("stdlib")
        return all(
            each.is_relative_to(library) or {"site-packages", "dist-packages"} & {*each.parts} for each in places
        )


def find(name: str, folders: list[str] | None = None) -> Module | None:
    """The module in these folders, or else what `import name` gives in this process."""
    try:
        spec = util.find_spec(name) if folders is None else PathFinder.find_spec(name, folders)
    except (ImportError, ValueError):  # `__main__`, and other modules that were made by hand
        return None
    if spec is None:
        return None
    return Module(spec.origin if spec.has_location else None, list(spec.submodule_search_locations or ()))


def loaded(name: str) -> dict[str, Module]:
    """A module that is imported, with the packages around it."""
    names = itertools.accumulate(name.split("."), "{}.{}".format)
    return {each: module for each in names if each in sys.modules and (module := find(each))}


def reached(start: Mapping[str, Module], meant: Callable[[str, str], str | None]) -> dict[str, Module]:
    """These modules and all that they import. `meant(name, importer)` gives a name's full form, or None to skip it."""
    found, waiting = dict(start), list(start)

    def add(name: str) -> Module | None:
        parent, _, last = name.rpartition(".")
        if name not in found and (not parent or add(parent)):
            folders = found[parent].folders if parent else None
            if last == "*":
                for each in pkgutil.iter_modules(folders):
                    add(f"{parent}.{each.name}")
            elif module := find(name) if name in sys.modules else find(last, folders):
                found[name] = module
                waiting.append(name)
        return found.get(name)

    while waiting:
        module = found[importer := waiting.pop()]
        source = module.source or (Path(module.path).read_bytes() if module.path else b"")
        found[importer] = module._replace(source=source)
        package = importer if module.folders else importer.rpartition(".")[0]
        for name in _names_in(source):
            with suppress(ImportError):  # a relative import that leaves its package fails when it runs
                if full := meant(util.resolve_name(name, package), importer):
                    add(full)
    return found


@functools.lru_cache(maxsize=1024)
def _names_in(source: bytes) -> tuple[str, ...]:
    try:
        return tuple(_imports(compile(source, "", "exec")))
    except (SyntaxError, ValueError):  # it is compiled, or importing it names the fault
        return ()


def _imports(code: CodeType) -> Iterator[str]:
    steps: Iterator[tuple[str, Any]] = ModuleFinder().scan_opcodes(code)
    for kind, found in (step for step in steps if step[0] != "store"):
        level, (members, name) = found[0] if kind == "relative_import" else 0, found[-2:]
        yield from ("." * level + ".".join(filter(None, [name, member])) for member in members or [""])
    if "import_module" in code.co_names:  # the name is worked out at run time, so take all that it may be
        texts = (each for each in code.co_consts if isinstance(each, str) and each.replace(".", "").isidentifier())
        yield from [".*", *(f"{text}*" if text.endswith(".") else text for text in texts)]
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _imports(inner)
