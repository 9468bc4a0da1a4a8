"""What LLaDA2.2, Nemotron-Labs-Diffusion, WeDLM and LLaDA-MoE need beyond their golden files."""

import json
import math
import shutil
from dataclasses import dataclass, replace
from fnmatch import fnmatch

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import TopKLogitsWarper, TopPLogitsWarper

from diffulex import Diffulex, SamplingParams, UsageError
from diffulex.strategies.block import BlockDiffusion
from diffulex.strategies.wedlm import _filter_untempered
from support import (
    DECODE_FILES,
    MASK,
    assert_golden,
    case_params,
    decode_file,
    load,
    load_for,
    models,
    preempt,
    run_golden,
    script,
)
from support.models import CHECKPOINTS, copy_of, edit_json, edit_tensors

pytestmark = pytest.mark.filterwarnings("error::diffulex.DiffulexWarning")
FILES = ["indel.llada22", "wedlm.wedlm", "seeded_block.nemotron-diffusion", "self_speculation.nemotron-diffusion"]
FAMILIES = ["a2d-llama", "a2d-qwen2", "llada-moe", "llada22", "nemotron-diffusion", "wedlm", "wedlm-qwen2"]
DELETE, SPLIT = 314, 315


def run_preempted(llm, cases):
    """Each request loses its pages after every step."""
    left, seen = {llm.add_request(case["prompt_ids"], case_params(case)): case for case in cases}, set()
    while left:
        for output in llm.step()[0]:
            if output.is_finished:
                assert_golden(output, left.pop(output.req_id))
            elif (output.req_id, output.steps) not in seen:
                seen.add((output.req_id, output.steps))
                preempt(llm, output.req_id)


