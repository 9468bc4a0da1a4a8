"""Quantised checkpoints against compressed-tensors, and the options that quantise a float one."""

import json

import pytest
import torch
from safetensors.torch import load_file

from diffulex import Diffulex, SamplingParams
from diffulex.contract.engine_options import EngineOptions
from diffulex.contract.errors import DiffulexWarning, UsageError
from diffulex.kernels import Matrix, select_ops
from diffulex.loading import Shard, load_model
from diffulex.loading.random_checkpoint import tensor_sizes
from support import load as load_engine
from support.compressed import compress
from support.gemma_oracle import build_gemma
from support.models import ADAPTERS, CHECKPOINTS, copy_of, edit_json, edit_tensors, inspect, load, logits_of, some_ids

PRESETS = {
    "FP8": "fp8",
    "FP8_DYNAMIC": "fp8",
    "FP8_BLOCK": "fp8",
    "W8A8": "int8",
    "W8A16": "int8",
    "W4A16": "int4",
    "W4A16_ASYM": "int4",
    "NVFP4": "fp4",
    "NVFP4A16": "fp4",
}
ROUTERS = [r"re:.*\.gate$"]
DOWN = "model.layers.0.mlp.down_proj"


def golden(name):
    return load_file(CHECKPOINTS / name / "model.safetensors"), json.loads(
        (CHECKPOINTS / name / "config.json").read_text()
    )


def wide():
    """A mixture of experts whose widths suit the presets' own groups and blocks."""
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 2, "num_hidden_layers": 1}
    config, generator = golden("sdar-moe")[1] | sizes, torch.Generator().manual_seed(0)
    noise = {name: torch.randn(size, generator=generator) for name, size in tensor_sizes(config).items()}
    return {name: 1 + 0.2 * each if each.dim() == 1 else each / 8 for name, each in noise.items()}, config


def matrices(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, Matrix)}


def weights(matrix):
    return torch.stack([matrix.read(expert=e) for e in (range(matrix.experts) if matrix.experts else [None])])


def assert_same_weights(model, other):
    theirs = matrices(other)
    for name, matrix in matrices(model).items():
        assert torch.equal(weights(matrix), weights(theirs[name])), name


def tokens(folder, **options):
    with Diffulex(folder, device="cpu", num_pages=8, **options) as llm:
        return llm.generate([[5, 9, 200, 31, 7]], SamplingParams(0, 12, ignore_eos=True))[0].token_ids


def quantized(folder, kind, shard=None, **options):
    settings = {"ops": select_ops("cpu", "torch"), "device": "cpu", "dtype": torch.float32, "shard": shard or Shard()}
    merge = options.get("pre_merge_lora", False)
    return load_model(inspect(folder, **options), quantization=kind, merge_lora=merge, **settings)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_stays_compressed_and_gives_the_tokens_of_the_recovered_weights(tmp_path, preset):
    packed, recovered = compress(*wide(), tmp_path, preset, ROUTERS)
    model = load(packed)
    assert_same_weights(model, load(recovered))
    kinds = {
        matrix.format.kind for name, matrix in matrices(model).items() if "layers" in name and "router" not in name
    }
    assert kinds == {PRESETS[preset]}
    assert tokens(packed) == tokens(recovered)


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("W4A16_ASYM", {"group_size": 32}),
        ("W8A16", {"symmetric": False, "group_size": 32}),
        ("FP8_BLOCK", {"block_structure": [40, 40]}),
        ("NVFP4", {}),
    ],
)
def test_ranks_may_cut_through_groups_and_blocks(tmp_path, preset, settings):
    packed, recovered = compress(*golden("sdar"), tmp_path, preset, **settings)
    for rank in range(4):
        assert_same_weights(load(packed, shard=Shard(rank, 4)), load(recovered, shard=Shard(rank, 4)))


def test_a_bfloat16_checkpoint_takes_no_more_memory_than_its_file(tmp_path):
    tensors, config = wide()
    packed, recovered = compress(
        {name: each.bfloat16() for name, each in tensors.items()}, config, tmp_path, "W4A16", ROUTERS
    )
    assert sum(m.nbytes for m in matrices(load(packed)).values()) <= (packed / "model.safetensors").stat().st_size
    for ours, theirs in zip(*(matrices(load(each)).values() for each in (packed, recovered)), strict=True):
        assert torch.equal(weights(ours).bfloat16(), weights(theirs).bfloat16())


