"""What a question or a config sets for generating: a suffix, strategy options and stop strings."""

import pytest

from diffulex import SamplingParams
from support import checkpoint, load
from support.bench import samples, summary

TASK = {"doc_to_text": "question", "doc_to_target": "answer", "generation_kwargs": {"until": [], "max_gen_toks": 6}}
ROW = {"question": "Tom has", "answer": "three pens"}
MODEL = ("--model", checkpoint("llada"))


def tokens(folder):
    return [sample["requests"][0]["token_ids"] for sample in samples(folder)]


def alone(max_tokens=6, prompt=ROW["question"], **own):
    return load("llada").generate([prompt], SamplingParams(0, max_tokens, **own))[0].token_ids


@pytest.mark.slow
def test_a_rows_fields_are_its_settings(bench):
    own = [
        {},
        {"suffix": " left."},
        {"decoding_options": {"block_size": 2}},
        {"decoding_options": {"block_size": 1, "accept_threshold": 0.0}},
    ]
    rows = [{"suffix": None, "decoding_options": None} | ROW | each for each in own]
    expected = [alone(**each) for each in own]
    assert tokens(bench(*MODEL, *bench.task("own", rows, **TASK))) == expected
    assert expected[0] not in expected[1:]
    error = bench.error(*MODEL, *bench.task("typo", [ROW | {"decoding_options": '{"blok_size": 2}'}], **TASK))
    assert "Document 0 of typo" in error and "block_size" in error


@pytest.mark.slow
def test_a_suffix_that_the_task_reads_is_no_setting_and_a_task_can_name_its_fields(bench):
    rows = [ROW | {"suffix": " left.", "size": 2}]
    assert tokens(bench(*MODEL, *bench.task("recall", rows, **TASK | {"doc_to_target": "suffix"}))) == [alone()]
    named = {"suffix": "{{suffix}}!", "max_gen_toks": "answer", "decoding_options": {"block_size": "{{size}}"}}
    length = len(load("llada").tokenizer.encode(ROW["answer"], add_special_tokens=False))
    folder = bench(*MODEL, *bench.task("named", rows, **TASK | {"generation_kwargs": named | {"until": []}}))
    assert tokens(folder) == [alone(length, suffix=" left.!", decoding_options={"block_size": 2})]
    assert summary(folder)["settings"]["task.suffix"] == "{{suffix}}!"


@pytest.mark.slow
def test_infilling_leaves_a_gap_as_long_as_the_missing_line(bench):
    row = {
        "prompt": "def f(n):\n",
        "canonical_solution": "    n *= 3\n",
        "suffix": "    return n\n",
        "entry_point": "f",
    }
    data = bench.data("rows.jsonl", [row | {"test": "def check(f):\n    assert f(2) == 6\n"}])
    words = ["task=humaneval_infill", f"eval.dataset_data_files={data}", "eval.confirm_run_unsafe_code=true"]
    folder = bench(*MODEL, *words)
    length = len(load("llada").tokenizer.encode(row["canonical_solution"], add_special_tokens=False))
    assert tokens(folder) == [alone(length, row["prompt"], suffix=row["suffix"])]
    (sample,) = samples(folder)
    assert sample["answer"] == [row["prompt"] + sample["response"] + row["suffix"]]
    assert summary(folder)["warnings"] == []
    assert "takes no suffix" in bench.error(*words)


@pytest.mark.parametrize(("until", "expected"), [("null", "So 7. "), ("[]", "So 7. Question: 8"), ("['7']", "So ")])
def test_a_config_can_replace_the_stop_strings(bench, until, expected):
    folder = bench(bench.scripted({"Question:": "So 7. Question: 8"}), "eval.dataset_limit=1", f"eval.until={until}")
    assert samples(folder)[0]["response"] == expected
