"""LLaDA: Llama's computation with full attention, under OLMo's names."""

from diffulex.models.architecture import Architecture, AttentionSpec, LayerSpec, TensorNames
from diffulex.models.config_file import ConfigFile
from diffulex.models.family import Family
from diffulex.models.rope import read_rope

_NAMES = TensorNames(
    embedding="model.transformer.wte",
    final_norm="model.transformer.ln_f",
    head="model.transformer.ff_out",
    layers="model.transformer.blocks",
    attention_norm="attn_norm",
    qkv=("q_proj", "k_proj", "v_proj"),
    attention_out="attn_out",
    mlp_norm="ff_norm",
    mlp=("ff_proj", "up_proj", "ff_out"),
)


def _llada(config: ConfigFile) -> Architecture:
    # The config class can describe many networks besides the published one.
    config.expect(block_type="llama", activation_type="silu", block_group_size=1, rope=True, alibi=False)
    config.expect(layer_norm_type="rms", layer_norm_with_affine=True, bias_for_layer_norm=False, include_bias=False)
    config.expect(multi_query_attention=False, attention_layer_norm=False, input_emb_norm=False, scale_logits=False)
    hidden, heads = config.whole("d_model"), config.whole("n_heads")
    attention = AttentionSpec(
        heads=heads,
        kv_heads=config.whole("n_kv_heads", heads, nullable=True),
        head_dim=hidden // heads,
        rope=read_rope(config, hidden // heads),
        scale=(hidden // heads) ** -0.5,
        qkv_bias=config.flag("include_qkv_bias"),
    )
    width = config.whole("mlp_hidden_size") if "mlp_hidden_size" in config else config.whole("mlp_ratio") * hidden
    return Architecture(
        hidden_size=hidden,
        vocab_size=config.whole("embedding_size" if "embedding_size" in config else "vocab_size"),
        max_positions=config.whole("max_sequence_length", 4096),
        layers=(LayerSpec(attention=attention, mlp_width=width),) * config.whole("n_layers"),
        norm_eps=config.number("rms_norm_eps", 1e-5),
        tied_head=config.flag("weight_tying"),
        names=_NAMES,
    )


LLADA = Family(
    name="llada",
    architectures=("LLaDAModelLM",),
    model_types=("llada",),
    architecture=_llada,
    inert_keys=(
        *("init_*", "precision", "flash_attention", "rope_full_precision", "alibi_bias_max"),
        *("attention_layer_norm_with_affine", "mlp_ratio", "vocab_size"),
        *("hidden_size", "num_attention_heads", "num_hidden_layers", "tie_word_embeddings"),  # transformers adds them
    ),
    alignment="no_shift",
    strategies=(
        "fast_dllm_v1",
        "semi_ar",
        "timestep",
        "adablock",
        "dkv_cache",
        "dpad",
        "wino",
        "dllm_cache",
        "sparse_dllm",
        "d2_cache",
        "klass",
        "daedal",
        "prophet",
    ),
    adapter_strategies=("d2f", "lopa"),
    mask_token="<|mdm_mask|>",
    mask_token_id=126336,
    stop_tokens=("<|eot_id|>", "<|endoftext|>"),
)
