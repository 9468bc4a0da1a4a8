"""What crosses the line between `schedule/` and `run/`: a step's work one way, and its results the other."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from diffulex.contract.strategy import Hook
from diffulex.kernels.batch import Batch
from diffulex.text.automaton import Automaton


class AdapterSlots(NamedTuple):
    """The adapter slots of a request's rows, with `Forward.adapter` on and off."""

    on: int = 0
    off: int = 0
    merged: str | None = None
    """Why it can't be off, if it can't."""


class Soft(NamedTuple):
    """The inputs of the rows that `Batch.is_soft` marks."""

    blends: np.ndarray | None
    """[T, width, 2] float32: each row's tokens and their weights."""
    vectors: list[tuple[Tensor, Tensor]]
    """Rows and their vectors, for each device that some are on."""


class Hooked(NamedTuple):
    """The first logit stage: a strategy's hook, on the predictions of one plan and its branches."""

    hook: Hook
    rows: range
    own: int
    """How many of the rows are the plan's own."""


class Bias(NamedTuple):
    """What is added to the logits of these tokens, and to all others'."""

    tokens: np.ndarray
    values: np.ndarray
    rest: float


class Biased(NamedTuple):
    """The second logit stage: a request's controls, on some of its predictions."""

    bias: Bias
    rows: np.ndarray


class Chain(NamedTuple):
    """The last logit stage: consecutive positions of an answer, whose tokens must be a path of the automaton."""

    automaton: Automaton
    state: int
    """Before the first position."""
    end: np.ndarray
    """For each state, whether the path may end there."""
    offset: int
    """Of the first position, within the answer."""
    least: int
    """No end token lies before this offset."""
    steps: np.ndarray
    """[positions, 2]: the prediction, which the last position has, and the class of the token that is there, or -1."""


class Ask(NamedTuple):
    """The activations that are wanted of some rows of one span. Layers are numbered as in transformers' outputs."""

    rows: Tensor
    slots: Tensor
    """Of the keys that they see."""
    hidden_states: frozenset[int]
    attentions: frozenset[int]


class StageGroup(NamedTuple):
    """The requests whose layer stages have the same function and arguments."""

    kind: type
    key: int
    function: Callable[..., Tensor] | None
    """None on the ranks that follow."""
    arguments: tuple[Any, ...]
    tables: dict[str, Tensor]
    """Each has a line for each request, padded with -1, and lists rows of the batch, slots or positions."""


class Layers(NamedTuple):
    """The layer stages of a launch."""

    groups: list[StageGroup]
    reuse: dict[str, Tensor]
    """Under `FreshRows`: the `rows` of its spans, their deltas' `places`, and those rows that may be `idle`."""
    fresh: int
    """How many rows of the batch each layer after the first computes."""

    def __bool__(self) -> bool:
        return bool(self.groups or self.reuse)

    def widened(self) -> "Layers":
        """With its tables padded to powers of two, so that few graphs serve all."""

        def padded(table: Tensor, axes: int) -> Tensor:
            wide = table.new_full(
                [1 << max(0, n - 1).bit_length() for n in table.shape[:axes]] + [*table.shape[axes:]], -1
            )
            wide[tuple(map(slice, table.shape))] = table
            return wide

        return self._with(
            [padded(table, 1 if index < len(self.reuse) else 2) for index, table in enumerate(self._tables)]
        )

    def packed(self) -> Tensor:
        """Its tables end to end, in an even length, which keeps what follows aligned."""
        flat = torch.cat([torch.zeros(0, dtype=torch.int64), *(table.flatten() for table in self._tables)])
        return F.pad(flat, (0, len(flat) % 2))

    def view_of(self, flat: Tensor) -> "Layers":
        """With tables of the same shapes, which lie at the start of `flat` as `packed` lays them out."""
        sizes = [table.numel() for table in self._tables]
        parts = flat[: sum(sizes)].split(sizes) if sizes else ()
        return self._with([part.view(table.shape) for part, table in zip(parts, self._tables, strict=True)])

    @property
    def _tables(self) -> list[Tensor]:
        return [*self.reuse.values(), *(table for group in self.groups for table in group.tables.values())]

    def _with(self, tables: list[Tensor]) -> "Layers":
        each = iter(tables)
        reuse = {name: next(each) for name in self.reuse}
        groups = [group._replace(tables={name: next(each) for name in group.tables}) for group in self.groups]
        return Layers(groups, reuse, self.fresh)


NO_LAYERS = Layers([], {}, 0)


class Swap(NamedTuple):
    """A preempted request's pages go to the host's memory, or come back. Without slots, what is there is dropped."""

    req_id: int
    slots: Tensor | None
    is_out: bool = False


@dataclass
class Work:
    """All that one step asks of the device. It is plain data, and apart from soft vectors it is on the host."""

    batch: Batch
    table: np.ndarray
    """The sampler's `SETTINGS` for each of `batch.wanted`."""
    copies: Tensor | None = None
    """[2, n]: K/V slots, and those that they are copied to before the forward."""
    swaps: list[Swap] = field(default_factory=list)
    """They follow the copies, in this order."""
    soft: Soft | None = None
    layers: Layers = NO_LAYERS
    logit_runs: list[range] = field(default_factory=list)
    """In rising order, the runs of predictions whose logits pass through stages. A stage sees each run whole."""
    hooks: list[Hooked] = field(default_factory=list)
    biased: list[Biased] = field(default_factory=list)
    chains: list[Chain] = field(default_factory=list)
    asks: list[Ask] = field(default_factory=list)
    recalled: tuple[Tensor, Tensor] | None = None
    """Predictions to compare with their position's last, and the places of those in the plane of outputs."""
    compared: Tensor | None = None
    """[2, n]: predictions of exact forwards, and those to compare them with."""
    is_eager: bool = False
    """The model holds a user's code, which a graph would skip."""


class Seen(NamedTuple):
    """The answer to an `Ask`: by layer, in float32 on the CPU."""

    hidden_states: dict[int, Tensor]
    """[rows, hidden_size]"""
    attentions: dict[int, Tensor]
    """[heads, rows, keys]"""


class Results(NamedTuple):
    rows: np.ndarray
    """The sampler's `RESULTS` for each prediction."""
    embeddings: Tensor | None
    """On the device, a row for each prediction, if any wanted its expected embedding."""
    hooks: list[np.ndarray | Exception]
    """For each hook, its values for each row of logits that it gave back, or else what it raised."""
    seen: list[Seen]
    groups: list[np.ndarray | Exception]
    """For each group of layer stages, what it folded, which is nothing for the other kinds, or what it raised."""
    divergences: np.ndarray
    """For each of `recalled` and then of `compared`: the KL divergence, and whether the best tokens are the same."""