@pytest.mark.parametrize(("older", "algorithm"), [(False, "NVFP4"), (True, "NVFP4"), (False, "W4A16_NVFP4")])
def test_modelopt_multiplies_by_its_global_scale(tmp_path, older, algorithm):
    packed, recovered = compress(*golden("sdar"), tmp_path, "NVFP4")
    changes = {}
    for name, tensor in load_file(packed / "model.safetensors").items():
        path, _, part = name.rpartition(".")
        if new := {"weight_packed": "weight", "weight_global_scale": "weight_scale_2"}.get(part):
            changes |= {name: ..., f"{path}.{new}": tensor if new == "weight" else 1 / tensor[0]}
    edit_tensors(packed / "model.safetensors", changes)
    scheme = {"quant_method": "modelopt", "quant_algo": algorithm}
    edit_json(packed / "config.json", quantization_config=... if older else scheme)
    if older:
        edit_json(packed / "hf_quant_config.json", quantization={"quant_algo": algorithm})
    assert tokens(packed) == tokens(recovered)


@pytest.mark.parametrize(
    ("preset", "algorithm"),
    [("FP8_DYNAMIC", "FP8_PER_CHANNEL_PER_TOKEN"), ("FP8_BLOCK", "FP8_PB_WO"), ("MXFP8", "MXFP8")],
)
def test_modelopts_other_scales(tmp_path, preset, algorithm):
    packed, recovered = compress(*wide(), tmp_path, preset, ROUTERS)
    assert_same_weights(load(packed), load(recovered))
    if algorithm == "FP8_PB_WO":
        tensors = load_file(packed / "model.safetensors")
        scales = {name: each[:, None, :, None] for name, each in tensors.items() if name.endswith("weight_scale")}
        edit_tensors(packed / "model.safetensors", scales)
    edit_json(packed / "config.json", quantization_config={"quant_method": "modelopt", "quant_algo": algorithm})
    assert_same_weights(load(packed), load(recovered))


@pytest.mark.parametrize("preset", ["MXFP4A16", "MXFP6A16", "W2A16", "W3A16", "W6A16"])
def test_the_library_expands_a_format_that_no_kernel_reads(tmp_path, preset):
    packed, recovered = compress(*wide(), tmp_path, preset, ROUTERS)
    with pytest.warns(DiffulexWarning, match="expanded to floats"):
        assert_same_weights(load(packed), load(recovered))


def test_a_scheme_as_older_versions_wrote_it(tmp_path):
    packed, recovered = compress(*golden("sdar"), tmp_path, "W4A16", group_size=32)
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}}
    inner = {"config_groups": groups, "format": "pack-quantized", "quantization_status": "frozen"}
    for scheme in (inner | {"sparsity_config": {"format": "dense"}}, {"quantization_config": inner}):
        edit_json(packed / "config.json", quantization_config={"quant_method": "compressed-tensors"} | scheme)
        assert_same_weights(load(packed), load(recovered))


def test_a_checkpoint_that_quantises_only_its_kv(tmp_path):
    folder = copy_of(CHECKPOINTS / "sdar", tmp_path)
    scheme = {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {"type": "float"}}
    edit_json(folder / "config.json", quantization_config=scheme)
    edit_tensors(folder / "model.safetensors", {"model.layers.0.self_attn.k_scale": torch.ones(1)})
    assert_same_weights(load(folder), load(CHECKPOINTS / "sdar"))


@pytest.mark.slow
def test_diffusion_gemma_has_a_module_for_each_quantised_expert(tmp_path):
    build_gemma(tmp_path)
    tensors, config = load_file(tmp_path / "model.safetensors"), json.loads((tmp_path / "config.json").read_text())
    for name in [name for name in tensors if ".experts." in name]:
        path, _, stack = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for expert, weight in enumerate(tensors.pop(name)):
            tensors |= {f"{path}.{expert}.{p}.weight": w for p, w in zip(parts, weight.chunk(len(parts)), strict=True)}
    packed, recovered = compress(tensors, config, tmp_path, "FP8_DYNAMIC")
    model = load(packed)
    assert model.layers[0].moe.experts.down.format.kind == "fp8"
    assert_same_weights(model, load(recovered))
    torch.testing.assert_close(
        weights(model.layers[0].moe.experts.gate_up),
        weights(load(tmp_path).layers[0].moe.experts.gate_up),
        rtol=0.07,
        atol=1e-4,
    )


def test_what_must_be_expanded_is_named_with_its_size(tmp_path):
    packed, recovered = compress(*wide(), tmp_path, "W8A8", [*ROUTERS, "re:.*k_proj"])
    with pytest.warns(DiffulexWarning, match=r"take 0.2 MiB: model.layers.0.self_attn.q_proj\."):
        assert_same_weights(load(packed), load(recovered))


