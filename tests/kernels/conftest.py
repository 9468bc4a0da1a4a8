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
        _mend_bfloat16_products(monkeypatch)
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


def _mend_bfloat16_products(monkeypatch):
    """NumPy has no bfloat16, and the interpreter's dot multiplies the bit patterns as integers."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def widen(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    dot = InterpreterBuilder.create_dot
    monkeypatch.setattr(
        InterpreterBuilder, "create_dot", lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest)
    )
