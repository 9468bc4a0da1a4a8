"""Options that are lists, mappings or unions, from each place that gives them."""

import dataclasses
import json
import math
import pickle
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pytest

from diffulex import SamplingParams, UsageError, option
from diffulex.bench.config.settings import located
from diffulex.contract.options import Checked
from diffulex.server.playground import _describe
from support.bench import Bench, summary


def holder(hint, value, default=None):
    field = ("x", hint, option(default, "", low=0, high=99))
    return dataclasses.make_dataclass(
        "Holder", [field], bases=(Checked,), namespace={"fills_holes": False}, frozen=True
    )(value)


READ = [
    (tuple[int, ...], [1, "2"], (1, 2)),
    (tuple[int, ...], "13, 19", (13, 19)),
    (tuple[int, ...], " [13, 19]", (13, 19)),
    (tuple[int, ...], 13, (13,)),
    (tuple[int, ...], "", ()),
    (tuple[int, float], "1,2", (1, 2.0)),
    (Sequence[int], [1], [1]),
    (Sequence[int], (1,), (1,)),
    (Sequence[int] | None, "none", None),
    (Sequence[int | None], [1, None], [1, None]),
    (list[str], '["a,b", "\\n"]', ["a,b", "\n"]),
    (list[Literal["a", "b"]], "b,a", ["b", "a"]),
    (list[list[int]], "[[1], []]", [[1], []]),
    (Mapping[int, float], '{"198": 1}', {198: 1.0}),
    (dict[str, Any], {"a": [-1]}, {"a": [-1]}),
    (Sequence[str] | str | None, "none", "none"),
    (Sequence[str] | str | None, "[1], 2", "[1], 2"),
    (int | Literal["auto"], "auto", "auto"),
    (int | Literal["auto"], "3", 3),
    (int | float, 2.0, 2.0),
    (float | list[float], "1,2", [1.0, 2.0]),
]


@pytest.mark.parametrize(("hint", "given", "expected"), READ)
def test_a_value_is_read_as_its_annotation_says(hint, given, expected):
    assert repr(holder(hint, given).x) == repr(expected) == repr(holder(hint, expected).x)


@pytest.mark.parametrize(
    ("hint", "given", "expected"),
    [
        (tuple[int, ...], [1, 100], "a list (each item a whole number from 0 to 99)"),
        (tuple[int, ...], [True], "a list"),
        (tuple[int, ...], "[1", "a list"),
        (tuple[int, ...], "[" * 10**5, "a list"),
        (tuple[int, ...], {1: 2}, "a list"),
        (tuple[int, int], [1], "a list of 2 items"),
        (list[Literal["a"]], "b", "a list (each item one of 'a')"),
        (list[float], [math.inf], "a list"),
        (Mapping[str, int], {"a": -1}, "a mapping (each key a string, each value a whole number from 0 to 99)"),
        (Mapping[str, int], "[1]", "a mapping"),
        (int | Literal["auto"], "many", "a whole number from 0 to 99 or one of 'auto'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_value_is_refused_with_its_field(hint, given, expected):
    with pytest.raises(UsageError) as raised:
        holder(hint, given)
    assert str(raised.value).startswith(f"x must be {expected}")
    assert pickle.loads(pickle.dumps(raised.value)).field == "x"


@pytest.mark.parametrize(
    ("hint", "given"),
    [
        (Sequence[int], np.array([1, 2])),
        (Sequence[int], {1, 2}),
        (Sequence[int], range(3)),
        (list[int], None),
        (Mapping[int, float], defaultdict(float, {1: 0.5})),
        (Callable[[], int] | None, int),
        (str | type, int),
        (Any, "none"),
    ],
)
def test_other_containers_and_types_are_passed_on(hint, given):
    assert holder(hint, given).x is given


def test_a_mapping_may_hold_an_infinite_number():
    biased = dataclasses.make_dataclass("Biased", [("bias", Mapping[int, float])], bases=(Checked,), frozen=True)
    assert biased({3: -math.inf}).bias == {3: -math.inf}


@pytest.mark.parametrize("wrong", [{"stop": 3}, {"stop": [""]}, {"stop": ["a", 1]}, {"decoding_options": [1]}])
def test_sampling_params_name_the_field(wrong):
    with pytest.raises(UsageError) as raised:
        SamplingParams(**wrong)
    assert [raised.value.field] == list(wrong)


def test_an_error_is_located_by_its_field_and_not_by_its_words():
    origins = {"engine.seed": "a.yaml, line 1", "engine.block_size": "a.yaml, line 2"}
    assert str(located(UsageError("seed is odd.", field="block_size"), origins)) == "a.yaml, line 2: seed is odd."


@pytest.mark.parametrize(("hint", "value"), [(tuple[int, ...], (13, 19)), (list[int], []), (dict[int, int], {1: 2})])
def test_the_playground_gets_text_that_reads_back(hint, value):
    [control] = json.loads(json.dumps(_describe(holder(hint, value))))["options"]
    assert control["kind"] == "str" and holder(hint, control["default"]).x == value


DELIMITED = """
from dataclasses import dataclass
from diffulex import option
from diffulex.strategies.block import BlockDiffusion

@dataclass(frozen=True, kw_only=True)
class Delimited(BlockDiffusion):
    delimiter_ids: tuple[int, ...] = option((), "Tokens that end a block.", low=0)
"""


@pytest.mark.slow
def test_a_list_as_a_flag_an_override_and_a_stored_setting(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bench = Bench(tmp_path, capsys)
    words = ["--decoding-strategy", f"{bench.write('delimited.py', DELIMITED)}:Delimited"]
    words += ["eval.dataset_limit=1", "eval.max_tokens=4"]
    for given in (["--delimiter-ids", "13,19"], ["engine.delimiter_ids=[13,19]"]):
        folder = bench(*words, *given)
        (folder / "samples.jsonl").unlink()
        assert summary(bench(f"eval.resume={folder}"))["settings"]["engine.delimiter_ids"] == [13, 19]
    assert "delimiter_ids must be a list" in bench.error(*words, "engine.delimiter_ids=[-1]")
