"""The kernels that PyTorch ships, as candidates. Each reads a plain matrix in place, so no weight is held twice.

The three integer products are private. One that a later PyTorch changes fails its trial, and is passed over.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from diffulex.kernels.formats import nibbles
from diffulex.kernels.linear import Activation, Experts
from diffulex.kernels.matrix import Matrix, Product

Rounding = Callable[[Matrix, Tensor], tuple[Tensor, Tensor | None]]
"""Gives rows of activations in the matrix's 8 bits, and the float32 scale of each."""


def products(matrix: Matrix, rows: int, dtype: torch.dtype, rounded: Rounding, has_fp8: bool) -> dict[str, Product]:
    """Those that apply to a quantised matrix. The two that take float rows are made for few."""
    format = matrix.format
    if matrix.inputs % 128 or matrix.outputs % 16:
        return {}
    by_row = format.group is None and not format.zero_points
    if format.kind == "int8" and by_row and format.eight_bit_inputs:
        return {"_int_mm": functools.partial(_int_mm, rounded)}
    if format.kind == "fp8" and by_row and format.eight_bit_inputs and has_fp8 and dtype == torch.bfloat16:
        return {"scaled_mm": functools.partial(_scaled_mm, rounded)}
    if format.kind == "int8" and by_row and rows <= 32:
        return {"_weight_int8pack_mm": _int8pack_mm}
    if format.kind == "int4" and format.group in (32, 64, 128, 256) and dtype == torch.bfloat16 and rows <= 128:
        return {"_weight_int4pack_mm": _int4pack_mm}
    return {}


def _scaled_mm(rounded: Rounding, matrix: Matrix, x: Tensor, bias: Tensor | None) -> Tensor:
    codes, steps = rounded(matrix, x)
    assert steps is not None
    weights, scales = matrix.planes["values"].view(torch.float8_e4m3fn), matrix.planes["scales"].view(1, -1)
    by_row = F.ScalingType.RowWise
    out = F.scaled_mm(
        codes.view(weights.dtype), weights.T, steps.view(-1, 1), by_row, scales, by_row, output_dtype=x.dtype
    )
    return _biased(out, bias)


def _int_mm(rounded: Rounding, matrix: Matrix, x: Tensor, bias: Tensor | None) -> Tensor:
    codes, steps = rounded(matrix, x)
    assert steps is not None
    codes = codes if len(x) > 16 else F.pad(codes, (0, 0, 0, 32 - len(x)))  # cuBLAS takes no fewer than 17
    sums = torch._int_mm(codes, matrix.planes["values"].T)[: len(x)]
    scaled = sums * matrix.planes["scales"].view(1, -1)
    return _biased(torch.mul(scaled, steps.view(-1, 1), out=x.new_empty(sums.shape)), bias)


def _int8pack_mm(matrix: Matrix, x: Tensor, bias: Tensor | None) -> Tensor:
    scales = matrix.planes["scales"].flatten().to(x.dtype)
    return _biased(torch._weight_int8pack_mm(x.contiguous(), matrix.planes["values"], scales), bias)


def _int4pack_mm(matrix: Matrix, x: Tensor, bias: Tensor | None) -> Tensor:
    """It has a layout of its own, into which every call converts."""
    values, scales, group = matrix.planes["values"], matrix.planes["scales"].float(), matrix.format.group
    assert group is not None
    offsets = scales * (8 - matrix.planes["zeros"] if matrix.format.zero_points else 0)
    affine = torch.stack([scales.T, offsets.T], -1).to(x.dtype)
    if x.is_cpu:
        packed = torch._convert_weight_to_int4pack_for_cpu(nibbles(values).int(), 8)
        return _biased(torch._weight_int4pack_mm_for_cpu(x.contiguous(), packed, group, affine), bias)
    packed = torch._convert_weight_to_int4pack(values << 4 | values >> 4, 8)  # Its even inputs are the high nibbles.
    return _biased(torch._weight_int4pack_mm(x.contiguous(), packed, group, affine), bias)


def _biased(out: Tensor, bias: Tensor | None) -> Tensor:
    return out if bias is None else out.add_(bias)


def can_group(experts: Experts, dtype: torch.dtype) -> bool:
    matrices = experts.gate_up, experts.down
    return all(each.format.is_float and each.is_plain(dtype) and each.inputs % 8 == 0 for each in matrices)


def grouped_mm(
    act_mul: Callable[[Tensor, Activation], Tensor],
    x: Tensor,
    experts: Experts,
    chosen: Tensor,
    weights: Tensor,
    shared: tuple[Matrix, Matrix] | None,
) -> Tensor:
    by_expert, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(by_expert, torch.arange(experts.count, device=x.device), right=True, out_int32=True)
    inner = F.grouped_mm(x[order // chosen.shape[1]], experts.gate_up.planes["values"].mT, offs=ends)
    outputs = F.grouped_mm(act_mul(inner, experts.activation), experts.down.planes["values"].mT, offs=ends)
    by_pick = torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, chosen.shape)
    out = (by_pick * weights[..., None]).sum(1)
    if shared is not None:
        out += shared[1].product(act_mul(shared[0].product(x), experts.activation))
    return out.to(x.dtype)
