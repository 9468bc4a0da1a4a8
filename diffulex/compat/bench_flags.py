"""The flags that only the original Diffulex's benchmark has. They work with its config files."""

import argparse
from typing import Any

from diffulex.compat import names
from diffulex.contract.options import options_of
from diffulex.profiler import ProfilerOptions

_WITH_VALUE = (
    *("sampling_mode", "remask_threshold", "token_merge_mode", "token_merge_weight", "log_file", "log_level"),
    *("attn_impl", "kv_cache_layout", "moe_gemm_impl", "moe_dispatcher_backend", "expert_parallel_size"),
    *("deepep_mode", "deepep_num_max_dispatch_tokens_per_rank", "prefill_cudagraph_max_len", "torch_compile_mode"),
    *("auto_max_nfe_warmup_steps", "auto_max_nfe_tpf_floor"),
)
_SWITCHES = (
    *("use_lora", "token_merge_renormalize", "multi_block_prefix_full", "enable_vllm_layers"),
    *("enable_prefill_cudagraph", "enable_full_static_runner", "enable_torch_compile"),
    "enable_cudagraph_torch_compile",
)


def add_original_flags(parser: argparse.ArgumentParser) -> None:
    """Call it last: a strategy's own option keeps its flag."""

    def add(name: str, dest: str, **how: Any) -> None:
        if (flag := "--" + name.replace("_", "-")) not in parser._option_string_actions:
            parser.add_argument(flag, dest=dest, default=argparse.SUPPRESS, help=argparse.SUPPRESS, **how)

    switches = dict.fromkeys(_WITH_VALUE, False) | dict.fromkeys(_SWITCHES, True)
    switches |= {name: declared.kind is bool for name, declared in options_of(ProfilerOptions).items()}
    for name, is_switch in switches.items():
        add(name, f"engine.{name}", action=argparse.BooleanOptionalAction if is_switch else "store")
    for theirs, ours in names.OPTION_ALIASES.items():
        add(theirs, f"engine.{ours}")
    add("engine_arg", "engine.engine_arg", action="append")
    add("dataset", "eval.dataset_name")
    add("dataset_split", "eval.dataset_split")
