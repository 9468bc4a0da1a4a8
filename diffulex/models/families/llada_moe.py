"""LLaDA-MoE: Qwen3-MoE's layer with full attention. Its `model_type` is that of the dense LLaDA."""

from diffulex.models.architecture import (
    Architecture,
    AttentionSpec,
    ExpertsSpec,
    LayerSpec,
    SoftmaxRouting,
    TensorNames,
)
from diffulex.models.config_file import ConfigFile
from diffulex.models.families.llada import LLADA
from diffulex.models.families.llada2 import LLADA2
from diffulex.models.family import Family
from diffulex.models.rope import read_rope

_NAMES = TensorNames(shared_expert="shared_expert", fused_experts=("mlp.w1", "mlp.w2"))


def _llada_moe(config: ConfigFile) -> Architecture:
    config.expect(hidden_act="silu", moe_router_enable_expert_bias=False)
    hidden, heads = config.whole("hidden_size"), config.whole("num_attention_heads")
    attention = AttentionSpec(
        heads=heads,
        kv_heads=config.whole("num_key_value_heads", heads, nullable=True),
        head_dim=hidden // heads,
        rope=read_rope(config, hidden // heads),
        scale=(hidden // heads) ** -0.5,
        qkv_bias=config.flag("attention_bias"),
        out_bias=config.flag("attention_bias"),
        qk_norm=config.flag("qk_layernorm"),
    )
    experts = ExpertsSpec(
        count=config.whole("num_experts"),
        per_token=config.whole("num_experts_per_tok"),
        width=config.whole("expert_intermediate_size"),
        shared_width=config.whole("shared_expert_intermediate_size", 0, nullable=True),
        routing=SoftmaxRouting(normalize=False),  # whatever norm_topk_prob says
    )
    sparse, depth = config.indices("moe_layer_freq"), config.whole("num_hidden_layers")
    if len(sparse) != depth:
        raise config.error(f"moe_layer_freq must have an entry for each of {depth} layers")
    width = 0 if all(sparse) else config.whole("dense_intermediate_size")
    return Architecture(
        hidden_size=hidden,
        vocab_size=config.whole("vocab_size"),
        max_positions=config.whole("max_position_embeddings"),
        layers=tuple(LayerSpec(attention=attention, mlp_width=width, experts=experts if on else None) for on in sparse),
        norm_eps=config.number("rms_norm_eps", 1e-5),
        tied_head=config.flag("tie_word_embeddings"),
        names=_NAMES,
    )


LLADA_MOE = Family(
    name="llada_moe",
    architectures=("LLaDAMoEModel", "LLaDAMoEModelLM", "FusedLLaDAMoEModelLM"),
    model_types=("lladamoe",),
    architecture=_llada_moe,
    inert_keys=(
        *("norm_topk_prob", "moe_router_score_function", "routed_scaling_factor", "router_num_group"),
        *("router_topk_group", "dense_intermediate_size", "head_dim"),
    ),
    alignment="no_shift",
    strategies=LLADA.strategies,
    mask_token=LLADA2.mask_token,
    mask_token_id=LLADA2.mask_token_id,
    stop_tokens=LLADA2.stop_tokens,
)
