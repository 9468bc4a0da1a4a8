"""The network that a checkpoint describes, as plain data. Families write it, and the decoder is built from it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from diffulex.contract.errors import UsageError
from diffulex.models.rope import Rope


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """One layer's attention."""

    heads: int
    """Of queries."""
    kv_heads: int
    """Of keys, and of values."""
    head_dim: int
    """Channels in a head."""
    rope: Rope
    """From `read_rope`."""
    scale: float
    """Multiplies q.k before the softmax."""
    window: int | None = None
    """A sliding window, which includes the position itself."""
    qkv_bias: bool = False
    """The query, key and value projections have biases."""
    out_bias: bool = False
    """The output projection has one."""
    qk_norm: bool | None = False
    """None: if the checkpoint has its weights."""
    value_norm: bool = False
    """Each value head gets an RMS norm with no weight."""
    values_from_keys: bool = False
    """The key projection gives the values too."""

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise UsageError(f"The config's {self.heads} attention heads can't share {self.kv_heads} K/V heads evenly.")

    def splits_over(self, ranks: int) -> bool:
        """Whether this many ranks can share its heads."""
        return self.heads % ranks == 0 and (self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0)


@dataclass(frozen=True, kw_only=True)
class SoftmaxRouting:
    """The most probable experts, weighted by their probabilities."""

    normalize: bool
    """The chosen experts' weights are scaled to sum to 1."""


@dataclass(frozen=True, kw_only=True)
class GroupedRouting:
    """Sigmoid scores, with a bias for choosing only. Experts come from the best groups."""

    groups: int
    """Into which the experts fall."""
    kept_groups: int
    """From which a token's experts come."""
    scale: float
    """Multiplies the normalised weights."""


@dataclass(frozen=True, kw_only=True)
class BlockRouting:
    """Scores as in `GroupedRouting`. Experts come from the `capacity` best of the token's block of positions."""

    block_size: int
    """Positions in a block. Blocks count from position 0."""
    capacity: int
    """Experts that a block may use."""
    scale: float
    """Multiplies the normalised weights."""


@dataclass(frozen=True)
class ScaledRouting:
    """Normalised softmax routing on a normed input, with a learned scale for each expert."""


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """A mixture of gated MLPs."""

    count: int
    """Of experts."""
    per_token: int
    """How many each token passes through."""
    width: int
    """Of one expert."""
    routing: SoftmaxRouting | GroupedRouting | BlockRouting | ScaledRouting
    """How they are chosen and weighted."""
    shared_width: int = 0
    """Width of an MLP that every token passes through, if any."""

    def __post_init__(self) -> None:
        reachable = self.count
        if isinstance(self.routing, GroupedRouting):
            groups, kept = self.routing.groups, self.routing.kept_groups
            if self.count % groups or self.count < 2 * groups or kept > groups:
                raise UsageError(f"The config keeps {kept} of {groups} groups, which {self.count} experts can't form.")
            reachable = self.count // groups * kept
        if isinstance(self.routing, BlockRouting):
            reachable = min(reachable, self.routing.capacity)
        if self.per_token > reachable:
            raise UsageError(f"The config gives each token {self.per_token} experts, out of only {reachable}.")


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """One layer: attention, and then an MLP or experts."""

    attention: AttentionSpec
    """Its sizes and kind."""
    mlp_width: int
    """Of the gated MLP."""
    experts: ExpertsSpec | None = None
    """They replace the MLP, except in a sandwich layer, which runs both."""


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    """Module paths in the checkpoint, which are also the paths in its adapters. The defaults are Llama's."""

    embedding: str = "model.embed_tokens"
    """The input embedding."""
    final_norm: str = "model.norm"
    """The norm before the head."""
    head: str = "lm_head"
    """The output projection."""
    layers: str = "model.layers"
    """The names from here to `fused_experts` lie below `<layers>.<index>`."""
    attention_norm: str = "input_layernorm"
    """The norm before attention."""
    qkv: str | tuple[str, str, str] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    """One name if the checkpoint has them in one matrix: all query heads, then keys, then values."""
    q_norm: str = "self_attn.q_norm"
    """The norm of each query head."""
    k_norm: str = "self_attn.k_norm"
    """The norm of each key head."""
    attention_out: str = "self_attn.o_proj"
    """Attention's output projection."""
    mlp_norm: str = "post_attention_layernorm"
    """The norm before the MLP."""
    mlp: tuple[str, str, str] = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
    """Its gate, up and down projections."""
    router: str = "mlp.gate"
    """What scores the experts."""
    shared_expert: str = "mlp.shared_experts"
    """The MLP beside the experts."""
    experts: str = "mlp.experts"
    """The experts, one by one or stacked."""
    fused_experts: tuple[str, str] | None = None
    """Two tensors that some copies have in place of `experts`: all gate and up projections, and all down ones."""
    ignored: tuple[str, ...] = ("*.rotary_emb.inv_freq",)
    """Glob patterns of tensors that play no part in generating text."""


