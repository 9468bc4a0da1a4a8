"""A program that was written against a release keeps working, and the files that the release wrote still open.

Each folder here is what record.py wrote under that release.
Only the platform's name is shortened, and the plot is left out.
"""

import json
import runpy
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

from diffulex.cli import main
from diffulex.trace import write_html

HERE = Path(__file__).parent
RELEASE = HERE / "0.1.0"
SURFACE = json.loads((RELEASE / "surface.json").read_text())
record = types.SimpleNamespace(**runpy.run_path(str(HERE / "record.py")))


@pytest.mark.parametrize("name", SURFACE["names"])
def test_a_public_name_takes_what_it_took(name):
    now = record.describe(record.find(name))
    for member, before in SURFACE["names"][name].items():
        assert member in now
        if before is not None:
            by_position = [each for each in before if each[1].startswith("POSITIONAL")]
            assert now[member][: len(by_position)] == by_position, member
            assert [each for each in before if each not in now[member]] == [], member
            added = [each for each in now[member] if each not in before and not each[1].startswith("VAR_")]
            assert [each for each in added if each[2] is None] == [], f"{member} needs a new argument"


@pytest.mark.parametrize("command", SURFACE["flags"])
def test_a_command_has_its_flags(command):
    assert set(SURFACE["flags"][command]) - set(record.flags(command)) == set()


def test_the_entry_points_are_there():
    assert SURFACE["entry_points"].items() <= record.entry_points().items()


@pytest.mark.slow
@pytest.mark.parametrize(
    "module",
    [
        *("diffulex", "diffulex.server", "diffulex.server.launch", "diffulex_bench.main"),
        *("diffulex_bench.lm_eval_model", "diffulex.bench.load", "diffulex.bench.demo.train"),
    ],
)
def test_a_module_runs(module, tmp_path):
    done = subprocess.run([sys.executable, "-m", module, "--help"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "usage:" in done.stdout, done.stderr


def test_a_seed_keeps_its_tokens_and_its_trace_opens(tmp_path):
    before, now = json.loads((RELEASE / "trace.json").read_text()), record.trace()
    assert [(each["step"], each["offset"], each["token"]) for each in now["writes"]] == [
        (each["step"], each["offset"], each["token"]) for each in before["writes"]
    ]
    write_html(before, tmp_path / "page.html")
    assert record.PROMPT in (tmp_path / "page.html").read_text()


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "stored"))


def responses(folder):
    return [json.loads(line)["response"] for line in Path(folder, "samples.jsonl").read_text().splitlines()]


def test_a_run_is_repeated_compared_and_explained(stored, capsys):
    assert main(["bench", "--config", "run", "eval.output_dir=again"]) == 0
    assert responses("again") == responses("run")
    capsys.readouterr()
    assert main(["compare", "run", "again", "--json"]) == 0
    comparison = json.loads(capsys.readouterr().out)
    assert (comparison["format"], comparison["paired"], comparison["changed_responses"]) == (1, 2, 0)
    assert main(["bench", "--explain", "run", "--sample", "1"]) == 0
    assert Path("run/sample_1.html").exists()


@pytest.mark.slow
def test_an_unfinished_sweep_resumes(stored):
    before = json.loads(Path("sweep/sweep.json").read_text())["points"]
    last = Path("sweep", before[-1]["folder"])
    expected = responses(last)
    (last / "summary.json").unlink()
    (last / "samples.jsonl").write_text((last / "samples.jsonl").read_text().splitlines(keepends=True)[0])
    assert main(["bench", "eval.resume=sweep"]) == 0
    after = json.loads(Path("sweep/sweep.json").read_text())["points"]
    assert responses(last) == expected
    assert all(each["steps"] == each["nfe"] < each["positions_computed"] for each in after)
    assert [(each["swept"], each["accuracy"]) for each in after] == [
        (each["swept"], each["accuracy"]) for each in before
    ]
