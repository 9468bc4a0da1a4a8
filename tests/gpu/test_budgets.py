"""What a step asks of a GPU, counted without one. The budgets are the table in budgets.md."""

import re

import pytest

pytest.importorskip("triton")

from diffulex.bench.speed.shapes import SHAPES
from diffulex.check import tiny
from support import ROOT
from support.counting import COLUMNS, TEMPLATES, MetaEngine, budgets

pytestmark = pytest.mark.slow
BUDGETS = ROOT / "tests/gpu/budgets.md"


@pytest.mark.parametrize("shape", ["8B", "LLaDA2-mini"])
def test_no_count_exceeds_its_budget(shape):
    rows = re.findall(rf"^\| {shape} \| `(\w+)` \| (\d+) \| (.*) \|$", BUDGETS.read_text(), re.MULTILINE)
    allowed = {(template, int(requests)): list(map(float, cells.split("|"))) for template, requests, cells in rows}
    assert len(allowed) == 2 * len(TEMPLATES)
    for template, requests, both in budgets(shape):
        for counts in both:
            found = [counts[column] / (10**9 if column == "bytes" else 1) for column in COLUMNS]
            over = [each for each in zip(COLUMNS, found, allowed[template, requests], strict=True) if each[1] > each[2]]
            assert (template, requests, over, counts["syncs"]) == (template, requests, [], 1)


def test_a_captured_grid_follows_the_rows():
    engine = MetaEngine({**SHAPES["8B"].config, "num_hidden_layers": 1})
    assert [engine.count("block", requests, block_size=32).grids["_attend"] for requests in (1, 32)] == [(264,), (512,)]


@pytest.mark.parametrize(("kind", "strategy"), [("unshifted", "dmax"), ("self-conditioned", "diffusion_gemma")])
def test_soft_inputs_take_the_same_launches_and_copies_for_any_batch(kind, strategy):
    engine = MetaEngine(tiny.CONFIGS[kind])
    few, many = (engine.count(strategy, requests).counts for requests in (2, 64))
    assert [few[column] for column in ("launches", "copies", "syncs")] == [many["launches"], many["copies"], 1]


def test_one_canvas_over_the_published_vocabulary_takes_few_launches():
    config = tiny.CONFIGS["self-conditioned"]
    engine = MetaEngine({**config, "text_config": {**config["text_config"], "vocab_size": 262144}})
    assert engine.count("diffusion_gemma", 1, canvas_length=256).counts["launches"] <= 16
