"""Which modules a module imports, and which of them are the user's own. Source is read, and none of it is run."""

import ast
import contextlib
import functools
import pkgutil
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from importlib import machinery, util
from importlib.machinery import ModuleSpec
from pathlib import Path

Find = Callable[[str, ModuleSpec], ModuleSpec | None]
"""Given a top-level name and the module that imports it, the module that is meant, or None to leave it out."""

_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
)


def find_in(package: ModuleSpec, name: str) -> ModuleSpec | None:
    """A package's module, subpackage or plain folder. A plain folder has no `origin`."""
    finders = (machinery.FileFinder(folder, *_LOADERS) for folder in package.submodule_search_locations or ())
    specs = filter(None, (finder.find_spec(f"{package.name}.{name}") for finder in finders))
    return min(specs, key=lambda spec: spec.origin is None, default=None)


def find_on_path(name: str) -> ModuleSpec | None:
    """What `import name` gives anywhere in this process. The name has no dot."""
    try:
        return util.find_spec(name)
    except (ImportError, ValueError):  # `__main__`, and other modules that were made by hand
        return None


def is_installed(spec: ModuleSpec) -> bool:
    """Whether it is part of Python, of Diffulex, or of site-packages. An editable install is the user's own."""
    if spec.name.partition(".")[0] == "diffulex" or (spec.origin and not spec.has_location):
        return True
    places = map(Path, [spec.origin] if spec.origin else spec.submodule_search_locations or ())
    library = sysconfig.get_path("stdlib")
    return all(place.is_relative_to(library) or {"site-packages", "dist-packages"} & {*place.parts} for place in places)


def walk(start: Iterable[ModuleSpec], find: Find) -> dict[str, ModuleSpec]:
    """These modules and all that they import, directly or not, at the top or inside a function."""
    found: dict[str, ModuleSpec] = {}
    waiting = list(start)
    while waiting:
        if (spec := waiting.pop()).name not in found:
            found[spec.name] = spec
            waiting += [each for name in _imported_by(spec) for each in along(name, spec, find)]
    return found


def along(name: str, importer: ModuleSpec, find: Find) -> Iterator[ModuleSpec]:
    """Each package on the way to a dotted name, and the module itself. A last `*` stands for all of a package's."""
    top, *rest = name.split(".")
    spec = find(top, importer)
    for part in rest:
        if spec is None:
            return
        yield spec
        if part == "*":
            inside = pkgutil.iter_modules(spec.submodule_search_locations or [])
            yield from filter(None, [find_in(spec, each.name) for each in inside])
        spec = find_in(spec, part)
    if spec is not None:
        yield spec


def _imported_by(spec: ModuleSpec) -> Iterator[str]:
    if spec.origin and spec.origin.endswith(".py"):
        for name in _names_in(Path(spec.origin).read_bytes()):
            with contextlib.suppress(ImportError):  # a relative import that leaves its package fails when it runs
                yield util.resolve_name(name, spec.parent)


@functools.lru_cache(maxsize=1024)
def _names_in(source: bytes) -> tuple[str, ...]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # importing it says so, with the file's name
        return ()
    names = []
    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases):
                names += [alias.name for alias in aliases]
            case ast.ImportFrom(module, aliases, level):
                names += ["." * level + (f"{module}." if module else "") + alias.name for alias in aliases]
            case ast.Call(ast.Name("import_module" | "__import__") | ast.Attribute(_, "import_module"), [name, *_]):
                names.append(_named_by(name))
    return tuple(names)


def _named_by(argument: ast.expr) -> str:
    """A name that is worked out at run time may be any module of the package that it names, or of the importer's."""
    match argument:
        case ast.Constant(str(name)):
            return name
        case ast.JoinedStr([ast.Constant(str(start)), *_]) | ast.BinOp(ast.Constant(str(start))) if "." in start:
            return start.rpartition(".")[0] + ".*"
    return ".*"
