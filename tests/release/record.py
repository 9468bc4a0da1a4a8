"""Writes down what a release promises. Run it with that release installed, in the folder that is to hold the record."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
import sys
from importlib import metadata
from pathlib import Path

PACKAGES = ["", ".samplers", ".strategies.templates", ".check", ".trace", ".compat"]
NAMES = [
    "diffulex.bench.adapter:DiffulexLM",
    "diffulex.outputs:Output",
    "diffulex.outputs:Outputs",
    "diffulex.outputs:Stats",
    "diffulex.strategies.templates.blocks:Blockwise",
    "diffulex_bench:TASKS",
    *(f"diffulex.compat.gsm8k:{name}" for name in ("target", "judge", "last_box", "first_candidate", "two_candidates")),
]
COMMANDS = ["bench", "generate", "serve", "compare", "check", "speed"]
REQUEST = {"temperature": 0.9, "top_p": 0.95, "max_tokens": 24, "seed": 7, "ignore_eos": True, "trace": True}
PROMPT = "Eva owns 11 pens."


def find(name):
    module, _, member = name.partition(":")
    return getattr(importlib.import_module(module), member)


def parameters(function):
    found = inspect.signature(function).parameters.values()
    defaults = [None if each.default is each.empty else re.sub(r" at 0x\w+", "", repr(each.default)) for each in found]
    return [[each.name, each.kind.name, default] for each, default in zip(found, defaults, strict=True)]


def describe(value):
    """For a function its parameters, and for a class those of each public member. A plain attribute has none."""
    if not inspect.isclass(value):
        return {"": parameters(value)} if inspect.isfunction(value) or hasattr(value, "__wrapped__") else {}
    ours = [vars(base) for base in value.__mro__ if base.__module__.startswith("diffulex")]
    names = {name for each in ours for name in each if not name.startswith("_") or name == "__init__"}
    names |= {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
    members = {name: getattr(value, name, None) for name in sorted(names)}
    return {name: parameters(member) if inspect.isfunction(member) else None for name, member in members.items()}


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        find("diffulex.cli:main")([command, "--help"])
    heads = re.findall(r"^  (-.*?)(?:  |$)", text.getvalue(), re.MULTILINE)
    return sorted({flag for head in heads for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", head)})


def entry_points():
    return {f"{each.group}:{each.name}": each.value for each in metadata.distribution("diffulex").entry_points}


def trace():
    with find("diffulex:Diffulex")("demo", device="cpu") as llm:
        [output] = llm.generate([PROMPT], find("diffulex:SamplingParams")(**REQUEST))
        return find("diffulex.trace:to_record")(output, llm.tokenizer, PROMPT)


def main():
    modules = [importlib.import_module(f"diffulex{package}") for package in PACKAGES]
    names = [f"{module.__name__}:{name}" for module in modules for name in module.__all__]
    surface = {
        "names": {name: describe(find(name)) for name in [*names, *NAMES, *entry_points().values()]},
        "flags": {command: flags(command) for command in COMMANDS},
        "entry_points": entry_points(),
    }
    parts = [
        f'"{part}": {{\n' + ",\n".join(f"{json.dumps(key)}: {json.dumps(each)}" for key, each in items.items()) + "\n}"
        for part, items in surface.items()
    ]
    Path("surface.json").write_text("{\n" + ",\n".join(parts) + "\n}\n")
    Path("trace.json").write_text(json.dumps(trace()) + "\n")
    small = ["eval.dataset_limit=2", "eval.use_run_subdirectory=false", "engine.device=cpu"]
    bench = find("diffulex.cli:main")
    bench(["bench", *small, "eval.trace=true", "eval.output_dir=run"])
    return bench(["bench", "-m", *small, "engine.accept_threshold=0.5,0.9", "eval.output_dir=sweep"])


if __name__ == "__main__":
    sys.exit(main())
