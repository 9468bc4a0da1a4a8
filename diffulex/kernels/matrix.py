"""A weight matrix: its format, its layout in memory, and its product. All that reads or writes weights comes here."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffulex.kernels.choosing import Chosen
from diffulex.kernels.formats import Format, Planes

_CHUNK = 2**19
"""The most weights that are converted at once, so that no matrix is ever held twice."""
Product = Callable[["Matrix", Tensor, Tensor | None], Tensor]
"""A candidate for `Matrix.product`."""


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def chunks(rows: slice, inputs: int, height: int = 1) -> Iterator[slice]:
    """The rows in runs that are small enough to convert, each but the last a multiple of `height` long."""
    step = max(1, _CHUNK // (inputs * height)) * height
    return (slice(start, min(start + step, rows.stop)) for start in range(rows.start, rows.stop, step))


class Layout:
    """Where a matrix's weights lie, and the kernel that multiplies by them. `expert` is None unless it is a stack.

    This one is the plain layout, in which each plane is [outputs, length] or [experts, outputs, length], as `Format`
    describes them. Its product is the twin of all the others, and works in any layout.
    """

    def adopt(self, matrix: "Matrix") -> Planes:
        """The planes of a plain matrix in this layout. They may take over its memory."""
        return matrix.planes

    def get(self, matrix: "Matrix", rows: slice | Tensor, expert: int | None) -> Planes:
        """A range or a list of rows, as plain planes. They may be views."""
        return {name: _of(plane, expert)[rows] for name, plane in matrix.planes.items()}

    def put(self, matrix: "Matrix", start: int, planes: Planes, expert: int | None) -> None:
        """Store plain planes from row `start` on, at the addresses that those rows have."""
        for name, plane in matrix.planes.items():
            _of(plane, expert)[start : start + len(planes[name])] = planes[name]

    def product(self, matrix: "Matrix", x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        """x W^T + bias, with W rounded to the dtype of x."""
        if matrix.is_plain(x.dtype):
            return F.linear(x, _of(matrix.planes["values"], expert), bias)
        out, x = x.new_empty(len(x), matrix.outputs), matrix.format.as_multiplied(x)
        for rows in chunks(slice(0, matrix.outputs), matrix.inputs):
            out[:, rows] = F.linear(x, matrix.read(rows, expert, x.dtype), None if bias is None else bias[rows])
        return out


class Tiled(Layout, ABC):
    """A layout that keeps `height` rows together. Each plane is [tiles, ...] or [experts, tiles, ...].

    A subclass says how tiles are arranged, and gives the product. The last tile is filled with rows of zero bytes.
    """

    height: int

    @abstractmethod
    def arrange(self, matrix: "Matrix", planes: Planes) -> Planes:
        """Plain planes of [n, height, length] as [n, ...]. It may pad them, widen them, and add planes of its own."""

    @abstractmethod
    def restore(self, matrix: "Matrix", tiles: Planes) -> Planes:
        """The inverse of `arrange`."""

    def adopt(self, matrix: "Matrix") -> Planes:
        count, plain, tiled = -(-matrix.outputs // self.height), matrix.planes, Planes()
        stack = () if matrix.experts is None else (matrix.experts,)
        for expert in range(*stack) if stack else [None]:
            for rows in chunks(slice(0, matrix.outputs), matrix.inputs, self.height):
                for name, tiles in self._arranged(matrix, super().get(matrix, rows, expert)).items():
                    if name not in tiled:
                        tiled[name] = _reused(plain.get(name), (*stack, count, *tiles.shape[1:]), tiles)
                    first = rows.start // self.height
                    _of(tiled[name], expert)[first : first + len(tiles)] = tiles.clone()
        return tiled

    def get(self, matrix: "Matrix", rows: slice | Tensor, expert: int | None) -> Planes:
        if isinstance(rows, slice):
            first, skipped = divmod(rows.start, self.height)
            tiles: slice | Tensor = slice(first, -(-rows.stop // self.height))
            within: slice | Tensor = slice(skipped, skipped + rows.stop - rows.start)
        else:
            tiles, places = (rows // self.height).unique(return_inverse=True)
            within = places * self.height + rows % self.height
        restored = self.restore(matrix, super().get(matrix, tiles, expert))
        return {name: plane.flatten(0, 1)[within] for name, plane in restored.items()}

    def put(self, matrix: "Matrix", start: int, planes: Planes, expert: int | None) -> None:
        first, skipped = divmod(start, self.height)
        stop = start + len(planes["values"])
        around = self.get(matrix, slice(start - skipped, stop + -stop % self.height), expert)
        around = {name: plane.clone() for name, plane in around.items()}
        for name, plane in around.items():
            plane[skipped : skipped + stop - start] = planes[name]
        super().put(matrix, first, self._arranged(matrix, around), expert)

    def _arranged(self, matrix: "Matrix", planes: Planes) -> Planes:
        padding = (0, 0, 0, -len(planes["values"]) % self.height)
        whole = {name: F.pad(plane, padding).unflatten(0, (-1, self.height)) for name, plane in planes.items()}
        return self.arrange(matrix, whole)


class Matrix(nn.Module):
    """W of [outputs, inputs], or one for each of `experts`. It starts plain and uninitialised."""

    chosen: Chosen[Product] | None = None

    def __init__(
        self,
        outputs: int,
        inputs: int,
        format: Format,
        *,
        experts: int | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        self.outputs = outputs
        self.inputs = inputs
        self.format = format
        self.experts = experts
        self.layout = Layout()
        rows = (outputs,) if experts is None else (experts, outputs)
        for name, (length, dtype) in format.planes(inputs).items():
            self.register_parameter(name, frozen(torch.empty(*rows, length, dtype=dtype, device=device)))

    @property
    def planes(self) -> Planes:
        """Its parameters, as the layout has them."""
        return self._parameters  # type: ignore[return-value]

    @property
    def nbytes(self) -> int:
        return sum(plane.numel() * plane.itemsize for plane in self.planes.values())

    def is_plain(self, dtype: torch.dtype) -> bool:
        """Whether `planes["values"]` is W itself, in that dtype."""
        return not isinstance(self.layout, Tiled) and self.planes["values"].dtype == dtype

    def lay_out(self, layout: Layout) -> None:
        """Move a plain matrix into a kernel's layout. All modules that share it see the change."""
        if type(self.layout) is not Layout:
            raise ValueError("This matrix has been laid out already.")
        planes = {name: frozen(plane) for name, plane in layout.adopt(self).items()}
        self.planes.clear()
        self.planes.update(planes)
        self.layout = layout

    def product(self, x: Tensor, bias: Tensor | None = None, expert: int | None = None) -> Tensor:
        """x W^T + bias, for x of [rows, inputs]."""
        if self.chosen and len(x):
            return self.chosen.at(len(x))(self, x, bias)
        return self.layout.product(self, x, bias, expert)

    def mix(self, shares: Tensor) -> Tensor:
        """shares @ W, for shares of [rows, outputs]."""
        if self.is_plain(shares.dtype):
            return shares @ self.planes["values"]
        total = shares.new_zeros(len(shares), self.inputs, dtype=torch.float32)
        for rows in chunks(slice(0, self.outputs), self.inputs):
            total.addmm_(shares[:, rows].float(), self.read(rows))
        return total.to(shares.dtype)

    def read(
        self, rows: slice | Tensor = slice(None), expert: int | None = None, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """The weights of a range or a list of rows. A range may be a view, and must not be changed."""
        rows = slice(*rows.indices(self.outputs)[:2]) if isinstance(rows, slice) else rows
        return self.format.decode(self.layout.get(self, rows, expert)).to(dtype)

    def write(self, start: int, weight: Tensor, expert: int | None = None, columns: slice = slice(None)) -> None:
        """Replace the rows from `start` on by `weight[:, columns]`, in place, and so under CUDA graphs too."""
        self._check(start, *weight[:, columns].shape)
        for rows in chunks(slice(0, len(weight)), weight.shape[1]):
            self.store(start + rows.start, self.format.encode(weight[rows].detach(), columns), expert)

    def store(self, start: int, planes: Planes, expert: int | None = None) -> None:
        """`write` for rows that are in this format already."""
        count, length = planes["values"].shape
        self._check(start, count, length * self.format.per_byte)
        self.layout.put(self, start, planes, expert)

    def extra_repr(self) -> str:
        return " x ".join(str(size) for size in (self.experts, self.outputs, self.inputs) if size) + f", {self.format}"

    def _check(self, start: int, count: int, inputs: int) -> None:
        if inputs != self.inputs or not 0 <= start <= self.outputs - count:
            raise ValueError(f"{count} rows of {inputs} don't fit from row {start} of {self.outputs} x {self.inputs}.")


def _of(plane: Tensor, expert: int | None) -> Tensor:
    return plane if expert is None else plane[expert]


def _reused(old: Tensor | None, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """The old plane's memory where each tile fits its rows' place, since malloc would keep the holes of a move."""
    fits = old is not None and old.nbytes == like.itemsize * torch.Size(shape).numel() and old.dtype == like.dtype
    return old.detach().view(shape) if old is not None and fits else like.new_empty(shape)
