"""Matrices whose groups are in activation order, as GPTQ makes them: a group's inputs lie anywhere in the row.

The columns are stored group by group, which every kernel can multiply, and the activations are gathered to match.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from diffulex.kernels.formats import Format, Planes, nibbles, paired
from diffulex.kernels.matrix import Layout, Matrix


class Piece(nn.Module):
    """The rows from `start` on that share an order. `groups` is [experts or 1, inputs]: the group of each input."""

    order: Tensor
    """[experts or 1, stored columns]: the input of each.

    A rank that has some of the columns has uneven shares of the groups. So the stored groups may be smaller, and a
    share is filled up to whole ones with weights of zero, which repeat its last input.
    """

    def __init__(
        self, start: int, outputs: int, groups: Tensor, format: Format, experts: int | None, device: torch.device
    ) -> None:
        super().__init__()
        assert format.group is not None
        counts = torch.zeros(len(groups), int(groups.max()) + 1, dtype=torch.long)
        counts.scatter_add_(1, groups, torch.ones_like(groups))
        sizes = [size for size in range(8, format.group, 8) if format.group % size == 0] + [format.group]
        widths = {size: int((counts + -counts % size).sum(1).max()) for size in sizes}
        size = min(sizes, key=lambda size: replace(format, group=size).row_bytes(widths[size]))
        repeats = torch.ones_like(groups).scatter_add_(1, (counts.cumsum(1) - 1).clamp(min=0), -counts % size)
        repeats[:, -1] += widths[size] - repeats.sum(1)
        order = groups.argsort(stable=True).flatten().repeat_interleave(repeats.flatten()).view(len(groups), -1)
        self.rows = slice(start, start + outputs)
        self.matrix = Matrix(outputs, widths[size], replace(format, group=size), experts=experts, device=device)
        self.register_buffer("order", order.to(device), persistent=False)


class Reordered(Matrix):
    """It has no planes of its own. Joined matrices that saw the same inputs have one order, and so one piece."""

    def __init__(
        self, parts: Sequence[tuple[int, Tensor]], format: Format, experts: int | None, device: torch.device
    ) -> None:
        """Each part is its number of rows, and its groups as `Piece` takes them."""
        nn.Module.__init__(self)
        self.outputs, self.inputs = 0, parts[0][1].shape[1]
        self.format, self.experts, self.layout = format, experts, Layout()
        self.pieces = list[Piece]()
        for _, run in itertools.groupby(parts, lambda part: part[1].numpy().tobytes()):
            heights, groups = zip(*run, strict=True)
            self.pieces.append(Piece(self.outputs, sum(heights), groups[0], format, experts, device))
            self.add_module(f"from_{self.outputs}", self.pieces[-1])
            self.outputs += sum(heights)

    def product(self, x: Tensor, bias: Tensor | None = None, expert: int | None = None) -> Tensor:
        outputs = [
            piece.matrix.product(
                x.index_select(1, piece.order[expert or 0]), None if bias is None else bias[piece.rows], expert
            )
            for piece in self.pieces
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    def read(
        self, rows: slice | Tensor = slice(None), expert: int | None = None, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        whole = self.pieces[0].order.new_zeros(self.outputs, self.inputs, dtype=dtype)
        for piece in self.pieces:
            whole[piece.rows].index_add_(1, piece.order[expert or 0], piece.matrix.read(slice(None), expert, dtype))
        return whole[rows]

    def write(self, start: int, weight: Tensor, expert: int | None = None, columns: slice = slice(None)) -> None:
        """The rows lie within one part."""
        matrix, first, order = self._find(start, expert)
        matrix.write(first, weight[:, columns][:, order].masked_fill(_is_filler(order).to(weight.device), 0), expert)

    def suits(self, start: int, groups: Tensor, expert: int | None) -> bool:
        """Whether `adopt` can take rows with these groups."""
        matrix, _, order = self._find(start, expert)
        stored = groups[order].view(-1, matrix.format.group or -1)
        return bool((stored == stored[:, :1]).all())

    def adopt(self, start: int, planes: Planes, groups: Tensor, expert: int | None, columns: slice) -> None:
        """`write` for rows as a checkpoint has them, where input i has the scale and zero point of groups[i]."""
        matrix, first, order = self._find(start, expert)
        format, is_packed = matrix.format, matrix.format.per_byte == 2
        groups, fillers = groups[columns][order], _is_filler(order)
        codes = (nibbles(planes["values"]) if is_packed else planes["values"])[:, columns][:, order]
        zero = planes["zeros"][:, groups[fillers]] if format.zero_points else torch.tensor(8 * (format.kind == "int4"))
        codes[:, fillers] = zero.to(codes.dtype)
        by_group = {name: planes[name][:, groups[:: format.group]] for name in planes.keys() & {"scales", "zeros"}}
        matrix.store(first, planes | by_group | {"values": paired(codes) if is_packed else codes}, expert)

    def _find(self, row: int, expert: int | None) -> tuple[Matrix, int, Tensor]:
        piece = next(piece for piece in self.pieces if row < piece.rows.stop)
        return piece.matrix, row - piece.rows.start, piece.order[expert or 0].cpu()


def _is_filler(order: Tensor) -> Tensor:
    return order.diff(prepend=order.new_tensor([-1])) == 0
