"""Local data gives the clean file's documents, or a message with the file and the row."""

import csv
import functools
import io
import json

import datasets
import pandas as pd
import pytest

from diffulex import UsageError
from diffulex.bench.config.settings import EvalOptions
from diffulex.bench.tasks import load_documents
from diffulex.bench.tasks.catalog import manager_for
from diffulex.contract.errors import DiffulexWarning
from support.bench import CHOICE_TASK, DEMO_DATA, lines, samples, summary

ROWS, TRAIN = lines(DEMO_DATA / "test.jsonl")[:3], lines(DEMO_DATA / "train.jsonl")[:6]
PLAIN = {"doc_to_text": "Q: {{question}}\nA:", "doc_to_target": "{{answer}}", "generation_kwargs": {"until": ["\n"]}}
CHOICES = [{"question": "Which?", "choices": ["it's a", "b", "c"], "label": label} for label in (2, 0)]
built_in_manager = functools.cache(lambda name: manager_for(name, None))


@pytest.fixture(autouse=True)
def one_index_of_built_in_tasks(monkeypatch):
    """Reading the task files would take half of each test's time."""

    def once(name, include_path, **named):
        return manager_for(name, include_path, **named) if include_path else built_in_manager(name)

    monkeypatch.setattr("diffulex.bench.tasks.manager_for", once)


def load(data, name="demo", **options):
    return load_documents(EvalOptions(dataset_name=name, dataset_data_files=data, **options), str)


def docs(*args, **options):
    return [document.content for document in load(*args, **options)]


def prompts(*args, **options):
    return [document.instances[0].args[0] for document in load(*args, **options)]


def refusal(*args, **options):
    with pytest.raises(UsageError) as caught:
        load(*args, **options)
    return str(caught.value)


def own_task(bench, **definition):
    bench.task("own", [], **definition)
    return {"name": "own", "include_path": "tasks"}


def sheet(rows, separator=",", header=None):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([header or list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()


def save(bench, rows, form):
    """Gives the path, and what a message calls the second row."""
    path, frame = bench.folder / f"data.{form}", pd.DataFrame(rows)
    if form == "jsonl":
        return bench.data(path.name, rows), "line 2"
    if form in ("csv", "tsv"):
        frame.to_csv(path, sep="," if form == "csv" else "\t", index=False)
        return path, f"line {3 + sum(str(value).count(chr(10)) for value in rows[0].values())}"
    if form == "saved":
        datasets.Dataset.from_pandas(frame).save_to_disk(path)
    else:
        getattr(frame, f"to_{form}")(path)
    return path, "row 2"


every_form = pytest.mark.parametrize("form", ["jsonl", "json", "parquet", "csv", "tsv", "saved"])


@every_form
def test_every_format_gives_the_same_documents(bench, form):
    assert docs(save(bench, ROWS, form)[0]) == ROWS


@pytest.mark.slow
@every_form
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"question": None}, "the task needs the field 'question'"),
        ({"question": " "}, "the task needs the field 'question', which is empty"),
        ({"answer": ""}, "the target '' is empty"),
        ({"answer": "So 4.\n#### 4\n"}, "matches no reply, because of the white space around it"),
        ({"answer": "Four, I think"}, "the target 'Four, I think' matches no reply"),
        ({"answer": "#### 2,5"}, "counts as 25"),
    ],
)
def test_every_format_gets_the_same_checks(bench, form, change, message):
    path, place = save(bench, [ROWS[0], ROWS[1] | change, ROWS[2]], form)
    found = refusal(path)
    assert found.startswith(f"{path}, {place}: ") and message in found


@pytest.mark.parametrize("ending", ["\n", " ", " apples"])
def test_targets_are_named_also_if_none_can_be_matched(bench, ending):
    found = refusal(bench.data("data.jsonl", [row | {"answer": row["answer"] + ending} for row in ROWS]))
    assert "data.jsonl, line 1: the target" in found and "3 documents can't be scored" in found


def test_a_way_of_answering_that_is_not_tried_blames_no_target(bench):
    extract = [{"function": "regex", "regex_pattern": "<final>(.*)</final>"}, {"function": "take_first"}]
    task = own_task(bench, **PLAIN, filter_list=[{"name": "tagged", "filter": extract}])
    assert docs(bench.data("data.jsonl", ROWS), **task) == ROWS


