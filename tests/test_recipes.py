"""The published models' recipes and pages, with golden checkpoints in place of the Hub's."""

import json
import re
import shlex
import shutil

import huggingface_hub
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from diffulex import Diffulex, SamplingParams
from diffulex.console.terminal import INERT, printable
from diffulex.server import process
from support import MASK, ROOT, adapter, checkpoint
from support.bench import DEMO_DATA, Bench, samples, summary
from support.gemma_oracle import build_gemma
from support.server import Server

README = ROOT / "docs" / "cookbook" / "models" / "README.md"
PAGES = sorted(set(README.parent.glob("*.md")) - {README})
RECIPES = {path.stem for path in (ROOT / "configs").glob("*.yaml")} - {"demo"}
SMALL = (f"eval.dataset_data_files={DEMO_DATA}", "eval.dataset_limit=1", "eval.max_tokens=8")
HUB = {
    "GSAI-ML/LLaDA-8B-Instruct": checkpoint("llada"),
    "SJTU-Deng-Lab/D2F_LLaDA_Instruct_8B_Lora": adapter("llada-d2f"),
    "Dream-org/Dream-v0-Base-7B": checkpoint("dream"),
    "SJTU-Deng-Lab/D2F_Dream_Base_7B_Lora": adapter("dream-d2f"),
    "Efficient-Large-Model/Fast_dLLM_v2_7B": checkpoint("fast-dllm-v2"),
    "JetLM/SDAR-8B-Chat": checkpoint("sdar"),
    "JetLM/SDAR-30B-A3B-Chat": checkpoint("sdar-moe"),
    "dllm-hub/Qwen3-0.6B-diffusion-bd3lm-v0.1": checkpoint("a2d-qwen3"),
    "inclusionAI/LLaDA2.0-mini": checkpoint("llada2"),
    "inclusionAI/LLaDA2.1-mini": checkpoint("llada2"),
    "Zigeng/DMax-Math-16B": checkpoint("llada2"),
    "inclusionAI/LLaDA2.2-mini": checkpoint("llada22"),
    "inclusionAI/LLaDA-MoE-7B-A1B-Instruct": checkpoint("llada-moe"),
    "nvidia/Nemotron-Labs-Diffusion-8B": checkpoint("nemotron-diffusion"),
    "tencent/WeDLM-8B-Instruct": checkpoint("wedlm"),
    "dllm-hub/Qwen2.5-Coder-0.5B-Instruct-diffusion-bd3lm-v0.1": checkpoint("a2d-qwen2"),
    "dllm-hub/ModernBERT-large-chat-v0.1": checkpoint("modernbert"),
}


def commands(page):
    blocks = re.findall(r"```bash\n(.*?)```", page.read_text(), re.DOTALL)
    return [shlex.split(line) for block in blocks for line in block.splitlines()]


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    build_gemma(folder)
    return str(folder)


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch, request):
    def download(repo, **_):
        return request.getfixturevalue("gemma") if repo == "google/diffusiongemma-26B-A4B-it" else HUB[repo]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    return Bench(tmp_path, capsys)


def test_each_recipe_has_a_page():
    assert sorted(commands(page)[0][3] for page in PAGES) == sorted(RECIPES)
    assert [page.name for page in PAGES if f"({page.name})" not in README.read_text()] == []


@pytest.mark.slow
@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.stem)
def test_every_command_on_a_page_runs(bench, monkeypatch, page):
    def answer_once(load, *_):
        with load() as llm:
            return int(llm.generate(["Tom has"], SamplingParams(0, 8))[0].error is not None)

    monkeypatch.setattr(process, "serve", answer_once)  # the last test has a real server
    monkeypatch.setattr("diffulex.bench.analysis.plot.draw", lambda *_: None)
    for _, command, *words in commands(page):
        if command != "bench":
            bench.command(command, *words, *(["--max-tokens", 8] if command == "generate" else []))
            assert "not trained for" not in bench.err
            continue
        folders = [path.parent for path in bench(*words, *SMALL).rglob("summary.json")]
        runs, prompt = list(map(summary, folders)), samples(folders[0])[0]["prompt"]
        assert prompt.startswith("Q: " if page.stem == "dream" else "<|bos|>user\n")
        assert {(run["samples"], run["errors"]) for run in runs} == {(1, 0)}
        assert not any("not trained for" in warning for run in runs for warning in run["warnings"])