@dataclass(frozen=True, kw_only=True)
class SandwichSpec:
    """Layers with a norm on both sides of every branch, run in one mode for context rows and another for soft rows."""

    context_layers: str
    """Path of the layers that hold the context rows' own output scale."""
    conditioning: str
    """Path of the MLP that adds the self-conditioning signal to the embedding."""
    conditioning_width: int


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A decoder's sizes and parts, as plain data."""

    hidden_size: int
    """The width of the residual stream."""
    vocab_size: int
    """Rows of the embedding and the head."""
    max_positions: int
    """The longest text that the model takes, unless its RoPE is scaled."""
    layers: tuple[LayerSpec, ...]
    """From first to last."""
    norm_eps: float
    """Is added to the mean square in every RMS norm."""
    tied_head: bool
    """The head is the embedding's matrix."""
    names: TensorNames = TensorNames()
    """Where the checkpoint keeps each tensor."""
    mlp_bias: bool = False
    """The MLP's projections have biases."""
    activation: Literal["silu", "gelu_tanh"] = "silu"
    """Of the gated MLPs."""
    embedding_scale: float = 1.0
    """Multiplies the input embeddings."""
    logit_cap: float | None = None
    """The logits become cap * tanh(logits / cap)."""
    sandwich: SandwichSpec | None = None
    """For a self-conditioned model, whose layers have norms on both sides."""
    customize: Callable[[Any, Any], None] | None = None
    """Is called with the `Decoder` and its `Build`, to add tensors or replace modules before the weights are counted.

    It goes to other processes by name, so it is a function at the top of its file, or a `functools.partial` of one.
    """

    def parameters(self) -> int:
        """How many numbers the matrices hold. Norms and biases add next to nothing."""
        rows = self.vocab_size * (1 if self.tied_head else 2)
        for layer in self.layers:
            attention, experts = layer.attention, layer.experts
            rows += attention.head_dim * (2 * attention.heads + (2 - attention.values_from_keys) * attention.kv_heads)
            if experts is None or self.sandwich:
                rows += 3 * layer.mlp_width
            if experts is not None:
                rows += experts.count * (3 * experts.width + 1) + 3 * experts.shared_width
        return (rows + (3 * self.sandwich.conditioning_width if self.sandwich else 0)) * self.hidden_size

    def context_length(self) -> int:
        """`max_positions`, or what RoPE's scaling makes of it."""
        reaches = (layer.attention.rope.reach or self.max_positions for layer in self.layers)
        return min(reaches, default=self.max_positions)

    def routing_block(self) -> int:
        """How many positions choose their experts together."""
        routings = (layer.experts.routing for layer in self.layers if layer.experts)
        return math.lcm(*(routing.block_size for routing in routings if isinstance(routing, BlockRouting)))

    def tensor_parallel_sizes(self) -> tuple[int, ...]:
        """The numbers of ranks that can share this network, in rising order."""
        specs = {layer.attention for layer in self.layers}
        most = min(spec.heads for spec in specs)
        return tuple(size for size in range(1, most + 1) if all(spec.splits_over(size) for spec in specs))

    def check_tensor_parallel(self, size: int) -> None:
        """Refuse a number of ranks that can't share this network."""
        if size not in (sizes := self.tensor_parallel_sizes()):
            spec = next(layer.attention for layer in self.layers if not layer.attention.splits_over(size))
            raise UsageError(
                f"tensor_parallel_size {size} doesn't fit this model's {spec.heads} attention heads and "
                f"{spec.kv_heads} K/V heads. Sizes that fit: {', '.join(map(str, sizes))}."
            )
