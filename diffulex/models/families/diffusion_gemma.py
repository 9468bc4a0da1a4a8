"""DiffusionGemma, text only: one stack that encodes the context causally and denoises a canvas."""

from typing import Any

from diffulex.models.architecture import (
    Architecture,
    AttentionSpec,
    ExpertsSpec,
    LayerSpec,
    SandwichSpec,
    ScaledRouting,
    TensorNames,
)
from diffulex.models.config_file import ConfigFile
from diffulex.models.families.qwen import sliding_layers
from diffulex.models.family import Family
from diffulex.models.rope import rope_from

_NAMES = TensorNames(
    embedding="model.decoder.embed_tokens",
    final_norm="model.decoder.norm",
    layers="model.decoder.layers",
    mlp_norm="pre_feedforward_layernorm",
    router="router",
    experts="experts",
    ignored=("model.encoder.vision_tower.*", "model.encoder.embed_vision.*"),
)
_DEFAULT_ROPE = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_GENERATION_KEYS = ("max_denoising_steps", "t_max", "t_min", "stability_threshold", "confidence_threshold")


def _attention(text: ConfigFile, index: int, sliding: bool) -> AttentionSpec:
    head_dim, kv_heads = text.whole("head_dim", 256), text.whole("num_key_value_heads", 4)
    if "per_layer_config" in text:
        layers = text.section("per_layer_config")
        # Indices may be padded with zeros.
        own = layers.section(next((key for key in layers.values if key.isdecimal() and int(key) == index), ""))
        head_dim, kv_heads = own.whole("head_dim", head_dim), own.whole("num_key_value_heads", kv_heads)
    elif not sliding:
        head_dim, kv_heads = (
            text.whole("global_head_dim", 512),
            text.whole("num_global_key_value_heads", kv_heads, nullable=True),
        )
    ropes = text.section("rope_parameters") if "rope_parameters" in text else ConfigFile(_DEFAULT_ROPE)
    return AttentionSpec(
        heads=text.whole("num_attention_heads"),
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope=rope_from(ropes.section("sliding_attention" if sliding else "full_attention"), head_dim),
        scale=1.0,
        window=text.whole("sliding_window", 512) if sliding else None,
        qkv_bias=text.flag("attention_bias"),
        out_bias=text.flag("attention_bias"),
        qk_norm=True,
        value_norm=True,
        values_from_keys=not sliding,
    )


def _diffusion_gemma(config: ConfigFile) -> Architecture:
    config.expect(tie_word_embeddings=True)
    text = config.section("text_config")
    text.expect(hidden_activation="gelu_pytorch_tanh", tie_word_embeddings=True, attention_k_eq_v=True)
    if "use_bidirectional_attention" in text:
        text.expect(use_bidirectional_attention="vision")
    hidden, width, depth = text.whole("hidden_size"), text.whole("intermediate_size"), text.whole("num_hidden_layers")
    experts = ExpertsSpec(
        count=text.whole("num_experts"),
        per_token=text.whole("top_k_experts"),
        width=text.whole("moe_intermediate_size"),
        routing=ScaledRouting(),
    )
    # The last layer has full attention whatever the config says, as in transformers.
    sliding = [*sliding_layers(text, [index % 6 != 5 for index in range(depth)])[:-1], False]
    return Architecture(
        hidden_size=hidden,
        vocab_size=text.whole("vocab_size"),
        max_positions=text.whole("max_position_embeddings", 131072),
        layers=tuple(
            LayerSpec(attention=_attention(text, index, slides), mlp_width=width, experts=experts)
            for index, slides in enumerate(sliding)
        ),
        norm_eps=text.number("rms_norm_eps", 1e-6),
        tied_head=True,
        names=_NAMES,
        activation="gelu_tanh",
        embedding_scale=hidden**0.5,
        logit_cap=text.number("final_logit_softcapping", 30.0),
        sandwich=SandwichSpec(
            context_layers="model.encoder.language_model.layers",
            conditioning="model.decoder.self_conditioning",
            conditioning_width=width,
        ),
    )


def _strategy_defaults(config: ConfigFile, generation: ConfigFile) -> dict[str, Any]:
    return (
        {"canvas_length": config.whole("canvas_length", 256)}
        | generation.pick(**{key: key for key in _GENERATION_KEYS})
        | generation.section("sampler_config").pick(entropy_bound="entropy_bound")
    )


DIFFUSION_GEMMA = Family(
    name="diffusion_gemma",
    architectures=("DiffusionGemmaForBlockDiffusion",),
    model_types=("diffusion_gemma",),
    architecture=_diffusion_gemma,
    inert_keys=(
        *("vision_*", "audio_config", "global_head_dim", "num_global_key_value_heads"),
        *("sliding_window", "sliding_attention"),  # in a model without such a layer
    ),
    alignment="no_shift",
    strategies=("diffusion_gemma",),
    strategy_defaults=_strategy_defaults,
    auto_tokenizer=True,
)
