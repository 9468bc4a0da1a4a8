"""Low-rank adapters that run beside the weights, each on the rows that ask for it.

An adapter has a slot, and a row names the slot that it takes. A layer holds all its adapters' factors end to end, so
the same two products serve any number of them: in between, each row's values for the other adapters are set to zero.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from diffulex.kernels.linear import Linear
from diffulex.kernels.matrix import Matrix, frozen

if TYPE_CHECKING:
    from diffulex.models.reader import Submatrix

OWN = 0
"""The slot of the engine's own adapter, `lora_path`. It may be empty."""
NONE = -1
"""A slot that is always empty."""

Factor = Literal["down", "up", "bias"]
Factors = Mapping[tuple[str, Factor], Tensor]
"""Whole and unscaled, by the path of their module."""


class Size(NamedTuple):
    """The form of an adapter's change to one module."""

    rank: int
    scale: float
    has_bias: bool

    def shapes(self, outputs: int, inputs: int) -> dict[Factor, tuple[int, ...]]:
        both: dict[Factor, tuple[int, ...]] = {"down": (self.rank, inputs), "up": (outputs, self.rank)}
        return {**both, "bias": (outputs,)} if self.has_bias else both


class Switch:
    """The slot of each row of the call that is under way.

    The layers share one with their decoder, so that a module's only argument stays its input, for hooks and stand-ins.
    """

    def __init__(self) -> None:
        self.set(None)

    def set(self, slots: Tensor | None, readable: bool = False) -> None:
        """None is `OWN` for all. If the host may read the slots, adapters that no row takes cost nothing."""
        self._slots = slots
        self.present = {OWN} if slots is None else set(slots.tolist()) if readable else None
        self._masks: dict[object, Tensor] = {}

    def others(self, owners: Tensor, key: object) -> Tensor:
        """[rows, ranks]: where a rank belongs to another slot than the row's. Layers with one `key` share it."""
        assert self._slots is not None
        if key not in self._masks:
            self._masks[key] = self._slots[:, None] != owners
        return self._masks[key]


class _Block(NamedTuple):
    """Where one adapter's factors for one part lie, within that adapter's ranks."""

    part: "Submatrix"
    first_output: int
    first_rank: int
    size: Size

    @property
    def end(self) -> int:
        return self.first_rank + self.size.rank + self.size.has_bias


class LoRALinear(Linear):
    """A linear layer with its adapters kept apart. The adapters of a packed layer's parts run as one.

    An adapter's bias is one more rank, whose value is 1 whatever the input.
    """

    down: Tensor
    up: Tensor
    ones: Tensor | None
    owners: Tensor
    """The slot of each rank."""

    def __init__(
        self, weight: Matrix, bias: Tensor | None, parts: Sequence["Submatrix"], dtype: torch.dtype, adds_bias: bool
    ) -> None:
        super().__init__(weight, bias)
        self.parts = parts
        self.dtype = dtype
        self.switch = Switch()
        self._adds_bias = adds_bias
        self._blocks: dict[int, list[_Block]] = {}
        self._ranges: dict[int, tuple[int, int]] = {}
        self.register_buffer("owners", None, persistent=False)
        self._hold({})

    @property
    def is_adapted(self) -> bool:
        return bool(self._ranges)

    def forward(self, x: Tensor) -> Tensor:
        out = self.weight.product(x, self.bias)
        if not self._ranges:
            return out
        present = self.switch.present
        ranges = tuple(each for each in self._ranges.items() if present is None or each[0] in present)
        if not ranges:
            return out
        ranks = slice(ranges[0][1][0], ranges[-1][1][1])
        low = F.linear(x, self.down[ranks], None if self.ones is None else self.ones[ranks])
        if present is None or len(present) > 1:
            low.masked_fill_(self.switch.others(self.owners[ranks], ranges), 0)
        return out.addmm_(low, self.up[:, ranks].T)

    def adapted(self, slot: int) -> list[tuple["Submatrix", Size]]:
        return [(block.part, block.size) for block in self._blocks.get(slot, ())]

    def reserve(self, slot: int, sizes: Mapping[str, Size]) -> bool:
        """Make room for this slot's factors, by module path, in place of what it had. True if tensors have moved."""
        blocks, first_output = list[_Block](), 0
        for part in self.parts:
            if part.path in sizes:
                blocks.append(_Block(part, first_output, blocks[-1].end if blocks else 0, sizes[part.path]))
            first_output += part.size[0]
        before = self._blocks.pop(slot, [])
        if blocks:
            self._blocks[slot] = blocks
        if _geometry(before) == _geometry(blocks):
            return False
        kept = {each: slice(*ranks) for each, ranks in self._ranges.items() if each != slot}
        self._hold({each: (self.down[ranks], self.up[:, ranks]) for each, ranks in kept.items()})
        return True

    def write(self, slot: int, factors: Factors) -> None:
        """Take this rank's share of those that are this layer's, in place, and so under CUDA graphs too."""
        for part, first_output, first_rank, size in self._blocks.get(slot, ()):
            (rows, columns), first = part.index, self._ranges[slot][0] + first_rank
            ranks, outputs = slice(first, first + size.rank), slice(first_output, first_output + part.size[0])
            if (down := factors.get((part.path, "down"))) is not None:
                self.down[ranks] = down[:, columns]
            if (up := factors.get((part.path, "up"))) is not None:
                self.up[outputs, ranks] = size.scale * up[rows].float()
            if (bias := factors.get((part.path, "bias"))) is not None:
                self.up[outputs, ranks.stop] = size.scale * bias[rows].float()

    def _hold(self, kept: Mapping[int, tuple[Tensor, Tensor]]) -> None:
        """Allocate for the present blocks. The slots that aren't `kept` start at zero."""
        self._ranges, owners, biases = {}, list[int](), list[int]()
        for slot, blocks in sorted(self._blocks.items()):
            self._ranges[slot] = len(owners), len(owners) + blocks[-1].end
            biases += [len(owners) + block.end - 1 for block in blocks if block.size.has_bias]
            owners += [slot] * blocks[-1].end
        for name in ("down", "up", "ones"):  # As plain fields, which `Fusion` counts.
            self._parameters.pop(name, None)
            setattr(self, name, None)
        if not owners:
            return
        device = next(self.weight.parameters()).device
        down = torch.zeros(len(owners), self.weight.inputs, dtype=self.dtype, device=device)
        up, ones = down.new_zeros(self.weight.outputs, len(owners)), down.new_zeros(len(owners))
        for slot, factors in kept.items():
            down[slice(*self._ranges[slot])], up[:, slice(*self._ranges[slot])] = factors
        ones[biases] = float(self._adds_bias)
        self.down, self.up, self.owners = frozen(down), frozen(up), torch.tensor(owners, device=device)
        self.ones = frozen(ones) if biases else None


def _geometry(blocks: Sequence[_Block]) -> list[tuple[int, int, bool]]:
    return [(block.first_output, block.size.rank, block.size.has_bias) for block in blocks]
