"""A seed keeps its tokens, and the files that a release wrote still open.

Each folder here holds what that release wrote. Only the platform's name is shortened, its folder is called FOLDER, and
the plot is left out.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest

from diffulex import Diffulex, SamplingParams
from diffulex.cli import main
from diffulex.trace import to_record, write_html

RELEASE = Path(__file__).parent / "0.1.0"
PROMPT = "Eva owns 11 pens."


def test_a_seed_keeps_its_tokens_and_its_trace_opens(tmp_path):
    params = SamplingParams(0.9, 24, top_p=0.95, seed=7, ignore_eos=True, trace=True)
    with Diffulex("demo", device="cpu") as llm:
        now = to_record(llm.generate([PROMPT], params)[0], llm.tokenizer, PROMPT)
    before = json.loads((RELEASE / "trace.json").read_text())
    assert [(each["step"], each["offset"], each["token"]) for each in now["writes"]] == [
        (each["step"], each["offset"], each["token"]) for each in before["writes"]
    ]
    write_html(before, tmp_path / "page.html")
    assert PROMPT in (tmp_path / "page.html").read_text()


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


@pytest.fixture
def later(bench):
    """A sweep over two seeds with a strategy, a helper, a task and data of the user's own."""
    source = RELEASE.with_name("0.1.0-b19c2c3")
    for path in (path for path in source.rglob("*.*") if path.is_file() and path.suffix != ".pyc"):
        (bench.folder / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        (bench.folder / path.relative_to(source)).write_text(path.read_text().replace("FOLDER", str(bench.folder)))
    return sorted(bench.folder.glob("sweep/*_seed=*"))


@pytest.mark.slow
def test_a_later_sweep_is_reported_compared_resumed_and_scored_again(bench, later, monkeypatch):
    monkeypatch.setattr("diffulex.bench.analysis.plot.draw", lambda *_: None)
    again = bench("--config", later[0], "eval.seed=3", "eval.output_dir=again")
    [row] = csv.DictReader(bench.command("report", "sweep", again, "--format", "csv").splitlines())
    assert (row["seeds"], row["accuracy"]) == ("3", "0.0")
    differences = json.loads(bench.command("compare", later[0], again, "--json"))["differences"]
    assert [key for key in differences if not key.startswith(("hardware.", "versions."))] == ["eval.seed"]

    expected = responses(later[1])
    (later[1] / "summary.json").unlink()
    (later[1] / "samples.jsonl").write_text((later[1] / "samples.jsonl").read_text().splitlines(keepends=True)[0])
    bench.write("helper.py", "THRESHOLD = 0\n")
    assert "the strategy's files (helper.py)" in bench.error("eval.resume=sweep")
    bench.write("helper.py", "THRESHOLD = 0.9\n")
    task = Path("tasks/mine.yaml")
    task.write_text(task.read_text().replace("'(", "'#### ("))
    bench("eval.resume=sweep")
    assert responses(later[1]) == expected
    assert [point["accuracy"] for point in json.loads(Path("sweep/sweep.json").read_text())["points"]] == [1, 1]


def test_the_first_releases_run_is_scored_again(stored):
    before = json.loads(Path("run/summary.json").read_text())
    assert main(["bench", "--rescore", "run"]) == 0
    after = json.loads(Path("run/summary.json").read_text())
    assert all(after[key] == before[key] for key in ("accuracy", "tokens_per_second", "settings", "model"))
    assert main(["bench", "--explain", "run"]) == 0
