"""One forward's calls into `store`, `attend` and `layers`, and the records of kernels.h that they take."""

from collections.abc import Sequence

import torch
from torch import Tensor

from diffulex.kernels.batch import Batch
from diffulex.kernels.cpu.library import SIGMOID_OF, Library, check_memory, doubles, longs, pointers, type_of
from diffulex.kernels.cpu.panels import Panels
from diffulex.kernels.ops import Attention, DenseLayer, HeadNorms, Rotation
from diffulex.kernels.pool import Pool


class CAttention(Attention):
    def __init__(self, batch: Batch, pool: Pool, library: Library) -> None:
        self._batch = batch
        self._pool = pool
        self._library = library
        indices = batch.slots, batch.see, batch.anchors, batch.blind, batch.starts
        sizes = batch.see.shape[0], batch.wanted.shape[0], batch.page_table.shape[1], batch.page_size
        self._record = pointers(*indices, batch.page_table, batch.mixed, batch.wanted) + longs(*sizes)

    def write(self, layer: int, qkv: Tensor, rotation: Rotation, norms: HeadNorms | None = None) -> Tensor:
        shape, (rows, given) = self._pool.shapes[layer], qkv.shape
        queries = qkv.new_empty(rows, shape.heads, shape.head_dim)
        kind = self._type_of(qkv, *((norms.q_weight, norms.k_weight) if norms else ()))
        records = self._record, self._cache(layer), _norms(norms) + _angles(rotation)
        self._library.call("store", queries, qkv.contiguous(), kind, given // shape.head_dim, *records)
        return queries

    def read(self, layer: int, queries: Tensor, *, wanted_only: bool = False) -> Tensor:
        shape, rows = self._pool.shapes[layer], self._batch.wanted if wanted_only else self._batch.see
        out = queries.new_empty(rows.shape[0], shape.heads * shape.head_dim)
        records = self._record, self._cache(layer)
        self._library.call("attend", out, queries.contiguous(), self._type_of(out), wanted_only, *records)
        return out

    def layers(self, x: Tensor, fused: Sequence[bytes], rotations: Sequence[Rotation]) -> tuple[Tensor, Tensor]:
        angles = {id(rotation): rotation for rotation in rotations}
        packed = {key: _angles(rotation) for key, rotation in angles.items()}
        records = [layer + packed[id(rotations[index])] + self._cache(index) for index, layer in enumerate(fused)]
        to_the_end = len(fused) == len(self._pool.layers)
        rows = (self._batch.wanted if to_the_end else x).shape[0]
        out, residual = x.new_empty(rows, x.shape[1]), x.new_empty(rows, x.shape[1])
        arguments = self._type_of(x), self._record, b"".join(records), len(records), to_the_end
        check_memory(self._library.call("layers", out, residual, x.contiguous(), *arguments))
        return out, residual

    def _type_of(self, x: Tensor, *others: Tensor) -> int:
        return type_of(x, *others, None if self._pool.scales else self._pool.layers[0])

    def _cache(self, layer: int) -> bytes:
        pool, shape = self._pool, self._pool.shapes[layer]
        stored = pointers(pool.layers[layer], pool.scales[layer] if pool.scales else None)
        sizes = (pool.num_pages + 1) * pool.page_size, shape.heads, shape.kv_heads, shape.head_dim, shape.window or 0
        return stored + longs(*sizes) + doubles(shape.scale)


def layer_record(layer: DenseLayer, dtype: torch.dtype) -> bytes | None:
    """The part of a `Layer` of layers.c that no forward changes, if the layer suits it."""
    vectors = [*layer.gains, *(linear.bias for linear in layer.linears)]
    vectors += [layer.norms.q_weight, layer.norms.k_weight] if layer.norms else []
    if any(vector is not None and vector.dtype != dtype for vector in vectors):
        return None
    record = b""
    for linear in layer.linears:
        if not isinstance(layout := linear.weight.layout, Panels):
            return None
        record += layout.record(linear.weight, linear.bias)
    return record + pointers(*layer.gains) + doubles(*layer.eps, *SIGMOID_OF[layer.activation]) + _norms(layer.norms)


def _norms(norms: HeadNorms | None) -> bytes:
    if norms is None:
        return pointers(None, None) + longs(False) + doubles(0)
    return pointers(norms.q_weight, norms.k_weight) + longs(norms.values) + doubles(norms.eps)


def _angles(rotation: Rotation) -> bytes:
    return pointers(rotation.cos, rotation.sin) + longs(rotation.cos.shape[-1] // 2)
