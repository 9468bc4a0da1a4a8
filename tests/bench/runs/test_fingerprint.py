"""Resuming, `compare` and `report` agree on what a number depends on, however its parts were given."""

import csv
import json
import shutil
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

from diffulex import Diffulex
from diffulex.bench import store
from diffulex.plugins import registry
from support import ROOT, checkpoint
from support.bench import CHOICE_TASK, DEMO_DATA, lines, samples, summary, untimed

pytestmark = pytest.mark.slow

TINY = ("eval.dataset_limit=2", "eval.max_tokens=4")
MINE = "from diffulex.strategies.block import BlockDiffusion\nimport {}\n\n\nclass Mine(BlockDiffusion):\n    pass\n"
BASE = r"""
test_split: test
output_type: generate_until
doc_to_text: !function utils.prompt
doc_to_target: "{{answer.split('#### ')[1]}}"
generation_kwargs: {until: ["Question:"], max_gen_toks: 64}
process_results: !function utils.judge
filter_list:
  - {name: number, filter: [{function: regex, regex_pattern: '#### (\d+)'}, {function: take_first}]}
  - {name: first, filter: [{function: regex, regex_pattern: '(\d+)'}, {function: take_first}]}
metric_list: [{metric: right, aggregation: mean, higher_is_better: true}]
"""
UTILS = """
def prompt(doc):
    return f"Question: {doc['question']}\\nAnswer:"

def judge(doc, answers):
    from a_judges_rule import OFFSET
    return {"right": float(answers[0] == str(int(doc["answer"].split("#### ")[1]) + OFFSET))}
"""


@pytest.fixture(autouse=True)
def no_plot(monkeypatch):
    monkeypatch.setattr("diffulex.bench.analysis.plot.draw", lambda *_: None)


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new, 1))
    sys.modules.pop("a_judges_rule", None)  # as in the next command's process


def cut(folder, keep=1):
    (folder / "summary.json").unlink()
    (folder / "samples.jsonl").write_text("".join((folder / "samples.jsonl").read_text().splitlines(True)[:keep]))


def rows(bench, *folders):
    return list(csv.DictReader(bench.command("report", *folders, "--format", "csv").splitlines()))


def differences(bench, a, b):
    return json.loads(bench.command("compare", a, b, "--json"))["differences"].keys() - {"eval.seed"}


@pytest.fixture
def task(bench, monkeypatch):
    """The words for a task with an include, a function, and a module that the function imports."""
    bench.write("tasks/mine.yaml", "task: mine\ninclude: base.inc")
    bench.write("tasks/base.inc", BASE)
    bench.write("tasks/utils.py", UTILS)
    bench.write("library/a_judges_rule.py", "OFFSET = 0")
    bench.data("data.jsonl", lines(DEMO_DATA / "test.jsonl")[:3])
    monkeypatch.syspath_prepend(bench.folder / "library")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield "eval.include_path=tasks", "eval.dataset_name=mine", "eval.dataset_data_files=data.jsonl"
    sys.modules.pop("a_judges_rule", None)


@pytest.mark.parametrize(
    "change",
    [
        ("tasks/base.inc", r"'#### (\d+)'", r"'(\d+) \D'"),
        ("tasks/utils.py", "] == str", "] != str"),
        ("library/a_judges_rule.py", "0", "1"),
    ],
    ids=lambda change: change[0],
)
def test_a_changed_scorer_scores_the_stored_replies_again_and_is_another_row(bench, task, change):
    before = bench(*task, "eval.seed=1", "eval.allow_faulty_data=true")
    cut(broken := shutil.copytree(before, bench.folder / "broken"), 2)
    edit(*change)
    after = bench(*task, "eval.seed=2", "eval.allow_faulty_data=true")
    assert differences(bench, before, after) == {"task.scorer_hash"}
    assert [row["accuracy"] for row in rows(bench, before, after)] == ["1.0", "0.0"]
    assert "defined differently" in bench.err
    bench(f"eval.resume={broken}")
    assert "the 2 stored samples were scored again" in bench.err
    assert [each["requests"] for each in samples(broken)[:2]] == [each["requests"] for each in samples(before)[:2]]
    assert summary(broken)["tasks"] == summary(after)["tasks"]
    assert [row["seeds"] for row in rows(bench, broken, after)] == ["2"]


