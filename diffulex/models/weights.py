"""Turns a source's tensors into parameters: cuts out a rank's share, packs matrices, and applies an adapter."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from diffulex.errors import UsageError
from diffulex.kernels.linear import Linear, frozen
from diffulex.models.shard import Shard
from diffulex.models.source import Adapter, Index, LowRank, TensorSource, some_of


@dataclass(frozen=True)
class Submatrix:
    """The part of one checkpoint matrix that this rank keeps."""

    path: str
    shape: tuple[int, int]
    """Of the whole matrix."""
    kept_rows: slice | None = None
    kept_columns: slice | None = None

    @property
    def index(self) -> tuple[slice, slice]:
        return self.kept_rows or slice(0, self.shape[0]), self.kept_columns or slice(0, self.shape[1])

    @property
    def size(self) -> tuple[int, int]:
        rows, columns = self.index
        return rows.stop - rows.start, columns.stop - columns.start


class LoRALinear(nn.Module):
    """A linear layer with its adapter kept apart. The adapters of a packed layer's parts run as one."""

    def __init__(self, base: Linear, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.base = base
        self.down = frozen(down)
        self.up = frozen(up)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x).addmm_(x @ self.down.T, self.up.T)


class Weights:
    """Modules ask for their parameters as they are built, so nothing is allocated twice or initialised in vain."""

    def __init__(
        self,
        source: TensorSource,
        device: torch.device,
        dtype: torch.dtype,
        shard: Shard,
        adapter: Adapter | None = None,
        merge_adapter: bool = False,
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.shard = shard
        self._source = source
        self._adapter = adapter
        self._merge_adapter = merge_adapter
        self._used: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._source.names

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def copy(self, name: str, shape: tuple[int, ...], index: Index, out: Tensor) -> Tensor:
        self._used.add(name)
        self._source.copy(name, shape, index, out)
        return out

    def vector(self, name: str, length: int, dtype: torch.dtype | None = None) -> nn.Parameter:
        return frozen(self.copy(name, (length,), (slice(0, length),), self.empty(length, dtype=dtype)))

    def matrix(self, part: Submatrix, out: Tensor | None = None) -> Tensor:
        """The part as the checkpoint has it."""
        out = self.empty(*part.size) if out is None else out
        return self.copy(f"{part.path}.weight", part.shape, part.index, out)

    def is_replaced(self, name: str) -> bool:
        return self._adapter is not None and self._adapter.replaces(name)

    def merged(self, part: Submatrix, out: Tensor) -> None:
        """Fill `out` with the part plus the adapter's change to it."""
        change = self._change(part)
        if change is not None and change.bias is not None:
            raise UsageError(f"The adapter's lora_bias is not supported on {part.path}, which can't have a bias.")
        self._fill(part, change, out)

    def linear(self, *parts: Submatrix, bias: bool = False, dtype: torch.dtype | None = None) -> nn.Module:
        """One layer whose output is the parts' outputs, side by side."""
        heights, changes = [part.size[0] for part in parts], [self._change(part) for part in parts]
        weight = self.empty(sum(heights), parts[0].size[1], dtype=dtype)
        for part, change, rows in zip(parts, changes, weight.split(heights), strict=True):
            self._fill(part, change if self._merge_adapter else None, rows)
        return self._layer(frozen(weight), parts, changes, bias)

    def tied_linear(self, part: Submatrix, weight: nn.Parameter) -> nn.Module:
        """A layer that shares `weight` with another module, unless a merged adapter changes it."""
        if (change := self._change(part)) is not None and self._merge_adapter:
            weight = frozen(_merge(weight.to(torch.float32, copy=True), change).to(self.dtype))
        return self._layer(weight, [part], [change], bias=False)

    def check_all_used(self, ignored: Sequence[str]) -> None:
        left = [
            name
            for name in self._source.names
            if name not in self._used and not any(fnmatchcase(name, pattern) for pattern in ignored)
        ]
        if left:
            raise UsageError(
                f"The checkpoint has tensors that the model has no place for: {some_of(left)}. "
                "Its config.json or model_name may belong to another model."
            )

    def _change(self, part: Submatrix) -> LowRank | None:
        return None if self._adapter is None else self._adapter.take(part.path, part.shape, *part.index)

    def _fill(self, part: Submatrix, change: LowRank | None, out: Tensor) -> None:
        if change is None:
            self.matrix(part, out)
        else:
            out.copy_(_merge(self.matrix(part, self.empty(*part.size, dtype=torch.float32)), change))

    def _layer(
        self, weight: nn.Parameter, parts: Sequence[Submatrix], changes: Sequence[LowRank | None], bias: bool
    ) -> nn.Module:
        layer = _linear(weight)
        if bias or any(change and change.bias is not None for change in changes):
            whole = torch.cat([self._bias(*each, stored=bias) for each in zip(parts, changes, strict=True)])
            # Ranks that split the columns add up their outputs, and the bias must count once.
            layer.bias = frozen(whole.to(weight) * (parts[0].kept_columns is None or self.shard.rank == 0))
        if self._merge_adapter or not any(changes):
            return layer
        down = torch.cat([change.down for change in changes if change])
        ups = (c.scale * c.up if c else torch.zeros(p.size[0], 0) for p, c in zip(parts, changes, strict=True))
        return LoRALinear(layer, down.to(weight), torch.block_diag(*ups).to(weight))

    def _bias(self, part: Submatrix, change: LowRank | None, stored: bool) -> Tensor:
        bias = self.empty(part.size[0], dtype=torch.float32).zero_()
        if stored:
            self.copy(f"{part.path}.bias", part.shape[:1], part.index[:1], bias)
        return bias if change is None or change.bias is None else bias + change.bias.to(bias)


def _linear(weight: nn.Parameter) -> Linear:
    with torch.device("meta"):
        layer = Linear(weight.shape[1], weight.shape[0])
    layer.weight = weight
    return layer


def _merge(weight: Tensor, change: LowRank) -> Tensor:
    return weight.addmm_(change.up.to(weight.device), change.down.to(weight.device), alpha=change.scale)
