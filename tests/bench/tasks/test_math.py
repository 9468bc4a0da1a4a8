"""lm-eval's minerva_math, with and without the math extra."""

import importlib.util
import json

import datasets
import pytest

from diffulex.bench.tasks.catalog import manager_for, members
from support.bench import samples, summary

HAS_EXTRA = importlib.util.find_spec("math_verify") is not None
REPLY = " So $\\boxed{\\frac{1}{2}}$.\nFinal Answer: The final answer is $\\frac{1}{2}$. I hope it is correct."
ROWS = [
    {"problem": f"<halve> {index}", "solution": f"It is $\\boxed{{{value}}}$."}
    for index, value in enumerate(["\\frac{1}{2}", "\\frac{2}{4}", "3", "\\frac{1}{3}"])
]
needs_extra = pytest.mark.skipif(not HAS_EXTRA, reason="needs the math extra")


def words(bench, name, data):
    return (
        f"eval.dataset_name={name}",
        f"eval.dataset_data_files={data}",
        "eval.num_fewshot=0",
        bench.scripted({"<halve>": REPLY}),
    )


@pytest.mark.slow
@pytest.mark.skipif(HAS_EXTRA, reason="the math extra is installed")
def test_without_the_extra_the_advice_is_to_install_it(bench):
    for name in ("minerva_math_algebra", "minerva_math"):
        message = bench.error(f"eval.dataset_name={name}")
        assert 'pip install ".[math]"' in message and "lm-eval[math]" not in message


@needs_extra
def test_answers_are_compared_as_formulas(bench):
    folder = bench(*words(bench, "minerva_math_algebra", bench.data("rows.jsonl", ROWS)))
    assert [sample["score"] for sample in samples(folder)] == [1, 1, 0, 0]
    metrics = summary(folder)["tasks"]["minerva_math_algebra"]["metrics"]
    assert metrics == {"exact_match,none": 0.5, "math_verify,none": 0.5}


@needs_extra
def test_the_group_runs_on_a_download_of_its_data(bench):
    definitions = dict(members("minerva_math", manager_for("minerva_math", None).task_index))
    configs = [definitions[name]["dataset_name"] for name in definitions if name != "minerva_math"]
    for config in configs:
        rows = ROWS if config == "algebra" else ROWS[:1]
        datasets.Dataset.from_list(rows).to_parquet(bench.folder / "math" / config / "test-00000-of-00001.parquet")
    card = [{"config_name": name, "data_files": [{"split": "test", "path": f"{name}/test-*"}]} for name in configs]
    bench.write("math/README.md", f"---\nconfigs: {json.dumps(card)}\n---\n")
    result = summary(bench(*words(bench, "minerva_math", "math")))
    assert (result["samples"], result["accuracy"]) == (10, pytest.approx(0.8))
    assert result["groups"]["minerva_math"]["metrics"]["math_verify,none"] == pytest.approx(0.8)
