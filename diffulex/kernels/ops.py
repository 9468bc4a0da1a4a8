"""All that a model or a sampler asks of a device. Activations are [rows, features], in the model's dtype."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from diffulex.kernels.batch import Batch
from diffulex.kernels.choosing import Chosen
from diffulex.kernels.linear import Activation, Experts, Linear, Mixer, Routing
from diffulex.kernels.matrix import Matrix, Product
from diffulex.kernels.pool import Pool

UNRECORDED_ROWS = 4096
"""No graph holds a forward of more, so there an op may read values on the host even if the ops are `capturable`."""


@dataclass(frozen=True)
class Rotation:
    """One forward's RoPE angles, from `Ops.rotation`. A dimension becomes itself * cos + its partner * sin."""

    cos: Tensor
    """[T, 1, 2F] float32"""
    sin: Tensor
    """[T, 1, 2F] float32, negated in the first half."""


@dataclass(frozen=True, kw_only=True)
class HeadNorms:
    """RMS norms over each head, before RoPE."""

    eps: float
    q_weight: Tensor
    k_weight: Tensor
    values: bool = False
    """Normalise the values too, with no weight."""


class DenseLayer(NamedTuple):
    """All that a layer of pre-norm attention and a pre-norm gated MLP computes with."""

    linears: tuple[Linear, Linear, Linear, Linear]
    """Attention's input and output, and the MLP's."""
    gains: tuple[Tensor, Tensor]
    """Of the norms before attention and before the MLP."""
    eps: tuple[float, float]
    norms: HeadNorms | None
    activation: Activation


class Attention(ABC):
    """One forward's access to the pool, from `Ops.attention`. A layer calls `write`, and then `read`."""

    @abstractmethod
    def write(self, layer: int, qkv: Tensor, rotation: Rotation, norms: HeadNorms | None = None) -> Tensor:
        """Normalise and rotate queries and keys, store keys and values, and return the queries for `read`.

        `qkv` is [T, (heads + 2 * kv_heads) * head_dim]. Without the last kv_heads, the values are the keys as they
        came in. The next `write` may overwrite the queries.
        """

    @abstractmethod
    def read(self, layer: int, queries: Tensor, *, wanted_only: bool = False) -> Tensor:
        """Attend over the pool. Gives [T, heads * head_dim], or with `wanted_only` the N rows of `batch.wanted`."""

    def layers(self, x: Tensor, fused: Sequence[Any], rotations: Sequence[Rotation]) -> tuple[Tensor, Tensor]:
        """Run x through the model's first layers, from `Ops.fuse`, each with its rotation. Gives (x, residual).

        The model's last layer keeps only `batch.wanted`.
        """
        raise NotImplementedError


Attender = Callable[[Batch, Pool], Attention]
"""A candidate for `Ops.attention`."""


class Ops(ABC):
    name: str
    capturable: bool
    """No op reads a tensor's values on the host, so a CUDA graph can record them."""
    fuses = False
    """It has `fuse` and `Attention.layers`."""
    chosen_attention: Chosen[Attender] | None = None

    def products(self, matrix: Matrix, rows: int, dtype: torch.dtype) -> dict[str, Product]:
        """The candidates for about so many rows, by name and with the default first. So are the next two."""
        return {}

    def mixers(self, experts: Experts, picks: int, dtype: torch.dtype) -> dict[str, Mixer]:
        return {}

    def attenders(self, pool: Pool, rows: int) -> dict[str, Attender]:
        return {}

    def fuse(self, layer: DenseLayer, dtype: torch.dtype) -> Any:
        """The layer as `Attention.layers` takes it, or None. It holds while the weights stay where they are."""
        return None

    @abstractmethod
    def pack(self, model: nn.Module) -> None:
        """Lay a loaded model's `Linear` and `Experts` weights out as these ops multiply them. Call it once."""

    @abstractmethod
    def norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        """RMS norm over the last axis. Statistics are in float32."""

    @abstractmethod
    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """The norm of x + residual, and that sum. `x` may be overwritten; `residual` is left alone."""

    @abstractmethod
    def act_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """activation(first half) * second half. `gate_up` may be overwritten."""

    def product_in_float32(self, x: Tensor, matrix: Matrix) -> Tensor:
        """For a float32 matrix, and rows of any dtype."""
        return matrix.product(x.float())

    @abstractmethod
    def route(
        self, logits: Tensor, routing: Routing, bias: Tensor | None = None, gains: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`chosen` and `weights` for `experts`, best first, from a router's [T, experts] logits.

        `bias` is added to the scores for choosing only, and `gains` multiplies the weights last. Both are float32, with
        an entry for each expert. Whatever the logits hold, a row's experts exist and differ.
        """

    @abstractmethod
    def experts(
        self, x: Tensor, experts: Experts, chosen: Tensor, weights: Tensor, shared: tuple[Matrix, Matrix] | None = None
    ) -> Tensor:
        """The sum over j of weights[t, j] * MLP[chosen[t, j]](x[t]), taken in float32.

        `chosen` is [T, k] int64, and `weights` [T, k] float32. `shared` is the gate_up and down of one more MLP, which
        `experts.are_like`, and which every row takes with a weight of 1.
        """

    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> Rotation:
        """Angles for `Attention.write`: dimension j pairs with j + F, and those from 2F on pass through.

        `frequencies` is [F] float32. `scale` multiplies both cosine and sine.
        """
        angles = positions[:, None, None] * frequencies
        cos, sin = (angles.cos(), angles.sin()) if scale == 1 else (angles.cos() * scale, angles.sin() * scale)
        return Rotation(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))

    @abstractmethod
    def attention(self, batch: Batch, pool: Pool) -> Attention:
        """Work out, once for all layers, what the batch writes and reads. The batch is on the pool's device."""

    @abstractmethod
    def sample(self, logits: Tensor, num_tokens: int, settings: Tensor, best: int) -> Tensor:
        """Reduce each row of `logits`, which is [n, V] and contiguous, and may be overwritten.

        `settings` is n of `sampling.SETTINGS`, viewed as int32, and `best` is the most tokens that a row lists. The
        result is [n, len(RESULTS) + best * len(BEST)] float32, which holds ids below 2**24 exactly. What a row didn't
        ask for is undefined, and what it did depends neither on that nor on the other rows.

        Ids from `num_tokens` on, and the row's banned id, are out before the softmax. Ties go to the lowest id. A NaN
        or +inf among the candidates gives NaN probabilities, with ids below `num_tokens`.

        The draw is by Gumbel-max, and its noise is a hash of the seed, the position and the id. So every request has
        its own generator on any device, and rounding changes a draw only at a near-tie.
        """
