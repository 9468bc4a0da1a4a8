"""Whatever peft's LoRA saves, and the folders that trainers leave."""

import copy
import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from diffulex import Diffulex, DiffulexWarning, SamplingParams, UsageError
from support.models import ADAPTERS, CHECKPOINTS, copy_of, edit_json, edit_tensors, inspect, load, logits_of, some_ids

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
    pytest.mark.filterwarnings("error::diffulex.DiffulexWarning"),
]
GREEDY = SamplingParams(0, 12, ignore_eos=True)
STOCK = {"sdar": "qwen3", "a2d-qwen3": "qwen3", "fast-dllm-v2": "qwen2", "sdar-moe": "qwen3_moe"}


def train(name, folder, vocabulary=None, **settings):
    """transformers' twin of a golden checkpoint, under an adapter whose trainable weights have all moved."""
    import peft
    from transformers import AutoConfig, AutoModelForCausalLM

    values = json.loads((CHECKPOINTS / name / "config.json").read_text())
    config = AutoConfig.for_model(
        STOCK[name], **{key: values[key] for key in values.keys() - {"model_type", "auto_map"}}
    )
    base = AutoModelForCausalLM.from_pretrained(CHECKPOINTS / name, config=config)
    torch.manual_seed(0)
    if vocabulary:
        base.resize_token_embeddings(vocabulary)
    base.name_or_path = base.config.name_or_path = ""
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "down_proj"]} | settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=True if vocabulary else "auto")
    return model.eval()


@torch.inference_mode()
def assert_computes(oracle, name, folder, atol=1e-3):
    ids = some_ids()
    ids[3], ids[7] = 1, oracle.config.vocab_size - 1
    expected = oracle(ids[None], use_cache=False).logits[0]
    for merge in (False, True):
        model = load(CHECKPOINTS / name, lora_path=folder, pre_merge_lora=merge)
        torch.testing.assert_close(logits_of(model, ids), expected, atol=atol, rtol=1e-4)


BLOCK_DIAGONAL = {"target_modules_bd_a": ["down_proj"], "target_modules_bd_b": ["q_proj"], "nblocks": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("sdar", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("sdar", {"modules_to_save": ["norm", "k_norm", "up_proj"]}),
        ("sdar", {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}),
        ("sdar", {"use_dora": True, "target_modules": "all-linear", "rank_pattern": {"k_proj": 2}}),
        ("sdar", {"use_dora": True, "target_modules": ["embed_tokens", "lm_head"], "use_rslora": True}),
        ("sdar", {"vocabulary": 324}),
        ("sdar", {"vocabulary": 324, "modules_to_save": ["embed_tokens"]}),
        ("sdar", {"vocabulary": 324, "target_modules": ["embed_tokens", "lm_head"]}),
        ("sdar", {"vocabulary": 324, "trainable_token_indices": [1, 323]}),
        ("sdar", {"trainable_token_indices": {"embed_tokens": [1], "lm_head": [2, 3]}}),
        ("sdar", {"init_lora_weights": "pissa"}),
        ("sdar", {"init_lora_weights": "olora"}),
        ("sdar", {"use_bdlora": BLOCK_DIAGONAL}),
        ("sdar", {"fan_in_fan_out": True, "layers_to_transform": [1], "lora_dropout": 0.1}),
        ("fast-dllm-v2", {"bias": "all"}),
        ("fast-dllm-v2", {"bias": "lora_only", "use_dora": True}),
        ("fast-dllm-v2", {"lora_bias": True, "target_modules": ["k_proj"], "lora_alpha": 12}),
        ("a2d-qwen3", {"modules_to_save": ["embed_tokens"]}),
        ("a2d-qwen3", {"modules_to_save": ["lm_head"]}),
        ("a2d-qwen3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("a2d-qwen3", {"modules_to_save": ["embed_tokens"], "vocabulary": 324}),
        ("a2d-qwen3", {"vocabulary": 324}),
        ("a2d-qwen3", {"trainable_token_indices": [1, 2]}),
        ("a2d-qwen3", {"trainable_token_indices": [323], "vocabulary": 324}),
        ("sdar-moe", {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj", "gate.weight"]}),
        ("sdar-moe", {"target_parameters": ["experts.down_proj"], "rank_pattern": {"down_proj": 2}}),
        ("sdar-moe", {"modules_to_save": ["experts"]}),
    ],
    ids=str,
)
def test_logits_equal_those_of_pefts_merge(tmp_path, name, settings):
    if name == "sdar-moe":
        settings = {"target_modules": ["q_proj"], **settings}
    model = train(name, tmp_path, **copy.deepcopy(settings)).merge_and_unload()
    assert_computes(model, name, tmp_path)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("a2d-qwen3", {"target_modules": ["embed_tokens"]}),
        ("a2d-qwen3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("a2d-qwen3", {"target_modules": ["lm_head"], "vocabulary": 324}),
        ("sdar", {"layer_replication": [[0, 2], [1, 2]]}),
        ("sdar", {"lora_bias": True, "target_modules": ["v_proj", "o_proj"]}),
    ],
    ids=str,
)
def test_where_pefts_merge_spoils_the_model_or_fails_it_is_the_one_that_was_trained(tmp_path, name, settings):
    model = train(name, tmp_path, **settings)
    model.config.layer_types = ["full_attention"] * model.config.num_hidden_layers
    assert_computes(model, name, tmp_path)


def test_a_head_that_grew_but_was_not_saved(tmp_path):
    model = train("sdar", tmp_path, vocabulary=324, target_modules=["embed_tokens"]).merge_and_unload()
    with pytest.warns(DiffulexWarning, match="adds 4 tokens but has no rows of the head"):
        assert_computes(model, "sdar", tmp_path, atol=1e-2)


def test_loading_leaves_the_random_generator_alone(tmp_path):
    train("sdar", tmp_path, use_dora=True)
    before = torch.get_rng_state()
    load(CHECKPOINTS / "sdar", lora_path=tmp_path)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.fixture
def output(tmp_path):
    """An adapter for the tiny Dream, among what a trainer writes."""
    folder = copy_of(ADAPTERS / "dream-qv", tmp_path).rename(tmp_path / "checkpoint-20")
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(CHECKPOINTS / "dream"))
    for name in ("optimizer.pt", "training_args.bin", "trainer_state.json", "README.md"):
        (folder / name).write_text("{}")
    return folder


def tokens(model, **options):
    with Diffulex(model, device="cpu", num_pages=16, **options) as llm:
        return llm.generate([[1, 2, 3]], GREEDY)[0].token_ids


def test_a_trainers_folder_may_be_given_as_the_model(output):
    expected = tokens(CHECKPOINTS / "dream", lora_path=ADAPTERS / "dream-qv")
    assert tokens(output) == expected != tokens(CHECKPOINTS / "dream")
    (output / "config.json").write_bytes((CHECKPOINTS / "dream" / "config.json").read_bytes())
    assert tokens(output) == expected
    (output / "model.safetensors").write_bytes((CHECKPOINTS / "dream" / "model.safetensors").read_bytes())
    edit_json(output / "adapter_config.json", base_model_name_or_path=None)
    with pytest.warns(DiffulexWarning, match="holds an adapter, which is applied"):
        info = inspect(output, tokenizer_path=str(CHECKPOINTS / "dream"))
    assert info.adapter.location == info.location


def test_a_state_dict_from_inside_the_training_loop(output):
    tensors = load_file(output / "adapter_model.safetensors")
    raw = {f"module._orig_mod.{name.replace('.weight', '.default.weight')}": each for name, each in tensors.items()}
    torch.save(raw, output / "adapter_model.bin")
    (output / "adapter_model.safetensors").unlink()
    assert tokens(output) == tokens(CHECKPOINTS / "dream", lora_path=ADAPTERS / "dream-qv")


def test_the_tokenizer_and_template_saved_with_the_adapter_are_used(tmp_path):
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(CHECKPOINTS / "sdar")
    tokenizer.add_tokens(["<reply>"])
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}<reply>"
    tokenizer.save_pretrained(tmp_path)
    train("sdar", tmp_path, vocabulary=321, trainable_token_indices=[320])
    messages = [{"role": "user", "content": "Name a colour."}]
    ids = tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
    with Diffulex(CHECKPOINTS / "sdar", lora_path=tmp_path, device="cpu") as llm:
        assert ids[-1] == 320 and llm.chat(messages, GREEDY)[0].token_ids == llm.generate([ids], GREEDY)[0].token_ids
    info = inspect(CHECKPOINTS / "sdar", lora_path=tmp_path, tokenizer_path=str(CHECKPOINTS / "sdar"))
    assert info.tokenizer_location == info.location


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), r"lacks adapter_model\.safetensors"),
        (lambda folder: (folder / "adapter_config.json").unlink(), r"it has no adapter_config\.json"),
        (lambda folder: (folder / "tokenizer_config.json").write_text("{}"), "tokenizer in .*-20 is .* incomplete"),
        (lambda folder: (folder / "chat_template.jinja").write_text("hi"), "incomplete.*tokenizer_path"),
    ],
)
def test_an_incomplete_folder_is_an_error(output, change, message):
    change(output)
    with pytest.raises(UsageError, match=message):
        load(CHECKPOINTS / "dream", lora_path=output)


