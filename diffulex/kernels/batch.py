"""The input of one forward: the spans of many requests, flattened into rows."""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

Indices = NDArray[np.int64]


@dataclass(kw_only=True)
class Batch:
    """T rows from R requests, N of them predicted. Index tensors are int64.

    Row t attends to the keys at positions below `see[t]` of its own request. Every such key is either in the pool
    already or written by this batch; any other slot may hold anything, NaN included. A field with a filler
    has an entry for each row, and that is the entry of a row which only pads the batch.
    """

    ids: Tensor = field(metadata={"filler": 0})
    """[T] Input tokens."""
    positions: Tensor = field(metadata={"filler": 0})
    """[T] The positions that RoPE turns the rows by."""
    slots: Tensor = field(metadata={"filler": 0})
    """[T] Where a row's K/V go: page * page_size + offset. A row that must not store any points at the scratch page."""
    see: Tensor = field(metadata={"filler": 1})
    """[T] Exclusive end of the keys that a row reads; at least 1. It may lie past the request's last row."""
    anchors: Tensor = field(metadata={"filler": 0})
    """[T] A layer with a sliding window w also hides the keys below `anchor - w + 1`. Usually the position."""
    blind: Tensor | None = field(default=None, metadata={"filler": -1})
    """[T] One key that a row is blind to, or -1."""
    adapters: Tensor | None = field(default=None, metadata={"filler": 0})
    """[T] The slot of each row's adapter. None is slot 0 for all, and stays None when the batch is padded."""
    starts: Tensor
    """[R + 1] Request r owns the rows from starts[r] to starts[r + 1]."""
    page_table: Tensor
    """[R, W] Each request's pages in order, padded with the scratch page. An entry below 0 is ~ a row of `mixed`."""
    mixed: Tensor | None = None
    """[P, page_size] The slots of each page that a branch shares only in part with its parent. P is at most T."""
    wanted: Tensor = field(metadata={"filler": 0})
    """[N] The rows whose hidden states are wanted, in any order. N may be 0."""
    page_size: int
    max_keys: int
    """The largest value in `see`."""
    soft: Tensor | None = None
    """[T, hidden] Soft inputs, on the model's device. The model decides what they mean; most embed with them."""
    is_soft: Tensor | None = field(default=None, metadata={"filler": False})
    """[T] bool: the rows that have a soft input."""

    @classmethod
    def empty(cls, requests: int, page_size: int) -> "Batch":
        """Of requests that have no rows."""
        none = torch.zeros(0, dtype=torch.int64)
        per_row: dict[str, Any] = {f.name: none for f in _row_fields() if f.default is dataclasses.MISSING}
        starts, table = none.new_zeros(requests + 1), none.new_zeros(requests, 0)
        return cls(**per_row, starts=starts, page_table=table, page_size=page_size, max_keys=0)

    @classmethod
    def of_text(cls, ids: Tensor, causal: bool = True) -> "Batch":
        """One request from position 0, with every row wanted, for a pool whose first page holds it all."""
        count = len(ids)
        places = torch.arange(count)
        same: dict[str, Any] = dict.fromkeys(("positions", "slots", "anchors", "wanted"), places)
        see, starts = places + 1 if causal else torch.full_like(places, count), torch.tensor([0, count])
        return cls(
            ids=ids, see=see, starts=starts, page_table=starts[None, :1], page_size=count, max_keys=count, **same
        )

    def padded(self, rows: int, requests: int, width: int, scratch_slot: int) -> "Batch":
        """With `rows` rows, as many wanted rows, bounds for `requests` requests, and tables `width` pages wide.

        The new rows form one more request, which lives on the scratch page. The page table stops after that request:
        later ones have no rows, so their pages are never looked up. `mixed` and `soft` are left out.
        """

        def grown(tensor: Tensor | None, size: int, filler: int) -> Tensor:
            return (
                torch.full((size,), filler) if tensor is None else F.pad(tensor, (0, size - len(tensor)), value=filler)
            )

        fillers = {f.name: f.metadata["filler"] for f in _row_fields()} | {"slots": scratch_slot}
        if self.adapters is None:
            del fillers["adapters"]
        per_row: dict[str, Any] = {name: grown(vars(self)[name], rows, filler) for name, filler in fillers.items()}
        table = self.page_table[:, :width]
        return Batch(
            **per_row,
            starts=grown(self.starts, requests + 1, rows),
            page_table=F.pad(table, (0, width - table.shape[1], 0, 1), value=scratch_slot // self.page_size),
            page_size=self.page_size,
            max_keys=width * self.page_size,
        )

    def floors(self, window: int | None) -> Indices:
        """On the host: the first key that each row reads in a layer with this sliding window."""
        see = self.see.numpy(force=True)
        if window is None:
            return np.zeros_like(see)
        return (self.anchors.numpy(force=True) - window + 1).clip(0, see - 1)

    def owners(self, rows: Indices) -> Indices:
        """On the host: the request of each of these rows."""
        return self.starts.numpy(force=True).searchsorted(rows, side="right") - 1

    def slots_at(self, owners: Indices | int, positions: Indices) -> Indices:
        """On the host: where these requests hold these positions."""
        columns, offsets = np.divmod(positions, self.page_size)
        pages = self.page_table.numpy(force=True)[owners, columns]
        slots: Indices = pages * self.page_size + offsets
        if self.mixed is not None:
            slots[pages < 0] = self.mixed.numpy(force=True)[~pages[pages < 0], slots[pages < 0] % self.page_size]
        return slots

    def to(self, device: torch.device) -> "Batch":
        """This batch on a device, in one copy that doesn't hold the host up."""
        if device == self.ids.device:
            return self
        return self.view_of(upload(self.packed(pinned=device.type == "cuda"), device))

    def packed(self, pinned: bool = False) -> Tensor:
        """The index tensors end to end. The page table is last, so a batch with fewer requests packs shorter."""
        indices = self._indices()
        # Fresh each time: PyTorch keeps pinned memory from reuse until the copy that reads it has run.
        flat = torch.zeros(sum(map(_room, indices.values())), dtype=torch.int64, pin_memory=pinned)
        for name, view in _views(flat, indices).items():
            view.copy_(indices[name])
        return flat

    def view_of(self, flat: Tensor) -> "Batch":
        """A batch of this one's shapes, whose index tensors lie in `flat` as `packed` lays them out."""
        views: dict[str, Any] = _views(flat, self._indices())
        if self.is_soft is not None:
            views["is_soft"] = views["is_soft"].bool()
        return dataclasses.replace(self, **views)

    def _indices(self) -> dict[str, Tensor]:
        names = (*(each.name for each in _row_fields()), "starts", "page_table", "mixed")
        return {name: vars(self)[name] for name in names if vars(self)[name] is not None}


@functools.cache
def _row_fields() -> list[dataclasses.Field[Any]]:
    return [each for each in dataclasses.fields(Batch) if "filler" in each.metadata]


def upload(tensor: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """A copy that doesn't hold the host up, where that is safe: on MPS it may read memory that is freed by then."""
    if isinstance(tensor, np.ndarray):
        tensor = torch.from_numpy(np.ascontiguousarray(tensor))
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()  # from pageable memory, CUDA may wait for all queued work before it copies
    return tensor.to(device, non_blocking=device.type not in ("cpu", "mps"))


def _room(tensor: Tensor) -> int:
    # Even, which keeps every view on a 16-byte boundary. Triton compiles anew for each pattern of alignments.
    return tensor.numel() + tensor.numel() % 2


def _views(flat: Tensor, like: dict[str, Tensor]) -> dict[str, Tensor]:
    parts = flat.split([_room(tensor) for tensor in like.values()])
    return {name: part[: t.numel()].view(t.shape) for (name, t), part in zip(like.items(), parts, strict=True)}
