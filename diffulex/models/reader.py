"""How a module asks for its weights, and where each has gone. `loading/weights.py` answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from diffulex.kernels.matrix import Matrix
from diffulex.models.adapters import LoRALinear
from diffulex.models.shard import Shard


@dataclass(frozen=True)
class Submatrix:
    """The part of one checkpoint matrix that this rank keeps."""

    path: str
    """The module's name in the checkpoint, without `.weight`."""
    shape: tuple[int, int]
    """Of the whole matrix."""
    kept_rows: slice | None = None
    """By default all."""
    kept_columns: slice | None = None
    """By default all."""
    stack: tuple[int, int] | None = None
    """Its place among the experts and their number, if the checkpoint has them all in one tensor, named `path`."""

    @property
    def index(self) -> tuple[slice, slice]:
        """The kept rows and columns."""
        return self.kept_rows or slice(0, self.shape[0]), self.kept_columns or slice(0, self.shape[1])

    @property
    def size(self) -> tuple[int, int]:
        """How many of each are kept."""
        rows, columns = self.index
        return rows.stop - rows.start, columns.stop - columns.start


class MatrixPlace(NamedTuple):
    """Where a part of a checkpoint's matrix has gone."""

    matrix: Matrix
    start: int
    expert: int | None
    part: Submatrix

    @property
    def shape(self) -> tuple[int, ...]:
        return self.part.shape if self.part.stack is None else (self.part.stack[1], *self.part.shape)


class VectorPlace(NamedTuple):
    parameter: Tensor
    start: int
    kept: slice
    shape: tuple[int, ...]


Places = Mapping[str, Sequence[MatrixPlace | VectorPlace]]
"""By the name of a checkpoint's tensor."""


class WeightReader(Protocol):
    device: torch.device
    dtype: torch.dtype
    shard: Shard
    places: dict[str, list[MatrixPlace | VectorPlace]]

    def __contains__(self, name: str) -> bool: ...
    def vector(self, name: str, length: int, dtype: torch.dtype | None = None) -> nn.Parameter: ...
    def table(self, part: Submatrix) -> Matrix: ...
    def stack(self, experts: Sequence[Sequence[Submatrix]]) -> Matrix: ...
    def linear(self, *parts: Submatrix, bias: bool = False, dtype: torch.dtype | None = None) -> LoRALinear: ...
    def tied_linear(self, part: Submatrix, embedding: Submatrix, table: Matrix) -> LoRALinear: ...
    def are_equal(self, one: Submatrix, other: Submatrix) -> bool: ...
    def is_replaced(self, name: str) -> bool: ...
    def check_all_used(self, ignored: Sequence[str]) -> None: ...
