"""The docs' links lead somewhere, their tables are complete, and their examples run."""

import re
import runpy
import shlex
from types import SimpleNamespace

import pytest

from diffulex import SamplingParams
from diffulex.cli import main
from diffulex.contract.engine_options import EngineOptions
from diffulex.contract.options import options_of
from diffulex.plugins import registry
from support import ROOT, checkpoint, load

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_files_and_folders_that_pages_name_exist():
    top = "|".join(path.name for folder in (ROOT, ROOT / "diffulex") for path in folder.glob("[a-z]*/"))
    named = {path for page in PAGES for path in re.findall(rf"`((?:{top})/(?:[a-z_/]+(?:/|\.py))?)`", page.read_text())}
    assert len(named) > 40
    assert [path for path in named if not ((ROOT / path).exists() or (ROOT / "diffulex" / path).exists())] == []


def test_every_option_is_documented():
    python, strategies = ((ROOT / "docs" / name).read_text() for name in ("python.md", "strategies.md"))
    assert [
        name for cls in (EngineOptions, SamplingParams) for name in options_of(cls) if f"`{name}`" not in python
    ] == []
    for strategy in registry.strategy_names():
        names = [strategy, *options_of(registry.find_strategy(strategy))]
        assert [name for name in names if f"`{name}`" not in strategies] == []


def test_the_reference_is_current_and_complete():
    script = runpy.run_path(str(ROOT / "docs" / "reference.py"))
    text = script["render"]()
    if text != script["PAGE"].read_text(encoding="utf-8"):
        pytest.fail("docs/reference.md is out of date. Run `python docs/reference.py`.")
    gaps = [part.partition("\n")[0] for part in re.split(r"\n#+ ", text) if script["UNDOCUMENTED"] in part]
    assert gaps == [], "These lack a docstring, or have an attribute or an option that does."
    assert "partial(seq: Sequence, block: Block) -> abc.Sequence[int] | None" in text


@pytest.mark.slow
def test_the_attention_map(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks("cookbook/attention-maps.md", "python")), names := {})
    assert (tmp_path / "attention.png").exists() and names["states"].shape == (16, 128)


def test_the_python_example(capsys):
    exec("\n".join(blocks("python.md", "python")[:4]), names := {})
    assert capsys.readouterr().out.count("#### 31") >= 2
    assert [token is not None for token in names["seen"]][:3] == [step == 1 for step in names["output"].step_map[:3]]


@pytest.mark.parametrize(
    "command",
    [line for block in blocks("cookbook/first-run.md", "bash") for line in block.splitlines() if "generate" in line],
)
def test_the_first_run(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(shlex.split(command)[1:]) == 0
    assert ("#### 31" if "triples" in command else "#### 15") in capsys.readouterr().out


def test_the_rollout_function_for_trl():
    import peft
    from transformers import Qwen3ForCausalLM

    base = Qwen3ForCausalLM.from_pretrained(checkpoint("a2d-qwen3"))
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"]))
    names = {"llm": load("a2d-qwen3"), "SamplingParams": SamplingParams}
    exec(blocks("cookbook/reinforcement-learning.md", "python")[-1], names)
    trainer = SimpleNamespace(model=model, num_generations=3, temperature=1.0, max_completion_length=4)
    rollouts = names["rollout_func"](["One", "Two"], trainer)
    assert {len(column) for column in rollouts.values()} == {6}
    assert list(map(len, rollouts["logprobs"])) == list(map(len, rollouts["completion_ids"]))


@pytest.mark.slow
def test_the_trainer_of_the_grpo_example_scores_tokens_as_the_engine_does(monkeypatch, capsys):
    """The script asserts that itself, and in its second round after an update."""
    monkeypatch.setattr("sys.argv", ["grpo.py", "--rounds", "2", "--problems", "4"])
    policy = runpy.run_path(str(ROOT / "examples" / "grpo.py"))["policy"]
    assert all(factor.any() for name, factor in policy.named_parameters() if "lora_B" in name)
    assert "After: " in capsys.readouterr().out
