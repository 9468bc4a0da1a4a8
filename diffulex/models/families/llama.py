"""Llama, and the config layout that most other families share with it."""

import inspect

from diffulex.models.architecture import Architecture, AttentionSpec, LayerSpec
from diffulex.models.config_file import ConfigFile
from diffulex.models.family import Family
from diffulex.models.rope import read_rope


def llama_layout(
    config: ConfigFile,
    *,
    qkv_bias: bool,
    out_bias: bool,
    qk_norm: bool | None,
    mlp_bias: bool = False,
    rope_share: float = 1.0,
) -> Architecture:
    """The network of a config with Llama's keys. `rope_share` stands in for a missing `partial_rotary_factor`."""
    is_gelu = config.text("hidden_act", "") == "gelu_pytorch_tanh"
    if not is_gelu and config.text("hidden_act", "") != "swish":
        config.expect(hidden_act="silu")
    hidden, heads = config.whole("hidden_size"), config.whole("num_attention_heads")
    head_dim = config.whole("head_dim", hidden // heads, nullable=True)
    attention = AttentionSpec(
        heads=heads,
        kv_heads=config.whole("num_key_value_heads", heads, nullable=True),
        head_dim=head_dim,
        rope=read_rope(config, head_dim, share=rope_share),
        scale=head_dim**-0.5,
        qkv_bias=qkv_bias,
        out_bias=out_bias,
        qk_norm=qk_norm,
    )
    layer = LayerSpec(attention=attention, mlp_width=config.whole("intermediate_size"))
    return Architecture(
        hidden_size=hidden,
        vocab_size=config.whole("vocab_size"),
        max_positions=config.whole("max_position_embeddings", 2048, nullable=True),
        layers=(layer,) * config.whole("num_hidden_layers"),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        tied_head=config.flag("tie_word_embeddings"),
        mlp_bias=mlp_bias,
        activation="gelu_tanh" if is_gelu else "silu",
    )


def llama(config: ConfigFile) -> Architecture:
    bias = config.flag("attention_bias")
    return llama_layout(config, qkv_bias=bias, out_bias=bias, qk_norm=False, mlp_bias=config.flag("mlp_bias"))


def as_transformers(config: ConfigFile, model_type: str) -> ConfigFile:
    """With the sizes that transformers' config class takes for missing keys."""
    from transformers import CONFIG_MAPPING

    if "partial_rotary_factor" in config:  # which its Llama and Qwen ignore, or fail on
        config.expect(partial_rotary_factor=1)
    declared = inspect.signature(CONFIG_MAPPING[model_type]).parameters
    sizes = {key: each.default for key, each in declared.items() if type(each.default) is int}
    return config.with_defaults(**sizes)


LLAMA = Family(
    name="llama",
    architectures=("LlamaForCausalLM", "LlamaModel"),
    model_types=("llama",),
    architecture=lambda config: llama(as_transformers(config, "llama")),
    inert_keys=("is_llama_config",),
    alignment="shift",
    strategies=("autoregressive",),
    auto_tokenizer=True,
)
