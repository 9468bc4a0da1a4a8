"""The C kernels: against their twins, and how they are built and chosen."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from diffulex import DiffulexWarning, SamplingParams, UsageError
from diffulex.kernels import AttentionShape, Format, Linear, cpu, select_ops
from diffulex.kernels.cpu import library
from diffulex.kernels.selfcheck import Comparison
from support import decode_file, load, load_for, odd_shapes, run_golden
from support.models import matrix_of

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


@pytest.mark.slow
@pytest.mark.parametrize("target", library.TARGETS)
def test_every_format_on_every_set_of_instructions(target, three_threads):
    if library.can_run(target):
        odd_shapes.check(cpu.COps(library.Library(target)))
    else:
        sources, (lanes, flags) = Path(library.__file__).parent.glob("*.c"), library.TARGETS[target]
        subprocess.run([*library._COMMAND, *flags, f"-DLANES={lanes}", "-fsyntax-only", *sources], check=True)


@pytest.mark.slow
def test_no_kernel_strays_under_address_sanitizer():
    def runtime(name):
        return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()

    if not Path(runtime("libasan.so")).is_file():
        pytest.skip("GCC has no AddressSanitizer here.")
    preload = {"LD_PRELOAD": f"{runtime('libasan.so')} libstdc++.so.6", "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-P", odd_shapes.__file__, library.targets()[0]]
    run = subprocess.run(command, env=os.environ | preload, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]


@pytest.mark.parametrize("format", [each for each in odd_shapes.FORMATS if not each.rounds_inputs], ids=str)
def test_in_float32_a_checkpoints_format_gives_the_bits_of_its_recovered_weights(format):
    x, quantised = torch.randn(7, 160), matrix_of(torch.randn(45, 160) * torch.logspace(-5, 0, 160), format)
    layers = torch.nn.ModuleList([Linear(quantised), Linear(matrix_of(quantised.read().clone()))])
    select_ops("cpu", "c").pack(layers)
    assert torch.equal(layers[0](x), layers[1](x))


def test_an_outlier_costs_only_its_group_its_precision():
    x, layer = torch.randn(4, 256), Linear(matrix_of(torch.eye(256), Format("int8", rounds_inputs=True)))
    x[0, 5], x[1], x[2, 7] = 1000, 0, torch.nan
    select_ops("cpu", "c").pack(layer)
    got = layer(x)
    torch.testing.assert_close(got[[0, 1, 3], 32:], x[[0, 1, 3], 32:], atol=0.025, rtol=0)
    assert got[0, 5] == pytest.approx(1000, abs=4)
    assert got[2].isnan().all()


def rounded_by_group(x):
    groups = F.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    peaks = torch.cat([groups, groups[..., ::2] + groups[..., 1::2]], -1).abs().amax(-1, keepdim=True)
    scales = peaks.clamp(min=1e-30) / 127
    return ((groups * (1 / scales)).round() * scales).flatten(1)[:, : x.shape[1]]


@pytest.mark.parametrize(
    ("vnni", "lanes"), [(False, 8), *(pytest.param(True, lanes, marks=pytest.mark.slow) for lanes in (8, 16))]
)
def test_products_of_bytes_are_exact(monkeypatch, vnni, lanes):
    """VNNI's one instruction is spelt out in vnni.h, so any CPU runs the rest of its path."""
    if vnni:
        flags = "-include", str(Path(__file__).with_name("vnni.h")), "-O0"
        monkeypatch.setattr(library, "_COMMAND", (*library._COMMAND, *flags))
    ops, generator = cpu.COps(library.Library("AVX2", lanes)), torch.Generator().manual_seed(0)
    for rows, inputs in ((1, 1), (2, 33), *((rows, 70) for rows in range(3, 13)), (197, 1100)):
        weight, x = torch.randn(37, inputs, generator=generator), torch.randn(rows, inputs, generator=generator)
        weight[0], weight[1], x[0], x[1:2] = 1, -1, 63.5, -63.5  # the largest sums that AVX2 must hold in 16 bits
        ops.pack(layer := Linear(matrix_of(weight, Format("int8", rounds_inputs=True))))
        expected = rounded_by_group(x).double() @ layer.weight.read().double().T
        torch.testing.assert_close(layer(x).double(), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16", "quantization": "int8", "kv_cache_dtype": "int8"}])
@pytest.mark.parametrize("model", ["sdar", "dream", "llada2"])
def test_fused_layers_give_the_bits_of_hooked_ones(model, options):
    llm, params = load(model, kernels="c", enable_prefix_caching=False, **options), SamplingParams(0, 9, trace=True)
    fused, calls = llm.generate([[1, 2, 3], [4] * 40], params), []
    for layer in reversed(llm.model.layers):
        layer.attention.o_proj.register_forward_hook(lambda module, *_: calls.append(module))
        assert [each.trace for each in llm.generate([[1, 2, 3], [4] * 40], params)] == [each.trace for each in fused]
        assert layer.attention.o_proj in calls


@pytest.mark.parametrize("change", ["parameter", "data", "module", "forward", "bias", "pre_hook"])
def test_fused_layers_follow_any_change_to_their_modules(change):
    def confidences(kernels, warm):
        llm, params = load("sdar", kernels=kernels, enable_prefix_caching=False), SamplingParams(0, 4, trace=True)
        if warm:
            llm.generate([[1, 2, 3]], params)
        norm, mlp = llm.model.layers[0].mlp_norm, llm.model.layers[0].mlp
        changes = {
            "parameter": lambda: setattr(norm, "weight", torch.nn.Parameter(norm.weight.detach() * 2)),
            "data": lambda: setattr(norm.weight, "data", norm.weight.detach() * 2),
            "module": lambda: setattr(llm.model.layers[0], "mlp", torch.nn.Identity()),
            "forward": lambda: setattr(mlp, "forward", torch.neg),
            "bias": lambda: setattr(mlp.down_proj, "bias", torch.nn.Parameter(torch.ones_like(norm.weight))),
            "pre_hook": lambda: mlp.register_forward_pre_hook(lambda _, args: 2 * args[0]),
        }
        changes[change]()
        return [write.confidence for write in llm.generate([[1, 2, 3]], params)[0].trace]

    assert confidences("c", warm=True) == pytest.approx(confidences("torch", warm=False), rel=1e-3)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("sdar", {}),
        ("fast-dllm-v2", {}),
        ("sdar", {"dtype": "bfloat16"}),
        ("sdar-moe", {"quantization": "int8", "kv_cache_dtype": "int8"}),
    ],
)
def test_neither_the_batch_nor_the_threads_move_a_confidence_by_one_bit(model, options, three_threads):
    prompts = [[index + 1] * (3 + 37 * index) for index in range(5)]
    params = SamplingParams(0, 12, ignore_eos=True, trace=True)
    together = load(model, kernels="c", page_size=3, max_num_batched_tokens=50, **options).generate(prompts, params)
    torch.set_num_threads(1)
    solo = load(model, kernels="c", **options)
    assert [output.trace for output in together] == [solo.generate([prompt], params)[0].trace for prompt in prompts]


