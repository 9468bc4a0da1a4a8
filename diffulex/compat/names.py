"""The engine options of the original Diffulex."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal

from diffulex.contract.options import Checked, option, options_of

STRATEGIES = ("d2f", "multi_bd", "dmax", "fast_dllm_v2", "diffusion_gemma")

STRATEGY_ALIASES = MappingProxyType(
    dict.fromkeys(("multi_block_diffusion", "block_diffusion", "fast_dllm"), "multi_bd")
)
FAMILY_ALIASES = MappingProxyType(
    dict.fromkeys(("llada2_moe", "llada2_mini", "llada2dot1_mini", "llada2_mini_dmax"), "llada2")
)
OPTION_ALIASES = MappingProxyType({"diffusion_block_size": "block_size", "max_num_seqs": "max_num_reqs"})

THRESHOLDS = (
    "add_block_threshold",
    "semi_complete_threshold",
    "accept_threshold",
    "token_stability_threshold",
    "edit_threshold",
    "remask_threshold",
)
"""The keys of `decoding_thresholds`."""

RENAMED = MappingProxyType(
    {
        "fdv2_use_block_cache": "use_block_cache",
        "diffusion_gemma_max_denoising_steps": "max_denoising_steps",
        "diffusion_gemma_t_min": "t_min",
        "diffusion_gemma_t_max": "t_max",
        "diffusion_gemma_confidence_threshold": "confidence_threshold",
        "diffusion_gemma_entropy_bound": "entropy_bound",
    }
)
"""Strategy options that differ in name only."""

DEFAULTS = MappingProxyType[str, Any](
    {"block_size": 32, "accept_threshold": 0.9, "edit_threshold": 0.0, "use_block_cache": True}
)
"""Where its strategies' defaults differ from ours or from a checkpoint's, by our names."""

DEFAULT_MAX_MODEL_LEN = 2048
UNSET_MASK_ID = 151666

INTERNALS = frozenset(
    {
        *("attn_impl", "kv_cache_layout", "k_cache_hdim_split_factor_x"),
        *("enable_prefill_cudagraph", "prefill_cudagraph_max_len", "enable_full_static_runner", "skip_warmup"),
        *("enable_torch_compile", "enable_cudagraph_torch_compile", "torch_compile_mode"),
        *("enable_vllm_layers", "moe_gemm_impl", "moe_dispatcher_backend", "expert_parallel_size"),
        *("deepep_mode", "deepep_num_max_dispatch_tokens_per_rank"),
        *("enable_vectorized_sampler", "enable_vectorized_sampler_compile", "dmax_force_prefill_active"),
        *("master_addr", "master_port", "distributed_backend", "distributed_timeout_seconds", "shm_name"),
        *("zmq_command_addr", "zmq_event_addr", "profiler_config", "log_file", "log_level"),
        *("multi_block_prefix_full", "eos", "tokenizer_vocab_size", "hf_config", "remask_threshold"),
        *("auto_max_nfe_warmup_steps", "auto_max_nfe_tpf_floor"),
    }
)
"""Options about its own machinery, and those that it never read. They are accepted, and have no effect."""


@dataclass(frozen=True, kw_only=True)
class Quirks(Checked):
    """The options whose values the translation has to read."""

    model_name: str | None = option(None, "Model family.")
    sampling_mode: Literal["naive", "edit"] | None = option(None, "With edit, filled tokens can be replaced.")
    block_size: int = option(32, "Positions in a block, or under fast_dllm_v2 in a sub-block.", low=1)
    buffer_size: int = option(4, "Most blocks in flight.", low=1)
    token_stability_threshold: float = option(0.0, "Above 0, a block opens once the last is full.", low=0, high=1)
    penalty_lambda: float = option(0.0, "Penalty on repeating the token to the left.")
    token_merge_mode: Literal["dmax_topk", "iter_smooth_topk"] = option("dmax_topk", "How DMax blends its inputs.")
    token_merge_renormalize: bool = option(True, "Rescale each blend.")
    token_merge_weight: float = option(1.0, "0 turns blending off.")
    dmax_sampler_fast_path: bool = option(False, "Count filled positions as certain.")
    diffusion_gemma_stability_threshold: int | None = option(None, "Equal steps, the current one included.", low=0)
    use_lora: bool | None = option(None, "Load the adapter at lora_path.")
    lora_path: str = option("", "Hub id or folder of the adapter.")
    mask_token_id: int | None = option(None, "Id of the mask token.", low=0)
    num_pages: int | None = option(None, "Pages in the K/V pool. -1 sizes it from free memory.", low=-1)
    tensor_parallel_size: int = option(1, "Devices that share one copy of the model.", low=1)
    data_parallel_size: int = option(1, "Copies of the model.", low=1)
    device_start: int = option(0, "The first GPU.", low=0)


ALL = frozenset(
    {
        *options_of(Quirks),
        *INTERNALS,
        *THRESHOLDS,
        *RENAMED,
        *OPTION_ALIASES,
        *("decoding_thresholds", "device_ids", "max_post_edit_steps", "token_merge_top_k"),
    }
)
"""Beside those of `EngineOptions` that mean the same here."""
