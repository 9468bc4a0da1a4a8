"""Paged attention in PyTorch."""

import functools

import torch
from torch import Tensor
from torch.nn import functional as F

from diffulex.kernels.batch import Batch
from diffulex.kernels.ops import Attention, HeadNorms, Rotation
from diffulex.kernels.pool import AttentionShape, Pool
from diffulex.kernels.torch.plan import AttentionPlan, DenseCall, as_slice, plan_attention


@functools.cache
def _constant(value: float, device: torch.device) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device=device)


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    """1 / sqrt(mean(x^2) + eps) over the last axis, in float32."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return torch.addcmul(_constant(eps, x.device), length, length, value=1 / x.shape[-1]).rsqrt_()


class _Heads:
    """A buffer for one layer's heads, and its views. A view costs as much as a small op, so all layers share these."""

    def __init__(self, qkv: Tensor, shape: AttentionShape, rotation: Rotation) -> None:
        self.rotation = rotation
        first_value, pairs = shape.heads + shape.kv_heads, rotation.cos.shape[-1] // 2
        self.all = qkv.new_empty(len(qkv), first_value + shape.kv_heads, shape.head_dim)
        self.input = self.all.flatten(1)[:, : qkv.shape[1]]
        self.lacks_values = qkv.shape[1] == first_value * shape.head_dim
        self.q, self.k, self.v = self.all.split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
        self.qk = self.all[:, :first_value]
        self.kv = self.all[:, shape.heads :].unflatten(1, (2, -1)).permute(1, 2, 0, 3)
        self.turned = self.qk[..., : 2 * pairs]
        self.crossed = torch.empty_like(self.turned, dtype=torch.float32)
        # Each half of `crossed` is the other half of `turned`, times its sine.
        halves = self.turned.chunk(2, -1)[::-1], rotation.sin.chunk(2, -1), self.crossed.chunk(2, -1)
        self.halves = list(zip(*halves, strict=True))


class TorchAttention(Attention):
    def __init__(self, batch: Batch, pool: Pool) -> None:
        self._batch = batch
        self._pool = pool
        self._run_of_slots = as_slice(batch.slots.numpy(force=True))
        self._heads: dict[AttentionShape, _Heads] = {}
        self._plans: dict[tuple[AttentionShape, bool], AttentionPlan] = {}

    def write(self, layer: int, qkv: Tensor, rotation: Rotation, norms: HeadNorms | None = None) -> Tensor:
        shape = self._pool.shapes[layer]
        heads = self._heads.get(shape)
        if heads is None or heads.rotation is not rotation or heads.input.shape != qkv.shape:
            heads = self._heads[shape] = _Heads(qkv, shape, rotation)
        heads.input.copy_(qkv)
        if heads.lacks_values:
            heads.v.copy_(heads.k)
        if norms is not None:
            normed = heads.all if norms.values else heads.qk
            normed.mul_(inverse_rms(normed, norms.eps))
            heads.q.mul_(norms.q_weight)
            heads.k.mul_(norms.k_weight)
        for partners, sin, crossed in heads.halves:
            torch.mul(partners, sin, out=crossed)
        torch.addcmul(heads.crossed, heads.turned, rotation.cos, out=heads.turned)
        self._pool.write(layer, self._run_of_slots or self._batch.slots, heads.kv)
        return heads.q

    def read(self, layer: int, queries: Tensor, *, wanted_only: bool = False) -> Tensor:
        shape = self._pool.shapes[layer]
        plan = self._plans.get((shape, wanted_only))
        if plan is None:
            plan = self._plans[shape, wanted_only] = plan_attention(self._batch, self._pool, shape, wanted_only)
        if not plan.calls:
            return queries.new_empty(0, shape.heads * shape.head_dim)
        parts = [_attend(call, queries, self._pool, layer) for call in plan.calls]
        out = parts[0] if len(parts) == 1 else torch.cat(parts)
        return out if plan.order is None else out.index_select(0, plan.order)


def _taken(call: DenseCall, stored: Tensor) -> Tensor:
    """The call's [2, pieces, kv_heads, keys, width] of [2, kv_heads, slots, width]."""
    if isinstance(call.keys, slice):
        return stored[:, None, :, call.keys]
    _, heads, _, width = stored.shape
    return stored.view(-1, width).index_select(0, call.keys).view(2, call.pieces, heads, -1, width)


def _attend(call: DenseCall, queries: Tensor, pool: Pool, layer: int) -> Tensor:
    shape, vectors = pool.shapes[layer], _taken(call, pool.layers[layer])
    if pool.scales:
        vectors = (vectors * _taken(call, pool.scales[layer][..., None])).to(pool.dtype)
    keys, values = vectors.unbind()
    chosen = queries[call.rows] if isinstance(call.rows, slice) else queries.index_select(0, call.rows)
    chosen = chosen.view(call.pieces, -1, shape.heads, shape.head_dim).transpose(1, 2)
    out = F.scaled_dot_product_attention(chosen, keys, values, call.mask, scale=shape.scale, enable_gqa=True)
    return out.transpose(1, 2).reshape(-1, shape.heads * shape.head_dim)
