"""SDAR and SDAR-MoE: Qwen3 and Qwen3-MoE, trained on block-causal attention."""

from dataclasses import replace

from diffulex.models.architecture import Architecture, ExpertsSpec, SoftmaxRouting
from diffulex.models.config_file import ConfigFile
from diffulex.models.families.qwen import CHATML_STOPS, QWEN_KEYS, qwen3
from diffulex.models.family import Family

_TRAINING_KEYS = ("fuse_cross_entropy", "debug", "ep_size", "micro_forward", "skip_checkpoint", "use_deepep")


def _sdar_moe(config: ConfigFile) -> Architecture:
    dense = qwen3(config)
    # transformers 5 writes the count under the second name.
    count = config.whole("num_local_experts" if "num_local_experts" in config else "num_experts", low=0)
    if not count:
        return dense
    experts = ExpertsSpec(
        count=count,
        per_token=config.whole("num_experts_per_tok"),
        width=config.whole("moe_intermediate_size"),
        routing=SoftmaxRouting(normalize=config.flag("norm_topk_prob")),
    )
    step, kept_dense = config.whole("decoder_sparse_step", 1), config.indices("mlp_only_layers")
    layers = (
        layer if index in kept_dense or (index + 1) % step else replace(layer, experts=experts)
        for index, layer in enumerate(dense.layers)
    )
    return replace(dense, layers=tuple(layers))


SDAR = Family(
    name="sdar",
    architectures=("SDARForCausalLM",),
    model_types=("sdar",),
    architecture=qwen3,
    inert_keys=(*QWEN_KEYS, *_TRAINING_KEYS, "num_experts"),
    alignment="no_shift",
    strategies=("block", "multi_bd"),
    block_size=4,
    mask_token="<|MASK|>",
    mask_token_id=151669,
    stop_tokens=CHATML_STOPS,
)

SDAR_MOE = replace(
    SDAR, name="sdar_moe", architectures=("SDARMoeForCausalLM",), model_types=("sdar_moe",), architecture=_sdar_moe
)
