"""Which parts may import which, and what loads only when its feature is used."""

import ast
import graphlib
import re
import subprocess
import sys
import tomllib

import pytest

from diffulex.models.families import FAMILIES
from diffulex.plugins import registry
from support import ROOT, checkpoint

SIDE_FOLDERS = ("strategies", "samplers", "configs", "bench")

# From the bottom up. A module may import its own folder and the layers below it, but not its neighbours in a layer.
LAYERS = [
    "contract",
    "console plugins text turns devices profiler configs",
    "kernels",
    "samplers",
    "models strategies",
    "loading",
    "config",
    "engine",
    "parallel",
    "delivery",
    "api",
    "trace",
    "server bench check",
    "compat doctor",
    "cli",
]
INNER_LAYERS = {
    "bench": ["store", "config", "tasks", "adapter", "analysis", "runs speed demo load quality"],
    "engine": ["work planes garbage", "schedule run", "engine"],
}
ONLY = {"strategies": ["contract", "samplers"], "samplers": ["contract", "kernels"]}
ENTRY_POINTS = {
    "__main__",
    "server.launch",
    "bench.load",
    "compat.diffulex_bench.main",
}
"""The few lines behind `python -m`, which call the command line."""


def sources():
    """Each module's name below `diffulex`, with its file."""
    for folder in ("diffulex", *SIDE_FOLDERS):
        for path in (ROOT / folder).rglob("*.py"):
            parts = path.relative_to(ROOT).with_suffix("").parts[folder == "diffulex" :]
            yield ".".join(parts).removesuffix("__init__").removesuffix("."), path


def imports(for_types=True):
    """Pairs of our own modules, wherever the import stands: also in a function, or only for a type."""
    modules = dict(sources())
    for module, path in modules.items():
        package = module.split(".")[: None if path.stem == "__init__" else -1]
        tree = ast.parse(path.read_text())
        is_for_types = [isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test) for node in tree.body]
        tree.body = [node for node, is_its in zip(tree.body, is_for_types, strict=True) if for_types or not is_its]
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                start = ["diffulex", *package[: len(package) - node.level + 1]] if node.level else []
                names = [".".join(filter(None, [*start, node.module, alias.name])) for alias in node.names]
            else:
                names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for name in (name.removeprefix("diffulex.") for name in names if name.startswith("diffulex.")):
                name = "api" if name == "Diffulex" else name
                if module and (target := name if name in modules else name.rpartition(".")[0]):
                    yield module, target


def points_down(module, target, layers):
    own, other = module.partition(".")[0], target.partition(".")[0]
    if own == other in INNER_LAYERS and "." in module and "." in target:
        return points_down(module.partition(".")[2], target.partition(".")[2], INNER_LAYERS[own])
    if own == other:
        return True
    height = {name: index for index, layer in enumerate(layers) for name in layer.split()}
    return height[other] < height[own] and other in ONLY.get(own, [other])


@pytest.mark.slow
def test_imports_point_down():
    pairs = {
        (module, target) for module, target in imports() if not (module in ENTRY_POINTS and target.startswith("cli"))
    }
    assert len(pairs) > 300
    assert {pair for pair in pairs if not points_down(*pair, LAYERS)} == set()


@pytest.mark.slow
def test_imports_make_no_circle_but_for_types():
    order = graphlib.TopologicalSorter()
    for module, target in imports(for_types=False):
        order.add(module, target)
    assert len(list(order.static_order())) > 200  # it raises on a circle, and names it


@pytest.mark.parametrize(
    ("library", "pattern", "home"),
    [
        ("lm-eval", r"lm_eval(\.\w+)*\._[a-z]|\._filters\b", "bench.tasks.private"),
        ("hydra-core", r"\.multirun\(", "bench.runs.launch"),
        ("hydra-core", r"\bhydra\._internal", "bench.config.search"),
        ("ray", r"\bray\._", "parallel.data.gateway"),
        ("datasets", r"\bdatasets\.data_files", "bench.tasks.data"),
        ("peft", r"\bpeft\.tuners", "loading.adapter_tensors"),
    ],
)
def test_a_private_interface_has_one_file_and_an_upper_bound(library, pattern, home):
    assert [module for module, path in sources() if re.search(pattern, path.read_text())] == [home]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = [project["dependencies"], *project["optional-dependencies"].values()]
    needs = [need for each in lists for need in each if re.fullmatch(rf"{library}([<>=].*)?", need)]
    assert needs and all("<" in need for need in needs)


def test_no_strategy_or_family_is_named_in_the_engine_or_a_kernel():
    everyday_words = {"block", "edit"}
    names = {*registry.strategy_names(), *FAMILIES, "gemma", "qwen"} - everyday_words
    pattern = re.compile("|".join(rf"\b{name}" for name in names), re.IGNORECASE)
    files = [path for folder in ("engine", "kernels") for path in (ROOT / "diffulex" / folder).rglob("*.py")]
    assert [(path.name, found) for path in files for found in pattern.findall(path.read_text())] == []


@pytest.mark.slow
def test_the_engine_and_the_speed_benchmark_load_no_feature_library():
    program = f"""
import sys
import diffulex.cli
assert "torch" not in sys.modules
import diffulex.cli.speed, diffulex.doctor
from diffulex import Diffulex, SamplingParams
Diffulex({checkpoint("sdar")!r}).generate(["hi"], SamplingParams(0, 4))
features = {{"hydra", "lm_eval", "datasets", "peft", "fastapi", "ray", "matplotlib", "outlines_core", "jsonschema"}}
print(sorted(features & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"
