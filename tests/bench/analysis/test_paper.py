"""A user's own method beside a baseline, as a paper shows it."""

import csv
import json
import shutil

import pytest

from diffulex.bench.analysis import plot
from diffulex.bench.analysis.names import named, split_step
from diffulex.bench.analysis.statistics import aup
from diffulex.bench.analysis.sweep import curves
from diffulex.cli import main
from support.bench import summary

MINUS = "\N{MINUS SIGN}"
MINE = """
from dataclasses import dataclass
from diffulex.samplers import above, best
from diffulex.strategies.templates import MultiBlock

@dataclass(frozen=True, kw_only=True)
class Mine(MultiBlock):
    bar: float = 0.9

    def denoise(self, seq, block, prediction):
        masks = seq.masked(block.start, block.end)
        seq.accept(prediction, above(prediction, masks, self.bar) or best(prediction, masks))
"""


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Its points are Mine at -1 and 0.95, and block at 0.5 and 0.99."""
    home = tmp_path_factory.mktemp("a_surname")
    (home / "mine.py").write_text(MINE)
    words = [f"engine.decoding_strategy={home}/mine.py:Mine,block", "engine.bar=-1,0.95", "eval.dataset_limit=6"]
    words += ["engine.accept_threshold=0.5,0.99", "eval.temperature=1.5", "eval.max_tokens=48"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plot, "draw", lambda *_: None)
        assert main(["bench", "-m", *words, f"hydra.sweep.dir={home / 'sweep'}"]) == 0
    return home / "sweep"


@pytest.fixture
def figure(bench, monkeypatch):
    """Gives the figure of a report."""
    drawn = []
    monkeypatch.setattr(plot, "draw", lambda sweep, title, paths, view: drawn.append(plot.compose(sweep, title, view)))
    return lambda *words: bench.command("report", *words, "--figure", "a.pdf") and drawn[-1]


def runs(sweep):
    return sorted(path.parent for path in sweep.glob("*/summary.json"))


def cells(bench, *words):
    heading, _, *rows = bench.command("report", *words).splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in (heading, *rows)]


def legend(figure):
    return [text.get_text() for text in figure.subfigs[0].legends[0].texts]


def test_each_strategy_has_one_curve_along_its_own_option(sweep):
    found, results = json.loads((sweep / "sweep.json").read_text())["curves"], [summary(run) for run in runs(sweep)]
    assert [(curve["label"], curve["along"], curve["points"]) for curve in found] == [
        ("decoding_strategy=Mine", "engine.bar", [0, 1]),
        ("decoding_strategy=block", "engine.accept_threshold", [2, 3]),
    ]
    places = [(each["tpf"], 100 * each["accuracy"]) for each in results]
    assert [curve["aup"] for curve in found] == [
        aup(own, max(y for _, y in places)) for own in (places[:2], places[2:])
    ]


def test_a_curve_prefers_a_methods_own_option_and_never_joins_two_methods():
    def joined(*settings):
        found = curves([{"swept": each, "accuracy": 1, "tpf": 1} for each in settings])["curves"]
        return [(curve["along"], curve["points"]) for curve in found]

    ours = [{"size": size, "strategy": "ours", "bar": bar} for size in (4, 8) for bar in (1, 2)]
    theirs = [{"size": size, "strategy": "theirs"} for size in (4, 8)]
    assert joined(*ours, *theirs) == [("bar", [0, 1]), ("bar", [2, 3]), ("size", [4, 5])]
    assert joined({"strategy": "a"}, {"strategy": "b"}) == [(None, [0]), (None, [1])]


def test_no_table_or_legend_names_the_users_folder(bench, sweep, figure):
    texts = [bench.command("report", sweep, "--format", each) for each in ("markdown", "csv", "latex")]
    texts += [(sweep / "sweep.csv").read_text(), bench.command("report", runs(sweep)[0]), legend(figure(sweep))[0]]
    assert all("Mine" in text and "surname" not in text and "mine.py" not in text for text in texts)


def test_a_name_is_as_long_as_it_takes():
    def names(key, *values):
        return [each[key] for each in named([{key: value} for value in values])]

    files = ("/me/a.py:A", "/me/a.py:B", "/me/b.py:B", "/me/v1/c.py:C", "/me/v2/c.py:C", "/me/d.py:block", "block")
    assert names("strategy", *files) == ["A", "a.py:B", "b.py:B", "v1/c.py:C", "v2/c.py:C", "d.py:block", "block"]
    models = (
        "/me/llada/",
        "org/llada",
        "/me/sft/checkpoint-1",
        "/me/rl/checkpoint-2",
        "/me/step_3/hf",
        "/me/step_4/hf",
    )
    expected = ["llada", "org/llada", "sft/checkpoint-1", "rl/checkpoint-2", "step_3/hf", "step_4/hf"]
    assert names("engine.model_path", *models) == expected
    assert names("eval.system_instruction", "/no_think") == ["/no_think"]
    steps = {"a/checkpoint-500": 500, "global_step_20/hf": 20, "iter_007": 7, "a/300": 300, "llada-8b": None}
    assert {name: split_step(name)[1] for name in (*steps, "step1.5k")} == steps | {"step1.5k": None}


def test_columns_are_chosen_and_labelled(bench, sweep):
    words = ("--columns", "tpf,accuracy", "--label", "Mine=Ours", "--label", "bar=τ", "--label", "demo=Sums")
    heading, first, *_ = cells(bench, sweep, *words)
    assert heading == ["strategy", "τ", "accept_threshold", "tokens/forward", "Sums accuracy (%)"]
    assert first[:2] == ["Ours", f"{MINUS}1.0"]
    assert cells(bench, sweep, "--columns", "strategy,nfe")[0] == ["strategy", "forwards"]
    first, *_ = csv.DictReader(bench.command("report", sweep, *words, "--format", "csv").splitlines())
    assert list(first.values())[:4] == ["Ours", "-1.0", "", "Sums"]
    assert list(first)[4:] == ["tpf", "tpf_sd", "accuracy", "accuracy_sd"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--columns acuracy", "Did you mean 'accuracy'?"),
        ("--columns p", "needs --baseline"),
        ("--label Mien=Ours", "Did you mean 'Mine'?"),
        ("--label Ours", "NAME=TEXT"),
        ("--x tpf", "need --figure"),
        ("--figure a.pdf --x strategy", "Unknown x axis 'strategy'"),
        ("--figure a.pdf --x step", "checkpoint-500"),
    ],
)
def test_a_wrong_choice_is_named(bench, sweep, words, message):
    bench.command("report", sweep, *words.split(), status=2)
    assert message in bench.err


def test_the_best_value_is_bold_and_a_minus_is_a_minus(bench, sweep):
    results = [summary(run) for run in runs(sweep)]
    words = (sweep, "--baseline", "accept_threshold=0.99", "--columns", "strategy,tpf,positions_per_token,difference")
    _, *rows = cells(bench, *words)
    most, least = max(each["tpf"] for each in results), min(each["positions_per_token"] for each in results)
    assert [cell for row in rows for cell in row if "*" in cell] == [f"**{most:.2f}**", f"**{least:.1f}**"]
    assert rows[0][3].startswith(MINUS) and not any("-" in cell for row in rows for cell in row)
    latex = bench.command("report", *words, "--format", "latex").partition("\\midrule")[2]
    assert f"\\textbf{{\\boldmath {most:.2f}}}" in latex and "$-$" in latex and "-" not in latex.replace("$-$", "")
    assert cells(bench, sweep, "--baseline", "strategy=Mine", "--baseline", "bar=-1")[1][-1] == "\N{EN DASH}"


def test_panels_are_chosen(sweep, figure):
    drawn = figure(sweep, "--x", "nfe,bar", "--y", "tpf", "--label", "Mine=Ours", "--title", "")
    assert [axes.get_xlabel() for axes in drawn.axes] == ["Forwards", "bar"] and not drawn.get_suptitle()
    assert legend(drawn) == ["Ours, by bar", "block, accept_threshold=0.5", "block, accept_threshold=0.99"]
    tpf = [summary(run)["tpf"] for run in runs(sweep)]
    ours, *flat = drawn.axes[1].lines
    assert ours.get_xydata().tolist() == [[-1, tpf[0]], [0.95, tpf[1]]]
    assert [line.get_ydata()[0] for line in flat] == tpf[2:]


@pytest.mark.parametrize("key", ["engine.model_path", "engine.lora_path"])
def test_checkpoints_make_a_curve_for_each_training(bench, sweep, figure, key):
    for name, accuracy in {"rl/checkpoint-1000": 0.75, "rl/checkpoint-200": 0.5, "sft/checkpoint-50": 0.25}.items():
        record = summary(folder := shutil.copytree(runs(sweep)[3], bench.folder / "runs" / name))
        record["settings"][key], record["origins"][key] = f"/home/a_surname/{name}", "command line"
        record["model"]["weights_hash"], record["accuracy"] = name, accuracy
        (folder / "summary.json").write_text(json.dumps(record))
    drawn = figure("runs", runs(sweep)[3], "--x", "step", "--label", "rl/checkpoint=RL")
    assert legend(drawn)[:2] == ["RL", "sft/checkpoint"] and "surname" not in bench.out + drawn.get_suptitle()
    rl, sft, base = drawn.axes[0].lines
    assert (rl.get_xydata().tolist(), sft.get_xydata().tolist()) == ([[200, 50], [1000, 75]], [[50, 25]])
    assert base.get_ydata()[0] == 100 * summary(runs(sweep)[3])["accuracy"]
