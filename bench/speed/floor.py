"""The floor: the engine's products with its weights and nothing else, each in the fastest form that we know.

Each product runs on a ring of up to 128 MiB of weights, in the fastest of BLAS, oneDNN and our kernels. One call may
take the whole ring, experts get even shares of the rows, and oneDNN gets its int8 rows for free.
"""

import contextlib
import copy
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffulex.engine.run.recorder import cuda_recorder
from diffulex.kernels import Format, Linear, Matrix, Ops, select_ops
from diffulex.kernels.cpu import COps
from diffulex.kernels.cpu.panels import Panels, use_huge_pages
from diffulex.kernels.matrix import frozen
from diffulex.models.moe import MixtureOfExperts, SigmoidRouter, SoftmaxRouter

from .clock import seconds_of

_RING_BYTES = 2**27
"""A product is timed on a ring of weights this large, so that they come from memory as a model's do."""
_RING_FLOPS = 2**32
"""Fewer weights do where the arithmetic outweighs reading them. A GPU's is about 64 times as fast."""
_GPU_REPEATS = 8
"""A GPU reads a ring in about the time that it takes to launch a graph and wait for it."""


class Product(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    format: Format


Form = Callable[[Tensor, Tensor], Callable[[], object]]
"""Prepares an input and a stack of weights, and gives a function that multiplies the input by each weight."""


@contextlib.contextmanager
def counting_products() -> Iterator[Counter[Product]]:
    """Count the products of every model that runs eagerly meanwhile."""
    products: Counter[Product] = Counter()
    routed: list[Tensor] = []

    def note(module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(module, Linear) and len(output):
            products[_product(len(output), module.weight)] += 1
        elif isinstance(module, SoftmaxRouter | SigmoidRouter):
            routed.append(output[0])
        elif isinstance(module, MixtureOfExperts):
            # The experts in use get even shares, which is their best case.
            chosen = routed.pop()
            used = len(chosen.unique())
            rows, fuller = divmod(chosen.numel(), max(1, used))
            for matrix in (module.experts.gate_up, module.experts.down):
                products.update([_product(rows + 1, matrix)] * fuller + [_product(rows, matrix)] * (used - fuller))

    with nn.modules.module.register_module_forward_hook(note):
        yield products


def _product(rows: int, matrix: Matrix) -> Product:
    return Product(rows, matrix.inputs, matrix.outputs, matrix.format)


def _plain(x: Tensor, stack: Tensor) -> Callable[[], object]:
    weights = list(stack)
    return lambda: [F.linear(x, weight).shape for weight in weights]


def _transposed(x: Tensor, stack: Tensor) -> Callable[[], object]:
    columns, weights = x.T.contiguous(), list(stack)
    return lambda: [(weight @ columns).shape for weight in weights]


def _batched(x: Tensor, stack: Tensor) -> Callable[[], object]:
    """One launch for all weights, as experts get."""
    return lambda: torch.bmm(x.expand(len(stack), -1, -1), stack.mT).shape


def _packed(x: Tensor, stack: Tensor) -> Callable[[], object]:
    onednn = torch.ops.mkldnn
    weights = [onednn._reorder_linear_weight(weight, len(x)) for weight in stack]
    return lambda: [onednn._linear_pointwise.default(x, weight, None, "none", [], "").shape for weight in weights]


def _convolution(x: Tensor, stack: Tensor) -> Callable[[], object]:
    """A 1x1 convolution. Its packing suits only this number of rows, which is why the engine can't use it."""
    image, geometry = x[None, None].permute(0, 3, 1, 2), ([0, 0], [1, 1], [1, 1], 1)
    onednn = torch.ops.mkldnn
    weights = [onednn._reorder_convolution_weight(w[:, :, None, None], *geometry, image.shape) for w in stack]
    convolve = onednn._convolution_pointwise.default
    return lambda: [convolve(image, weight, None, *geometry, "none", [], "").shape for weight in weights]


def _packed_int8(x: Tensor, stack: Tensor) -> Callable[[], object]:
    """On rows that are in 8 bits already."""
    codes, scales, onednn = x.to(torch.uint8), torch.ones(stack.shape[1], dtype=torch.float32), torch.ops.onednn
    zeros = torch.zeros_like(scales, dtype=torch.int64)
    rest: tuple[Any, ...] = (scales, zeros, None, 1.0, 0, torch.float32, "none", [], "")
    weights = [onednn.qlinear_prepack(weight, list(x.shape)) for weight in stack]
    return lambda: [onednn.qlinear_pointwise.default(codes, 1.0, 0, weight, *rest).shape for weight in weights]


def _own(template: Matrix, x: Tensor, stack: Tensor) -> Callable[[], object]:
    """The engine's kernel. In panels it is one call for all weights, as experts get, which leaves out Python too."""
    size = template.planes["values"].numel()
    # Weights that are all alike need no laying out. A layout may pad them, and then fewer fit.
    values = stack.flatten()[: stack.numel() // size * size].view(-1, *template.planes["values"].shape)
    values = values if len(values) else template.planes["values"][None]
    rows, count = len(x), len(values)
    if isinstance(layout := template.layout, Panels):
        planes = {name: torch.stack([plane] * count) for name, plane in template.planes.items() if name != "values"}
        matrix = _holding(template, planes | {"values": values})
        routing = torch.arange(rows).repeat(len(stack)), torch.arange(len(stack)) % count
        bounds = torch.arange(len(stack) + 1) * rows
        return lambda: layout.grouped(matrix, x, *routing, bounds).shape
    matrices = [_holding(template, {"values": values[index % count]}) for index in range(len(stack))]
    return lambda: [matrix.product(x).shape for matrix in matrices]


def _own_singly(template: Matrix, x: Tensor, stack: Tensor) -> Callable[[], object]:
    """Each output is then small enough to stay in the cache."""
    calls = [_own(template, x, weight[None]) for weight in stack]
    return lambda: [call() for call in calls]


def _holding(template: Matrix, planes: dict[str, Tensor]) -> Matrix:
    matrix = copy.copy(template)
    vars(matrix)["_parameters"] = template.planes | {name: frozen(plane) for name, plane in planes.items()}
    return matrix


class Floor:
    def __init__(
        self, products: Counter[Product], device: torch.device, dtype: torch.dtype, matrices: Iterable[Matrix] = ()
    ) -> None:
        """`matrices` are the model's, for the kernels that the device has chosen for them."""
        self._chosen = {(each.inputs, each.outputs, each.format): each.chosen for each in matrices if each.chosen}
        self._products = products
        self._device = device
        self._dtype = dtype
        largest = max(each.format.row_bytes(each.inputs) * each.outputs for each in products)
        # As any format's weights, these bytes are ordinary numbers.
        self._memory = torch.full((max(largest, _RING_BYTES) // 4 + 1,), 0x3C233C23, dtype=torch.int32, device=device)
        if device.type == "cpu" and isinstance(select_ops(device, dtype=dtype), COps):
            use_huge_pages(self._memory)
        known = functools.cache(functools.partial(self._known_forms, select_ops(device, dtype=dtype)))
        self._forms = {each: min(known(*each[1:]), key=functools.partial(self._time, each)) for each in products}

    def seconds(self) -> float:
        return sum(count * self._time(each, self._forms[each]) for each, count in self._products.items())

    def _known_forms(self, ops: Ops, inputs: int, outputs: int, format: Format) -> list[Form]:
        forms: list[Form] = [_plain, _transposed] if format.is_float else []
        forms += [_batched] * (format.is_float and self._device.type == "cuda")
        on_x86 = self._device.type == "cpu" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        if on_x86 and torch.backends.mkldnn.is_available():
            if format.kind == "float32":
                forms += [_packed, _convolution]
            elif format.kind == "bfloat16" and torch.ops.mkldnn._is_mkldnn_bf16_supported():
                forms.append(_packed)
            elif format.kind == "int8" and format.rounds_inputs:
                forms.append(_packed_int8)
        if isinstance(ops, COps) or not format.is_float:
            template = Matrix(outputs, inputs, format, device=self._device)
            for plane in template.parameters():
                plane.fill_(1)
            ops.pack(Linear(template))
            template.chosen = self._chosen.get((inputs, outputs, format))
            forms += [functools.partial(form, template) for form in (_own, _own_singly)]
        return forms

    @torch.inference_mode()
    def _time(self, each: Product, form: Form) -> float:
        length, dtype = each.format.planes(each.inputs)["values"]
        memory, size = self._memory.view(dtype), length * each.outputs
        flops = 2 * each.rows * each.inputs * each.outputs
        on_cuda = self._device.type == "cuda"
        ring = min(len(memory) // size, math.ceil(_RING_FLOPS * (64 if on_cuda else 1) / flops), self._products[each])
        x = torch.ones(
            each.rows, each.inputs, dtype=dtype if each.format.is_float else self._dtype, device=self._device
        )
        run = form(x, memory[: ring * size].view(ring, each.outputs, length))
        repeats = _GPU_REPEATS if on_cuda else 1
        if on_cuda:
            with torch.cuda.device(self._device):
                run = cuda_recorder()(functools.partial(_repeat, run, repeats))
        run()
        if ring * size < len(memory) // 2:
            self._memory.max()  # drives a short ring out of the caches
        return seconds_of(run, self._device)[0] / ring / repeats


def _repeat(run: Callable[[], object], times: int) -> None:
    for _ in range(times):
        run()