def test_a_finished_sweep_is_scored_again_with_nothing_of_its_model(bench, task, monkeypatch):
    shutil.copytree(ROOT / "diffulex" / "demo", "model")
    bench.write("mine.py", MINE.format("json"))
    root = bench("-m", "eval.seed=1,2", *task, "--model", "model", "engine.decoding_strategy=mine.py:Mine")
    shutil.rmtree("model")
    Path("mine.py").unlink()
    before = summary(point := root / "0_seed=1")

    def accuracies(*words):
        bench("--rescore", root, *words)
        return [each["accuracy"] for each in json.loads((root / "sweep.json").read_text())["points"]]

    assert accuracies() == [1, 1] and summary(point) == before
    assert accuracies("eval.metric=first") == accuracies() == [0, 0]
    edit("data.jsonl", "#### 24", "#### 16")  # a corrected gold answer
    assert accuracies() == [1 / 3, 1 / 3]
    assert all(summary(point)[key] == before[key] for key in ("model", "prompt_hash", "tokens_per_second"))

    kept = {path: path.read_bytes() for path in point.iterdir()}
    assert "eval.max_tokens was 64, and is now 8" in bench.error("--rescore", root, "eval.max_tokens=8")
    assert "engine.block_size has no effect" in bench.error("--rescore", root, "engine.block_size=8")
    edit("tasks/utils.py", "Question:", "Problem:")
    assert "answers another prompt" in bench.error("--rescore", root)
    assert {path: path.read_bytes() for path in point.iterdir()} == kept
    cut(point)
    assert "is unfinished" in bench.error("--rescore", root)


@pytest.mark.parametrize("words", [("eval.repeats=3", "eval.temperature=1.5"), ("eval.apply_chat_template=true",)])
def test_scoring_again_with_the_same_scorer_changes_nothing(bench, words):
    shutil.copytree(ROOT / "diffulex" / "demo", "model")
    bench.write("model/chat_template.jinja", "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}")
    folder = bench("--model", "model", *TINY, "eval.num_fewshot=1", "eval.system_instruction=Add up.", *words)
    before = samples(folder), summary(folder)
    bench("--rescore", folder)
    assert (samples(folder), summary(folder)) == before


def test_replies_outlive_a_scorer_that_raises(bench, task, monkeypatch):
    edit("tasks/utils.py", "    from a_", "    assert answers[0] != '16'\n    from a_")
    folder = bench(*task, status=1)
    edit("tasks/utils.py", "!= '16'", "")
    monkeypatch.setattr(Diffulex, "__init__", None)
    assert summary(bench(f"eval.resume={folder}"))["accuracy"] == 1


def test_choices_are_scored_again_but_never_for_other_choices(bench):
    data = [{"question": f"What is {n} + 1?", "choices": [str(n + 1), "many"], "label": 0} for n in range(2)]
    folder = bench(*bench.task("pick", data, **CHOICE_TASK), "eval.mc_num=2")
    before = summary(folder)["accuracy"]
    bench.task("pick", data, **CHOICE_TASK | {"doc_to_target": "{{1 - label}}"})
    assert summary(bench(f"eval.resume={folder}"))["accuracy"] == 1 - before
    bench.task("pick", data, **CHOICE_TASK | {"doc_to_choice": "{{choices[::-1]}}"})
    assert "answers another prompt" in bench.error(f"eval.resume={folder}")


def test_other_examples_are_another_row_and_another_seed_is_not(bench):
    data, words = lines(DEMO_DATA / "test.jsonl"), ("eval.dataset_data_files=data", "eval.num_fewshot=1", *TINY)
    bench.data("data/test.jsonl", data[:2])
    bench.data("data/train.jsonl", data[2:12])
    alike = bench("-m", "eval.seed=1,2", *words)
    bench.data("data/train.jsonl", data[12:22])
    assert [row["seeds"] for row in rows(bench, alike, bench("eval.seed=3", *words))] == ["2", "1"]


def test_a_helper_sets_rows_apart_and_a_place_does_not(bench):
    def run(seed, folder, helper):
        bench.write(f"{folder}/mine.py", MINE.format("helper"))
        bench.write(f"{folder}/helper.py", helper)
        return bench(f"engine.decoding_strategy={folder}/mine.py:Mine", f"eval.seed={seed}", *TINY)

    a, b, c = run(1, "here", "X = 1"), run(2, "there", "X = 1"), run(3, "here", "X = 2")
    assert differences(bench, a, c) == {"model.strategy_files_hash"}
    found = rows(bench, a, b, c)
    assert [row["seeds"] for row in found] == ["2", "1"]
    assert len({row["model.strategy_files_hash"] for row in found}) == 2


