import re

import pytest
import torch
from safetensors.torch import load_file

from diffulex.contract.errors import DiffulexWarning, UsageError
from support.models import (
    ADAPTERS,
    CHECKPOINTS,
    adapt,
    copy_of,
    edit_json,
    edit_tensors,
    inspect,
    load,
    logits_of,
    skeleton,
    some_ids,
)

pytestmark = pytest.mark.filterwarnings("error::diffulex.DiffulexWarning")

DREAM = CHECKPOINTS / "dream"
Q = "base_model.model.model.layers.0.self_attn.q_proj"
LLADA_MODULES = ["q_proj", "k_proj", "v_proj", "attn_out", "ff_proj", "up_proj", "ff_out", "transformer.ff_out"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *[("llada", {"target_modules": [module]}) for module in LLADA_MODULES],
        ("sdar", {"target_modules": ["v_proj", "up_proj"], "use_rslora": True, "rank_pattern": {"v_proj": 9}}),
        ("sdar", {"target_modules": ["k_proj", "q_proj"], "alpha_pattern": {"1.*q_proj": 20, "._proj": 1}}),
        ("sdar-moe", {"target_modules": r".*(mlp\.gate|experts\.[1-5]\.(up|down)_proj)"}),
        ("llada2", {"target_modules": ["query_key_value", "dense", "gate_proj", "down_proj"]}),
    ],
    ids=str,
)
def test_logits_equal_those_of_pefts_merge(tmp_path, name, settings):
    base, merged, ids = CHECKPOINTS / name, copy_of(CHECKPOINTS / name, tmp_path), some_ids()
    adapted = adapt(skeleton(base), tmp_path / "adapter", **settings)
    edit_tensors(merged / "model.safetensors", adapted.merge_and_unload().state_dict())
    expected = logits_of(load(merged), ids)
    assert (expected - logits_of(load(base), ids)).abs().max() > 0.1
    for merge in (False, True):
        model = load(base, lora_path=tmp_path / "adapter", pre_merge_lora=merge)
        torch.testing.assert_close(logits_of(model, ids), expected, atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
def test_an_adapter_on_a_tied_head_leaves_the_embedding_alone(tmp_path):
    from transformers import Qwen3ForCausalLM

    base, ids = CHECKPOINTS / "a2d-qwen3", some_ids()
    oracle = adapt(Qwen3ForCausalLM.from_pretrained(base), tmp_path, target_modules=["lm_head", "o_proj"])
    with torch.inference_mode():
        expected = oracle(ids[None]).logits[0]
    for merge in (False, True):
        model = load(base, lora_path=tmp_path, pre_merge_lora=merge)
        torch.testing.assert_close(logits_of(model, ids), expected, atol=1e-3, rtol=0)


@pytest.fixture
def adapter(tmp_path):
    return copy_of(ADAPTERS / "dream-qv", tmp_path)


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {f"{Q}.lora_B.weight": ...},
        {f"{Q}.lora_A.weight": torch.zeros(5, 64)},
        {f"{Q}.lora_B.weight": torch.zeros(65, 4)},
        {f"{Q}.lora_magnitude_vector": torch.zeros(64)},
        {f"{Q.replace('.0.', '.3.')}.lora_A.weight": torch.zeros(4, 64)},
        {"base_model.model.model.embed_tokens.lora_embedding_A": torch.zeros(4, 320)},
        {"base_model.model.model.norm.weight": torch.zeros(64)},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_tensor_that_cannot_be_placed_is_named(adapter, changes, merge):
    edit_tensors(adapter / "adapter_model.safetensors", changes)
    with pytest.raises(UsageError, match=re.escape(next(iter(changes)))):
        load(DREAM, lora_path=adapter, pre_merge_lora=merge)


@pytest.mark.parametrize(
    "setting",
    [
        {"peft_type": "IA3"},
        {"layer_replication": [[0, 9]]},
        {"init_lora_weights": "corda"},
        {"init_lora_weights": "pissa_niter_4"},
        {"alpha_pattern": {"(": 2}},
        {"r": 0},
        {"a_future_feature": {"on": True}},
    ],
    ids=str,
)
def test_an_unsupported_feature_is_named(adapter, setting):
    edit_json(adapter / "adapter_config.json", **setting)
    with pytest.raises(UsageError, match=rf"adapter_config\.json.*\b{next(iter(setting))}\b"):
        inspect(DREAM, lora_path=adapter)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"use_dora": True}, "incomplete.* lacks .*lora_magnitude_vector"),
        ({"lora_bias": True}, r"incomplete.* lacks .*lora_B\.bias"),
        ({"modules_to_save": ["lm_head"]}, r"incomplete.*lm_head\.weight"),
        ({"target_modules": ["q_proj", "o_proj"]}, r"incomplete.*layers\.0\.self_attn\.o_proj"),
        ({"trainable_token_indices": [1]}, "incomplete.*trainable_token_indices"),
        ({"alora_invocation_tokens": [1]}, "can't be merged.*aLoRA"),
        ({"use_dora": True, "lora_bias": True}, "adapter_config.json: peft refuses it.*DoRA"),
    ],
    ids=str,
)
def test_an_adapter_that_lacks_what_its_config_names(adapter, setting, message):
    edit_json(adapter / "adapter_config.json", **setting)
    with pytest.raises(UsageError, match=message):
        load(DREAM, lora_path=adapter)


def test_unknown_settings_that_are_off_are_fine(adapter):
    edit_json(adapter / "adapter_config.json", first=None, second=False, third={})
    assert inspect(DREAM, lora_path=adapter).adapter.settings["r"] == 4


def test_a_pattern_that_matches_nothing_gets_a_warning(adapter):
    edit_json(adapter / "adapter_config.json", alpha_pattern={"proj": 1})
    with pytest.warns(DiffulexWarning, match="'proj' .* matches no adapted module"):
        load(DREAM, lora_path=adapter)


def test_an_adapter_without_tensors(adapter):
    file = adapter / "adapter_model.safetensors"
    edit_tensors(file, dict.fromkeys(load_file(file), ...))
    with pytest.raises(UsageError, match="holds no tensors"):
        load(DREAM, lora_path=adapter)


def test_an_adapter_for_another_base_gets_a_warning(tmp_path, adapter):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="Dream-org/Dream-v0-Instruct-7B")
    for name in ("dream_v0_instruct_7b", "models--Dream-org--Dream-v0-Instruct-7B/snapshots/c0ffee"):
        same = copy_of(DREAM, tmp_path / name).rename(tmp_path / "moved").replace(tmp_path / name)
        assert inspect(same, lora_path=adapter).adapter.base_name == "Dream-org/Dream-v0-Instruct-7B"
    other = copy_of(DREAM, tmp_path).rename(tmp_path / "Dream-v0-Base-7B")
    with pytest.warns(DiffulexWarning, match=r"made for Dream-org/Dream-v0-Instruct-7B, .* to .*Dream-v0-Base-7B"):
        inspect(other, lora_path=adapter)


def test_a_d2f_adapter_makes_d2f_the_default():
    plain, d2f, other = (inspect(DREAM, lora_path=name and ADAPTERS / name) for name in (None, "dream-d2f", "dream-qv"))
    assert [info.default_strategy for info in (plain, d2f, other)] == ["fast_dllm_v1", "d2f", "fast_dllm_v1"]
    assert ["d2f" in info.trained_for for info in (plain, d2f, other)] == [False, True, True]
