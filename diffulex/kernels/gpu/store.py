"""Head norms, RoPE and the K/V write, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from diffulex.kernels.gpu.pointwise import inverse_rms
from diffulex.kernels.gpu.tiles import ELEMENTS
from diffulex.kernels.ops import HeadNorms, Rotation
from diffulex.kernels.pool import AttentionShape


@triton.jit(do_not_specialize=["count", "pool_slots"])
def _rotate_and_store(
    qkv_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    count: tl.tensor,
    pool_slots: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    INPUT_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    NORM_VALUES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program takes ROWS rows of one query, key or value head."""
    dtype = qkv_ptr.dtype.element_ty
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    dims = tl.arange(0, COLUMNS)[None, :]
    live = (rows < count) & (dims < DIM)
    head = tl.program_id(1)
    # Values that the input lacks are its keys.
    source = qkv_ptr + (rows * INPUT_HEADS + tl.where(head < INPUT_HEADS, head, head - KV_HEADS)) * DIM
    x = tl.load(source + dims, live, 0.0).to(tl.float32)

    if head < HEADS + KV_HEADS:
        turns = live & (dims < 2 * PAIRS)
        partners = tl.where(dims < PAIRS, dims + PAIRS, dims - PAIRS)
        partner = tl.load(source + partners, turns, 0.0).to(tl.float32)
        if q_weight_ptr is not None:
            scale = inverse_rms(x, eps, DIM)
            x = _weigh(x * scale, q_weight_ptr, k_weight_ptr, dims, dims < DIM, head < HEADS)
            partner = _weigh(partner * scale, q_weight_ptr, k_weight_ptr, partners, dims < 2 * PAIRS, head < HEADS)
        angles = rows * (2 * PAIRS) + dims
        x = x * tl.load(cos_ptr + angles, turns, 1.0) + partner * tl.load(sin_ptr + angles, turns, 0.0)
    elif NORM_VALUES:
        x = x * inverse_rms(x, eps, DIM)

    if head < HEADS:
        tl.store(queries_ptr + (rows * HEADS + head) * DIM + dims, x.to(dtype), live)
    else:
        places = (head - HEADS).to(tl.int64) * pool_slots + tl.load(slots_ptr + rows, rows < count, 0)
        if scales_ptr is not None:
            x = x.to(dtype).to(tl.float32)
            step = tl.div_rn(tl.max(tl.abs(x), 1)[:, None], 127.0)
            tl.store(scales_ptr + places, step, rows < count)
            # Adding 1.5 * 2^23 rounds half to even.
            x = (tl.div_rn(x, tl.where(step == 0, 1.0, step)) + 12582912.0) - 12582912.0
        tl.store(pool_ptr + places * DIM + dims, x.to(pool_ptr.dtype.element_ty), live)


@triton.jit
def _weigh(
    x: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    dims: tl.tensor,
    live: tl.tensor,
    is_query: tl.tensor,
) -> tl.tensor:
    weight = tl.where(is_query, tl.load(q_weight_ptr + dims, live, 0.0), tl.load(k_weight_ptr + dims, live, 0.0))
    return (x.to(weight.dtype).to(tl.float32) * weight.to(tl.float32)).to(weight.dtype).to(tl.float32)


def rotate_and_store(
    qkv: Tensor,
    shape: AttentionShape,
    rotation: Rotation,
    norms: HeadNorms | None,
    slots: Tensor,
    pool: Tensor,
    scales: Tensor | None,
) -> Tensor:
    count = qkv.shape[0]
    queries = qkv.new_empty(count, shape.heads, shape.head_dim)
    columns = triton.next_power_of_2(shape.head_dim)
    rows = max(1, ELEMENTS // columns)
    _rotate_and_store[(triton.cdiv(count, rows), shape.heads + 2 * shape.kv_heads)](
        qkv.contiguous(),
        rotation.cos,
        rotation.sin,
        norms.q_weight if norms else None,
        norms.k_weight if norms else None,
        slots,
        queries,
        pool,
        scales,
        count,
        pool.shape[2],
        norms.eps if norms else 0.0,
        HEADS=shape.heads,
        KV_HEADS=shape.kv_heads,
        INPUT_HEADS=qkv.shape[1] // shape.head_dim,
        DIM=shape.head_dim,
        PAIRS=rotation.cos.shape[-1] // 2,
        NORM_VALUES=norms is not None and norms.values,
        ROWS=rows,
        COLUMNS=columns,
        enable_fp_fusion=True,
    )
    return queries
