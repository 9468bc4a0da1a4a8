import json

import pytest

from diffulex.bench.tasks import records
from support.bench import samples, summary

DOC = {"schema": json.dumps({"properties": {"n": {"type": "integer"}}, "required": ["n"]}), "record": '{"n": 1}'}


def score(doc, reply):
    return tuple(records.judge(doc, records.first_object([[reply]], [doc])).values())


@pytest.mark.parametrize(
    ("reply", "expected"),
    [('```json\n{ "n":1 }\n``` Done.', (1, 1)), ('{"n": 2}', (0, 1)), ('{"n": true}', (0, 0)), ('{"n": 1', (0, 0))],
)
def test_a_record_is_right_only_if_it_is_valid(reply, expected):
    assert score(DOC, reply) == expected


def test_generated_records_follow_their_seed_and_score():
    rows = list(records.orders(0, 64)["test"])
    assert rows == list(records.orders(0, 64)["test"]) != list(records.orders(1, 64)["test"])
    assert all(score(doc, doc["record"]) == (1, 1) for doc in rows)


@pytest.mark.slow
def test_each_question_has_its_own_schema_unless_the_config_gives_one(bench):
    def run(*words):
        return bench(*words, "eval.dataset_limit=2", "eval.metric=valid")

    assert [summary(run(f"task={name}"))["accuracy"] for name in ("json", "json_unconstrained")] == [1, 0]
    fixed = run("task=json", "eval.structured_outputs={regex: 'x+'}", "eval.min_tokens=3", "eval.logit_bias={318: 100}")
    assert [sample["response"] for sample in samples(fixed)] == ["xxx"] * 2
