"""What to make of the keys in config.json that a family didn't read."""

import json
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from diffulex.contract.errors import warn
from diffulex.models.config_file import ConfigFile

_INERT = (
    # What the file is and who wrote it.
    *("architectures", "model_type", "auto_map", "*name_or_path", "*_version", "transformers.js_config"),
    *("_commit_hash", "_from_model_config", "unsloth_*", "dtype", "torch_dtype", "tokenizer_class", "*_token_id"),
    # How transformers runs it.
    *("use_cache", "cache_implementation", "*attn_implementation*", "*experts_implementation", "pretraining_tp"),
    *("return_dict", "output_attentions", "output_hidden_states", "output_router_logits", "chunk_size_feed_forward"),
    *("id2label", "label2id", "problem_type", "quantization_config", "transformers_weights"),
    # How it was trained.
    *("*dropout", "initializer_range", "router_aux_loss_coef", "gradient_checkpointing"),
)

# Keys that change the function in some published model, each with the value that changes nothing.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("expert_capacity", "moe_expert_capacity_factor", "swiglu_limit", "clip_qkv"), 0),
    **dict.fromkeys(("final_logit_softcapping", "attn_logit_softcapping", "logits_soft_cap"), 0),
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "dual_chunk_attention_config"), 0),
    **dict.fromkeys(("llama_4_scaling_beta", "attn_temperature_tuning", "query_pre_attn_scalar"), 0),
    **dict.fromkeys(("attention_multiplier", "scale_depth", "no_rope_layers", "no_rope_layer_interval"), 0),
    **dict.fromkeys(("mrope_section", "rope_local_base_freq", "num_kv_shared_layers"), 0),
    **dict.fromkeys(("alibi", "rope_interleaved", "rope_interleave", "qk_norm", "use_qk_norm", "qk_layernorm"), False),
    **dict.fromkeys(("logit_scale", "logits_scaling", "embedding_multiplier", "residual_multiplier", "scale_emb"), 1),
}


def check_unread(config: ConfigFile, family: str, inert: Iterable[str]) -> None:
    """Refuse a key that is known to change the function, and warn of one that isn't known at all.

    `inert` holds glob patterns of the keys that have no effect in this family.
    """
    patterns, strangers = (*_INERT, *inert), []
    for section, key in config.unread():
        value = section.values[key]
        if any(fnmatchcase(key, pattern) for pattern in patterns):
            continue
        if key not in _NEUTRAL:
            strangers.append(key)
        elif value is not None and value != _NEUTRAL[key]:
            raise section.error(
                f"{key} is {json.dumps(value)}, which changes what the model computes and is not supported for {family}"
            )
    if strangers:
        warn(
            f"{config.origin} has keys that the family {family} doesn't know, and runs without: "
            f"{', '.join(dict.fromkeys(strangers))}. If one changes what the model computes, the results are wrong."
        )
