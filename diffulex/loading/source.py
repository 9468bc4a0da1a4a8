"""Where a decoder's weights come from."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from diffulex.contract.errors import UsageError
from diffulex.kernels.formats import Format, Planes
from diffulex.models.adapters import Factor, Size

Index = tuple[slice, ...]


class TensorSource(Protocol):
    @property
    def names(self) -> Collection[str]:
        """The tensors that it holds, all of which must be used. A source that makes up its values names none."""

    def copy(self, name: str, shape: tuple[int, ...], index: Index, out: Tensor) -> None:
        """Fill `out` with `tensor[index]`, or raise UsageError if there is no such tensor of that shape."""


@dataclass(frozen=True)
class Coded:
    """A matrix as a quantised checkpoint holds it."""

    format: Format
    rows: Callable[[int, int], Planes]
    """Reads from one row up to another."""


@dataclass(frozen=True)
class LowRank:
    """An adapter's change to one layer: W + scale * up @ down, and b + scale * bias. In float32."""

    down: Tensor
    up: Tensor
    scale: float
    bias: Tensor | None = None

    @property
    def size(self) -> Size:
        return Size(len(self.down), self.scale, self.bias is not None)

    @property
    def factors(self) -> dict[Factor, Tensor]:
        both: dict[Factor, Tensor] = {"down": self.down, "up": self.up}
        return both if self.bias is None else {**both, "bias": self.bias}


class Adapter(Protocol):
    """The changes that can run beside the weights. An adapter's other changes are in the source that comes with it."""

    def take(self, path: str, shape: tuple[int, int]) -> LowRank | None:
        """The change to the module at `path`, if it is adapted."""

    def replaces(self, name: str) -> bool:
        """Whether the source has the adapter's tensor under this name, in place of the checkpoint's."""


def check_shape(owner: str, name: str, found: tuple[int, ...] | None, expected: tuple[int, ...]) -> None:
    if found is None:
        raise UsageError(f"{owner} lacks the tensor {name}, which its config calls for.")
    if found != expected:
        raise UsageError(f"{owner} has the shape {list(found)} for {name}, but the config calls for {list(expected)}.")


def some_of(names: Collection[str]) -> str:
    """The first few names, for an error."""
    shown = sorted(names)[:5]
    return ", ".join(shown) + (f" and {len(names) - len(shown)} more" if len(names) > len(shown) else "")