@pytest.mark.parametrize("merge", [False, True])
def test_an_adapter_is_not_rounded_into_a_quantised_checkpoint(tmp_path, merge):
    packed, recovered = compress(*golden("dream"), tmp_path / "dream", "W4A16", group_size=16)
    adapter = copy_of(ADAPTERS / "dream-d2f", tmp_path)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=None)
    ours, theirs = (load(each, lora_path=adapter, pre_merge_lora=merge) for each in (packed, recovered))
    assert ours.layers[0].attention.qkv_proj.weight.format.kind == "int4"
    torch.testing.assert_close(logits_of(ours, some_ids()), logits_of(theirs, some_ids()), atol=1e-3, rtol=0)


def test_what_cannot_be_read_is_named(tmp_path):
    packed, _ = compress(*golden("sdar"), tmp_path, "W4A16", group_size=32)
    with pytest.raises(UsageError, match=r"quantised already \(compressed-tensors int4\)"):
        inspect(packed, quantization="int8")
    good = json.loads((packed / "config.json").read_text())["quantization_config"]
    group = good["config_groups"]["group_0"]
    for change, name in [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ({"transform_config": {"config_groups": {}}}, "transform_config"),
        ({"config_groups": {"a": group | {"format": "dense"}}}, "format is dense"),
    ]:
        edit_json(packed / "config.json", quantization_config=good | change)
        with pytest.raises(UsageError, match=name):
            inspect(packed)
    edit_json(packed / "config.json", quantization_config=good)
    for changes, problem in [
        ({"weight_g_idx": torch.zeros(95).int()}, "each of 96 inputs"),
        ({"weight_g_idx": ..., "weight_scale": torch.ones(64, 5)}, "don't cover 64 x 96"),
    ]:
        edit_tensors(packed / "model.safetensors", {f"{DOWN}.{part}": each for part, each in changes.items()})
        with pytest.raises(UsageError, match=rf"{DOWN}.*{problem}"):
            load(packed)


@pytest.mark.parametrize("kind", ["int8", "fp8"])
@pytest.mark.parametrize("name", ["sdar-moe", "llada2", "a2d-qwen3"])
def test_the_option_rounds_every_matrix_but_the_routers(name, kind):
    floats = matrices(load(CHECKPOINTS / name))
    for path, matrix in matrices(quantized(CHECKPOINTS / name, kind)).items():
        assert matrix.format.kind == ("float32" if "router" in path else kind)
        assert torch.equal(weights(matrix), matrix.format.decode(matrix.format.encode(weights(floats[path]))))


@pytest.mark.parametrize("merge", [False, True])
def test_the_option_keeps_an_adapter(merge):
    folder, adapted = CHECKPOINTS / "dream", {"lora_path": ADAPTERS / "dream-d2f", "pre_merge_lora": merge}
    exact, plain = logits_of(load(folder, **adapted), some_ids()), logits_of(load(folder), some_ids())
    assert (logits_of(quantized(folder, "int8", **adapted), some_ids()) - exact).norm() < 0.2 * (plain - exact).norm()


@pytest.mark.slow
def test_two_ranks_give_the_tokens_of_one():
    options = {"quantization": "int8", "kv_cache_dtype": "int8"}
    assert tokens(CHECKPOINTS / "sdar-moe", tensor_parallel_size=2, **options) == tokens(
        CHECKPOINTS / "sdar-moe", **options
    )


def test_a_flag_or_a_sweep_can_turn_the_option_off():
    assert [EngineOptions(quantization=text).quantization for text in ("null", "none", "int8")] == [None, None, "int8"]


def test_ranks_that_split_a_row_round_it_as_one_rank_does():
    def down(shard=None):
        return weights(quantized(CHECKPOINTS / "sdar-moe", "int8", shard).layers[0].mlp.experts.down)

    assert torch.equal(torch.cat([down(Shard(rank, 2)) for rank in range(2)], -1), down())


def test_int8_kv_depends_on_neither_the_batch_nor_the_page():
    prompts, params = [list(range(3, 3 + count)) for count in (5, 37, 18)], SamplingParams(0, 12, ignore_eos=True)
    with load_engine("sdar", kv_cache_dtype="int8", page_size=3) as llm:
        together = [output.token_ids for output in llm.generate(prompts, params)]
    with load_engine("sdar", kv_cache_dtype="int8") as llm:
        assert together == [llm.generate([prompt], params)[0].token_ids for prompt in prompts]