def test_a_tasks_own_scorer_gets_the_benefit_of_the_doubt(bench):
    bench.write("tasks/own_code.py", "def judge(doc, replies):\n    return {'acc': replies[0] == doc['gold']}")
    head = "task: own\ntest_split: test\ndoc_to_text: question\nprocess_results: !function own_code.judge\n"
    head += "metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]\n"
    path = bench.data("data.jsonl", [{"question": "One?", "answer": "1", "gold": gold} for gold in "112"])
    bench.write("tasks/own.yaml", head + "doc_to_target: ''")
    assert len(docs(path, "own", include_path="tasks")) == 3
    bench.write("tasks/own.yaml", head + "doc_to_target: answer")
    with pytest.warns(DiffulexWarning, match="line 3: the target '1' matches no reply"):
        load(path, "own", include_path="tasks")


def test_faulty_data_runs_if_allowed_and_resumes(bench):
    words = [f"eval.dataset_data_files={bench.data('data.jsonl', [ROWS[0] | {'answer': 'none'}])}", "eval.max_tokens=2"]
    assert "eval.allow_faulty_data=true" in bench.error(*words)
    assert "line 1: the target 'none'" in summary(bench(*words, "eval.allow_faulty_data=true"))["warnings"][0]
    assert bench.err.count("line 1: the target 'none'") == 1
    with pytest.warns(DiffulexWarning, match="line 1"):
        load("data.jsonl", resume="folder")


def test_a_null_that_the_task_allows_for_is_no_fault(bench):
    task = own_task(bench, **PLAIN | {"doc_to_text": "{% if hint %}{{hint}} {% endif %}{{question}}"})
    rows = [{"hint": hint, "question": "None left?", "answer": "no"} for hint in ("Look.", None)]
    for form in ("jsonl", "parquet", "csv"):
        assert prompts(save(bench, rows, form)[0], **task) == ["Look. None left?", "None left?"]


def test_a_row_that_the_tasks_code_raises_on_is_named(bench):
    rows = [{"problem": f"<{index}>", "solution": r"$\boxed{1}$" if index != 3 else "1"} for index in range(6)]
    assert "data.jsonl, line 4: the task" in refusal(bench.data("data.jsonl", rows), "hendrycks_math500")
    task = own_task(bench, **PLAIN | {"doc_to_text": "{{question.split(':')[1].strip()}}"})
    for bad in (0, 2):
        rows = [{"question": "a" if index == bad else "a:b", "answer": "1"} for index in range(3)]
        assert f"data.jsonl, line {bad + 1}: the task own can't" in refusal(bench.data("data.jsonl", rows), **task)


def test_a_fault_in_the_examples_is_named(bench):
    bench.data("own/test.jsonl", ROWS)
    bench.data("own/train.jsonl", [*TRAIN, {"question": "One?"}])
    assert "train.jsonl, line 7: the task needs the field 'answer'" in refusal("own", "gsm8k")


def test_one_float_retypes_no_other_number(bench):
    rows = [{"question": "How many?", "answer": answer, "weight": answer} for answer in (2.5, 4)]
    assert docs(bench.data("data.jsonl", rows)) == [row | {"answer": str(row["answer"])} for row in rows]
    for form in ("json", "parquet", "csv"):  # here pandas has done it already
        path, place = save(bench, rows, form)
        assert f"{path}, {place}: the target '4.0' was saved as a float" in refusal(path)


def test_a_row_that_fits_no_table_is_named(bench):
    rows = [row | {"tags": tags} for row, tags in zip(ROWS, (["a"], [["b"]], ["c"]), strict=True)]
    assert "data.jsonl, line 2: its 'tags' is of another type" in refusal(bench.data("data.jsonl", rows))
    rows = [{"question": "One?", "answer": answer} for answer in (1.5, True)]  # Arrow would make that 1.0
    assert "data.jsonl, line 2: its 'answer' is of another type" in refusal(bench.data("data.jsonl", rows))


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records", "list"])
@pytest.mark.parametrize("index", [[0, 1, 2], [10, 2, 1], ["a", "c", "b"]])
def test_json_as_pandas_writes_it(bench, orient, index):
    frame = pd.DataFrame(ROWS, index=index)
    text = json.dumps(frame.to_dict("list")) if orient == "list" else frame.to_json(orient=orient)
    assert [{name: doc[name] for name in ROWS[0]} for doc in docs(bench.write("data.json", text))] == ROWS


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + sheet(ROWS),
        sheet(ROWS, ";"),
        sheet(ROWS, "\t"),
        "sep=;\r\n" + sheet(ROWS, ";"),
        sheet(ROWS, header=["Question ", "ANSWER"]),
        sheet(ROWS).replace("\r\n", "\r\n,\r\n\r\n"),
        "Question set, March\r\n\r\n" + sheet(ROWS, ";"),
        "My questions,\r\n,\r\n" + sheet(ROWS),
        sheet(ROWS).replace("\r\n", ",,\r\n"),
        sheet(ROWS[:1]) + sheet(ROWS[1:]),
        pd.DataFrame(ROWS).to_csv(),
    ],
    ids=["bom", "semicolon", "tab", "sep", "case", "empty", "title", "wide-title", "padded", "joined", "index"],
)
def test_csv_as_spreadsheets_save_it(bench, text):
    (bench.folder / "data.csv").write_bytes(text.encode())
    assert docs("data.csv") == ROWS


