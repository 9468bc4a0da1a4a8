"""GPTQ, AWQ and activation order, on files that their own libraries wrote."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from diffulex import Diffulex, SamplingParams, UsageError
from diffulex.kernels import Matrix
from diffulex.kernels.linear import multiplied
from diffulex.loading import Shard
from diffulex.loading.checkpoint import open_checkpoint
from diffulex.loading.random_checkpoint import tensor_sizes
from support.compressed import compress, save
from support.models import (
    CHECKPOINTS,
    GOLDEN,
    adapt,
    edit_json,
    edit_tensors,
    inspect,
    load,
    logits_of,
    skeleton,
    some_ids,
)

ORDERED = ["autogptq", "compressed-tensors", "gptqmodel"]
WRITERS = [*ORDERED, "autoawq", "gptqmodel-v2-int8"]
SIZES = {"head_dim": 16, "moe_intermediate_size": 96, "num_experts": 2, "num_hidden_layers": 1}
OUT = "model.layers.0.self_attn.o_proj"


def weights_of(folder):
    return {name: each.whole() for name, each in open_checkpoint(inspect(folder).location).stored.items()}


def checkpoints(writer, folder):
    """The library's tensors in a model, and a float model of the weights that the library reads from them."""
    file = GOLDEN / "quantized" / f"{writer}.safetensors"
    tensors, generator = load_file(file), torch.Generator().manual_seed(0)
    config = json.loads((CHECKPOINTS / "sdar-moe/config.json").read_text()) | SIZES
    probe = tensors.pop("probe")
    probed = {name.replace("probed", "weight"): tensors.pop(name) for name in list(tensors) if "probed" in name}
    noise = {name: torch.randn(size, generator=generator) for name, size in tensor_sizes(config).items()}
    rest = {name: 1 + each / 5 if each.dim() == 1 else each / 8 for name, each in noise.items() if name not in probed}
    with safe_open(file, "pt") as opened:
        scheme = {"quantization_config": json.loads(opened.metadata()["quantization_config"])}
    packed = save(tensors | rest, config | scheme, folder / "packed")
    recovered = weights_of(packed)
    for name, expected in probed.items():
        torch.testing.assert_close(recovered[name] @ probe[: recovered[name].shape[1]], expected, atol=1e-5, rtol=0)
    return packed, save(recovered, config, folder / "recovered")


def assert_same_weights(model, floats):
    for name, theirs in floats.named_modules():
        for expert in (range(theirs.experts) if theirs.experts else [None]) if isinstance(theirs, Matrix) else []:
            ours = model.get_submodule(name)
            assert torch.equal(ours.read(expert=expert), theirs.read(expert=expert)), name


def assert_same_logits(packed, floats, kernels, **options):
    """Against the weights as they are read, so `packed` may have been edited."""
    edit_tensors(floats / "model.safetensors", weights_of(packed))
    ours, theirs = load(packed, kernels=kernels, **options), load(floats, **options)
    ours.ops.pack(ours)
    torch.testing.assert_close(logits_of(ours, some_ids(9)), logits_of(theirs, some_ids(9)), atol=1e-3, rtol=0)


def tokens(llm):
    return [each.token_ids for each in llm.generate([[5, 9, 200], [7] * 9], SamplingParams(0, 8, ignore_eos=True))]


@pytest.mark.parametrize("writer", WRITERS)
def test_each_rank_holds_its_share_compressed(tmp_path, writer):
    packed, recovered = checkpoints(writer, tmp_path)
    for shard in (Shard(), Shard(0, 2), Shard(1, 2), Shard(3, 4)):
        model = load(packed, shard=shard)
        assert_same_weights(model, load(recovered, shard=shard))
        kinds = [matrix.format.kind for matrix in multiplied(model.layers)]
        assert kinds.count("int8" if "int8" in writer else "int4") == len(kinds) - 1, "only the router is in floats"


@pytest.mark.parametrize(("writer", "pieces"), [("autogptq", [128]), ("compressed-tensors", [64, 64])])
def test_joined_matrices_of_one_order_stay_one_product(tmp_path, writer, pieces):
    qkv = load(checkpoints(writer, tmp_path)[0]).layers[0].attention.qkv_proj
    assert [(each.outputs, each.inputs, each.format.group) for each in multiplied(qkv)] == [(n, 64, 32) for n in pieces]


@pytest.mark.parametrize("kernels", ["torch", "c", pytest.param("triton", marks=pytest.mark.slow)])
@pytest.mark.parametrize("writer", ["compressed-tensors", "gptqmodel", "autoawq"])
def test_every_set_of_kernels_gives_the_logits_of_the_recovered_weights(tmp_path, writer, kernels):
    packed, recovered = checkpoints(writer, tmp_path)
    adapt(skeleton(recovered), tmp_path / "adapter", target_modules=["k_proj", "o_proj"])
    assert_same_logits(packed, recovered, kernels, lora_path=tmp_path / "adapter")


