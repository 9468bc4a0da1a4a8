import json

import pytest

from diffulex.bench.analysis.statistics import paired_test

KEYS = [f"<{index}>" for index in range(10)]


def run(bench, right, *words, keys=KEYS, fails=()):
    """A run that answers just these questions correctly."""
    data = bench.data("data.jsonl", [{"question": f"Is it {key}?", "answer": "#### 1"} for key in keys])
    replies = {key: f"#### {1 if index in right else 2}" for index, key in enumerate(KEYS) if index not in fails}
    return bench(bench.scripted(replies), f"eval.dataset_data_files={data}", *words, status=int(bool(fails)))


@pytest.mark.slow
def test_it_lists_what_differs_what_flipped_and_whether_that_is_chance(bench):
    a, b = run(bench, {0, 1}), run(bench, set(range(1, 9)), "engine.per_step=2", "eval.output_dir=elsewhere")
    result = json.loads(bench.command("compare", a, b, "--json"))
    assert result["differences"].keys() == {"engine.per_step", "model.strategy_hash"}
    assert result["differences"]["engine.per_step"] == [1024, 2]
    assert [(flip["index"][0], flip["answer"]) for flip in result["flipped"]] == [
        (0, ["1", "2"]),
        *((index, ["2", "1"]) for index in range(2, 9)),
    ]
    assert (result["gained"], result["lost"], result["accuracy_difference"]) == (7, 1, 0.6)
    assert result["mcnemar_p"] == pytest.approx(2 * 9 / 256)
    assert result["interval"] == pytest.approx(paired_test([1] * 7 + [-1, 0, 0])["interval"])
    text = bench.command("compare", a, b / "summary.json", "--flips", 3)
    for part in ("engine.per_step", "Is it <0>?", "5 more flipped", "+60.0 points", "p = 0.0703, within chance"):
        assert part in text
    assert "are the same" in bench.command("compare", a, a)


@pytest.mark.slow
def test_questions_are_paired_by_content_and_failures_are_left_out(bench):
    a, b = run(bench, {0, 1}), run(bench, {0, 1}, keys=KEYS[5::-1], fails={1})
    result = json.loads(bench.command("compare", a, b, "--json"))
    assert (result["paired"], result["flipped"], [each["unpaired"] for each in result["runs"]]) == (5, [], [5, 1])
    assert "data_hash" in result["differences"]


@pytest.mark.slow
def test_what_cannot_be_compared_is_refused(bench):
    a, b = run(bench, set(), keys=KEYS[:2]), run(bench, set(), keys=KEYS[2:4])

    def error(other):
        bench.command("compare", a, other, status=2)
        return bench.err

    assert "no scored question in common" in error(b)
    assert "Name one of the runs in it" in error(b.parent)
    (b / "samples.jsonl").write_text((b / "samples.jsonl").read_text().splitlines()[0])
    assert "holds 1 samples, but its summary counts 2" in error(b)
    (b / "samples.jsonl").write_text((b / "samples.jsonl").read_text().replace('"score": 0.0', '"score": NaN'))
    assert "line 1: score is damaged. Input should be a finite number" in error(b)
    (b / "summary.json").write_text('{"format": 2}')
    assert "the format is 2" in error(b)


@pytest.mark.slow
def test_tasks_that_share_their_questions_are_kept_apart(bench):
    both = run(bench, {0}, "eval.dataset_name=demo,gsm8k", "eval.num_fewshot=0")
    one = run(bench, {0, 1}, "eval.dataset_name=gsm8k", "eval.num_fewshot=0")
    (flip,) = json.loads(bench.command("compare", both, one, "--json"))["flipped"]
    assert (flip["task"], flip["index"]) == ("gsm8k", [11, 1])
