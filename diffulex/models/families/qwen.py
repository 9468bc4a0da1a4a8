"""Qwen2 and Qwen3, which most diffusion models start from."""

from dataclasses import replace

from diffulex.models.architecture import Architecture
from diffulex.models.config_file import ConfigFile
from diffulex.models.families.llama import as_transformers, llama_layout
from diffulex.models.family import Family

CHATML_STOPS = ("<|im_end|>", "<|endoftext|>")
# Diffusion models inherit the window's keys and never apply it. Qwen2's code has its biases whatever the config says.
QWEN_KEYS = ("use_sliding_window", "sliding_window", "max_window_layers", "layer_types", "attention_bias", "use_mrope")
_DEFAULTS = {"max_position_embeddings": 32768}


def qwen2(config: ConfigFile) -> Architecture:
    # No key states these biases.
    return llama_layout(config.with_defaults(**_DEFAULTS), qkv_bias=True, out_bias=False, qk_norm=False)


def qwen3(config: ConfigFile) -> Architecture:
    bias = config.flag("attention_bias")
    return llama_layout(config.with_defaults(**_DEFAULTS), qkv_bias=bias, out_bias=bias, qk_norm=True)


def sliding_layers(config: ConfigFile, default: list[bool]) -> list[bool]:
    """For each layer, whether `layer_types` gives it a sliding window."""
    types = config.texts("layer_types")
    if types and (len(types) != len(default) or set(types) - {"full_attention", "sliding_attention"}):
        raise config.error(f"layer_types must be full_attention or sliding_attention for each of {len(default)} layers")
    return [kind == "sliding_attention" for kind in types] or default


def with_windows(architecture: Architecture, config: ConfigFile) -> Architecture:
    config = config.with_defaults(sliding_window=4096)
    if not config.flag("use_sliding_window") or "sliding_window" not in config:
        return architecture
    first, window = config.whole("max_window_layers", 28, low=0), config.whole("sliding_window")
    sliding = sliding_layers(config, [index >= first for index in range(len(architecture.layers))])
    layers = (
        replace(layer, attention=replace(layer.attention, window=window)) if slides else layer
        for layer, slides in zip(architecture.layers, sliding, strict=True)
    )
    return replace(architecture, layers=tuple(layers))


QWEN2 = Family(
    name="qwen2",
    architectures=("Qwen2ForCausalLM", "Qwen2Model"),
    model_types=("qwen2",),
    architecture=lambda config: with_windows(qwen2(as_transformers(config, "qwen2")), config),
    inert_keys=QWEN_KEYS,
    alignment="shift",
    strategies=("autoregressive",),
    auto_tokenizer=True,
)

QWEN3 = replace(
    QWEN2,
    name="qwen3",
    architectures=("Qwen3ForCausalLM", "Qwen3Model"),
    model_types=("qwen3",),
    architecture=lambda config: with_windows(qwen3(as_transformers(config, "qwen3")), config),
)
