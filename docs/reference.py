"""Writes reference.md from the docstrings and the declared options. Run it as `python docs/reference.py`."""

import dataclasses
import functools
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

from diffulex import Diffulex, Strategy
from diffulex.bench.config.settings import EvalOptions
from diffulex.contract.engine_options import EngineOptions
from diffulex.contract.facts import ModelFacts
from diffulex.contract.options import Option, options_of
from diffulex.contract.outputs import Activations, Divergence, Outputs
from diffulex.contract.sequence import Sample, Write
from diffulex.plugins import registry

PAGE = Path(__file__).with_name("reference.md")
MODULES = (
    "diffulex",
    "diffulex.strategies.templates",
    "diffulex.samplers",
    "diffulex.models",
    "diffulex.check",
    "diffulex.trace",
)
HANDED_OUT = (Outputs, Sample, Activations, Divergence, Write, ModelFacts)
INTERNAL = {
    "Sequence.__init__",
    "Sequence.observe",
    "Sequence.fork",
    "Decoder.*",
    "ModelFacts.lacks",
    "Stats.count",
    "Outputs.__init__",
    "DiffulexLM.translator",
}
UNDOCUMENTED = "*Undocumented.*"
HEAD = """\
# API reference

`python docs/reference.py` writes this page from the docstrings, so edit those and not the page. The
[Python interface](python.md) and [Write a strategy](cookbook/new-strategy.md) show these names at work, and the
[glossary](architecture.md#glossary) explains the terms. A class lists what it adds to its bases. The members kept
for programs of the original Diffulex are in [their own page](from-the-original.md)."""


@functools.cache
def parsed(module: str) -> griffe.Module:
    """From the source, since attributes' docstrings don't exist at run time."""
    path = Path(inspect.getfile(importlib.import_module(module)))
    code, lines = path.read_text(encoding="utf-8"), griffe.LinesCollection()
    lines[path] = code.splitlines()
    return griffe.visit(module, path, code, lines_collection=lines)


def definition(module: str, name: str) -> Any:
    found = parsed(module).members.get(name)
    if found is None or found.is_alias:
        value = getattr(importlib.import_module(module), name)
        # A type alias doesn't know its module, so follow the import.
        if found is not None and not (inspect.isclass(value) or inspect.isfunction(value)):
            return definition(found.target_path.rpartition(".")[0], name)
        return definition(value.__module__, name)
    return found


def sections() -> Iterator[tuple[str, str, list[tuple[str, str]]]]:
    """A title, an introduction, and the module and name of each entry."""
    for name in MODULES:
        module = importlib.import_module(name)
        yield f"Module `{name}`", inspect.getdoc(module) or "", [(name, each) for each in module.__all__]
    adapter = "diffulex.bench.adapter"
    yield f"Module `{adapter}`", "Benchmarks from Python.", [(adapter, "DiffulexLM")]
    built_in = [registry.find_strategy(name) for name in registry.strategy_names() if registry.is_built_in(name)]
    for title, text, classes in (
        ("Strategies", "Each can be a base for your own. [Strategies](strategies.md) compares them.", built_in),
        ("Types that are handed to you", "There is no need to import or build these.", HANDED_OUT),
    ):
        yield title, text, [(cls.__module__, cls.__name__) for cls in classes]


def prose(node: Any) -> str:
    return node.docstring.value if node.docstring else UNDOCUMENTED


def signature(function: griffe.Function, name: str, returns: bool = True) -> str:
    parts: list[str] = []
    for each in function.parameters:
        stars = {"var_positional": "*", "var_keyword": "**"}.get(each.kind.name if each.kind else "", "")
        if each.kind is griffe.ParameterKind.keyword_only and not any(part.startswith("*") for part in parts):
            parts.append("*")
        if each.name not in ("self", "cls"):
            default = f" = {each.default}" if each.default is not None and not stars else ""
            parts.append(f"{stars}{each.name}: {each.annotation}{default}")
    return call(name, parts, f" -> {function.returns}" if returns else "")


def call(name: str, parts: list[str], tail: str = "") -> str:
    line = f"{name}({', '.join(parts)}){tail}"
    if len(line) > 110:
        line = f"{name}(\n" + "".join(f"    {part},\n" for part in parts) + f"){tail}"
    return f"```python\n{line}\n```"


def table(header: list[str], rows: list[list[str]]) -> Iterator[str]:
    if rows:
        lines = [" | ".join(" ".join(cell.replace("|", "\\|").split()) for cell in row) for row in [header, *rows]]
        yield "\n".join([f"| {lines[0]} |", "|---" * len(header) + "|", *(f"| {line} |" for line in lines[1:])])


