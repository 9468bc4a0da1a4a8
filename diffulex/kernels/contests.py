"""What a device chooses for a model: a kernel for each product, for the experts and for attention.

Candidates run on the model's own weights, and their twins on the same device.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from diffulex.kernels.choosing import ROWS, Chosen, Contest, Trial
from diffulex.kernels.formats import Format
from diffulex.kernels.linear import Experts, Linear, Mixer, multiplied
from diffulex.kernels.matrix import Matrix, Product
from diffulex.kernels.ops import UNRECORDED_ROWS, Attender, Ops
from diffulex.kernels.pool import AttentionShape, KVDType, Pool
from diffulex.kernels.selfcheck import TOLERANCE, random_batch
from diffulex.kernels.torch import TorchOps, plain_product

T = TypeVar("T")
_MOST_OUTPUTS = 2**27
"""The head makes no more logits at once."""
_BLOCK, _CONTEXT = 32, 512
"""Attention is timed on requests of so many rows and keys."""


class Routed(NamedTuple):
    """A layer's experts, as `Ops.experts` gets them."""

    experts: Experts
    picks: int
    shared: tuple[Matrix, Matrix] | None


class Contests:
    def __init__(self, ops: Ops, device: torch.device, dtype: torch.dtype) -> None:
        self._ops, self._device, self._dtype = ops, device, dtype
        self._generator = torch.Generator(device).manual_seed(0)

    def products(self, model: nn.Module) -> Iterator[Contest[Product]]:
        linears = (module for module in model.modules() if isinstance(module, Linear))
        is_biased = {matrix: linear.bias is not None for linear in linears for matrix in multiplied(linear)}
        for op, alike in _grouped(is_biased, lambda each: _describe(each) + " with a bias" * is_biased[each]).items():
            ranges = [rows for rows in ROWS if rows * alike[0].outputs <= _MOST_OUTPUTS]
            offers = {rows: self._ops.products(alike[0], rows, self._dtype) for rows in ranges}
            if any(len(candidates) > 1 for candidates in offers.values()):
                chosen, trial = Chosen[Product](), functools.partial(self._product, alike, is_biased[alike[0]])
                for matrix in alike:
                    matrix.chosen = chosen
                yield from (Contest(f"product of {op}", rows, offers[rows], trial, chosen) for rows in offers)

    def experts(self, layers: Iterable[Routed]) -> Iterator[Contest[Mixer]]:
        def describe(layer: Routed) -> str:
            experts, shared = layer.experts, " and a shared one" * bool(layer.shared)
            sizes = f"{_describe(experts.gate_up)} and {_describe(experts.down)}"
            return f"{layer.picks} of {experts.count} {experts.activation} experts{shared}, of {sizes}"

        for op, alike in _grouped(layers, describe).items():
            offers = {rows: self._ops.mixers(alike[0].experts, rows * alike[0].picks, self._dtype) for rows in ROWS}
            if any(len(candidates) > 1 for candidates in offers.values()):
                chosen, trial = Chosen[Mixer](), functools.partial(self._mixture, alike)
                for layer in alike:
                    layer.experts.chosen = chosen
                yield from (Contest(op, rows, offers[rows], trial, chosen) for rows in offers)

    def attention(
        self, shapes: Iterable[AttentionShape], page_size: int, kv_dtype: KVDType
    ) -> Iterator[Contest[Attender]]:
        shapes = list(dict.fromkeys(shapes))
        pool = functools.partial(
            Pool, shapes, page_size=page_size, dtype=self._dtype, device=self._device, kv_dtype=kv_dtype
        )
        offers = {rows: self._ops.attenders(pool(0), rows) for rows in (*ROWS, 2 * UNRECORDED_ROWS)}
        if any(len(candidates) > 1 for candidates in offers.values()):
            heads = " and ".join(f"{s.heads}/{s.kv_heads} heads of {s.head_dim} within {s.window}" for s in shapes)
            op = f"attention with {heads.replace(' within None', '')}, in {kv_dtype} pages of {page_size}"
            self._ops.chosen_attention = chosen = Chosen[Attender]()
            trial = functools.partial(self._attention, pool, page_size)
            yield from (Contest(op, rows, offers[rows], trial, chosen) for rows in offers)

    def _product(self, matrices: Sequence[Matrix], is_biased: bool, rows: int) -> Trial[Product]:
        first = matrices[0]
        x, bias = self._random(rows, first.inputs), self._random(first.outputs) if is_biased else None
        tolerance = max(TOLERANCE[self._dtype], 1e-2 * first.format.eight_bit_inputs)

        def prepare(product: Product) -> list[Callable[[], Tensor]]:
            return [functools.partial(product, matrix, x, bias) for matrix in _turns(matrices, rows)]

        return Trial(prepare, plain_product(first, x, bias), tolerance)

    def _mixture(self, layers: Sequence[Routed], rows: int) -> Trial[Mixer]:
        experts, picks, shared = layers[0]
        x = self._random(rows, experts.gate_up.inputs)
        weights, chosen = self._random(rows, experts.count).float().softmax(1).topk(picks)
        # Inner values that differ in their last bit may round to neighbouring codes.
        tolerance = 0.1 if experts.down.format.eight_bit_inputs else TOLERANCE[self._dtype]

        def prepare(mix: Mixer) -> list[Callable[[], Tensor]]:
            return [functools.partial(mix, x, it.experts, chosen, weights, it.shared) for it in _turns(layers, rows)]

        return Trial(prepare, TorchOps().experts(x, experts, chosen, weights, shared), tolerance)

    def _attention(self, new_pool: Callable[[int], Pool], page_size: int, rows: int) -> Trial[Attender]:
        """Blocks after a context, as a graph has them, or where no graph holds the rows, texts that see all of them."""
        length = _CONTEXT if rows > UNRECORDED_ROWS else _BLOCK
        spans = [(_CONTEXT - min(length, rows - first), _CONTEXT) for first in range(0, rows, length)]
        batch, pages = random_batch(spans, page_size, torch.Generator().manual_seed(0))
        if rows > UNRECORDED_ROWS:
            batch.see.fill_(_CONTEXT)
        else:
            batch.blind, batch.mixed = torch.full_like(batch.see, -1), batch.see.new_zeros(1, page_size)
        batch, pool, queries = batch.to(self._device), new_pool(pages), list[Tensor]()
        for layer, shape in enumerate(pool.shapes):
            pool.write(layer, slice(None), self._random(*pool.layers[layer].shape))
            queries.append(self._random(rows, shape.heads, shape.head_dim) / (shape.scale * shape.head_dim**0.5))

        def prepare(attend: Attender) -> list[Callable[[], Tensor]]:
            attention = attend(batch, pool)
            return _turns([lambda: torch.cat([attention.read(*each) for each in enumerate(queries)], 1)], rows)

        return Trial(prepare, prepare(TorchOps().attention)[0](), TOLERANCE[self._dtype])

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=self._dtype, device=self._device)


def _turns(items: Sequence[T], rows: int) -> list[T]:
    """Enough calls that they outweigh the wait for them."""
    return [items[turn % len(items)] for turn in range(max(1, min(8, 1024 // rows)))]


def _grouped(items: Iterable[T], describe: Callable[[T], str]) -> dict[str, list[T]]:
    groups = defaultdict[str, list[T]](list)
    for item in items:
        groups[describe(item)].append(item)
    return groups


def _describe(matrix: Matrix) -> str:
    usual = vars(Format(matrix.format.kind))
    details = "".join(f" {key}={value}" for key, value in vars(matrix.format).items() if value != usual[key])
    return f"{matrix.outputs} x {matrix.inputs} {matrix.format.kind}{details}"
