"""The flags that only the original Diffulex's server has."""

import argparse
from typing import Any

from diffulex.compat.options import accept_original, from_original
from diffulex.contract.engine_options import EngineOptions
from diffulex.contract.errors import UsageError
from diffulex.contract.options import options_of

PREFIX = "original."
"""Of these flags' names among the parsed arguments."""
_WITH_VALUE = (
    "sampling_mode",
    "remask_threshold",
    "device_ids",
    "zmq_command_addr",
    "zmq_event_addr",
    "master_addr",
    "master_port",
    "distributed_timeout_seconds",
    "attn_impl",
    "kv_cache_layout",
    "moe_gemm_impl",
    "moe_dispatcher_backend",
    "deepep_mode",
    "deepep_num_max_dispatch_tokens_per_rank",
    "prefill_cudagraph_max_len",
    "torch_compile_mode",
    "auto_max_nfe_warmup_steps",
    "auto_max_nfe_tpf_floor",
)
_SWITCHES = {
    "--use-lora": ("use_lora", True),
    "--disable-prefix-caching": ("enable_prefix_caching", False),
    "--disable-prefill-cudagraph": ("enable_prefill_cudagraph", False),
    "--disable-full-static-runner": ("enable_full_static_runner", False),
    "--disable-torch-compile": ("enable_torch_compile", False),
    "--enable-cudagraph-torch-compile": ("enable_cudagraph_torch_compile", True),
}


def add_original_flags(parser: argparse.ArgumentParser) -> None:
    hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
    for name in _WITH_VALUE:
        parser.add_argument("--" + name.replace("_", "-"), dest=PREFIX + name, **hidden)
    for flag, (name, value) in _SWITCHES.items():
        parser.add_argument(flag, dest=PREFIX + name, action="store_const", const=value, **hidden)


def with_original_flags(
    model: str, options: dict[str, Any], theirs: dict[str, Any], has_config: bool, as_module: bool
) -> dict[str, Any]:
    """The arguments of `Diffulex`. A command line that was written for the original keeps its meaning and defaults.

    It shows by a flag that only the original has, or by the original's command with --model-name, which it needs.
    """
    if not has_config:
        return (from_original if as_module and "model_name" in options else accept_original)(model, options | theirs)
    if foreign := sorted(theirs.keys() - options_of(EngineOptions).keys()):
        # They would have the file's settings read in the original's meaning too.
        raise UsageError(f"--config can't be mixed with the original Diffulex's flags: {', '.join(foreign)}.")
    return options | theirs