def adapter_in(folder, name, module):
    """A random LoRA on one module of every layer."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for key, weight in load_file(CHECKPOINTS / name / "model.safetensors").items():
        if key.endswith(f".{module}.weight"):
            prefix = f"base_model.model.{key.removesuffix('weight')}lora_"
            tensors[f"{prefix}A.weight"] = torch.randn(4, weight.shape[1], generator=generator) * 0.2
            tensors[f"{prefix}B.weight"] = torch.randn(len(weight), 4, generator=generator) * 0.2
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    edit_json(folder / "adapter_config.json", peft_type="LORA", r=4, lora_alpha=8, target_modules=[module])
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_preempted_at_every_step_and_on_a_warm_cache_with_odd_pages(name):
    file = decode_file(name)
    llm, cases = load_for(file, page_size=3, max_num_batched_tokens=20), file["cases"][3:]
    run_preempted(llm, cases)
    block = llm.config.model.routing_block  # a prompt that is shorter has no final K/V
    for case, output in zip(cases, run_golden(llm, cases), strict=True):
        assert bool(output.cached_tokens) == (len(case["prompt_ids"]) >= block)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in DECODE_FILES if name.split(".")[1] in FAMILIES])
def test_on_two_ranks_preempted_and_then_on_a_warm_cache(name):
    file = decode_file(name)
    with load_for(file, tensor_parallel_size=2, page_size=3) as llm:
        run_preempted(llm, file["cases"][-2:])
        run_golden(llm, file["cases"])
        assert llm.stats().pages_in_use == 0


@pytest.mark.parametrize("name", ["llada-moe", "llada22", "nemotron-diffusion", "wedlm-qwen2", "a2d-qwen2"])
def test_the_count_of_parameters(name):
    tensors = load_file(CHECKPOINTS / name / "model.safetensors").values()
    assert models.inspect(CHECKPOINTS / name).architecture.parameters() == sum(
        t.numel() for t in tensors if t.dim() > 1
    )


def test_llada_moe_with_dinfers_fused_experts(tmp_path):
    folder, changes = copy_of(CHECKPOINTS / "llada-moe", tmp_path), {}
    tensors = load_file(folder / "model.safetensors")
    for mlp in ("model.layers.0.mlp", "model.layers.1.mlp"):
        gate, up, down = (
            torch.stack([tensors[f"{mlp}.experts.{expert}.{part}_proj.weight"] for expert in range(8)])
            for part in ("gate", "up", "down")
        )
        changes |= {f"{mlp}.w1": torch.cat([gate, up], 1), f"{mlp}.w2": down}
    edit_tensors(folder / "model.safetensors", changes | {name: ... for name in tensors if ".experts." in name})
    edit_json(folder / "config.json", architectures=["FusedLLaDAMoEModelLM"], norm_topk_prob=True)
    models.assert_golden(models.load(folder), "llada-moe")


@dataclass(frozen=True, kw_only=True)
class Causal(BlockDiffusion):
    def plan(self, seq, state):
        forward = super().plan(seq, state)
        return replace(forward, see=range(forward.start + 1, forward.end + 1))


def test_block_routing_refuses_what_would_cut_its_blocks():
    with pytest.raises(UsageError, match="block_size must be 8, not 4"):
        load("llada22", block_size=4)
    with pytest.raises(
        UsageError, match=r"routes whole blocks of 8.*Valid choices: block, dmax, edit, indel, multi_bd"
    ):
        load("llada22", decoding_strategy="semi_ar")
    (output,) = load("llada22", decoding_strategy=Causal).generate([[1, 2, 3]], SamplingParams(0, 4))
    assert "the block at 0 doesn't see all of itself" in output.error


@dataclass(frozen=True, kw_only=True)
class WithoutAdapter(BlockDiffusion):
    def plan(self, seq, state):
        return replace(super().plan(seq, state), adapter=False)


def test_the_last_layer_routes_all_rows_each_with_its_own_adapter(tmp_path):
    options, prompt = {"decoding_strategy": "block", "enable_prefix_caching": False}, list(range(5, 16))
    llm = load("llada22", lora_path=str(adapter_in(tmp_path / "lora", "llada22", "dense")), **options)
    on, off = SamplingParams(0, 8), SamplingParams(0, 8, decoding_strategy=WithoutAdapter)
    expected = [engine.generate([prompt], on)[0].token_ids for engine in (llm, load("llada22", **options))]
    assert [output.token_ids for output in llm.generate([prompt] * 2, [on, off])] == expected
    assert expected[0] != expected[1]


def test_indel_leaves_a_loop_and_moved_tokens_keep_their_logprobs():
    # Position 1 always wants to go, and the others then move left.
    llm = script(load("llada22"), lambda row: {DELETE: 0.6, 7: 0.3} if row == 1 else {9: 0.8})
    (output,) = llm.generate([[SPLIT]], SamplingParams(0, 7, logprobs=0))
    assert (output.token_ids, output.error) == ([7] + [9] * 6, None)
    assert output.logprobs == pytest.approx([math.log(0.3)] + [math.log(0.8)] * 6, abs=0.01)


def test_a_mask_beyond_the_tokenizer(tmp_path):
    folder = copy_of(CHECKPOINTS / "wedlm", tmp_path)
    wide = {name: t for name, t in load_file(folder / "model.safetensors").items() if len(t) == 320}
    edit_tensors(folder / "model.safetensors", {n: t[torch.arange(151666).clamp(max=MASK)] for n, t in wide.items()})
    edit_json(folder / "config.json", vocab_size=151666)
    edit_json(folder / "tokenizer_config.json", mask_token=...)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    edit_json(folder / "tokenizer.json", added_tokens=[token for token in added if token["id"] != MASK])
    llm = Diffulex(folder, device="cpu", num_pages=16)
    assert llm.config.model.mask_token_id == 151665 > llm.config.model.num_tokens
    run_golden(llm, decode_file("wedlm.wedlm")["cases"][:1])


def test_wedlm_filters_before_the_temperature():
    logits = torch.randn(6, 40, generator=torch.Generator().manual_seed(0)) * 2
    filtered, entropy = _filter_untempered(logits.clone(), 10, 0.8, 39, 36)
    assert torch.equal(filtered[:, :36], TopPLogitsWarper(0.8)(None, TopKLogitsWarper(10)(None, logits[:, :36])))
    torch.testing.assert_close(entropy[:, 0], torch.distributions.Categorical(logits=logits[:, :36]).entropy())
    # At this temperature the first token alone would fill the nucleus.
    llm = script(load("wedlm"), lambda row: {5: 0.5, 6: 0.35, 7: 0.1})
    (output,) = llm.generate(
        [[1]], SamplingParams(0.5, 48, top_p=0.6, seed=0, decoding_options={"entropy_threshold": 9})
    )
    assert set(output.token_ids) == {5, 6}


def test_wedlm_traces_each_token_with_its_own_confidence():
    case = decode_file("wedlm.wedlm")["cases"][1]
    assert all(write.confidence > write.runner_up_confidence for write in run_golden(load("wedlm"), [case])[0].trace)


@pytest.mark.slow
def test_the_draft_adapter_comes_from_the_hub_and_changes_only_the_forwards(tmp_path, monkeypatch):
    repo, snapshot = copy_of(CHECKPOINTS / "nemotron-diffusion", tmp_path), tmp_path / "snapshot"
    adapter_in(repo / "linear_spec_lora", "nemotron-diffusion", "o_proj")

    def download(name, allow_patterns, **_):
        assert name == "some/nemotron"
        for file in (path.relative_to(repo) for path in repo.rglob("*.*")):
            if any(fnmatch(str(file), pattern) for pattern in allow_patterns) and not (snapshot / file).exists():
                (snapshot / file).parent.mkdir(exist_ok=True, parents=True)
                shutil.copyfile(repo / file, snapshot / file)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    llm = Diffulex("some/nemotron", device="cpu", num_pages=256, page_size=3, pre_merge_lora=True)
    cases = decode_file("self_speculation.nemotron-diffusion")["cases"][:3]
    outputs = llm.generate([case["prompt_ids"] for case in cases], list(map(case_params, cases)))
    assert [output.token_ids for output in outputs] == [case["output_ids"] for case in cases]
    assert [output.nfe for output in outputs] != [
        output.nfe for output in run_golden(load("nemotron-diffusion"), cases)
    ]
    for strategy in ("seeded_block", "autoregressive"):
        run_golden(llm, decode_file(f"{strategy}.nemotron-diffusion")["cases"][:2], decoding_strategy=strategy)
