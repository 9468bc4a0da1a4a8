"""Each Triton kernel against its PyTorch twin, within `selfcheck.TOLERANCE`."""

import dataclasses

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from diffulex import SamplingParams
from diffulex.engine.run.startup import check_kernels
from diffulex.kernels import AttentionShape, Format, Linear, Matrix, Pool, Routing
from diffulex.kernels.sampling import RESULTS, SETTINGS, Settings
from diffulex.kernels.selfcheck import Comparison, Heads, KernelError, Mixture, random_batch
from diffulex.kernels.torch import TorchOps
from diffulex.models.moe import MixtureOfExperts
from support import engine_of, load
from support.models import matrix_of


def shape(heads, kv_heads, head_dim, window=None, scale=None):
    return AttentionShape(
        heads=heads, kv_heads=kv_heads, head_dim=head_dim, scale=scale or head_dim**-0.5, window=window
    )


@pytest.mark.parametrize(("rows", "width"), [(0, 64), (1, 8), (19, 72), (3, 2816)])
def test_norms_and_activations(compare, rows, width):
    compare.norms(rows, width)
    compare.act_mul(rows, width)


@pytest.mark.parametrize(("vocab_size", "num_tokens"), [(5, 5), (320, 317)])
def test_sample(compare, vocab_size, num_tokens):
    compare.sample(vocab_size, num_tokens)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_draw_does_not_depend_on_how_its_row_is_sliced(triton_ops, device):
    """The logits are flat and the filter is tight, so most slices' first winners are filtered out."""
    from diffulex.kernels.gpu.sampler import SamplerTile, sample

    logits = torch.randn(4, 150, generator=torch.Generator().manual_seed(0)).bfloat16()
    logits[:, 32:64] = -torch.inf
    rows = [
        Settings(2.0, top_k=top_k, seed_low=top_k, entropy=True, distribution=1, scored=149) for top_k in (0, 1, 5, 9)
    ]
    settings = torch.from_numpy(np.array(rows, SETTINGS).view(np.int32)).view(len(rows), -1)
    got = sample(logits.to(device), 120, settings.to(device), 0, SamplerTile(logits=32))
    asked = [RESULTS.index(name) for name in ("token", "confidence", "argmax", "entropy", "logprob")]
    torch.testing.assert_close(got.cpu()[:, asked], TorchOps().sample(logits, 120, settings, 0)[:, asked])


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [(0, 32, 16, 4, 2, "silu"), (1, 32, 16, 9, 1, "silu"), (21, 72, 80, 5, 3, "gelu_tanh"), (70, 32, 16, 2, 2, "silu")],
    ids=["no rows", "idle experts", "ragged tiles", "large tiles"],
)
def test_experts(compare, case):
    compare.experts(*case)


def test_a_routers_product_is_in_float32(compare):
    compare.product_in_float32(3, 260, 18)


ROUTINGS = {
    "softmax": Routing(3),
    "normalised": Routing(1, normalize=True),
    "groups": Routing(4, True, True, 2.5, groups=(3, 2)),
    "all groups": Routing(2, True, True, groups=(2, 2)),
    "blocks": Routing(2, True, True, 2.5, blocks=(3, 4)),
}


@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_routers(triton_ops, device, routing):
    for rows in (0, 4):
        Comparison(triton_ops, device, torch.bfloat16).route(rows, 18, routing)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_a_router_chooses_real_experts_whatever_the_logits(triton_ops, device, routing):
    logits = torch.tensor([0, torch.nan, torch.inf, -torch.inf], device=device)[:, None].repeat(1, 18)
    for chosen in triton_ops.route(logits, routing)[0].tolist():
        assert len(set(chosen) & set(range(18))) == routing.picks


def test_a_shared_expert_runs_with_the_others_unless_somebody_could_tell(monkeypatch):
    with load("llada2", kernels="torch", enable_prefix_caching=False) as llm:
        mixtures = [each for each in llm.model.modules() if isinstance(each, MixtureOfExperts)]
        experts, along, hooked = mixtures[0].ops.experts, [], []
        monkeypatch.setattr(mixtures[0].ops, "experts", lambda *args: along.append(args[4:]) or experts(*args))
        params = SamplingParams(0, 4, logprobs=0)
        [fused] = llm.generate([[1, 2, 3]], params)
        assert (None,) not in along and any(along)
        for each in mixtures:
            each.shared.down_proj.register_forward_hook(lambda *_: hooked.append(True))
        assert llm.generate([[1, 2, 3]], params)[0].logprobs == fused.logprobs and hooked


