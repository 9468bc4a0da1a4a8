import json

import datasets
import pytest

from diffulex.bench.tasks.catalog import manager_for
from support.bench import CHOICE_TASK, DEMO_DATA, lines, samples, summary

ROWS = lines(DEMO_DATA / "test.jsonl")[:3]
CLEAN = "".join(json.dumps(row) + "\n" for row in ROWS)
QUICK = "eval.max_tokens=2"


@pytest.mark.slow
@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        ("\r\n" + CLEAN.replace("\n", "\r\n \r\n")).encode(),
        CLEAN.rstrip().encode("utf-16"),
        json.dumps(ROWS, indent=2).encode(),
        json.dumps([dict(reversed(row.items())) for row in ROWS]).encode(),
    ],
    ids=["bom", "crlf-blank", "utf16", "array", "key-order"],
)
def test_data_means_the_same_however_it_was_saved(bench, content):
    (bench.folder / "data.json").write_bytes(content)
    assert [sample["doc"] for sample in samples(bench("eval.dataset_data_files=data.json", QUICK))] == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + '\n{"question": "cut', ", line 5: not valid JSON"),
        (CLEAN + '{"answer": "#### 1"}\n', ", line 4: the task needs the field 'question'"),
        (
            CLEAN + '{"question": "One?", "answer": 1}\n',
            ", line 4: its 'answer' is of another type than in the rows before",
        ),
        ('[\n{"question": "One?", "answer": "1"},\n3]', ", row 2: expected a JSON object"),
        (CLEAN.replace('"question"', '"problem"'), " lacks a field that the task demo needs"),
        ("\n", " holds no documents"),
    ],
)
def test_bad_data_is_reported_with_its_line(bench, text, message):
    bench.write("data.jsonl", text)
    assert f"data.jsonl{message}" in bench.error("eval.dataset_data_files=data.jsonl")


def test_with_one_file_the_examples_are_its_other_questions(bench):
    words = ["task=gsm8k", f"eval.dataset_data_files={bench.data('one.jsonl', ROWS)}", QUICK]
    assert "needs 5 examples for each prompt, and has 2" in bench.error(*words)
    folder = bench(*words, "eval.num_fewshot=2")
    assert "other questions of the test data" in summary(folder)["warnings"][0]
    for sample in samples(folder):
        assert [row["answer"] in sample["prompt"] for row in ROWS] == [row != sample["doc"] for row in ROWS]


@pytest.fixture
def hub_task(bench, monkeypatch):
    """Gives the words that run a task whose data set on the Hub has just this split."""

    def define(split, more=""):
        data = datasets.DatasetDict({split: datasets.Dataset.from_list(ROWS)})
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: data)
        fields = f"task: own\ndataset_path: own\n{split}_split: {split}\ndoc_to_text: question\ndoc_to_target: answer\n"
        return (
            f"eval.include_path={bench.write('tasks/own.yaml', fields + more).parent}",
            "eval.dataset_name=own",
            QUICK,
        )

    return define


@pytest.mark.parametrize("split", ["test", "validation"])
def test_a_task_without_training_data_never_shows_a_question_its_own_answer(bench, hub_task, split):
    folder = bench(*hub_task(split), "eval.num_fewshot=2")
    assert "With no training split" in summary(folder)["warnings"][0]
    for sample in samples(folder):
        assert [row["answer"] in sample["prompt"] for row in ROWS] == [row != sample["doc"] for row in ROWS]


def test_a_task_that_shuffles_gets_lm_evals_seed(bench, hub_task):
    source = "import random\ndef mark(docs):\n    return docs.map(lambda doc: {'question': str(random.random())})"
    bench.write("tasks/marks.py", source)
    words = hub_task("test", "process_docs: !function marks.mark")
    assert summary(bench(*words))["prompt_hash"] == summary(bench(*words))["prompt_hash"]


def test_without_local_data_it_asks_the_hub_for_the_tasks_own(bench, monkeypatch):
    asked = []

    def load_dataset(path, name):
        asked.append((path, name))
        if len(asked) > 1:
            raise ConnectionError("Couldn't reach the Hub")
        return {"test": datasets.Dataset.from_list(ROWS), "train": datasets.Dataset.from_list(ROWS * 2)}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert samples(bench("task=gsm8k", QUICK))[0]["prompt"].count("Question:") == 6
    assert asked == [("openai/gsm8k", "main")]
    assert "give its data as eval.dataset_data_files" in bench.error("task=gsm8k")


