"""The pages on benchmarks and formats say what the commands do."""

import json
import re

from diffulex.bench.config.files import CONFIGS, names_in
from diffulex.bench.config.settings import EvalOptions
from diffulex.contract.options import options_of
from support import ROOT
from support.bench import CHOICE_TASK, lines, samples, summary

PAGES = ("benchmark", "data", "tasks", "scores", "sweeps")
COOKBOOK = "".join((ROOT / "docs" / "cookbook" / f"{name}.md").read_text() for name in PAGES)
FORMATS = (ROOT / "docs" / "formats.md").read_text()


def test_every_option_and_task_is_listed_and_the_example_config_runs(bench):
    reference = (ROOT / "docs" / "reference.md").read_text().partition("## Eval options")[2]
    assert [name for name in options_of(EvalOptions) if f"| `{name}` |" not in reference] == []
    assert [name for name in names_in(CONFIGS / "task") if f"`{name}`" not in COOKBOOK] == []
    file = bench.write("my.yaml", re.search(r"```yaml\n(.*?)```", COOKBOOK, re.DOTALL)[1])
    settings = summary(bench("--config", file, "eval.dataset_limit=1"))["settings"]
    assert (settings["engine.decoding_strategy"], settings["engine.buffer_size"]) == ("multi_bd", 2)


def test_the_example_project_runs(bench):
    for name, text in re.findall(r"```yaml\n# (conf/\S+)\n(.*?)```", COOKBOOK, re.DOTALL):
        bench.write(name, text)
    words, folder = re.search(r"diffulex bench (--config-dir .*?) +# writes (.*)", COOKBOOK).groups()
    assert bench(*words.split(), "eval.max_tokens=2") == bench.folder / folder
    assert summary(bench.folder / folder)["settings"]["engine.buffer_size"] == 4


def test_the_example_task_runs(bench):
    for name, text in re.findall(r"```\w+\n# (problems.csv|tasks/\S+)\n(.*?)```", COOKBOOK, re.DOTALL):
        bench.write(name, text)
    found = summary(bench(*re.search(r"diffulex bench (eval.include_path=.*)", COOKBOOK)[1].split()))
    assert (found["samples"], found["accuracy"]) == (2, 1)


def test_every_stored_key_is_described(bench):
    text = bench("eval.dataset_limit=1", "eval.trace=true")
    choice = bench(*bench.task("choice", [{"question": "One?", "choices": ["a", "b"], "label": 0}], **CHOICE_TASK))
    (trace,) = lines(text / "traces.jsonl")
    records = [summary(text), summary(text)["tasks"]["demo"], trace, trace["writes"][0]]
    records += [json.loads(bench.command("compare", text, text, "--json"))]
    records += [each for folder in (text, choice) for each in (samples(folder)[0], samples(folder)[0]["requests"][0])]
    assert {key for record in records for key in record if f"`{key}`" not in FORMATS} == set()
