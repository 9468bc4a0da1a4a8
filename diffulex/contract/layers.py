"""Layer stages: what a strategy can have done inside each layer of a forward.

The strategy says how many rows or keys, and a function of its own says which, on the device. It gets the tensors of all
requests that name the same function and arguments, one request along the first axis, padded to one length. So it must
be pure, treat each request apart, and read no value on the host. Its tensors are float32.
"""

from collections import abc
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor

Plane = Literal["deltas", "outputs"]
"""What the engine can remember for each position of a request, in pages beside its K/V.

"deltas" is what each layer last added to the position's row, for `FreshRows`. "outputs" is the hidden state that it was
last predicted from, for `Wants.kl`.
"""


@dataclass(frozen=True, kw_only=True)
class FreshRows:
    """From layer 1 on, only some of the span's rows are computed. The others add what the layer last added to them.

    It needs the plane "deltas". A row that isn't computed keeps its stored key.
    """

    always: range
    """The positions that every layer computes."""
    among: range = range(0)
    """The positions that each layer chooses from. They all store their new values, chosen or not."""
    count: int = 0
    """How many of those each layer computes: the ones with the highest scores, and of equals the leftmost."""
    function: "abc.Callable[..., Tensor] | None" = None
    """From the new and the stored values, each [requests, rows, K/V heads * head size], to scores [requests, rows]."""
    arguments: tuple[Any, ...] = ()
    """Hashable data, which follows the tensors."""


@dataclass(frozen=True, kw_only=True)
class KeptKeys:
    """After its attention, each layer moves the K/V that it keeps to the positions from 0 up to `count`.

    Keys carry their rotation with them. So a later forward that starts at `count`, with `tokens`, `position_ids` and
    `predict_as` of the true positions, sees only those, and costs what any short forward does.
    """

    queries: range
    """The positions whose queries judge the keys."""
    among: abc.Sequence[int]
    """The positions whose keys are judged."""
    count: int
    """How many each layer keeps: the ones with the highest scores, and of equals the first."""
    function: "abc.Callable[..., Tensor]"
    """From the mean attention logit over those queries and all heads, [requests, keys], to scores. Padding is -inf."""
    arguments: tuple[Any, ...] = ()
    """Hashable data, which follows the tensors."""


@dataclass(frozen=True, kw_only=True)
class FoldedAttention:
    """Sends a value for each position back through the attention of all layers, and gives it as `Prediction.folded`.

    The values u start as ones. A layer's matrix A has the attention weights of each row that the forward computes,
    averaged over the heads, and the identity's row for the others.
    """

    function: "abc.Callable[..., Tensor]"
    """From u and u A, each [requests, positions], to the u that the layer before gets."""
    arguments: tuple[Any, ...] = ()
    """Hashable data, which follows the tensors."""


LayerStage = FreshRows | KeptKeys | FoldedAttention
