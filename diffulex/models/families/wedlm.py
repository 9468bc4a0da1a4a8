"""WeDLM: Qwen2.5 or Qwen3, trained to fill masks under causal attention."""

from diffulex.models.architecture import Architecture
from diffulex.models.config_file import ConfigFile
from diffulex.models.families.llama import llama_layout
from diffulex.models.families.qwen import CHATML_STOPS, QWEN_KEYS, with_windows
from diffulex.models.family import Family


def _wedlm(config: ConfigFile) -> Architecture:
    bias, qk_norm = config.flag("attention_bias", True), config.flag("qk_norm")
    return with_windows(llama_layout(config, qkv_bias=bias, out_bias=False, qk_norm=qk_norm), config)


WEDLM = Family(
    name="wedlm",
    architectures=("WeDLMForCausalLM",),
    model_types=("wedlm",),
    architecture=_wedlm,
    inert_keys=QWEN_KEYS,
    alignment="no_shift",
    strategies=("wedlm",),
    mask_token_id=151665,  # It has no spelling, and may lie beyond the tokenizer.
    stop_tokens=CHATML_STOPS,
)
