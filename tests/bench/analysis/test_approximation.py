"""A strategy's counters and its distance from the exact forward, on their way from the engine to a report."""

import csv
import json
import shutil
from statistics import fmean

import pytest

from diffulex import Diffulex, SamplingParams
from diffulex.bench.analysis import plot
from diffulex.bench.analysis.summary import speed
from diffulex.cli import main
from support import ROOT, checkpoint
from support.bench import lines, samples, summary

COUNTING = """
from dataclasses import dataclass
from diffulex.strategies.dkv_cache import DKVCache

@dataclass(frozen=True, kw_only=True)
class Counting(DKVCache):
    def denoise(self, seq, block, prediction):
        seq.count("halves", 0.5)
        seq.count("accuracy", -1)
        super().denoise(seq, block, prediction)
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """An exact run and a stale one, both compared, and the two again without that."""
    home = tmp_path_factory.mktemp("approximation")
    (home / "counting.py").write_text(COUNTING)
    words = ["--model", checkpoint("llada"), f"engine.decoding_strategy={home}/counting.py:Counting"]
    words += ["eval.compare_exact=true,false", "engine.refresh_every=1,8", "engine.block_size=8", "eval.trace=true"]
    words += ["eval.dataset_limit=2", "eval.max_tokens=8", "eval.temperature=1", "eval.ignore_eos=true"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plot, "draw", lambda *_: None)
        assert main(["bench", "-m", *words, f"hydra.sweep.dir={home / 'sweep'}"]) == 0
    return sorted(path.parent for path in home.glob("sweep/*/summary.json"))


def requests(folder):
    return [sample["requests"][0] for sample in samples(folder)]


def test_comparing_changes_no_token_and_no_count_and_claims_no_speed(runs):
    for compared, plain in zip(runs[:2], runs[2:], strict=True):
        for name in ("token_ids", "nfe", "positions_computed", "counters"):
            assert [each[name] for each in requests(compared)] == [each[name] for each in requests(plain)]
        assert summary(compared)["tokens_per_second"] is None and summary(plain)["tokens_per_second"] > 0
        assert summary(plain)["kl"] is None and requests(plain)[0]["divergences"] is None


def test_samples_and_traces_hold_what_the_engine_gives_and_summaries_its_means(runs):
    exact, stale = runs[:2]
    sample, result, (trace, _) = samples(stale)[0], summary(stale), lines(stale / "traces.jsonl")
    params = SamplingParams(1, 8, ignore_eos=True, seed=sample["requests"][0]["seed"], compare_exact=True)
    with Diffulex(checkpoint("llada"), decoding_strategy="dkv_cache", block_size=8) as llm:
        (output,) = llm.generate([sample["prompt"]], params)
    expected = [pytest.approx(each._asdict(), abs=1e-3) for each in output.divergences]
    assert trace["divergences"] == sample["requests"][0]["divergences"] == expected and len(expected) == 8
    steps = [step for each in requests(stale) for step in each["divergences"]]
    assert [result["kl"], result["agreement"]] == [fmean(step[key] for step in steps) for key in ("kl", "agreement")]
    assert result["kl"] > 1e-3 and (summary(exact)["kl"], summary(exact)["agreement"]) == (0, 1)
    assert trace["counters"] == result["counters"] == {"halves": 4, "accuracy": -8}


def test_a_counter_that_a_request_or_a_seed_lacks_is_zero(bench, runs):
    first, second = samples(runs[0])
    del second["requests"][0]["counters"]
    assert speed([first, second])["counters"]["halves"] == 2
    other = summary(folder := shutil.copytree(runs[0], bench.folder / "other")) | {"seed": 1, "counters": {}}
    other["settings"]["eval.seed"] = 1
    (folder / "summary.json").write_text(json.dumps(other))
    assert "| 2.00 ± 2.83 |" in bench.command("report", runs[0], folder, "--columns", "halves")


def test_tables_show_them(bench, runs):
    kl, old = summary(runs[1])["kl"], ROOT / "tests" / "release" / "0.1.0" / "run"
    heading, _, *rows = bench.command("report", *runs[:2], "--columns", "kl,halves,counters.accuracy").splitlines()
    assert heading.replace(" ", "") == "|refresh_every|KL(nats)|halves|accuracy|"
    minus = "\N{MINUS SIGN}"
    assert [row.replace(" ", "") for row in rows] == [
        f"|1|**0.0000**|4.00|{minus}8.00|",
        f"|8|{kl:.4f}|4.00|{minus}8.00|",
    ]
    reported = csv.DictReader(bench.command("report", runs[1], old, "--format", "csv").splitlines())
    assert [(row["kl"], row["counters.halves"]) for row in reported] == [(str(kl), "4.0"), ("", "")]
    swept = list(csv.DictReader((runs[0].parent / "sweep.csv").read_text().splitlines()))
    assert (swept[1]["kl"], swept[3]["kl"], swept[3]["counters.halves"]) == (str(kl), "", "4.0")
    a, b = json.loads(bench.command("compare", runs[3], runs[1], "--json"))["runs"]
    assert ("kl" in a, b["kl"], b["counters.halves"]) == (False, kl, 4)
    assert f"{kl:.4f}" in bench.command("compare", runs[3], runs[1])
    assert f"Mean KL (nats): {kl:.4f}" in bench.command("bench", f"eval.resume={runs[1]}")


def test_a_report_plots_them_against_the_cost(bench, runs, monkeypatch):
    drawn = []
    monkeypatch.setattr(plot, "draw", lambda sweep, title, paths, view: drawn.append(plot.compose(sweep, title, view)))
    bench.command("report", runs[0].parent, "--figure", "a.pdf", "--x", "positions_computed", "--y", "kl,agreement")
    for axes, (name, factor) in zip(drawn[0].axes, [("kl", 1), ("agreement", 100)], strict=True):
        expected = [[each["positions_computed"], factor * each[name]] for each in map(summary, runs[1::-1])]
        assert [line.get_xydata().tolist() for line in axes.lines] == [expected]
    bench.command("report", *runs[:2], "--figure", "a.pdf")
    assert [axes.get_xlabel() for axes in drawn[1].axes] == ["Tokens per forward", "Positions computed per token"]