@pytest.fixture
def unbuilt(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cpu, "native_ops", cpu.native_ops.__wrapped__)
    return tmp_path / "diffulex"


def test_they_are_compiled_only_once(monkeypatch):
    library.Library("AVX2")
    monkeypatch.delattr(library.subprocess, "run")
    assert library.Library("AVX2").width == 16


@pytest.mark.parametrize(
    ("capability", "limit", "best"),
    [("AVX512", "", "AVX512_CORE_AMX"), ("AVX512", "avx512_core", "AVX512_CORE"), ("AVX2", "", "AVX2_VNNI")],
)
def test_the_variables_that_limit_pytorch_limit_them(monkeypatch, capability, limit, best):
    monkeypatch.setattr(library, "can_run", lambda _: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    assert library.targets()[0] == best


def test_an_older_compiler_gets_the_instructions_that_it_knows(monkeypatch):
    monkeypatch.setitem(library.TARGETS, "FUTURE", (16, ("-mavx1024",)))
    assert not library.can_run("FUTURE")
    monkeypatch.setattr(library, "targets", lambda: ["FUTURE", "AVX2"])
    with pytest.warns(DiffulexWarning, match="for FUTURE, so they use AVX2"):
        assert library.best_library().target == "AVX2"


def test_they_are_the_default_only_where_they_can_run(monkeypatch):
    assert select_ops("cpu").name == select_ops("cpu", dtype=torch.bfloat16).name == "c"
    with pytest.raises(UsageError, match="needs a CPU in float32"):
        load("sdar", kernels="c", dtype="float16")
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
    with pytest.raises(TypeError, match="can't mix"):
        c_ops.norm(torch.ones(2, 8), torch.ones(8, dtype=torch.bfloat16), 1e-6)
    c_ops.pack(layer := Linear(matrix_of(torch.ones(4, 8))))
    with pytest.raises(ValueError, match="9 features"):
        layer(torch.ones(2, 9))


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
