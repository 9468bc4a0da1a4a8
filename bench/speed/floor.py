"""The floor: the engine's products with its weights and nothing else, each in the fastest form that we know."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffulex.engine.graphs import cuda_recorder
from diffulex.kernels import Linear, select_ops
from diffulex.kernels.cpu import COps
from diffulex.kernels.torch.onednn import packed, product
from diffulex.models.moe import GroupedRouter, MixtureOfExperts, SoftmaxRouter

from .clock import seconds_of

_RING_BYTES = 2**27
"""A product is timed on a ring of weights this large, so that they come from memory as a model's do."""
_RING_FLOPS = 2**32
"""Fewer weights do where the arithmetic outweighs reading them."""


class Product(NamedTuple):
    rows: int
    inputs: int
    outputs: int


Form = Callable[[Tensor, list[Tensor]], Callable[[], object]]
"""Prepares an input and weights, and gives a function that multiplies the input by each weight."""


@contextlib.contextmanager
def counting_products() -> Iterator[Counter[Product]]:
    """Count the products of every model that runs eagerly meanwhile."""
    products: Counter[Product] = Counter()
    routed: list[Tensor] = []

    def note(module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(module, Linear) and len(output):
            products[Product(len(output), module.weight.inputs, module.weight.outputs)] += 1
        elif isinstance(module, SoftmaxRouter | GroupedRouter):
            routed.append(output[0])
        elif isinstance(module, MixtureOfExperts):
            hidden, width = output.shape[1], module.experts.width
            for rows in routed.pop().unique(return_counts=True)[1].tolist():
                products.update([Product(rows, hidden, 2 * width), Product(rows, width, hidden)])

    with nn.modules.module.register_module_forward_hook(note):
        yield products


def _plain(x: Tensor, weights: list[Tensor]) -> Callable[[], object]:
    return lambda: [F.linear(x, weight).shape for weight in weights]


def _transposed(x: Tensor, weights: list[Tensor]) -> Callable[[], object]:
    columns = x.T.contiguous()
    return lambda: [(weight @ columns).shape for weight in weights]


def _packed(x: Tensor, weights: list[Tensor]) -> Callable[[], object]:
    weights = [packed(weight) for weight in weights]
    return lambda: [product(x, weight).shape for weight in weights]


def _panels(ops: COps, x: Tensor, weights: list[Tensor]) -> Callable[[], object]:
    outputs, weights = len(weights[0]), [ops.panels(weight) for weight in weights]
    return lambda: [ops.product(x, weight, outputs=outputs).shape for weight in weights]


def _grouped(ops: COps, x: Tensor, weights: list[Tensor]) -> Callable[[], object]:
    """One call for all weights, as experts get."""
    panels, (rows, count) = ops.panels(torch.stack(weights)), (len(x), len(weights))
    sources, used, bounds = torch.arange(rows).repeat(count), torch.arange(count), torch.arange(count + 1) * rows
    return lambda: ops.grouped(x, sources, panels, used, bounds, len(weights[0])).shape


def _convolution(x: Tensor, weights: list[Tensor]) -> Callable[[], object]:
    """A 1x1 convolution. Its packing suits only this number of rows, which is why the engine can't use it."""
    image, geometry = x[None, None].permute(0, 3, 1, 2), ([0, 0], [1, 1], [1, 1], 1)
    onednn = torch.ops.mkldnn
    weights = [onednn._reorder_convolution_weight(w[:, :, None, None], *geometry, image.shape) for w in weights]
    convolve = onednn._convolution_pointwise.default
    return lambda: [convolve(image, weight, None, *geometry, "none", [], "").shape for weight in weights]


class Floor:
    def __init__(self, products: Counter[Product], device: torch.device, dtype: torch.dtype) -> None:
        self._products = products
        self._device = device
        largest = max(each.inputs * each.outputs for each in products)
        self._memory = torch.full((max(largest, _RING_BYTES // dtype.itemsize),), 0.01, dtype=dtype, device=device)
        forms: list[Form] = [_plain, _transposed]
        if packed(self._memory[: 2**20].view(2**10, -1)).is_mkldnn:
            forms += [_packed, _convolution]
        if isinstance(ops := select_ops(device, dtype=dtype), COps):
            forms += [functools.partial(form, ops) for form in (_panels, _grouped)]
        self._forms = {each: min(forms, key=lambda form: self._time(each, form)) for each in products}

    def seconds(self) -> float:
        return sum(count * self._time(each, self._forms[each]) for each, count in self._products.items())

    @torch.inference_mode()
    def _time(self, each: Product, form: Form) -> float:
        size = each.inputs * each.outputs
        ring = min(len(self._memory) // size, math.ceil(_RING_FLOPS / (2 * each.rows * size)), self._products[each])
        weights = list(self._memory[: ring * size].view(ring, each.outputs, each.inputs))
        run = form(self._memory.new_ones(each.rows, each.inputs), weights)
        if self._device.type == "cuda":
            with torch.cuda.device(self._device):
                run = cuda_recorder()(run)
        run()
        if ring * size < len(self._memory) // 2:
            self._memory.sum()  # drives a short ring out of the caches
        return seconds_of(run, self._device)[0] / ring
