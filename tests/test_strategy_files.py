"""A strategy file and the modules next to it."""

import importlib
import pickle
import shutil
import subprocess
import sys

import pytest

from diffulex import DiffulexWarning, SamplingParams, UsageError
from diffulex.cli import main
from diffulex.plugins.files import own_files
from diffulex.plugins.registry import code_of, find_strategy, module_of
from support import load

WRITES = """
from diffulex.strategies.templates import MultiBlock
{top}

class Writes(MultiBlock):
    def denoise(self, seq, block, prediction):
        {inside}
        seq.write(seq.masked(block.start, block.end)[0], {token})
"""


def strategy(folder, files, top="", inside="", token="helper.TOKEN", name="writes.py"):
    for path, text in {**files, name: WRITES.format(top=top, inside=inside, token=token)}.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return f"{folder / name}:Writes"


@pytest.fixture(scope="module")
def llm():
    return load("sdar")


def written(llm, *strategies):
    params = [SamplingParams(0, 1, decoding_strategy=each) for each in strategies]
    return [output.error or output.token_ids[0] for output in llm.generate([[1]] * len(params), params)]


@pytest.mark.parametrize(
    "how",
    [
        {"top": "import helper"},
        {"inside": "import helper"},
        {"top": "from . import helper"},
        {"top": "from helper import *", "token": "TOKEN"},
        {"top": "import rules.inner", "token": "rules.inner.TOKEN"},
        {"inside": "import rules.inner as helper"},
        {"inside": "from plain import inner as helper"},
        {"top": "import importlib.util", "inside": "helper = importlib.import_module('.helper', __package__)"},
        {
            "top": "from importlib import import_module",
            "inside": "helper = import_module('repleh.'[::-1], __package__)",
        },
        {
            "top": "import importlib\nname = 'inner'",
            "inside": "helper = importlib.import_module('.rules.' + name, __package__)",
        },
        {"top": "try:\n    from .. import helper\nexcept ImportError:\n    import helper"},
        {"top": "import helper", "name": "rules.py"},
        {"top": "import helper", "name": "my strategy v1.2.py"},
    ],
    ids=str,
)
def test_each_folder_gets_its_own_neighbours(llm, tmp_path, how):
    def files(token):
        inner = {f"{package}/inner.py": "from helper import TOKEN" for package in ("rules", "plain")}
        return {"helper.py": "from value import TOKEN", "value.py": f"TOKEN = {token}", "rules/__init__.py": ""} | inner

    path = list(sys.path)
    a, b = (strategy(tmp_path / str(token), files(token), **how) for token in (7, 8))
    assert written(llm, a, b, a) == [7, 8, 7]
    assert "value.py" in own_files(find_strategy(a).__module__)
    assert sys.path == path and "helper" not in sys.modules


def test_an_edit_reaches_the_next_load_and_no_running_engine(llm, tmp_path):
    name = strategy(tmp_path, {"helper.py": "TOKEN = 7"}, inside="import helper")
    before = find_strategy(name)
    assert find_strategy(name) is before is pickle.loads(pickle.dumps(before))
    (tmp_path / "helper.py").write_text("TOKEN = 8")
    assert written(llm, before, name) == [7, 8]


def test_a_module_that_the_program_has_imported_is_shared_with_its_own_folder_only(llm, tmp_path, monkeypatch):
    a, b = (strategy(tmp_path / str(n), {"helper.py": f"TOKEN = {n}"}, top="import helper") for n in (7, 8))
    monkeypatch.syspath_prepend(tmp_path / "7")
    importlib.import_module("helper").TOKEN = 9
    try:
        assert written(llm, a, b) == [9, 8]
    finally:
        del sys.modules["helper"]


def test_a_neighbour_hides_nothing_that_is_installed(llm, tmp_path):
    files = {"statistics.py": "TOKEN = 1", "torch/notes.txt": ""}
    name = strategy(tmp_path, files, top="import statistics, torch", token="statistics.mode([torch.ones(7).numel()])")
    with pytest.warns(DiffulexWarning, match=r"gives the installed module.*from \. import statistics"):
        assert written(llm, name) == [7]
    assert written(llm, strategy(tmp_path, files, top="from . import statistics as helper")) == [1]


def test_a_broken_neighbour_is_named_and_can_be_mended(llm, tmp_path):
    name = strategy(tmp_path, {"helper.py": "TOKEN = ("}, top="import helper")
    with pytest.raises(UsageError, match=r"writes\.py failed to load: SyntaxError.*helper\.py, line 1"):
        find_strategy(name)
    (tmp_path / "helper.py").write_text("TOKEN = 7")
    assert written(llm, name) == [7]


def test_a_class_from_a_package_lists_its_own_modules(tmp_path, monkeypatch):
    files = {"__init__.py": "", "helper.py": "import json, torch", "unused.py": ""}
    strategy(tmp_path / "a_lab_package", files, top="from . import helper")
    monkeypatch.syspath_prepend(tmp_path)
    cls = importlib.import_module("a_lab_package.writes").Writes
    assert list(own_files(cls.__module__)) == ["a_lab_package", "a_lab_package.helper", "a_lab_package.writes"]
    assert own_files(find_strategy("block").__module__) == {}


@pytest.mark.slow
def test_check_copies_state_of_a_neighbours_class(tmp_path):
    helper = "import dataclasses\n@dataclasses.dataclass\nclass Note:\n    token: int = 3"
    inside = "import helper; block.notes['note'] = helper.Note()"
    name = strategy(tmp_path, {"helper.py": helper}, inside=inside, token="block.notes['note'].token")
    assert main(["check", name, "--block-size", "4"]) == 0


@pytest.mark.slow
def test_another_process_gets_the_neighbours_without_their_files(tmp_path):
    name = strategy(
        tmp_path / "own",
        {"rules/inner.py": "TOKEN = 7"},
        top="def token():\n    import rules.inner as i\n    return i.TOKEN",
    )
    sent = pickle.dumps((code_of(name), module_of(name).token))
    shutil.rmtree(tmp_path / "own")
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[1]())"
    assert subprocess.run([sys.executable, "-c", program], input=sent, capture_output=True).stdout == b"7\n"