@pytest.mark.slow
def test_two_ranks_give_the_tokens_of_the_recovered_weights(tmp_path):
    packed, recovered = checkpoints("gptqmodel", tmp_path)
    adapt(skeleton(recovered), tmp_path / "adapter", target_modules=["k_proj", "o_proj"])
    options = {"device": "cpu", "num_pages": 8, "lora_path": tmp_path / "adapter"}
    with Diffulex(packed, tensor_parallel_size=2, **options) as ours, Diffulex(recovered, **options) as theirs:
        assert tokens(ours) == tokens(theirs)


def test_updates_keep_the_order(tmp_path):
    packed, recovered = checkpoints("gptqmodel", tmp_path)
    floats = load(recovered)
    with Diffulex(packed, device="cpu", num_pages=8) as llm:
        before, out = tokens(llm), llm.model.get_submodule("layers.0.attention.o_proj").weight
        llm.update_weights({f"{OUT}.weight": torch.eye(64)})
        torch.testing.assert_close(out.read(), torch.eye(64), atol=1e-3, rtol=0)
        llm.update_weights(packed)
        with pytest.raises(UsageError, match="another activation order"):
            llm.update_weights(checkpoints("compressed-tensors", tmp_path / "other")[0])
        assert_same_weights(llm.model, floats)
        assert tokens(llm) == before


@pytest.mark.parametrize("kernels", ["torch", "c", pytest.param("triton", marks=pytest.mark.slow)])
def test_each_matrix_may_have_its_own_order_and_uneven_groups(tmp_path, kernels):
    packed, recovered = checkpoints("gptqmodel", tmp_path)
    generator, tensors = torch.Generator().manual_seed(0), load_file(packed / "model.safetensors")
    orders = {name: each for name, each in tensors.items() if name.endswith("g_idx")}
    shuffled = {name: torch.randint(len(each) // 32, each.shape, generator=generator) for name, each in orders.items()}
    edit_tensors(packed / "model.safetensors", shuffled)
    assert len(multiplied(load(packed).layers[0].mlp.experts)) == 3
    assert_same_logits(packed, recovered, kernels)


@pytest.mark.parametrize("name", ["dream", "llada2"])
def test_biases_and_shared_experts_in_activation_order(tmp_path, name):
    config = json.loads((CHECKPOINTS / name / "config.json").read_text())
    tensors, generator = load_file(CHECKPOINTS / name / "model.safetensors"), torch.Generator().manual_seed(0)
    packed, recovered = compress(tensors, config, tmp_path, "W4A16_ASYM", [r"re:.*\.gate$"], group_size=8)
    scales = {key: each for key, each in load_file(packed / "model.safetensors").items() if key.endswith("_scale")}
    orders = {key: torch.randperm(8 * each.shape[1], generator=generator) // 8 for key, each in scales.items()}
    edit_tensors(packed / "model.safetensors", {key.replace("_scale", "_g_idx"): each for key, each in orders.items()})
    assert_same_logits(packed, recovered, "c")
    if name == "llada2":  # Triton would run it as one more expert, in the others' order.
        assert load(packed).layers[-1].mlp.shared_as_expert() is None


def test_a_checkpoint_as_autogptq_used_to_save_it(tmp_path):
    packed, recovered = checkpoints("autogptq", tmp_path)
    edit_json(packed / "config.json", quantization_config=...)
    edit_json(packed / "quantize_config.json", bits=4, group_size=32, desc_act=True)
    file = (packed / "model.safetensors").rename(packed / "gptq_model-4bit-32g.safetensors")
    edit_tensors(file, {f"{OUT}.bias": torch.zeros(64).half()})
    assert_same_weights(load(packed), load(recovered))
    edit_tensors(file, {f"{OUT}.bias": torch.ones(64).half()})
    with pytest.raises(UsageError, match=f"no place for: {OUT}.bias"):
        load(packed)


@pytest.mark.parametrize(
    ("scheme", "tensors", "problem"),
    [
        ({"bits": 3}, {}, "GPTQ in 3 bits"),
        ({"checkpoint_format": "marlin"}, {}, "checkpoint_format is marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, {}, "version is GEMV"),
        ({"quant_method": "awq", "version": "GEMM"}, {}, "as awq: their shapes"),
        ({}, {"qzeros": ...}, f"{OUT}.*qzeros is missing"),
        ({}, {"qzeros": torch.zeros(2, 4).int()}, f"{OUT}.*no supported number of bits"),
        ({}, {"g_idx": torch.arange(64).int()}, f"{OUT}.*one of 2 groups"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, scheme, tensors, problem):
    packed, _ = checkpoints("autogptq", tmp_path)
    edit_json(packed / "config.json", quantization_config={"quant_method": "gptq", "bits": 4} | scheme)
    edit_tensors(packed / "model.safetensors", {f"{OUT}.{part}": each for part, each in tensors.items()})
    with pytest.raises(UsageError, match=problem):
        load(packed)
