"""LLaDA2.0, 2.1, 2.2 and DMax: one block-causal mixture of experts. Only 2.2 can be told apart, by a few keys."""

from dataclasses import replace
from typing import Any

from diffulex.models.architecture import Architecture, BlockRouting, ExpertsSpec, GroupedRouting, TensorNames
from diffulex.models.config_file import ConfigFile
from diffulex.models.families.llama import llama_layout
from diffulex.models.family import Family, trained_block_size

_NAMES = TensorNames(
    embedding="model.word_embeddings",
    qkv="attention.query_key_value",
    q_norm="attention.query_layernorm",
    k_norm="attention.key_layernorm",
    attention_out="attention.dense",
)


def _routing(config: ConfigFile) -> BlockRouting | GroupedRouting:
    scale = config.number("routed_scaling_factor", 2.5)
    if capacity := config.whole("expert_capacity", 0, low=0, nullable=True):
        return BlockRouting(block_size=config.whole("block_size"), capacity=capacity, scale=scale)
    return GroupedRouting(groups=config.whole("n_group", 8), kept_groups=config.whole("topk_group", 4), scale=scale)


def _llada2(config: ConfigFile) -> Architecture:
    dense = llama_layout(
        config,
        qkv_bias=config.flag("use_qkv_bias"),
        out_bias=config.flag("use_bias", True),
        # Some training code writes false and applies the norm all the same, so then the tensors decide.
        qk_norm=config.flag("use_qk_norm", True) or None,
        rope_share=0.5,
    )
    width = config.whole("moe_intermediate_size")
    experts = ExpertsSpec(
        count=config.whole("num_experts"),
        per_token=config.whole("num_experts_per_tok"),
        width=width,
        shared_width=width * config.whole("num_shared_experts", 0, low=0, nullable=True),
        routing=_routing(config),
    )
    first = config.whole("first_k_dense_replace", 0, low=0)
    layers = dense.layers[:first] + tuple(replace(layer, experts=experts) for layer in dense.layers[first:])
    return replace(dense, layers=layers, names=_NAMES, norm_eps=config.number("rms_norm_eps", 1e-5))


def _strategy_defaults(config: ConfigFile, generation: ConfigFile) -> dict[str, Any]:
    edit_ids = {key: config.whole(key, low=0) for key in ("delete_token_id", "split_token_id") if key in config}
    return {"confidence_from": "filtered"} | edit_ids | trained_block_size(config, generation)


LLADA2 = Family(
    name="llada2",
    architectures=("LLaDA2MoeModelLM",),
    model_types=("llada2_moe", "llada21_moe", "llada2_moe_veomni"),
    architecture=_llada2,
    inert_keys=(
        *("norm_topk_prob", "score_function", "moe_router_enable_expert_bias", "router_dtype", "rotary_dim"),
        *("norm_head", "norm_softmax", "use_rmsnorm", "using_split_qkv_in_self_attention"),
        *("use_sliding_window", "sliding_window", "max_window_layers"),
        *("n_group", "topk_group"),  # under block routing
    ),
    alignment="no_shift",
    strategies=("block", "multi_bd", "edit", "dmax"),
    keyed_strategies=(("delete_token_id", "indel"),),
    block_size=32,
    strategy_defaults=_strategy_defaults,
    mask_token="<|mask|>",
    mask_token_id=156895,
    stop_tokens=("<|endoftext|>", "<|role_end|>"),
)
