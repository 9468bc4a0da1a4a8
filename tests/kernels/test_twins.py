"""Each Triton kernel against its PyTorch twin, within `selfcheck.TOLERANCE`."""

import pytest
import torch

from diffulex.engine.run.startup import check_kernels
from diffulex.kernels import AttentionShape, Format
from diffulex.kernels.selfcheck import Comparison, Heads, KernelError, Mixture
from diffulex.kernels.torch import TorchOps
from support import engine_of, load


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
@pytest.mark.parametrize(
    "case",
    [(0, 32, 16, 4, 2, "silu"), (1, 32, 16, 9, 1, "silu"), (21, 72, 80, 5, 3, "gelu_tanh"), (70, 32, 16, 2, 2, "silu")],
    ids=["no rows", "idle experts", "ragged tiles", "large tiles"],
)
def test_experts(compare, case):
    compare.experts(*case)


@pytest.mark.parametrize(
    "format",
    [
        Format("bfloat16"),
        Format("int8"),
        Format("int8", 8, zero_points=True),
        Format("fp8"),
        Format("fp8", 64, scale_dtype=torch.bfloat16),
        Format("int4", 32, scale_dtype=torch.float16),
        Format("int4", 24, zero_points=True),
        Format("fp4", 16),
    ],
    ids=lambda format: f"{format.kind}-{format.group}",
)
def test_products_in_each_format(triton_ops, device, format):
    compare = Comparison(triton_ops, device, torch.bfloat16 if format.zero_points else torch.float32)
    inputs = 3 * (format.group or 24)
    compare.linear(0, inputs, 8, format=format)
    compare.linear(70 if format.group is None else 5, inputs, 40, format=format)
    compare.experts(3, inputs, format.group or 20, 2, 1, "silu", (format, format))


@pytest.mark.parametrize("branching", [False, True])
def test_attention_over_an_int8_pool(compare, branching):
    compare.attention(shape(4, 2, 24, window=20), [(0, 9), (30, 34)], 4, branching=branching, kv_dtype="int8")


@pytest.mark.parametrize("multiprocessors", [1, 3, 9])
def test_attention_with_fewer_programs_than_tiles(triton_ops, device, multiprocessors):
    """Each takes several, and the keys are split less than the rows alone would allow, or not at all."""
    triton_ops.card = triton_ops.card._replace(multiprocessors=multiprocessors)
    spans = [(300, 302), (0, 1), (140, 149), (5, 6)]
    Comparison(triton_ops, device, torch.float32).attention(shape(4, 2, 16), spans, 16)


def test_experts_with_more_picks_than_one_scan(triton_ops, device):
    Comparison(triton_ops, device, torch.float32).experts(400, 16, 16, 4, 3, "silu")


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


@pytest.mark.parametrize("op", ["norm", "act_mul", "experts", "rotation"])
def test_the_start_up_check_catches_a_wrong_kernel(op):
    def slightly_off(self, x, *rest):
        return getattr(TorchOps, op)(self, x * 1.01 + 0.01, *rest)

    broken = type("Broken", (TorchOps,), {op: slightly_off})()
    with pytest.raises(KernelError, match="disagrees with its PyTorch twin"):
        Comparison(broken, torch.device("cpu"), torch.float32).model(
            [Heads(shape(2, 1, 16))], [Mixture(4, 2, 16, "silu")], 32, 100, 8
        )
