"""The paged K/V pool."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

KVDType = Literal["auto", "int8"]


@dataclass(frozen=True, kw_only=True)
class AttentionShape:
    """One layer's attention, as this device holds it."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    """Multiplies q.k before the softmax."""
    window: int | None = None


class Pool:
    """`num_pages` pages, and after them the scratch page.

    `layers[i]` is [2, kv_heads, slots, head_dim], keys and then values. With heads outermost, neighbouring pages are
    one matrix per head, which a CPU reads in place. Nothing is initialised, so a CPU pays only for pages in use.

    With `kv_dtype="int8"` the layers are int8, and `scales[i]` is [2, kv_heads, slots] float32; otherwise `scales` is
    empty. One head's key or value v, after RoPE and in `dtype`, has the scale s = max|v| / 127 and is stored as v / s,
    rounded half to even (0 if s is 0). It is read as that times s, so it depends on no other slot.
    """

    def __init__(
        self,
        shapes: Sequence[AttentionShape],
        num_pages: int,
        page_size: int,
        dtype: torch.dtype,
        device: torch.device,
        kv_dtype: KVDType = "auto",
    ) -> None:
        self.shapes = tuple(shapes)
        self.num_pages = num_pages
        self.page_size = page_size
        self.dtype = dtype
        self.device = device
        slots = (num_pages + 1) * page_size
        stored = torch.int8 if kv_dtype == "int8" else dtype
        # Layers of one size lie in one tensor, so that `copy` takes no launch for each.
        sizes = [(2, shape.kv_heads, slots, shape.head_dim) for shape in shapes]
        self._stacks: list[Tensor] = []
        self.layers = self._allocate(sizes, stored)
        self.scales = self._allocate([size[:3] for size in sizes], torch.float32) if kv_dtype == "int8" else []

    def write(self, layer: int, slots: slice | Tensor, vectors: Tensor) -> None:
        """Store [2, kv_heads, len(slots), head_dim] keys and values."""
        if self.scales:
            scales = vectors.abs().amax(-1).float() / 127
            vectors = (vectors / scales.masked_fill(scales == 0, 1)[..., None]).round_().to(torch.int8)
            self.scales[layer][:, :, slots] = scales
        if isinstance(slots, slice):
            self.layers[layer][:, :, slots] = vectors
        else:
            self.layers[layer].index_copy_(2, slots, vectors)

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        """Copy these slots to those, in every layer."""
        self.put(None, targets, self.take(None, sources))

    def read(self, layer: int, part: int, slots: Tensor) -> Tensor:
        """The keys (0) or the values (1) at these slots: [kv_heads, *slots.shape, head_dim] in float32."""
        vectors = self.layers[layer][part][:, slots].float()
        return vectors * self.scales[layer][part][:, slots, None] if self.scales else vectors

    def take(self, layer: int | None, slots: Tensor) -> list[Tensor]:
        """A copy of all that these slots hold in one layer or in all, as it is stored."""
        return [held.index_select(axis, slots) for held, axis in self._held(layer)]

    def put(self, layer: int | None, slots: Tensor, taken: list[Tensor], unless: Tensor | None = None) -> None:
        """Store what `take` gave. In one layer, `unless` is [2, slots]: the keys and the values that are to stay."""
        for (held, axis), new in zip(self._held(layer), taken, strict=True):
            if unless is not None:
                new = held.index_select(axis, slots).where(unless.view(2, 1, -1, *[1] * (new.dim() - 3)), new)
            held.index_copy_(axis, slots, new)

    def read_plane(self, places: Tensor, width: int, layer: int | None = None) -> Tensor:
        """Rows of `width` numbers in the model's dtype, from the vectors at [rows, n] places of a layer or of all."""
        vectors, index = self._vectors(places, layer)
        return vectors.index_select(0, index).view(len(places), -1)[:, :width]

    def write_plane(self, places: Tensor, rows: Tensor, layer: int | None = None) -> None:
        vectors, index = self._vectors(places, layer)
        spare = places.shape[1] * vectors.shape[1] - rows.shape[1]
        vectors.index_copy_(0, index, (F.pad(rows, (0, spare)) if spare else rows).reshape(len(index), -1))

    def _vectors(self, places: Tensor, layer: int | None) -> tuple[Tensor, Tensor]:
        """A place of -1 becomes the last vector, which lies in the scratch page."""
        vectors = (self._stacks[0] if layer is None else self.layers[layer]).flatten(0, -2).view(self.dtype)
        return vectors, places.flatten() % len(vectors)

    def _held(self, layer: int | None) -> list[tuple[Tensor, int]]:
        """The tensors, each with its axis of slots."""
        if layer is None:
            return [(stack, 3) for stack in self._stacks]
        return [(each[layer], 2) for each in (self.layers, self.scales) if each]

    def _allocate(self, sizes: Sequence[tuple[int, ...]], dtype: torch.dtype) -> list[Tensor]:
        stacks = {
            size: torch.empty(count, *size, dtype=dtype, device=self.device) for size, count in Counter(sizes).items()
        }
        self._stacks += stacks.values()
        layers = {size: iter(stack) for size, stack in stacks.items()}
        return [next(layers[size]) for size in sizes]


def page_bytes(shapes: Sequence[AttentionShape], page_size: int, dtype: torch.dtype, kv_dtype: KVDType = "auto") -> int:
    """The size of one page over all layers."""
    itemsize, scale = (1, 4) if kv_dtype == "int8" else (dtype.itemsize, 0)
    return sum(2 * shape.kv_heads * (shape.head_dim * itemsize + scale) for shape in shapes) * page_size
