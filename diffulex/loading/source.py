"""Where a decoder's weights come from."""

from collections.abc import Collection
from typing import Protocol

from torch import Tensor

from diffulex.contract.errors import UsageError

Index = tuple[slice, ...]


class TensorSource(Protocol):
    @property
    def names(self) -> Collection[str]:
        """The tensors that it holds, all of which must be used. A source that makes up its values names none."""

    def copy(self, name: str, shape: tuple[int, ...], index: Index, out: Tensor) -> None:
        """Fill `out` with `tensor[index]`, or raise UsageError if there is no such tensor of that shape."""


def check_shape(owner: str, name: str, found: tuple[int, ...] | None, expected: tuple[int, ...]) -> None:
    if found is None:
        raise UsageError(f"{owner} lacks the tensor {name}, which its config calls for.")
    if found != expected:
        raise UsageError(f"{owner} has the shape {list(found)} for {name}, but the config calls for {list(expected)}.")


def some_of(names: Collection[str]) -> str:
    """The first few names, for an error."""
    shown = sorted(names)[:5]
    return ", ".join(shown) + (f" and {len(names) - len(shown)} more" if len(names) > len(shown) else "")
