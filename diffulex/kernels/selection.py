"""Chooses among the three sets of kernels."""

import importlib.util
from typing import Literal

import torch

from diffulex.contract.errors import UsageError, warn
from diffulex.kernels.ops import Ops
from diffulex.kernels.torch import TorchOps


def select_ops(
    device: torch.device | str,
    kernels: Literal["torch", "triton", "c"] | None = None,
    dtype: torch.dtype = torch.float32,
) -> Ops:
    """Triton on CUDA, C on a CPU that can run it, and PyTorch elsewhere, unless `kernels` says otherwise."""
    on_cuda = torch.device(device).type == "cuda"
    if kernels == "triton" or (kernels is None and on_cuda):
        return _triton_ops(torch.device(device), dtype)
    if kernels == "torch":
        return TorchOps()

    from diffulex.kernels.cpu import library, native_ops

    suited = torch.device(device).type == "cpu" and dtype in library.DTYPES
    lacking = library.why_not() if suited else "a CPU in float32 or bfloat16"
    if kernels == "c":
        if lacking:
            raise UsageError(f"kernels='c' needs {lacking}.")
        return native_ops(dtype)
    try:
        return TorchOps() if lacking else native_ops(dtype)
    except UsageError as error:
        warn(f"Using the slower kernels='torch'. {error}")
        return TorchOps()


def _triton_ops(device: torch.device, dtype: torch.dtype) -> Ops:
    if importlib.util.find_spec("triton") is None:
        raise UsageError("Triton is not installed. Install it, or set kernels='torch', which is slower on a GPU.")

    import triton

    from diffulex.kernels.gpu import TritonOps, toolchain
    from diffulex.kernels.gpu.card import Card

    ops = TritonOps(card := Card.of(device))
    if device.type != "cuda":
        if not triton.knobs.runtime.interpret:
            raise UsageError(
                "kernels='triton' needs a CUDA device, or TRITON_INTERPRET=1 for Triton's slow interpreter."
            )
        return ops
    if dtype == torch.bfloat16 and card.capability < 80:
        raise UsageError(
            f"{device} has compute capability {card.capability / 10}, and bfloat16 needs 8.0. Set dtype='float16', "
            "or dtype='float32' if the model overflows that.",
            field="dtype",
        )
    try:
        with torch.cuda.device(device):  # a first launch, before the weights take minutes to load
            ops.norm(torch.ones(1, 16, dtype=dtype, device=device), None, 1e-6)
    except Exception as error:
        if (missing := toolchain.what_is_missing()) is None:
            raise
        raise UsageError(f"Triton needs {missing}. kernels='torch' runs without it, but is slower.") from error
    return ops
