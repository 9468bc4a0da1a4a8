import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from diffulex import DiffulexWarning
from support.models import adapt, copy_tokenizer, edit_json, edit_tensors, inspect, load, logits_of, some_ids

SIZES = {
    "vocab_size": 320,
    "hidden_size": 56,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 7,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
    "bos_token_id": 317,
    "eos_token_id": 318,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 0.25, "high_freq_factor": 2.0}


@torch.no_grad()
def save_oracle(folder, model_type, max_shard_size="1GB", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.normal_(std=0.2 if parameter.dim() > 1 else 1)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    copy_tokenizer(folder)
    return model


@torch.inference_mode()
def assert_same_logits(folder, oracle):
    # Longer than max_position_embeddings, as a last block may be.
    ids = some_ids(70)
    torch.testing.assert_close(logits_of(load(folder), ids), oracle(ids[None]).logits[0], atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12}),
        ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
        ("qwen2", {"max_shard_size": "40KB"}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
        ("qwen3", {"head_dim": 16, "attention_bias": True}),
        ("qwen3", {"head_dim": 16, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 0}),
    ],
    ids=str,
)
def test_logits(tmp_path, model_type, settings):
    assert_same_logits(tmp_path, save_oracle(tmp_path, model_type, **settings))
    assert (tmp_path / "model.safetensors.index.json").exists() == ("max_shard_size" in settings)
    info = inspect(tmp_path)
    assert (info.family, info.alignment, info.default_strategy) == (model_type, "shift", "autoregressive")


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 3.0},
        LLAMA3,
        YARN,
        YARN | {"beta_fast": 2.0, "beta_slow": 0.1, "truncate": False, "attention_factor": 1.5},
        YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
    ],
    ids=str,
)
def test_rope_scaling_in_each_spelling(tmp_path, scaling):
    oracle = save_oracle(tmp_path, "llama", head_dim=32, rope_parameters=scaling | {"rope_theta": 500.0})
    assert_same_logits(tmp_path, oracle)

    expected = inspect(tmp_path).architecture
    oldest = {"type" if key == "rope_type" else key: value for key, value in scaling.items()}
    for spelling in (
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500}, "rope_scaling": oldest},
        {"rope_parameters": ..., "rope_theta": 500, "rope_scaling": scaling},
        {"rope_scaling": oldest},
    ):
        edit_json(tmp_path / "config.json", **spelling)
        assert inspect(tmp_path).architecture == expected


@pytest.mark.parametrize(
    ("model_type", "settings", "config", "family"),
    [
        ("llama", {}, {"architectures": ["StableDiffcoderForCausalLM"]}, "stable_diffcoder"),
        ("qwen3", {"head_dim": 16}, {"architectures": ["DreamForCausalLM"], "model_type": "Dream"}, "dream_reasoner"),
        (
            "qwen3_moe",
            {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1], "norm_topk_prob": False}
            | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
            {"architectures": ["SDARMoeForCausalLM"]},
            "sdar_moe",
        ),
    ],
)
def test_families_that_compute_what_a_stock_model_does(tmp_path, model_type, settings, config, family):
    oracle = save_oracle(tmp_path, model_type, **settings)
    edit_json(tmp_path / "config.json", **config)
    assert (inspect(tmp_path).family, inspect(tmp_path).alignment) == (family, "no_shift")
    assert_same_logits(tmp_path, oracle)


@torch.inference_mode()
def assert_read_alike(folder, length=60, **settings):
    ids, oracle = some_ids(length), transformers.AutoModelForCausalLM.from_pretrained(folder, **settings)
    torch.testing.assert_close(logits_of(load(folder), ids), oracle(ids[None]).logits[0], atol=2e-4, rtol=0)
    return oracle.config


@pytest.mark.parametrize(
    ("scaling", "outer", "length"),
    [
        (YARN | {"original_max_position_embeddings": 64}, {}, 256),
        ({"rope_type": "yarn", "factor": 2.0}, {}, 128),
        (YARN, {}, 64),
        (YARN, {"original_max_position_embeddings": 32}, 128),
        (LLAMA3, {"original_max_position_embeddings": 32}, 64),
        ({"rope_type": "linear", "factor": 2.0}, {}, 128),
        ({"rope_type": "dynamic", "factor": 2.0}, {}, 64),
        (
            {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [9.0] * 4},
            {"original_max_position_embeddings": 32},
            32,
        ),
    ],
    ids=str,
)
def test_scaling_sets_the_context_length(tmp_path, scaling, outer, length):
    save_oracle(tmp_path, "llama")
    edit_json(tmp_path / "config.json", rope_parameters=..., rope_theta=500.0, rope_scaling=scaling, **outer)
    assert inspect(tmp_path).max_positions == length
    assert_read_alike(tmp_path, length)


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
def test_a_key_that_is_left_out_has_transformers_default(tmp_path, model_type):
    save_oracle(tmp_path, model_type, num_attention_heads=32, num_key_value_heads=32, hidden_size=64)
    kept = ("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
    values = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({key: values[key] for key in kept}))
    assert inspect(tmp_path).max_positions == assert_read_alike(tmp_path).max_position_embeddings
    if model_type != "llama":
        edit_json(tmp_path / "config.json", use_sliding_window=True, max_window_layers=1)
        window = transformers.AutoConfig.from_pretrained(tmp_path).sliding_window
        assert [layer.attention.window for layer in inspect(tmp_path).architecture.layers] == [None, window]


def test_other_ways_to_save_the_tensors(tmp_path):
    oracle, file = save_oracle(tmp_path, "llama", tie_word_embeddings=True), tmp_path / "model.safetensors"
    name = "model.embed_tokens.weight"
    edit_tensors(file, {"lm_head.weight": load_file(file)[name], name: ...})
    assert_read_alike(tmp_path)
    oracle.model.save_pretrained(tmp_path)
    assert_read_alike(tmp_path)
    file.unlink()
    oracle.save_pretrained(tmp_path, variant="ema", max_shard_size="40KB")
    assert_read_alike(tmp_path, variant="ema")


def test_an_adapter_beside_the_weights_with_pefts_default_rank(tmp_path):
    adapt(save_oracle(tmp_path, "llama"), tmp_path, r=8)
    edit_json(tmp_path / "adapter_config.json", r=..., lora_alpha=...)
    with pytest.warns(DiffulexWarning, match="holds an adapter, which is applied"):
        assert_read_alike(tmp_path)
