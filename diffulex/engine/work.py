"""What crosses the line between `schedule/` and `run/`: a step's work one way, and its results the other."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from diffulex.contract.strategy import Hook
from diffulex.kernels.batch import Batch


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


class Ask(NamedTuple):
    """The activations that are wanted of some rows of one span. Layers are numbered as in transformers' outputs."""

    span: int
    rows: Tensor
    hidden_states: frozenset[int]
    attentions: frozenset[int]


@dataclass
class Work:
    """All that one step asks of the device. It is plain data, and apart from soft vectors it is on the host."""

    batch: Batch
    table: np.ndarray
    """The sampler's `SETTINGS` for each of `batch.wanted`."""
    copies: Tensor | None = None
    """[2, n]: K/V slots, and those that they are copied to before the forward."""
    soft: Soft | None = None
    staged: list[range] = field(default_factory=list)
    """In rising order, the runs of predictions whose logits pass through stages. A stage sees each run whole."""
    hooks: list[Hooked] = field(default_factory=list)
    asks: list[Ask] = field(default_factory=list)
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
