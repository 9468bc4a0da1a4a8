"""`diffulex report`."""

import csv
import json
import shutil
import subprocess
from statistics import fmean, stdev

import pytest

from diffulex.bench.analysis.collect import find_runs, rows_of
from diffulex.bench.analysis.figures import View
from diffulex.bench.analysis.plot import compose
from diffulex.bench.analysis.table import as_sweep
from support import ROOT
from support.bench import summary

HOSTILE = "=A1 | $x_1$ & 50% #\\end{tabular} <b>`é 中\x1b[31m"


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    from diffulex.cli import main

    folder = tmp_path_factory.mktemp("report") / "sweep"
    words = ["engine.accept_threshold=0,0.9", "eval.seed=1,2,3", "eval.temperature=1.5", "eval.dataset_limit=6"]
    assert main(["bench", "-m", *words, "eval.max_tokens=48", f"hydra.sweep.dir={folder}"]) == 0
    return folder


def runs(sweep):
    return sorted(path.parent for path in sweep.glob("*/summary.json"))


def table(bench, *words):
    return list(csv.DictReader(bench.command("report", *words, "--format", "csv").splitlines()))


def altered(bench, run, name, change):
    folder = shutil.copytree(run, bench.folder / name)
    change(record := summary(folder))
    (folder / "summary.json").write_text(json.dumps(record))
    return folder


def test_seeds_are_one_row_with_means_and_sample_deviations(bench, sweep):
    rows = table(bench, sweep, runs(sweep)[0])
    assert bench.err == ""
    assert [(float(row["engine.accept_threshold"]), row["seeds"]) for row in rows] == [(0, "3"), (0.9, "3")]
    for row, own in zip(rows, (runs(sweep)[:3], runs(sweep)[3:]), strict=True):
        for name in ("accuracy", "tpf", "tokens_per_second", "positions_per_token"):
            values = [summary(folder)[name] for folder in own]
            assert (float(row[name]), float(row[f"{name}_sd"])) == pytest.approx((fmean(values), stdev(values)))
    assert float(rows[0]["accuracy_sd"]) > 0
    shown = f"{100 * float(rows[0]['accuracy']):.1f} ± {100 * float(rows[0]['accuracy_sd']):.1f}"
    assert shown in bench.command("report", sweep).splitlines()[2]


def test_a_baseline_adds_the_speed_up_and_the_test_of_compare(bench, sweep):
    first, second = runs(sweep)[3], runs(sweep)[0]
    expected = json.loads(bench.command("compare", first, second, "--json"))
    row, baseline = table(bench, second, "--baseline", first)
    assert float(row["speedup"]) == summary(second)["tokens_per_second"] / summary(first)["tokens_per_second"]
    for name in ("mcnemar_p", "accuracy_difference", "gained", "lost"):
        assert float(row[name]) == expected[name]
    assert (baseline["speedup"], baseline["mcnemar_p"]) == ("1.0", "")
    # A question counts once, however many seeds answered it.
    assert table(bench, sweep, "--baseline", "accept_threshold=0.9")[0]["paired"] == "6"
    bench.command("report", sweep, "--baseline", "strategy=block", status=2)
    assert "fits 2" in bench.err


def test_tasks_are_columns(bench, sweep):
    def rename(record):
        record["settings"] |= {"eval.dataset_name": "other", "eval.num_fewshot": 5}
        record["data_hash"] = record["prompt_hash"] = "other"

    other = altered(bench, runs(sweep)[0], "other", rename)
    first, second = table(bench, sweep, other)
    assert bench.err == ""
    assert (first["demo/seeds"], first["other/seeds"], second["other/accuracy"]) == ("3", "1", "")
    assert "other accuracy (%)" in bench.command("report", sweep, other)


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (lambda record: record["hardware"].update(cpu="Another"), "different hardware"),
        (lambda record: record.update(data_hash="another"), "different data"),
        (lambda record: record.update(prompt_hash="another"), "different prompts"),
    ],
)
def test_unlike_runs_get_a_warning(bench, sweep, change, warning):
    bench.command("report", runs(sweep)[0], altered(bench, runs(sweep)[3], "unlike", change))
    assert warning in bench.err and bench.err.count("\n") == 1


def test_the_first_releases_runs_stand_beside_new_ones(bench):
    old = ROOT / "tests" / "release" / "0.1.0"
    assert len(table(bench, old / "sweep")) == 2
    (row,) = table(bench, old / "run", bench("--config", old / "run", "eval.seed=7", "eval.output_dir=new"))
    assert row["seeds"] == "2"


def test_unfinished_and_repeated_runs_are_named_and_left_out(bench, sweep):
    copy = shutil.copytree(sweep, bench.folder / "copy")
    (runs(copy)[0] / "summary.json").unlink()
    assert [row["seeds"] for row in table(bench, copy, runs(sweep)[1])] == ["2", "3"]
    assert "is unfinished" in bench.err and "repeats the setting and the seed" in bench.err
    (bench.folder / "empty").mkdir()
    bench.command("report", "empty", status=2)
    assert "holds no run" in bench.err


@pytest.fixture
def hostile(bench, sweep):
    def instruct(record):
        record["settings"]["eval.system_instruction"] = HOSTILE.removesuffix("\x1b[31m") if not done else HOSTILE
        record["origins"]["eval.system_instruction"] = "command line"
        done.append(True)

    done = []
    return [runs(sweep)[0], *(altered(bench, runs(sweep)[3], name, instruct) for name in "ab")]


def test_text_stays_text(bench, hostile):
    assert table(bench, *hostile)[1]["eval.system_instruction"].startswith("'=A1 | ")
    lines = bench.command("report", *hostile).splitlines()
    assert len({line.replace("\\|", "").count("|") for line in lines}) == 1
    assert "<b>" not in bench.out and "\x1b" not in bench.out


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="TeX is not installed.")
def test_the_latex_compiles(bench, hostile):
    body = bench.command("report", *hostile, "--format", "latex", "--baseline", hostile[0], "--label", "seeds=τ")
    text = f"\\documentclass{{article}}\\usepackage{{booktabs}}\\begin{{document}}\n{body}\\end{{document}}"
    bench.write("table.tex", text)
    done = subprocess.run(["pdflatex", "-halt-on-error", "table.tex"], capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stdout.decode(errors="replace")
    assert "\\toprule" in body and "$\\times$" in body and "$\\tau$" in body


def test_seeds_make_one_curve_with_a_band_and_the_legend_is_clear_of_it(bench, sweep):
    assert len(json.loads((sweep / "sweep.json").read_text())["curves"]) == 1
    figure = compose(as_sweep(rows_of(find_runs([sweep])), View()), "$ a title", View())
    (legend,) = figure.subfigs[0].legends
    for axes in figure.axes:
        assert not legend.get_window_extent().overlaps(axes.get_window_extent())
        assert sum(type(each).__name__ == "FillBetweenPolyCollection" for each in axes.collections) == 1
    bench.command("report", sweep, "--figure", "a.pdf", "--figure", "a.svg")
    for pdf, svg in ((bench.folder / "a.pdf", bench.folder / "a.svg"), (sweep / "sweep.pdf", sweep / "sweep.svg")):
        assert pdf.read_bytes().startswith(b"%PDF") and "<svg" in svg.read_text()