FORMATS = [
    Format("bfloat16"),
    Format("int8"),
    Format("int8", 7, zero_points=True),
    Format("int8", eight_bit_inputs=True),
    Format("int8", 24, eight_bit_inputs=True),
    Format("fp8"),
    Format("fp8", 64, scale_dtype=torch.bfloat16),
    Format("fp8", eight_bit_inputs=True),
    Format("fp8", 64, eight_bit_inputs=True),
    Format("int4", 32, scale_dtype=torch.bfloat16),
    Format("int4", 24, zero_points=True, scale_dtype=torch.float16),
    Format("int4", 64, zero_points=True),
    Format("fp4", 16),
]


def name_of(format):
    return f"{format.kind}-{format.group}" + "-rounded" * format.eight_bit_inputs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("format", FORMATS, ids=name_of)
def test_products_in_each_format(triton_ops, device, format, dtype):
    compare, inputs = Comparison(triton_ops, device, dtype), 3 * (format.group or 24)
    compare.linear(0, inputs, 8, format=format)
    compare.linear(70 if format.group is None else 5, inputs, 40, format=format)
    compare.experts(2, inputs, format.group or 21, 2, 1, "silu", (format, format), shared=dtype == torch.float32)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("format", [Format("int8"), Format("fp8"), Format("int4"), Format("fp4", 16)], ids=name_of)
