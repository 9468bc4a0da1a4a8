"""The C kernels: against their twins, and how they are built and chosen."""

import pytest
import torch
from torch.nn import functional as F

from diffulex import DiffulexWarning, SamplingParams, UsageError
from diffulex.kernels import AttentionShape, cpu, select_ops
from diffulex.kernels.cpu import library
from diffulex.kernels.selfcheck import Comparison
from support import decode_file, load, load_for, run_golden

pytestmark = pytest.mark.skipif(library.why_not() is not None, reason=f"The C kernels need {library.why_not()}.")


@pytest.fixture
def three_threads():
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


@pytest.fixture
def twins(c_ops, three_threads):
    return Comparison(c_ops, torch.device("cpu"), torch.float32)


@pytest.mark.parametrize(
    ("inputs", "outputs", "bias"), [(1, 1, True), (7, 32, False), (130, 75, True), (64, 45, False)]
)
def test_products_of_every_height(twins, inputs, outputs, bias):
    for rows in (*range(15), 192, 193, 400):
        twins.linear(rows, inputs, outputs, bias)


@pytest.mark.parametrize(("rows", "width"), [(0, 64), (1, 3), (19, 77), (9, 2816)])
def test_norms_and_activations(twins, rows, width):
    twins.norms(rows, width)
    twins.act_mul(rows, width)


def test_activations_are_exact_far_from_zero(c_ops):
    gate = torch.cat([torch.linspace(-80, 80, 9999), torch.tensor([-1e30, -200, 200, 1e30, torch.nan])])
    got = c_ops.act_mul(torch.cat([gate, torch.ones_like(gate)])[None], "silu")[0]
    torch.testing.assert_close(got.double(), F.silu(gate.double()), rtol=4e-7, atol=1e-40, equal_nan=True)


@pytest.mark.parametrize(
    "case", [(0, 32, 16, 4, 2, "silu"), (1, 32, 16, 9, 1, "silu"), (70, 72, 21, 5, 3, "gelu_tanh")]
)
def test_experts(twins, case):
    twins.experts(*case)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "extras"),
    [
        (28, 4, 16, None, {"normed": False}),
        (4, 1, 26, None, {"pairs": 6}),
        (2, 2, 8, 150, {}),
        (2, 1, 512, None, {"keys_as_values": True}),
    ],
)
def test_attention(twins, heads, kv_heads, head_dim, window, extras):
    shape = AttentionShape(heads=heads, kv_heads=kv_heads, head_dim=head_dim, scale=0.3, window=window)
    twins.attention(shape, [(0, 1), (3, 200), (400, 404)], 7, **extras)


@pytest.mark.parametrize("model", ["sdar", "fast-dllm-v2"])
def test_neither_the_batch_nor_the_threads_move_a_confidence_by_one_bit(model, three_threads):
    prompts = [[index + 1] * (3 + 37 * index) for index in range(5)]
    params = SamplingParams(0, 12, ignore_eos=True, trace=True)
    together = load(model, kernels="c", page_size=3, max_num_batched_tokens=50).generate(prompts, params)
    torch.set_num_threads(1)
    solo = load(model, kernels="c")
    assert [output.trace for output in together] == [solo.generate([prompt], params)[0].trace for prompt in prompts]


@pytest.fixture
def unbuilt(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cpu, "native_ops", cpu.native_ops.__wrapped__)
    return tmp_path / "diffulex"


@pytest.mark.slow
def test_they_compile_for_avx512_and_only_once(unbuilt, monkeypatch):
    library.Library(*library.TARGETS["AVX512"])
    monkeypatch.delattr(library.subprocess, "run")
    library.Library(*library.TARGETS["AVX512"])
    assert [path.suffix for path in unbuilt.iterdir()] == [".so"]


def test_they_are_the_default_only_where_they_can_run(monkeypatch):
    assert select_ops("cpu").name == "c"
    with pytest.raises(UsageError, match="needs a CPU in float32"):
        load("sdar", kernels="c", dtype="bfloat16")
    monkeypatch.setenv("PATH", "")
    assert select_ops("cpu").name == "torch"
    with pytest.raises(UsageError, match="needs gcc"):
        select_ops("cpu", "c")


@pytest.mark.parametrize("cause", ["no-such-flag", "XDG_CACHE_HOME"])
def test_a_build_that_fails_is_reported(unbuilt, monkeypatch, cause):
    if cause == "XDG_CACHE_HOME":
        unbuilt.write_text("a file in the folder's place")
    else:
        monkeypatch.setattr(library, "_COMMAND", ("gcc", "-fno-such-flag"))
    with pytest.warns(DiffulexWarning, match=cause):
        assert select_ops("cpu").name == "torch"
    with pytest.raises(UsageError, match=cause):
        select_ops("cpu", "c")


def test_a_tensor_that_a_kernel_would_misread_is_refused(c_ops):
    with pytest.raises(TypeError, match="float16"):
        c_ops.norm(torch.ones(2, 8, dtype=torch.float16), None, 1e-6)
    with pytest.raises(ValueError, match="9 features"):
        c_ops.product(torch.ones(2, 9), c_ops.panels(torch.ones(4, 8)), outputs=4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_a_changed_default_dtype_changes_no_token(monkeypatch, dtype):
    monkeypatch.setattr(cpu, "native_ops", cpu.native_ops.__wrapped__)
    file = decode_file("dmax.llada2")
    torch.set_default_dtype(dtype)
    try:
        run_golden(load_for(file, kernels="c"), file["cases"])
    finally:
        torch.set_default_dtype(torch.float32)
