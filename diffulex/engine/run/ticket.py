"""A step's results, on their way from the device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffulex.engine.work import Results, Seen


class Sampled(NamedTuple):
    """As in `Results`, but on the device."""

    rows: Tensor
    embeddings: Tensor | None = None
    hooks: Sequence[Tensor | Exception] = ()


class Ticket:
    """The copies are queued behind the step's work, so only `wait` holds the host up."""

    check: Callable[[], None] | None = None
    """Raises if the results can't be trusted."""

    def __init__(
        self,
        sampled: Sampled,
        seen: Sequence[Seen] = (),
        groups: Sequence[Tensor | Exception] = (),
        divergences: Tensor | None = None,
    ) -> None:
        self._sampled, self._seen, is_cuda = sampled, seen, sampled.rows.is_cuda
        self._extras = [*sampled.hooks, *groups, torch.zeros(0, 2).float() if divergences is None else divergences]
        values = [each.flatten() for each in self._extras if isinstance(each, Tensor) and each.numel()]
        self._values = torch.cat(values).to("cpu", non_blocking=is_cuda) if values else torch.zeros(0).float()
        self._rows = sampled.rows.to("cpu", non_blocking=is_cuda, copy=True)  # a graph would write them again
        self._done = torch.cuda.current_stream().record_event() if is_cuda else None

    def wait(self) -> Results:
        if self._done is not None:
            self._done.synchronize()
        if self.check is not None:
            self.check()
        values = iter(self._values.split([each.numel() for each in self._extras if isinstance(each, Tensor)]))
        found: list[Any] = [
            it if isinstance(it, Exception) else next(values).view(it.shape).numpy() for it in self._extras
        ]
        hooks, sampled = len(self._sampled.hooks), self._sampled
        return Results(self._rows.numpy(), sampled.embeddings, found[:hooks], [*self._seen], found[hooks:-1], found[-1])
