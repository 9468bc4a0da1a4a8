"""A config's published score, beside that of a run."""

import re

import pytest
import yaml

from diffulex.bench.config import load_points
from diffulex.bench.config.files import CONFIGS
from support import ROOT, checkpoint
from support.bench import DEMO_DATA, summary

RECIPES = {path.stem: yaml.safe_load(path.read_text()).get("published") for path in CONFIGS.glob("*.yaml")}


@pytest.fixture
def paper(bench):
    def write(**published):
        section = {"accuracy": 0.9, "source": "Table 1"} | published
        document = {"format": 1, "defaults": ["demo"], "eval": {"dataset_limit": 4}, "published": section}
        return "--config", bench.write("paper.yaml", yaml.safe_dump(document))

    return write


def test_an_unchanged_run_says_whether_the_score_lies_within_its_interval(bench, paper):
    folder = bench(*paper(), "engine.max_num_reqs=2", "--page-size", 8, "eval.seed=1234")
    line = "The published score is 90% (Table 1). It lies within this run's 95% interval, 100.0% (51.0 to 100.0)."
    assert line in bench.out
    (folder / "summary.json").unlink()
    bench(f"eval.resume={folder}")
    assert line in bench.out
    bench(*paper(accuracy=0.5))
    assert "It lies outside" in bench.out


def test_a_change_is_named_also_when_another_file_makes_it(bench, paper):
    bench(*paper(), "eval.dataset_limit=1", "strategy=multi_bd")
    assert "It doesn't apply to this run, which changes eval.dataset_limit, engine.decoding_strategy." in bench.out
    bench.write("mine.yaml", "format: 1\ndefaults: [paper, _self_]\nengine: {quantization: int8}\n")
    assert load_points("mine.yaml")[0].published["changed"] == ["engine.quantization"]


def test_local_data_counts_if_it_is_the_authors(bench, paper):
    local = f"eval.dataset_data_files={DEMO_DATA}"
    found = summary(bench(*paper(data_hash="0" * 12), local))
    assert found["published"]["changed"] == ["eval.dataset_data_files"]
    bench(*paper(data_hash=found["data_hash"][:12]), local)
    assert "It lies within" in bench.out


def test_the_authors_script_is_offered_and_is_no_change(bench, paper):
    words = paper(script={"engine.accept_threshold": 0.8})
    bench(*words)
    assert "To follow it, add: engine.accept_threshold=0.8\n" in bench.out
    bench(*words, "engine.accept_threshold=0.8")
    assert "It lies within" in bench.out and "To follow it" not in bench.out


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"accuracy": 77.3}, r"paper.yaml, line \d+: accuracy must be a number from 0 to 1"),
        ({"sorce": "x"}, r"paper.yaml, line \d+: Unknown key of published 'sorce'. Did you mean 'source'"),
    ],
)
def test_a_faulty_section_is_named(bench, paper, section, message):
    assert re.search(message, bench.error(*paper(**section)))


@pytest.mark.parametrize("recipe", [name for name, published in RECIPES.items() if published])
def test_a_recipes_score_is_on_its_page_and_its_script_can_be_followed(recipe):
    published = RECIPES[recipe]
    pages = (path.read_text() for path in (ROOT / "docs" / "cookbook" / "models").glob("[a-z]*.md"))
    (page,) = (text for text in pages if f"diffulex bench --config {recipe}\n" in text)
    assert f"{100 * published['accuracy']:g}%" in page
    words = [f"{key}={str(value).lower()}" for key, value in published.get("script", {}).items()]
    assert " ".join(words) in page
    (point,) = load_points(recipe, words)
    assert (point.published["changed"], point.published["to_follow_script"]) == ([], {})


def test_the_scripts_prompts(bench):
    def first(*words):
        fixed = ("--model", checkpoint("llada"), f"eval.dataset_data_files={DEMO_DATA}", "eval.dataset_limit=1")
        return bench.command("bench", *fixed, "eval.apply_chat_template=true", "--dry-run", *words)

    assert "starting 317, 317," in first("eval.extra_bos_token=true") and "317, 317" not in first()
    assert re.search(r"Question: .*\nLet's think step by step\nAnswer:", first("eval.dataset_name=gsm8k_dmax"))
    assert "final answer within \\boxed{{}}." in first("eval.dataset_name=gsm8k_fast_dllm_v2")
