"""The GSM8K tasks: their prompts, their two schemas and their scorers."""

import json
import random
from pathlib import Path

import pytest

import diffulex_bench
from diffulex.bench.config.settings import EvalOptions
from diffulex.bench.tasks import gsm8k, load_documents
from diffulex.compat.configs import TASK_SETTINGS, TASKS
from support import OUTSIDE_DATA, ROOT

BOX = "Please reason step by step, and put your final answer within \\boxed{}."
CHATML = (f"<|im_start|>user\nQ?\n{BOX}<|im_end|>\n<|im_start|>assistant\n", ["<|im_end|>", "</s>"], "last_box")
LLADA2 = (
    "<role>SYSTEM</role>detailed thinking off<|role_end|><role>HUMAN</role>Q?\nLet's think step by step\n"
    "<|role_end|><role>ASSISTANT</role>",
    ["<|role_end|>", "</s>"],
    "two_candidates",
)
GEMMA = (
    f"<bos><|turn>user\nQ?\n{BOX}<turn|>\n<|turn>model\n<|channel>thought\n<channel|>\n",
    ["<turn|>", "<|turn>", "<eos>"],
    "two_candidates",
)
GSM8K = OUTSIDE_DATA / "gsm8k" / "test.jsonl"


def verdict(extract, reply, gold):
    doc = {"ground_truth_answer": gold}
    return gsm8k.judge(doc, extract([[reply]], [doc]))["exact_match"]


@pytest.mark.parametrize(("name", "expected"), list(zip(TASKS, [CHATML] * 3 + [LLADA2] * 2 + [GEMMA], strict=True)))
def test_each_task_has_its_prompt_and_reads_both_schemas(tmp_path, name, expected):
    prompt, stops, scorer = expected
    (tmp_path / "theirs.json").write_text(json.dumps([{"question": "Q?", "ground_truth_answer": 1234}]))
    (tmp_path / "openai.jsonl").write_text(json.dumps({"question": "Q?", "answer": "So 7.\n#### 1,234"}))
    for file in ("theirs.json", "openai.jsonl"):
        (document,) = load_documents(EvalOptions(dataset_name=name, dataset_data_files=str(tmp_path / file)), str)
        (request,), config = document.instances, document.task.config
        limits = {"max_gen_toks": TASK_SETTINGS["max_tokens"], "temperature": TASK_SETTINGS["temperature"]}
        assert request.args == (prompt, {"until": stops, "do_sample": False, **limits})
        assert (config.dataset_path, config.dataset_name) == ("openai/gsm8k", "main")
        assert config.filter_list[0]["filter"][0]["filter_fn"].__name__ == scorer
        assert [document.task.process_results(document.content, [a])["exact_match"] for a in ("1234", "7")] == [1, 0]


def test_a_copy_of_a_task_file_loads_from_any_folder(tmp_path):
    text = (ROOT / "bench/tasks/gsm8k/gsm8k_boxed.yaml").read_text()
    (tmp_path / "mine.yaml").write_text(text.replace("task: gsm8k_boxed", "task: mine"))
    (data := tmp_path / "test.jsonl").write_text(json.dumps({"question": "Q?", "answer": "#### 7"}))
    options = EvalOptions(dataset_name="mine", include_path=str(tmp_path), dataset_data_files=str(data))
    (document,) = load_documents(options, str)
    assert document.task.process_results(document.content, ["7"]) == {"exact_match": 1}
    shipped = {path.stem for path in Path(diffulex_bench.TASKS).glob("*.yaml")}
    assert shipped == {*TASKS, "gsm8k_boxed", "gsm8k_step_by_step"}


