"""`eval.repeats`: pass@k and the majority vote."""

import csv
import itertools
import math
import random
from collections import Counter
from statistics import fmean

import pytest

from diffulex.bench.analysis.repeats import pass_at
from diffulex.bench.config.settings import EvalOptions
from diffulex.bench.tasks import load_documents
from diffulex.bench.tasks.headline import headline
from diffulex.bench.tasks.voting import majority
from support.bench import CHOICE_TASK, DEMO_DATA, samples, summary, untimed

HOT = ("eval.dataset_limit=6", "eval.temperature=1.6", "engine.accept_threshold=0.3", "eval.max_tokens=48")


def test_pass_at_k_is_the_mean_best_over_all_subsets():
    draw = random.Random(0)
    for n in range(1, 8):
        right, partial = [draw.randint(0, 1) for _ in range(n)], [draw.random() for _ in range(n)]
        for k in range(1, n + 1):
            assert pass_at(k, right) == pytest.approx(1 - math.comb(n - sum(right), k) / math.comb(n, k))
            assert pass_at(k, partial) == pytest.approx(fmean(map(max, itertools.combinations(partial, k))))
    assert pass_at(1000, [0] * 1999 + [1]) == pytest.approx(0.5)


def test_a_run_scores_each_answer_by_itself_and_resumes(bench):
    single, folder = bench(*HOT), bench(*HOT, "eval.repeats=5")
    found, lines = summary(folder), samples(folder)
    scores = [[each["score"] for each in line["repeats"]] for line in lines]
    assert any(0 < sum(own) < 5 for own in scores)
    assert [own[0] for own in scores] == [line["score"] for line in samples(single)]
    assert [line["response"] for line in lines] == [line["response"] for line in samples(single)]
    assert len({request["seed"] for line in lines for request in line["requests"]}) == 30
    assert found["prompt_hash"] == summary(single)["prompt_hash"]

    assert found["accuracy"] == pytest.approx(fmean(map(fmean, scores)))
    for k in range(1, 6):
        expected = fmean(1 - math.comb(5 - int(sum(own)), k) / math.comb(5, k) for own in scores)
        assert found["repeats"][f"pass@{k}"] == pytest.approx(expected)
    votes = (Counter(each["answer"] for each in line["repeats"] if each["answer"] != "[invalid]") for line in lines)
    won = [own.most_common(1)[0][0] == line["target"].split()[-1] for own, line in zip(votes, lines, strict=True)]
    assert found["repeats"]["maj@5"] == pytest.approx(fmean(won))
    assert f"pass@5 {found['repeats']['pass@5']:.1%}, maj@5 {fmean(won):.1%}" in bench.out

    (folder / "summary.json").unlink()
    (folder / "samples.jsonl").write_text("".join((folder / "samples.jsonl").read_text().splitlines(True)[:2]))
    bench(f"eval.resume={folder}")
    assert untimed(samples(folder)) == untimed(lines)
    assert summary(folder)["repeats"] == found["repeats"]
    (row,) = csv.DictReader(bench.command("report", folder, "--format", "csv").splitlines())
    assert float(row["pass@5"]) == found["repeats"]["pass@5"]


@pytest.mark.parametrize(
    ("task", "answers", "winner"),
    [
        ("gsm8k", ["7", "1,200", "8", "$1200."], 1),  # as the task's exact_match compares them
        ("gsm8k", ["[invalid]", "[invalid]", "3", "4"], 2),  # a tie goes to the first, as in lm-eval
        ("gsm8k", ["[invalid]", "[invalid]"], 0),
        ("gsm8k_boxed", ["7", "0.5", "\\frac{1}{2}"], 1),
    ],
)
def test_answers_that_the_scorer_takes_for_one_vote_together(task, answers, winner):
    options = EvalOptions(dataset_name=task, dataset_data_files=str(DEMO_DATA), dataset_limit=1)
    (document,) = load_documents(options, str)
    main = headline(document.task, None)
    verdicts = [{"answer": each, "unparsed": [main.filter] * (each == "[invalid]")} for each in answers]
    assert majority(document.task, main, verdicts) == winner


def test_a_task_with_repeats_of_its_own_gets_them_in_each(bench):
    definition = {"doc_to_text": "{{q}}", "doc_to_target": "{{a}}", "output_type": "generate_until", "repeats": 2}
    definition["metric_list"] = [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}]
    task = bench.task("own", [{"q": "Tom has", "a": "3"}], **definition)
    (line,) = samples(bench(*task, "eval.repeats=3", "eval.max_tokens=2"))
    assert (len(line["requests"]), len(line["repeats"])) == (6, 3)
    assert "At temperature 0" in bench.err and "compares whole replies" in bench.err


def test_a_sweep_lists_them_and_multiple_choice_is_refused(bench):
    folder = bench("-m", "eval.repeats=1,2", "eval.dataset_limit=1", "eval.temperature=0.1")
    assert [row["pass@2"] for row in csv.DictReader((folder / "sweep.csv").read_text().splitlines())] == ["", "1.0"]
    assert "maj@2" in bench.out
    task = bench.task("choice", [{"question": "One?", "choices": ["a", "b"], "label": 0}], **CHOICE_TASK)
    assert "eval.repeats needs a task that generates text" in bench.error(*task, "eval.repeats=2")
