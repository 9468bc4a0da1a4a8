"""Groups and tags against lm-eval's own evaluator."""

import pytest
import yaml
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

from diffulex import Diffulex
from diffulex.bench.adapter import DiffulexLM
from diffulex.bench.analysis.statistics import wilson_interval
from support.bench import summary

# The reply is "7 or 9", of which one filter takes each number.
ANSWERS = {"small": "79", "middle": "7999", "large": "9777577"}
FILTERS = [
    {
        "name": name,
        "filter": [{"function": "regex", "regex_pattern": r"\d", "group_select": at}, {"function": "take_first"}],
    }
    for name, at in (("first", 0), ("last", -1))
]


def rule(weighted, **more):
    return {"aggregate_metric_list": [{"metric": "exact_match", "weight_by_size": weighted, **more}]}


GROUPS = {
    "weighted": {"task": list(ANSWERS), **rule(True)},
    "unweighted": {"task": list(ANSWERS), **rule(False)},
    "inner": {"task": ["small", "middle"], **rule(True)},
    "nested": {"task": ["inner", "large"], **rule(False)},
    "inline": {"task": [{"group": "pair", "task": ["small", "large"], **rule(False)}, "middle"], **rule(True)},
    "filtered": {"task": list(ANSWERS), **rule(False, filter_list="last")},
    "tagged": {"task": ["sums"], **rule(False)},
    "bare": {"task": list(ANSWERS)},
}


@pytest.fixture
def run(bench, monkeypatch):
    """Gives our summary and lm-eval's results."""
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    for name, answers in ANSWERS.items():
        files = {"data_files": {"test": str(bench.folder / f"{name}.jsonl")}, "cache_dir": str(bench.folder / "cache")}
        bench.task(
            name,
            [{"question": f"<{index}>", "answer": answer} for index, answer in enumerate(answers)],
            **{"dataset_path": "json", "dataset_kwargs": files, "tag": ["sums"], "filter_list": FILTERS},
            **{"doc_to_text": "Q: {{question}}", "doc_to_target": "answer", "generation_kwargs": {"max_gen_toks": 8}},
        )
    for name, definition in GROUPS.items():
        bench.write(f"tasks/{name}.yaml", yaml.safe_dump({"group": name, **definition}))
    strategy = bench.scripted({"Q:": "7 or 9"})

    def both(names, *words, limit=None):
        manager = TaskManager(include_path="tasks", include_defaults=False)
        with Diffulex("demo", decoding_strategy=strategy.partition("=")[2]) as llm:
            theirs = simple_evaluate(DiffulexLM(llm), tasks=names, task_manager=manager, limit=limit, bootstrap_iters=0)
        words += (f"eval.dataset_name={','.join(names)}", f"eval.dataset_limit={limit or 'null'}")
        return summary(bench("eval.include_path=tasks", strategy, *words)), theirs["results"]

    return both


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "limit", "main"),
    [(name, None, "first") for name in ("weighted", "unweighted", "nested", "inline", "tagged")]
    + [("weighted", 3, "first"), ("nested", 3, "first"), ("filtered", None, "last")],
)
def test_a_group_has_lm_evals_scores(bench, run, name, limit, main):
    ours, theirs = run([name], limit=limit)
    assert {key: each["metrics"] for key, each in (ours["tasks"] | ours["groups"]).items()} == {
        key: {metric: value for metric, value in each.items() if metric.startswith("exact_match,")}
        for key, each in theirs.items()
    }
    assert ours["accuracy"] == theirs[name][f"exact_match,{main}"]
    assert ours["accuracy_interval"][0] < ours["accuracy"] < ours["accuracy_interval"][1]
    assert f"{100 * ours['accuracy']:.1f}%" in next(
        line for line in bench.out.splitlines() if line.split()[:1] == [name]
    )


def test_eval_metric_picks_the_groups_filter(run):
    ours, theirs = run(["unweighted"], "eval.metric=last")
    assert ours["accuracy"] == theirs["unweighted"]["exact_match,last"] != theirs["unweighted"]["exact_match,first"]


@pytest.mark.parametrize("names", [["sums"], ["bare"], ["inner", "large"]])
def test_what_lm_eval_gives_no_score_is_the_mean_over_its_samples(run, names):
    assert run(names)[0]["accuracy"] == pytest.approx(7 / 13)


def test_unequal_weights_widen_the_interval(run):
    weighted, unweighted = (run([name])[0]["accuracy_interval"] for name in ("weighted", "unweighted"))
    assert weighted == pytest.approx(wilson_interval([1] * 7 + [0] * 6))
    assert unweighted[1] - unweighted[0] > weighted[1] - weighted[0]