def test_excels_unicode_text(bench):
    (bench.folder / "data.txt").write_bytes(sheet(ROWS, "\t").encode("utf-16"))
    assert docs("data.txt") == docs(bench.data("lines.txt", ROWS)) == ROWS


def test_cells_stay_text(bench):
    rows = [{"question": text, "answer": text} for text in ("007", "1,000", "2.50", "1.0", "NA", "null", "1e3", "TRUE")]
    assert docs(bench.write("data.csv", sheet(rows)), **own_task(bench, **PLAIN)) == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("question,answer\nOne?,1\nOne, two?,2\n", "line 3: it has more cells than the header"),
        ('question,answer\nOne?,1\n"Two?,2\nThree?,3\n', "line 3: its quotes don't pair up"),
        ("question,answer,answer\nOne?,1,2\n", "line 1: the header has 'answer' twice"),
        ("question,Answer,ANSWER\nOne?,1,2\n", "both 'Answer' and 'ANSWER' may be the field 'answer'"),
        ("question,answer\nOne?,1\nTotal: 1\n", "line 3: the target '' is empty"),
        ("problem,answer\nOne?,1\n", "Its columns are problem, answer. eval.dataset_columns"),
        ("question,answer\n", "holds no documents"),
    ],
)
def test_an_ambiguous_sheet_is_refused(bench, text, message):
    assert message in refusal(bench.write("data.csv", text))


@pytest.mark.parametrize(
    ("row", "message"), [(" Two? ;2", "spaces around"), ("Two?;1.200", "groups thousands"), ("Total;1", "like a total")]
)
def test_a_spreadsheets_habits_get_a_warning(bench, row, message):
    with pytest.warns(DiffulexWarning, match=f"data.csv, line 3: .*{message}"):
        assert len(docs(bench.write("data.csv", f"question;answer\nOne?;1\n{row}\n"))) == 2


def test_lists_and_labels_come_back_from_a_sheet(bench):
    task = own_task(bench, **CHOICE_TASK)
    datasets.Dataset.from_list(CHOICES).to_csv("numpy.csv")
    assert docs("numpy.csv", **task) == docs(save(bench, CHOICES, "csv")[0], **task) == CHOICES
    digits = [{"question": "Which?", "choices": ["1", "0"], "label": 0}]
    assert "may be a choice or a choice's number" in refusal(save(bench, digits, "csv")[0], **task)
    path, place = save(bench, [CHOICES[0], CHOICES[1] | {"label": 3}], "csv")
    assert f"{place}: the answer 3 is neither" in refusal(path, **task)


def test_the_fields_of_a_tasks_functions_are_found_below_a_title_in_any_letter_case(bench):
    text = "My set,\nPROBLEM,Solution\nOne?,So $\\boxed{1}$.\n"
    (doc,) = docs(bench.write("data.csv", text), "hendrycks_math500")
    assert (doc["problem"], doc["answer"]) == ("One?", "1")


def test_a_field_that_is_named_without_a_template_must_be_there(bench):
    task = own_task(bench, doc_to_text="question", doc_to_target="solution")
    assert "lacks a field that the task own needs ('solution'" in refusal(bench.data("data.jsonl", ROWS), **task)


@every_form
def test_own_columns_stand_for_the_tasks(bench, form):
    path, _ = save(bench, [{"My problem": row["question"], "gold": row["answer"], "answer": "?"} for row in ROWS], form)
    assert docs(path, dataset_columns={"question": "My problem", "answer": "gold"}) == ROWS
    assert "Did you mean 'gold'?" in refusal(path, dataset_columns={"answer": "gols"})
    assert "Unknown column 'question'" in refusal(path, dataset_columns={"gold": "question"})


def test_columns_are_mapped_on_the_command_line_and_resume(bench):
    path = bench.write("data.csv", sheet(ROWS, header=["Problem", "answer"]))
    folder = bench(f"eval.dataset_data_files={path}", "eval.dataset_columns.question=Problem", "eval.max_tokens=2")
    (folder / "samples.jsonl").write_text("")
    assert [sample["doc"] for sample in samples(bench(f"eval.resume={folder}"))] == ROWS
    assert "which is not set" in bench.error("eval.dataset_columns.question=Problem")


