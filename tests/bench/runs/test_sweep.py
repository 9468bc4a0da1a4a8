import csv
import json

import pytest

from diffulex import api
from diffulex.bench.analysis.statistics import aup
from diffulex.bench.analysis.sweep import curves
from support import checkpoint
from support.bench import samples, summary, untimed


@pytest.fixture
def loads(monkeypatch):
    """The config of each load of weights."""
    configs, start = [], api.start_backend
    monkeypatch.setattr(api, "start_backend", lambda config, *rest: configs.append(config) or start(config, *rest))
    return configs


@pytest.fixture
def no_plot(monkeypatch):
    monkeypatch.setattr("diffulex.bench.analysis.plot.draw", lambda *_: None)


@pytest.mark.slow
def test_a_sweep_loads_once_and_each_point_is_the_run_that_it_would_be_alone(bench, loads):
    shared = ("eval.dataset_limit=8", "engine.page_size=8", "engine.max_num_reqs=4")
    root = bench("-m", "engine.accept_threshold=0,0.9", "engine.block_size=8,16", *shared)
    printed = bench.out
    assert len(loads) == 1
    rows = list(csv.DictReader((root / "sweep.csv").read_text().splitlines()))
    assert [(row["engine.accept_threshold"], row["engine.block_size"]) for row in rows] == [
        (threshold, size) for threshold in ("0", "0.9") for size in ("8", "16")
    ]
    for row in rows:
        result = summary(root / row["folder"])
        assert all(float(row[key]) == result[key] for key in ("accuracy", "tpf", "tokens_per_second"))
        assert [float(row["accuracy_low"]), float(row["accuracy_high"])] == result["accuracy_interval"]
    # positions_computed is in the samples, so a cache left warm by an earlier point would show.
    alone = bench("engine.accept_threshold=0.9", "engine.block_size=16", *shared)
    assert untimed(samples(root / rows[3]["folder"])) == untimed(samples(alone))

    record = json.loads((root / "sweep.json").read_text())
    best = max(100 * float(row["accuracy"]) for row in rows)
    for curve, own in zip(record["curves"], (rows[::2], rows[1::2]), strict=True):
        assert curve["y_max"] == best
        assert curve["aup"] == aup([(float(row["tpf"]), 100 * float(row["accuracy"])) for row in own], best)
        assert f"AUP {curve['aup']:.1f} at block_size={own[0]['engine.block_size']}" in printed
    assert (root / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_points_that_share_weights_run_one_after_another(bench, loads, no_plot):
    models = f"engine.model_path=demo,{checkpoint('sdar')}"
    root = bench("-m", "engine.block_size=4,8", models, "eval.dataset_limit=1", "eval.max_tokens=4")
    assert [config.model.name for config in loads] == ["demo", checkpoint("sdar")]
    for point in json.loads((root / "sweep.json").read_text())["points"]:
        settings = summary(root / point["folder"])["settings"]
        assert all(settings[key] == value for key, value in point["swept"].items())


@pytest.mark.slow
def test_the_option_of_a_strategy_in_a_file_is_swept_with_no_further_code(bench, loads, no_plot):
    strategy = bench.scripted({"": "~" * 12})
    root = bench("-m", strategy, "engine.per_step=1,4", "engine.block_size=256", "eval.dataset_limit=2")
    points = json.loads((root / "sweep.json").read_text())["points"]
    assert [point["tpf"] for point in points] == [12 / 13, 12 / 4]
    assert len(loads) == 1
    flagged = bench("--decoding-strategy", strategy.partition("=")[2], "--per-step", "4", "eval.dataset_limit=1")
    assert summary(flagged)["settings"]["engine.per_step"] == 4
    assert "Did you mean 'per_step'?" in bench.error(strategy, "engine.perstep=4")
    bench.scripted({"": "edited"})
    assert "a change in the strategy's file" in bench.error(f"eval.resume={flagged}")


@pytest.mark.slow
def test_a_baseline_without_the_swept_option_runs_once_beside_the_others(bench):
    words = ("-m", "engine.buffer_size=1,2", "strategy=block,multi_bd", "eval.dataset_limit=1", "eval.max_tokens=4")
    root = bench(*words)
    rows = list(csv.DictReader((root / "sweep.csv").read_text().splitlines()))
    assert [(row["strategy"], row["engine.buffer_size"]) for row in rows] == [
        ("block", ""),
        ("multi_bd", "1"),
        ("multi_bd", "2"),
    ]
    assert [summary(root / row["folder"])["settings"].get("engine.buffer_size") for row in rows] == [None, 1, 2]
    curves = json.loads((root / "sweep.json").read_text())["curves"]
    assert {curve["label"]: curve["points"] for curve in curves} == {"strategy=block": [0], "strategy=multi_bd": [1, 2]}
    assert (root / "sweep.png").exists()
    assert bench(f"eval.resume={root}") == root


def test_an_option_that_no_strategy_of_the_sweep_has_is_refused(bench):
    assert "'buffer_size' does not apply" in bench.error("-m", "strategy=block,semi_ar", "engine.buffer_size=1,2")


def test_each_task_has_its_own_curves_and_y_max():
    def point(task, accuracy, tpf, **swept):
        return {"swept": {"task": task, **swept}, "accuracy": accuracy, "tpf": tpf}

    easy, hard = curves([point("easy", 0.75, 2), point("hard", 0.25, 3)])["curves"]
    assert (easy["aup"], hard["aup"]) == (150, 75)
    points = [point(task, each, n, block_size=n) for task, each in (("easy", 0.75), ("hard", 0.25)) for n in (1, 4)]
    assert [(curve["y_max"], curve["aup"]) for curve in curves(points)["curves"]] == [(75, 300), (25, 100)]


@pytest.mark.slow
def test_a_point_that_this_machine_cannot_run_is_refused_before_the_first(bench, loads):
    assert "CPU cores" in bench.error("-m", "engine.data_parallel_size=1,9999", "engine.device=cpu")
    assert not loads


@pytest.mark.slow
def test_speculation_trades_forwards_for_positions(bench, no_plot):
    root = bench("-m", "engine.speculative_steps=0,3", "engine.accept_threshold=1", "eval.dataset_limit=2")
    table = [line.split() for line in bench.out.splitlines()]
    plain, guessed = json.loads((root / "sweep.json").read_text())["points"]
    assert guessed["nfe"] < guessed["steps"] == plain["steps"] == plain["nfe"]
    assert guessed["positions_computed"] > plain["positions_computed"]
    counts = [guessed[name] for name in ("steps", "nfe", "positions_computed")]
    assert list(map(str, counts)) in [row[-3:] for row in table]
    bench("--speculative-steps", "3", "engine.accept_threshold=1", "eval.dataset_limit=2")
    assert "{} steps in {} forwards, which computed {} positions".format(*counts) in bench.out