def test_every_code_is_decoded_exactly(triton_ops, device, format, dtype, capability):
    codes = torch.arange(256, dtype=torch.uint8).view(2, -1)
    layer = Linear(Matrix(2, 128 * format.per_byte, format))
    planes = format.encode(torch.ones(2, layer.weight.inputs))
    planes["values"] = codes.masked_fill((codes & 127 == 127) & (format.kind == "fp8"), 0).view(planes["values"].dtype)
    if format.kind != "fp4":
        planes["scales"].fill_(0.25)
    layer.weight.store(0, planes)
    expected = layer.weight.read(dtype=dtype)
    triton_ops.card = triton_ops.card._replace(capability=min(capability, triton_ops.card.capability))
    triton_ops.pack(layer.to(device))
    assert torch.equal(layer(torch.eye(layer.weight.inputs, dtype=dtype, device=device)).cpu().T, expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for the NaN in the interpreter
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_activations_are_rounded_only_where_the_format_asks(ops, device, kind, capability):
    x = torch.randn(4, 64, generator=torch.Generator().manual_seed(0)) * torch.logspace(-5, 0, 64)
    x[1], x[2, 7] = 0, torch.nan
    step = x.abs().amax(1, keepdim=True).clamp(min=1e-30) / {"int8": 127, "fp8": 448}[kind]
    rounded = step * ((x / step).round() if kind == "int8" else (x / step).to(torch.float8_e4m3fn).float())
    if ops.name == "triton":
        ops.card = ops.card._replace(capability=min(capability, ops.card.capability))
    for asks, expected in ((False, x), (True, rounded)):
        ops.pack(layer := Linear(matrix_of(torch.eye(64), Format(kind, eight_bit_inputs=asks))).to(device))
        got = layer(x.to(device)).cpu()
        torch.testing.assert_close(got[[0, 1, 3]], expected[[0, 1, 3]], atol=0, rtol=1e-6)
        assert not got[2].isfinite().any()


@pytest.mark.parametrize("splits", [2, 3, 7])
def test_a_product_split_over_its_inputs_can_be_launched_again(triton_ops, device, splits):
    from diffulex.kernels.gpu.tiles import ProductTile

    torch.manual_seed(0)
    layer = Linear(matrix_of(torch.randn(40, 150), Format("int8")), torch.randn(40)).to(device)
    inputs = torch.randn(2, 20, 150, device=device)
    expected = [layer(x) for x in inputs]
    triton_ops.pack(layer)
    for x, twin in zip(inputs, expected, strict=True):
        got = layer.weight.layout.multiply(layer.weight, x, layer.bias, x.dtype, ProductTile(16, 32, 32, splits))
        torch.testing.assert_close(got, twin, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("branching", [False, True])
def test_attention_over_an_int8_pool(compare, branching):
    compare.attention(shape(4, 2, 24, window=20), [(0, 9), (30, 34)], 4, branching=branching, kv_dtype="int8")


@pytest.mark.parametrize("page_size", [7, 16, 64], ids=["ragged pages", "two pages a tile", "two tiles a page"])
@pytest.mark.parametrize("window", [None, 100])
def test_attention_over_tiles_that_need_no_mask_and_tiles_that_do(triton_ops, device, page_size, window):
    triton_ops.card = triton_ops.card._replace(multiprocessors=2 if window else 1)
    compare = Comparison(triton_ops, device, torch.float32)
    compare.attention(shape(2, 1, 16, window), [(158, 165)], page_size, branching=page_size < 64)


def test_attention_finds_a_mixed_page_among_keys_that_all_rows_see(ops, device):
    torch.manual_seed(0)
    layer, queries = shape(1, 1, 16), torch.randn(1, 1, 16)
    pool, vectors = Pool([layer], 12, 16, torch.float32, device), torch.randn(2, 1, 160, 16)
    mixed = torch.cat([torch.arange(80, 90), torch.arange(170, 176)])
    slots = torch.cat([torch.arange(80), mixed, torch.arange(96, 160)])
    pool.layers[0].fill_(torch.nan)
    pool.write(0, slots.to(device), vectors.to(device))
    batch = dataclasses.replace(
        random_batch([(159, 160)], 16, torch.Generator())[0],
        page_table=torch.tensor([[0, 1, 2, 3, 4, ~1, 6, 7, 8, 9]]),
        mixed=torch.stack([mixed * 0, mixed]),
    )
    got = ops.attention(batch.to(device), pool).read(0, queries.to(device))
    torch.testing.assert_close(got.cpu(), F.scaled_dot_product_attention(queries, *vectors)[0])


@pytest.mark.parametrize("multiprocessors", [1, 3, 9])
def test_attention_with_fewer_programs_than_tiles(triton_ops, device, multiprocessors):
    """Each takes several, and the keys are split less than the rows alone would allow, or not at all."""
    triton_ops.card = triton_ops.card._replace(multiprocessors=multiprocessors)
    spans = [(300, 302), (0, 1), (140, 149), (5, 6)]
    Comparison(triton_ops, device, torch.float32).attention(shape(4, 2, 16), spans, 16)


def test_experts_with_more_picks_than_one_scan(triton_ops, device):
    Comparison(triton_ops, device, torch.float32).experts(270, 16, 16, 4, 3, "silu", shared=True)


@pytest.mark.parametrize(
    ("layer", "spans", "page_size", "extras"),
    [
        (shape(28, 4, 16), [(0, 11), (12, 13)], 4, {"normed": False}),
        (shape(2, 2, 8), [(0, 1), (3, 70), (64, 96)], 32, {}),
        (shape(4, 1, 24), [(7, 12)], 1, {"pairs": 6}),
        (shape(4, 2, 16, window=12), [(0, 30), (80, 88)], 5, {}),
        (shape(2, 1, 512, scale=1.0), [(9, 20)], 16, {"keys_as_values": True}),
        (shape(2, 1, 16), [(400, 404), (0, 2)], 16, {}),
        (shape(2, 1, 16, window=150), [(400, 404)], 7, {}),
    ],
    ids=["28/4", "no groups", "partial rotary", "window", "head 512", "split keys", "split window"],
)
def test_attention(compare, layer, spans, page_size, extras):
    compare.attention(layer, spans, page_size, **extras)


@pytest.mark.slow
@torch.inference_mode()
def test_the_start_up_check_passes(triton_ops, device):
    with load("llada2", kernels="triton", device=device.type, quantization="fp8", kv_cache_dtype="int8") as llm:
        check_kernels(llm.model, llm.config, engine_of(llm).runner.device, engine_of(llm).runner.dtype)


@pytest.mark.parametrize("op", ["norm", "act_mul", "route", "experts", "rotation"])
def test_the_start_up_check_catches_a_wrong_kernel(op):
    def slightly_off(self, x, *rest):
        return getattr(TorchOps, op)(self, x * 1.01 + 0.01, *rest)

    broken = type("Broken", (TorchOps,), {op: slightly_off})()
    with pytest.raises(KernelError, match="disagrees with its PyTorch twin"):
        Comparison(broken, torch.device("cpu"), torch.float32).model(
            [Heads(shape(2, 1, 16))], [Mixture(4, Routing(2), 16, "silu")], 32, 100, 8
        )