@pytest.mark.parametrize("recipe", ["dream_base_gsm8k", "llada_instruct_gsm8k"])
def test_a_prompt_starts_with_one_bos_with_a_chat_template_and_without(bench, recipe):
    shown = bench.command("bench", "--config", recipe, *SMALL[:2], "--dry-run")
    assert "starting 317," in shown and "starting 317, 317" not in shown


def test_the_python_example_for_the_originals_users_runs(bench, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "from-the-original.md").read_text(), re.DOTALL)
    exec(example, {})
    assert capsys.readouterr().out.endswith(("max_new_tokens_reached\n", "eos_token_generated\n"))


@pytest.fixture(scope="module")
def wide_dream(tmp_path_factory):
    """With rows for Dream's default mask id, 151666. The tokenizer still says 319."""
    folder = shutil.copytree(checkpoint("dream"), tmp_path_factory.mktemp("wide") / "dream")
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = tensors[name][torch.arange(151667) % 300 + 20].index_copy(0, torch.arange(320), tensors[name])
    save_file(tensors, folder / "model.safetensors")
    del config["mask_token_id"]
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 151667}))
    return str(folder)


@pytest.mark.slow
def test_an_explicit_mask_id_that_equals_the_familys_default_wins_over_the_tokenizer(bench, wide_dream):
    def run(*words, versioned=True, **engine):
        engine |= {"model_path": wide_dream, "decoding_strategy": "fast_dllm_v1", "max_model_len": 128}
        document = {"engine": engine, "eval": {"dataset_name": "demo"}} | ({"format": 1} if versioned else {})
        folder = bench("--config", bench.write("run.yaml", yaml.safe_dump(document)), *words, *SMALL)
        return summary(folder)["settings"]["engine.mask_token_id"], samples(folder)[0]["requests"][0]["token_ids"]

    usual, explicit = run(), run(mask_token_id=151666)
    assert "although the tokenizer says 319" in bench.err
    assert (usual[0], explicit[0]) == (MASK, 151666)
    assert usual[1] != explicit[1]
    assert run("--mask-token-id", 151666) == run("--mask-token-id", 151666, versioned=False) == explicit
    assert run(mask_token_id=151666, versioned=False) == usual  # the original's files write this for "not set"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*not trained for")
def test_one_prompt_and_adapter_give_the_same_tokens_through_every_door(bench):
    recipe = ["--config", "llada_instruct_gsm8k", "--model", checkpoint("llada"), "--lora-path", adapter("llada-d2f")]
    (sample,) = samples(bench(*recipe, *SMALL, "eval.num_fewshot=0", "eval.max_tokens=24"))
    question = f"Question: {sample['doc']['question']}\nAnswer:"
    messages, params = [{"role": "user", "content": question}], SamplingParams(0, 24)

    options = {"block_size": 64, "buffer_size": 8, "add_block_threshold": 0.7, "semi_complete_threshold": 0.95}
    (plain,) = Diffulex(checkpoint("llada"), decoding_strategy="d2f", **options).chat(messages, params)
    (output,) = Diffulex(checkpoint("llada"), lora_path=adapter("llada-d2f"), **options).chat(messages, params)
    assert plain.token_ids != output.token_ids == sample["requests"][0]["token_ids"]
    assert len(output.token_ids) > 8

    bench.command("generate", *recipe, "--max-tokens", 24, question)
    assert bench.out == f"{printable(output.text, keep=INERT)}\n"
    assert f"{len(output.token_ids)} tokens in {output.nfe} forwards" in bench.err

    server = Server(bench.folder / "log", [*recipe, "--sampling-from-config"])
    try:
        fields = {"max_tokens": 24}
        assert (
            server.ready().post("/generate", prompt=sample["prompt"], **fields).json()["token_ids"] == output.token_ids
        )
        (choice,) = server.post("/v1/chat/completions", messages=messages, **fields).json()["choices"]
        assert choice["message"]["content"] == output.text
        # The original's server gives its own finish reasons here, and listens on every interface.
        assert choice["finish_reason"] in ("stop", "length")
        assert server.url.startswith("http://127.0.0.1:")
    finally:
        server.close()