def test_an_edit_during_a_sweep_reaches_no_point_that_was_planned_before_it(bench, monkeypatch):
    bench.write("mine.py", MINE.format("helper"))
    helper = bench.write("helper.py", "X = 1")

    def append_line(path, record, real=store.append_line):
        real(path, record)
        helper.write_text("X = 2")

    with monkeypatch.context() as patch:
        patch.setattr(store, "append_line", append_line)
        words = ("-m", "eval.seed=1,2", "engine.decoding_strategy=mine.py:Mine", "hydra.sweep.dir=sweep", *TINY)
        assert "have changed since this command began" in bench.error(*words)
    helper.write_text("X = 1")
    assert [row["seeds"] for row in rows(bench, bench("eval.resume=sweep"))] == ["2"]


@pytest.mark.parametrize("place", ["editable", "site-packages"])
def test_an_entry_points_code_counts_wherever_it_is_installed(bench, monkeypatch, place):
    name = f"a_lab_{place[0]}"
    bench.write(f"{place}/{name}/__init__.py", MINE.format(f"{name}.rule"))
    rule = bench.write(f"{place}/{name}/rule.py", "X = 1")
    monkeypatch.syspath_prepend(bench.folder / place)
    entry = metadata.EntryPoint("lab", f"{name}:Mine", "diffulex.strategies")
    known = registry._entry_points
    monkeypatch.setattr(registry, "_entry_points", lambda group: known(group) | {"lab": entry})
    folder = bench("engine.decoding_strategy=lab", *TINY)
    rule.write_text("X = 2")
    assert f"files ({name}.rule)" in bench.error(f"eval.resume={folder}")


def test_an_edit_of_a_built_in_strategy_is_refused_and_an_upgrade_is_named(bench):
    folder = bench(*TINY)
    record = json.loads((folder / "run.json").read_text())
    files = record["model"]["files"]["built_in"]
    assert "diffulex.strategies.templates" in files and "diffulex.strategies.d2f" not in files
    files["diffulex.strategies.block"] = "another"
    (folder / "run.json").write_text(json.dumps(record))
    assert "built-in strategy's files (diffulex.strategies.block)" in bench.error(f"eval.resume={folder}")
    record["versions"]["diffulex"] = "0.0.1"
    (folder / "run.json").write_text(json.dumps(record))
    bench(f"eval.resume={folder}")
    assert "other versions (diffulex)" in bench.err
    assert [row["seeds"] for row in rows(bench, folder, bench(*TINY, "eval.seed=2"))] == ["2"]
    assert "different versions of diffulex" in bench.err


MODULE = """
import torch

class Table(torch.nn.Embedding):
    def forward(self, input_ids):
        return (rows := super().forward(input_ids)) + rows.mean(1, keepdim=True)

def load():
    return Table.from_pretrained(torch.load("weights.pt"))
"""


def test_a_module_is_known_by_the_weights_that_its_function_loads(bench, monkeypatch):
    bench.write("own/net.py", MODULE)
    bench.write("run.yaml", "format: 1\neval: {dataset_name: demo}")
    torch.save(weights := torch.rand(320, 320, generator=torch.Generator().manual_seed(0)), "weights.pt")
    words = ("--model", "own/net.py:load", "--tokenizer-path", checkpoint("sdar"), "--mask-token-id", 319)
    cut(folder := bench("--config", "run.yaml", *words, *TINY))
    monkeypatch.chdir(folder)
    bench("eval.resume=.")
    torch.save(weights + 1, bench.folder / "weights.pt")
    monkeypatch.setattr("diffulex.config._loaded", lambda load, name: load())  # as in the next command's process
    assert "the module's files (weights)" in bench.error("eval.resume=.")


FAMILY = (
    "from dataclasses import replace\nfrom diffulex.models.families.sdar import SDAR\nimport part\nOWN = replace(SDAR)"
)


def test_a_moved_run_resumes_from_anywhere_and_takes_its_files_from_new_places(bench, task, monkeypatch):
    shutil.copytree(ROOT / "diffulex" / "demo", "project/model")
    bench.write("project/family.py", FAMILY)
    bench.write("project/part.py", "")
    edit("tasks/mine.yaml", "\n", "\ndataset_path: json\ndataset_kwargs: {data_files: {test: data.jsonl}}\n")
    whole = bench(*task[:2], "--model", "project/model", "engine.model_name=project/family.py:OWN")
    cut(moved := shutil.copytree(whole, bench.folder / "far" / "away"))
    monkeypatch.chdir(bench.folder / "far")
    assert untimed(samples(bench("eval.resume=away"))) == untimed(samples(whole))
    assert Path.cwd() == moved.parent

    (bench.folder / "project").rename("copy")
    cut(moved)
    bench("eval.resume=away", "--model", "copy/model", "engine.model_name=copy/family.py:OWN")
    assert untimed(samples(bench("eval.resume=away"))) == untimed(samples(whole))
    Path("copy/part.py").write_text("X = 1")
    assert "the family's files (part.py)" in bench.error("eval.resume=away")