@pytest.mark.parametrize(
    ("reply", "gold", "right"),
    [
        (r"First \boxed{7}, but then \boxed{18}.", "18", 1),
        (r"First \boxed{18}, but then \boxed{7}.", "18", 0),
        (r"\boxed{18} and \boxed{18", "18", 0),
        ("The answer is 18.", "18", 0),
        (" 18\n", "18", 1),
        (r"\boxed{\$1{,}234.00}", "1,234", 1),
        (r"\boxed{\$1,\!234}", "1234", 1),
        (r"\boxed{x = 18 \text{ square feet}}", "18", 1),
        (r"\boxed{18\text{cm}^2}", "18", 1),
        (r"\boxed{\textbf{18}}", "18", 1),
        (r"\boxed{\text{18}}", "18", 1),
        (r"\boxed{25\%}", "25", 1),
        (r"\boxed{\dfrac{36}{2}}", "18", 1),
        (r"\boxed{9 \times 2}", "18", 1),
        (r"\boxed{0.5}", "1/2", 1),
        (r"\boxed{\frac12}", "0.5", 1),
        (r"\boxed{4.5 / 1.5}", "3", 1),
        (r"\boxed{\left(90^\circ\right)}", "90", 1),
        ("km/h", "1", 0),
        (r"\boxed{-3}", "-3", 1),
        (r"\boxed{-3}", "3", 0),
        (r"\boxed{007}", "7", 1),
        (r"\boxed{1/0}", "1", 0),
        (r"\boxed{9**9**9}", "1", 0),
        (r"\boxed{...}", "1", 0),
        (r"\boxed{\frac}", "1", 0),
        (r"\boxed{}", "0", 0),
    ],
)
def test_the_boxed_scorer(reply, gold, right):
    assert verdict(gsm8k.last_box, reply, gold) == right


@pytest.mark.parametrize(
    ("reply", "candidates"),
    [
        ("It may be 18.\nSo it is 20.", ["20", "18"]),
        ("It may be 18.\nOr 19.\nSo it is 20, yes 20.", ["20", "19"]),
        ("#### 7\n#### 1,234\n5\n6", ["1234", "7"]),
        ("Answer: 3\n<answer>\n4\n</answer>\n5", ["3", "4"]),
        ("The final answer is $1,234.00.\n5", ["1234", "5"]),
        ("\\fbox{\\frac{1}{2}}\n0.5\n9", ["1/2", "9"]),
        ("It falls by 10-3\nto -$4.", ["-4", "3"]),
        ("8\na\nb\nc\nd\ne\nf", ["8"]),
        ("The answer is 8.\n" + "so\n" * 8, ["8"]),
        ("9" * 5000 + " 1/0", ["9" * 100]),
        ("No idea.", "[invalid]"),
    ],
)
def test_the_lenient_scorer_takes_two_candidates(reply, candidates):
    assert gsm8k.two_candidates([[reply]], [{}]) == [candidates]


def test_only_the_lenient_scorer_passes_a_number_that_was_merely_mentioned():
    reply = "It may be 18.\nSo it is 20."
    assert [verdict(each, reply, "18") for each in (gsm8k.two_candidates, gsm8k.first_candidate)] == [1, 0]
    assert gsm8k.last_box([[reply]], [{}]) == ["[invalid]"]


@pytest.mark.filterwarnings("error")
def test_no_reply_makes_a_scorer_raise():
    pieces = [*"0123/.,-+*(){}$=\\ \nx\x00²٣", "\\boxed{", "\\frac", "\\text{ ", "\\sqrt", "####", "answer is", "..."]
    rng = random.Random(0)
    for _ in range(5000):
        reply = "".join(rng.choices(pieces, k=rng.randint(0, 12)))
        for extract in (gsm8k.last_box, gsm8k.two_candidates):
            assert verdict(extract, reply, "987") == 0


@pytest.mark.skipif(not GSM8K.is_file(), reason="GSM8K is not part of this repository.")
def test_every_reference_solution_is_right_and_wrong_for_the_next_number():
    for doc in map(json.loads, GSM8K.read_text().splitlines()):
        gold = gsm8k.target(doc)
        other = str(int(gold.replace(",", "")) + 1)
        for extract, reply in ((gsm8k.first_candidate, doc["answer"]), (gsm8k.last_box, f"\\boxed{{{gold}}}")):
            assert (verdict(extract, reply, gold), verdict(extract, reply, other)) == (1, 0), doc
