"""The docs' links lead somewhere, their tables are complete, and their examples run."""

import dataclasses
import re
import runpy
import shlex

import pytest

from diffulex import SamplingParams
from diffulex.check import check_strategy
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


def test_every_option_and_strategy_is_documented():
    reference, strategies = ((ROOT / "docs" / name).read_text() for name in ("reference.md", "strategies.md"))
    classes = [EngineOptions, SamplingParams, *map(registry.find_strategy, registry.strategy_names())]
    assert [name for cls in classes for name in options_of(cls) if f"| `{name}` |" not in reference] == []
    assert [name for name in registry.strategy_names() if f"| [`{name}`]" not in strategies] == []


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
    exec(*blocks("cookbook/attention-maps.md", "python"), shown := {})
    names = runpy.run_path(str(ROOT / "examples" / "attention_map.py"))
    assert shown["output"].token_ids == names["output"].token_ids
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


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("is_chat", [False, True], ids=["plain", "conversational"])
def test_trl_trains_with_the_rollout_function(is_chat, tmp_path):
    import datasets
    import peft
    import trl
    from transformers import Qwen3ForCausalLM

    llm, texts, scored = load("a2d-qwen3"), ["One", "Two", "Three", "Four"], []
    exec(blocks("cookbook/reinforcement-learning.md", "python")[-1], names := {"llm": llm})
    generate = llm.generate

    def seeded(ids, params):
        """Unseeded, a step's answers are sometimes equal in each group, and then it has no gradient."""
        return generate(ids, [dataclasses.replace(params, seed=seed) for seed in range(len(ids))])

    llm.generate = seeded
    prompts = [[{"role": "user", "content": text}] for text in texts] if is_chat else texts

    def reward(prompts, completion_ids, step_map, **_):
        assert [len(steps) for steps in step_map] == [len(ids) for ids in completion_ids]
        scored.extend(prompts)
        return [float(sum(ids)) for ids in completion_ids]

    def rollout_func(prompts, trainer):
        rollouts = names["rollout_func"](prompts, trainer)
        assert rollouts["prompt_ids"] == trainer._tokenize_prompts(prompts)[0]
        probes.append(generate("One", SamplingParams(0, 2, logprobs=0))[0].logprobs)
        return rollouts

    probes, sizes = [], {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 4}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    trl.GRPOTrainer(
        Qwen3ForCausalLM.from_pretrained(checkpoint("a2d-qwen3")),
        reward,
        trl.GRPOConfig(tmp_path, use_cpu=True, bf16=False, max_steps=2, learning_rate=0.1, **sizes, **quiet),
        datasets.Dataset.from_dict({"prompt": prompts}),
        processing_class=llm.tokenizer,
        peft_config=None if is_chat else peft.LoraConfig(target_modules=["q_proj", "v_proj"]),
        rollout_func=rollout_func,
    ).train()
    assert sorted(scored, key=str) == sorted(prompts * 2, key=str)
    assert probes[0] != pytest.approx(probes[1], abs=1e-3), "the first step's weights reach the engine"


@pytest.mark.slow
def test_the_trainer_of_the_grpo_example_scores_tokens_as_the_engine_does(monkeypatch, capsys):
    """The script asserts that itself, and in its second round after an update."""
    monkeypatch.setattr("sys.argv", ["grpo.py", "--rounds", "2", "--problems", "4"])
    policy = runpy.run_path(str(ROOT / "examples" / "grpo.py"))["policy"]
    assert all(factor.any() for name, factor in policy.named_parameters() if "lora_B" in name)
    assert "After: " in capsys.readouterr().out


@pytest.mark.slow
def test_the_cache_of_the_cookbook_is_the_example_and_passes_the_check():
    path = ROOT / "examples" / "moving_rows.py"
    assert blocks("cookbook/new-cache.md", "python") == [path.read_text()]
    assert check_strategy(f"{path}:MovingRows")
