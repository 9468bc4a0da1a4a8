"""One rank's share of a tensor-parallel model, and the collectives that join the shares."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Shard:
    """Rank `rank` of the `size` that share a model. A size of 1 needs no process group."""

    rank: int = 0
    size: int = 1
    group: Any = None
    """A torch.distributed process group. None is the default one."""

    def span(self, total: int) -> slice:
        """This rank's part of `total` items. The parts differ in length by at most one."""
        return slice(total * self.rank // self.size, total * (self.rank + 1) // self.size)

    def heads(self, total: int) -> slice:
        """This rank's heads. With fewer heads than ranks, neighbouring ranks hold copies of one."""
        span = self.span(total)
        return slice(span.start, max(span.stop, span.start + 1))

    def sum(self, partial: Tensor) -> Tensor:
        """Add up every rank's tensor, in place."""
        if self.size > 1 and partial.numel():
            dist.all_reduce(partial, group=self.group)
        return partial

    def join(self, columns: Tensor, total: int) -> Tensor:
        """Put every rank's `span(total)` of the columns side by side."""
        if self.size == 1:
            return columns
        spans = [Shard(rank, self.size).span(total) for rank in range(self.size)]
        widths = [span.stop - span.start for span in spans]
        padded = F.pad(columns, (0, max(widths) - columns.shape[1])).contiguous()
        parts = [torch.empty_like(padded) for _ in widths]
        dist.all_gather(parts, padded, group=self.group)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)


WHOLE = Shard()