@pytest.mark.slow
def test_tasks_are_found_without_indexing_them_all(bench):
    for name in ("gsm8k_cot", "arc_easy", "hendrycks_math", "lambada_openai", "anagrams1"):
        index = manager_for(name, None).task_index
        assert name in index and len(index) < 1000
    assert "Did you mean 'hellaswag'?" in bench.error("eval.dataset_name=helaswag")


def test_a_broken_task_file_is_named(bench, monkeypatch):
    monkeypatch.setattr("diffulex.bench.tasks.catalog._search", lambda name: ({}, []))
    file = bench.write("tasks/mine.yaml", "task: mine\ndoc_to_text: [\n")
    assert f"{file} can't be read" in bench.error(f"eval.include_path={file.parent}", "eval.dataset_name=mine")


def test_a_group_runs_generation_and_multiple_choice_together(bench, monkeypatch):
    def choices(row):
        return [row["answer"][::-1], row["answer"]]

    rows = [row | {"choices": choices(row), "label": 1} for row in ROWS]
    monkeypatch.setattr(datasets, "load_dataset", lambda **_: {"test": datasets.Dataset.from_list(rows)})
    folder, _, data = bench.task("choose", rows, **CHOICE_TASK)
    writing = {"doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_target": "nothing"}
    bench.task("write", rows, **writing, generation_kwargs={"until": ["####"], "max_gen_toks": 5, "num_beams": 2})
    bench.write("tasks/both.yaml", "group: both\ntask: [choose, write]\n")
    result = summary(
        bench(folder, "eval.dataset_name=both", "eval.mc_num=4", "eval.max_tokens=7", "--prefer-task-settings")
    )
    assert {name: task["accuracy"] for name, task in result["tasks"].items()} == {"choose": 1.0, "write": 0.0}
    assert (result["samples"], result["accuracy"], result["tokens"]) == (6, 0.5, 15)
    assert (result["settings"]["eval.max_tokens"], result["origins"]["eval.max_tokens"]) == (5, "task")
    assert "have no effect here: num_beams" in result["warnings"][0]
    assert "a group or a class" in bench.error(folder, "eval.dataset_name=both", data)


def test_what_would_be_scored_wrongly_is_refused(bench):
    row = {"question": "One?", "choices": ["a", "b"], "label": "1"}
    assert "is neither one of its choices" in bench.error(*bench.task("quoted", [row], **CHOICE_TASK))


def scores(bench, task, rows, replies, *words):
    data = bench.data("data.jsonl", rows)
    folder = bench(f"task={task}", f"eval.dataset_data_files={data}", bench.scripted(replies), *words)
    return [sample["score"] for sample in samples(folder)], summary(folder)


@pytest.mark.slow
def test_math500(bench):
    rows = [{"problem": f"<{index}>", "solution": r"It is $\boxed{\frac{1}{2}}$.", "answer": ""} for index in range(3)]
    replies = {"<0>": r" $\frac12$", "<1>": r"First \boxed{3}, then \boxed{\dfrac{1}{2}}.", "<2>": r" \boxed{2"}
    assert scores(bench, "math500", rows, replies)[0] == [1, 0, 0]
    found, result = scores(bench, "math500_boxed", rows, replies)
    assert (found, result["unparsed"]) == ([0, 1, 0], 2)


@pytest.mark.slow
def test_humaneval_runs_code_only_when_told_to(bench):
    test, mark = "def check(f):\n    assert f(2) == 4\n", bench.folder / "ran"
    rows = [{"prompt": f"def f{index}(x):\n", "test": test, "entry_point": f"f{index}"} for index in range(2)]
    replies = {"f0": f"    open({str(mark)!r}, 'w')\n    return 2 * x\ndef ignored(", "f1": "    return x"}
    words = ["task=humaneval", f"eval.dataset_data_files={bench.data('data.jsonl', rows)}", bench.scripted(replies)]
    assert "eval.confirm_run_unsafe_code=true" in bench.error(*words)
    assert not mark.exists()
    found, result = scores(bench, "humaneval", rows, replies, "eval.confirm_run_unsafe_code=true")
    assert found == [1, 0] and result["tasks"]["humaneval"]["metrics"] == {"pass@1,create_test": 0.5}
    assert mark.exists()


@pytest.mark.slow
def test_mbpp(bench):
    rows = [
        {"text": f"<{i}>", "code": "", "test_list": [f"assert f({n}) == {2 * n}" for n in range(3)]} for i in (0, 1)
    ]
    replies = {"<0>": "def f(x): return x + x\n[DONE]", "<1>": "def f(x): return x * x\n[DONE]"}
    assert "runs generated code" in bench.error("task=mbpp")
    assert scores(bench, "mbpp", rows, replies, "eval.confirm_run_unsafe_code=true", "eval.num_fewshot=1")[0] == [1, 0]