def test_a_folder_of_checkpoints_names_them(output):
    (output.parent / "checkpoint-100").mkdir()
    with pytest.raises(UsageError, match="one of the folders inside it: checkpoint-20, checkpoint-100"):
        inspect(output.parent)


@pytest.mark.parametrize("what", ["adapter", "adapter's config", "checkpoint", "config"])
def test_reconfigure_reads_what_was_saved_again(tmp_path, output, what):
    base = copy_of(CHECKPOINTS / "dream", tmp_path)
    options = {"lora_path": output, "device": "cpu", "num_pages": 16}
    with Diffulex(base, **options) as llm:
        before, backend = llm.generate([[1, 2, 3]], GREEDY)[0].token_ids, llm._backend
        llm.reconfigure(**options, max_num_reqs=3)
        assert llm._backend is backend
        if what == "adapter's config":
            edit_json(output / "adapter_config.json", lora_alpha=100)
        elif what == "config":
            edit_json(base / "config.json", rope_theta=2)
        else:
            file = output / "adapter_model.safetensors" if what == "adapter" else base / "model.safetensors"
            stat = file.stat()
            edit_tensors(file, {name: each.flip(0) for name, each in load_file(file).items()})
            os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        llm.reconfigure(**options)
        assert before != llm.generate([[1, 2, 3]], GREEDY)[0].token_ids == tokens(base, lora_path=output)


def test_an_adapter_on_experts_that_the_checkpoint_stacks_too(tmp_path):
    folder, ids = copy_of(CHECKPOINTS / "sdar-moe", tmp_path), some_ids()
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    model = train("sdar-moe", tmp_path / "adapter", target_modules=["q_proj"], target_parameters=stacks)
    save_file(copy.deepcopy(model).unload().state_dict(), folder / "model.safetensors")
    expected = model.merge_and_unload()(ids[None]).logits[0].detach()
    torch.testing.assert_close(
        logits_of(load(folder, lora_path=tmp_path / "adapter"), ids), expected, atol=1e-3, rtol=0
    )
