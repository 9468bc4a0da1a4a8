"""Add + RMS norm, and activation times gate. Both round where their twins round."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from diffulex.kernels.gpu.tiles import ELEMENTS
from diffulex.kernels.linear import Activation


@triton.jit
def inverse_rms(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    x = gate.to(tl.float32)
    # (1 + tanh(u)) / 2 is sigmoid(2u), which turns tanh-GELU into a SiLU with another argument.
    argument = 1.5957691216057308 * (x + 0.044715 * x * x * x) if GELU else x
    return ((x * tl.sigmoid(argument)).to(gate.dtype).to(tl.float32) * up.to(tl.float32)).to(gate.dtype)


@triton.jit(do_not_specialize=["count"])
def _add_norm(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    total_ptr: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    dtype = x_ptr.dtype.element_ty
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    at, live = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
    x = tl.load(x_ptr + at, live, 0.0).to(tl.float32)
    if residual_ptr is not None:
        total = (x + tl.load(residual_ptr + at, live, 0.0).to(tl.float32)).to(dtype)
        tl.store(total_ptr + at, total, live)
        x = total.to(tl.float32)
    x = x * inverse_rms(x, eps, WIDTH)
    if weight_ptr is not None:
        x = x.to(dtype).to(tl.float32) * tl.load(weight_ptr + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out_ptr + at, x.to(dtype), live)


def add_norm(x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    x, width = x.contiguous(), x.shape[-1]
    residual = None if residual is None else residual.contiguous()
    out, total = torch.empty_like(x), x if residual is None else torch.empty_like(x)
    count, columns = x.numel() // width, triton.next_power_of_2(width)
    rows = max(1, ELEMENTS // columns)
    if count:
        _add_norm[(triton.cdiv(count, rows),)](
            x,
            residual,
            weight,
            out,
            total,
            count,
            eps,
            width,
            rows,
            columns,
            num_warps=8 if columns > 2048 else 4,
            enable_fp_fusion=True,
        )
    return out, total


@triton.jit(do_not_specialize=["count"])
def _act_mul(
    gate_up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (rows < count) & (columns < WIDTH)
    gate = gate_up_ptr + rows * (2 * WIDTH) + columns
    out = gated(tl.load(gate, live, 0.0), tl.load(gate + WIDTH, live, 0.0), GELU)
    tl.store(out_ptr + rows * WIDTH + columns, out, live)


def act_mul(gate_up: Tensor, activation: Activation) -> Tensor:
    count, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(count, width)
    columns = min(triton.next_power_of_2(width), ELEMENTS)
    rows = ELEMENTS // columns
    if count:
        grid = (triton.cdiv(count, rows), triton.cdiv(width, columns))
        _act_mul[grid](
            gate_up.contiguous(), out, count, width, activation == "gelu_tanh", rows, columns, enable_fp_fusion=True
        )
    return out
