from unittest import mock

import numpy as np
import pytest
import torch

from diffulex.kernels import select_ops
from diffulex.kernels.cpu import COps, library
from diffulex.kernels.selfcheck import Comparison

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def device(request):
    """Where the ops run. For Triton that is the GPU if there is one, and otherwise the interpreter."""
    return (
        torch.device("cpu") if "ops" in request.fixturenames and request.getfixturevalue("ops").name == "c" else DEVICE
    )


@pytest.fixture
def triton_ops(monkeypatch):
    pytest.importorskip("triton")
    if DEVICE.type == "cpu":
        _mend_bfloat16(monkeypatch)
    return select_ops(DEVICE, "triton")


def c_with(lanes):
    if lacking := library.why_not():
        pytest.skip(f"The C kernels need {lacking}.")
    if lanes == 8 or library.can_run("AVX512_CORE"):
        return COps(library.Library("AVX2" if lanes == 8 else "AVX512_CORE"))
    # Optimising wide vectors that are made of narrow ones takes GCC half a minute.
    with mock.patch.object(library, "_COMMAND", (*library._COMMAND, "-O1")):
        return COps(library.Library("AVX2", lanes))


@pytest.fixture(params=[8, 16], ids="{} lanes".format)
def c_ops(request):
    return c_with(request.param)


@pytest.fixture(params=["torch", "triton", "c"])
def ops(request):
    if request.param == "c":
        return c_with(8)
    return request.getfixturevalue("triton_ops") if request.param == "triton" else select_ops(DEVICE, "torch")


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def compare(request, triton_ops):
    return Comparison(triton_ops, DEVICE, request.param)


def _mend_bfloat16(monkeypatch):
    """NumPy has no bfloat16. The interpreter computes with its bit patterns as integers, and converts by cutting."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def widen(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrow(handle, dtype):
        if dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle(torch.tensor(handle.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    dot, binary, cast = InterpreterBuilder.create_dot, InterpreterBuilder.binary_op, InterpreterBuilder.cast_impl
    mended = {
        "create_dot": lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest),
        "binary_op": lambda self, a, b, op: narrow(binary(self, widen(a), widen(b), op), a.dtype),
        "cast_impl": lambda self, x, to: narrow(x, to) if to.scalar == tl.bfloat16 else cast(self, widen(x), to),
    }
    for name, method in mended.items():
        monkeypatch.setattr(InterpreterBuilder, name, method)