def download(bench, configs, card=True):
    """`configs` gives each config's folder. The one called socratic has other answers."""
    for name, folder in configs.items():
        for split, rows in (("test", ROWS), ("train", TRAIN)):
            rows = [row | {"answer": "Why? " * (name == "socratic") + row["answer"]} for row in rows]
            for number, shard in enumerate((rows[:2], rows[2:])):
                file = bench.folder / "hub" / folder / f"{split}-0000{number}-of-00002.parquet"
                datasets.Dataset.from_list(shard).to_parquet(file)
    listed = [
        {"config_name": name, "data_files": [{"split": s, "path": f"{folder}/{s}-*"} for s in ("test", "train")]}
        for name, folder in configs.items()
    ]
    if card:
        bench.write("hub/README.md", f"---\nconfigs: {json.dumps(listed)}\n---\n")
    return bench.folder / "hub"


@pytest.fixture
def five_shot(bench):
    bench.data("clean/test.jsonl", ROWS)
    bench.data("clean/train.jsonl", TRAIN)
    return prompts("clean", "gsm8k")


@pytest.mark.parametrize("card", [True, False])
@pytest.mark.parametrize("configs", [{"socratic": "socratic", "main": "main"}, {"default": "data"}])
def test_a_folder_as_the_hub_lays_it_out(bench, five_shot, configs, card):
    folder = download(bench, configs, card)
    assert prompts(folder, "gsm8k") == five_shot
    next(folder.glob("[md]*/test-00001-*")).unlink()
    assert "one of 2 shards, and only 1" in refusal(folder, "gsm8k")


@pytest.mark.parametrize(("card", "message"), [(True, "and the task reads main"), (False, "Name one of those folders")])
def test_configs_are_neither_guessed_nor_joined(bench, five_shot, card, message):
    folder = download(bench, {"socratic": "socratic", "other": "other"}, card)
    assert message in refusal(folder, "gsm8k")
    assert prompts(folder / "other", "gsm8k") == five_shot


def test_a_download_of_one_split_is_enough_under_any_name(bench):
    folder = download(bench, {"main": "main", "socratic": "socratic"})
    for file in folder.glob("*/train-*"):
        file.unlink()
    assert docs(folder.rename(bench.folder / "my [own] copy")) == ROWS


def test_each_task_of_a_group_reads_its_own_config(bench):
    folder = download(bench, {"main": "main", "socratic": "socratic"})
    for name in ("main", "socratic"):
        bench.task(name, [], **PLAIN, dataset_path="own/sums", dataset_name=name)
    bench.task("foreign", [], **PLAIN, dataset_path="own/other", dataset_name="main")

    def group(tasks):
        bench.write("tasks/both.yaml", f"group: both\ntask: {tasks}")
        return {"name": "both", "include_path": "tasks"}

    found = docs(folder, **group("[main, socratic]"))
    assert found == ROWS + [row | {"answer": "Why? " + row["answer"]} for row in ROWS]
    assert "both own/other and own/sums" in refusal(folder, **group("[main, foreign]"))
    assert "gives main other data" in refusal(folder, **group("[{task: main, dataset_name: socratic}]"))


def test_versions_of_a_split_are_not_joined(bench):
    for name in ("test_v1.jsonl", "test_v2.jsonl"):
        bench.data(f"own/{name}", ROWS)
    assert "test_v2.jsonl may be the test split" in refusal("own")


def test_a_folder_that_save_to_disk_wrote(bench, five_shot):
    splits = {"test": datasets.Dataset.from_list(ROWS), "train": datasets.Dataset.from_list(TRAIN)}
    datasets.DatasetDict(splits).save_to_disk("both")
    assert prompts("both", "gsm8k") == five_shot
    datasets.DatasetDict(train=splits["test"]).save_to_disk("one")
    with pytest.warns(DiffulexWarning, match="its only one, train, is scored"):
        assert docs("one") == ROWS
    next((bench.folder / "both/test").glob("*.arrow")).unlink()
    assert "Can't read both/test" in refusal("both")


def test_what_is_no_data_is_named(bench):
    assert "git lfs pull" in refusal(bench.write("data.parquet", "version https://git-lfs.github.com/spec/v1\n"))
    assert "Unpack it" in refusal(bench.write("data.jsonl.gz", "x"))
    assert "Save its sheet as CSV" in refusal(bench.write("data.xlsx", "PK"))
    assert "has no test.jsonl" in refusal(bench.data("only/train.jsonl", ROWS).parent)
    assert "has no test.jsonl" in refusal(bench.write("empty/.keep", "").parent)