def option_table(cls: type) -> Iterator[str]:
    def row(option: Option) -> list[str]:
        owner = next(base for base in cls.__mro__ if option.name in inspect.get_annotations(base))
        values = " | ".join(map(repr, [*option.choices, *[None] * option.optional])) if option.choices else None
        values = values or definition(owner.__module__, owner.__name__)[option.name].annotation
        bounds = "".join(f", {sign} {at}" for sign, at in (("≥", option.low), ("≤", option.high)) if at is not None)
        default = "required" if option.default is dataclasses.MISSING else f"`{option.default!r}`"
        return [f"`{option.name}`", f"`{values}`{bounds}", default, option.help or UNDOCUMENTED]

    return table(["Option", "Values", "Default", "Meaning"], [row(option) for option in options_of(cls).values()])


def attribute_row(node: griffe.Attribute) -> list[str]:
    kind = re.sub(r"^ClassVar\[(.*)]$", r"\1", str(node.annotation or ""))
    return [f"`{node.name}: {kind}`" if kind else f"`{node.name}`", prose(node)]


def constructor(cls: type, node: griffe.Class) -> Iterator[str]:
    if "__init__" in node.members and f"{node.name}.__init__" not in INTERNAL:
        yield signature(node["__init__"], node.name, returns=False)
    elif dataclasses.is_dataclass(cls) and cls.__hash__ is not None and cls not in HANDED_OUT:
        parts: dict[bool, list[str]] = {False: [], True: []}
        for field in dataclasses.fields(cls):
            default = f"={field.default.__name__ if inspect.isfunction(field.default) else repr(field.default)}"
            if dataclasses.is_dataclass(field.default):
                default = f"={node[field.name].value}"
            parts[field.kw_only is True].append(field.name + default * (field.default is not dataclasses.MISSING))
        if not issubclass(cls, Strategy):  # the engine builds those, from their options
            yield call(node.name, parts[False] + (["*", *parts[True]] if parts[True] else []))


def is_shown(cls: type, member: Any) -> bool:
    if member.name.startswith("_") or not {f"{cls.__name__}.{member.name}", f"{cls.__name__}.*"}.isdisjoint(INTERNAL):
        return False
    if re.search(r"\boriginal\.\w", member.source):  # the original Diffulex's, which compat translates
        return False
    # An override with no docstring is explained at its base.
    return bool(member.docstring) or not any(hasattr(base, member.name) for base in cls.__bases__)


def describe_class(cls: type, node: griffe.Class, listed: set[str]) -> Iterator[str]:
    yield from constructor(cls, node)
    yield prose(node)
    bases = [base for base in cls.__bases__ if base.__name__ in listed or issubclass(base, Exception)]
    if bases:
        names = [base.__name__ for base in bases]
        yield "Bases: " + ", ".join(link(name) if name in listed else f"`{name}`" for name in names) + "."
    if inspect.isabstract(cls):
        yield "A subclass must define " + ", ".join(f"`{n}`" for n in sorted(vars(cls)["__abstractmethods__"])) + "."
    options = EngineOptions if cls is Diffulex else cls
    has_options = dataclasses.is_dataclass(options) and any("help" in f.metadata for f in dataclasses.fields(options))
    if has_options:
        yield from option_table(options)
    in_table = options_of(options) if has_options else ()
    members = [member for name, member in node.members.items() if name not in in_table and is_shown(cls, member)]
    yield from table(["Attribute", "Meaning"], [attribute_row(each) for each in members if each.is_attribute])
    for method in (each for each in members if each.is_function):
        yield f"#### `{node.name}.{method.name}`"
        yield signature(method, method.name)
        yield prose(method)


def link(name: str) -> str:
    return f"[`{name}`](#{name.lower()})"


def blocks() -> Iterator[str]:
    found = list(sections())
    listed = {name for _, _, entries in found for _, name in entries}
    yield HEAD
    yield from table(["Where", "Names"], [[title, ", ".join(link(n) for _, n in each)] for title, _, each in found])
    for title, text, entries in found:
        yield from (f"## {title}", text)
        for module, name in entries:
            node = definition(module, name)
            yield f"### `{name}`"
            if node.is_class:
                if title == "Strategies":
                    yield f"In `{module}`. {prose(parsed(module))}"
                yield from describe_class(getattr(importlib.import_module(module), name), node, listed)
            else:
                yield signature(node, name) if node.is_function else f"```python\n{name} = {node.value}\n```"
                yield prose(node)
    yield from ("## Eval options", "The keys of a [benchmark's](cookbook/benchmark.md) `eval:` section.")
    yield from option_table(EvalOptions)


def render() -> str:
    return "\n\n".join(blocks()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
