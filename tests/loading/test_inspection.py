import pickle
import shutil
import subprocess
import sys
import warnings

import pytest
import transformers

from diffulex.contract.errors import DiffulexWarning, UsageError
from support import OUTSIDE_DATA
from support.models import ADAPTERS, CHECKPOINTS, copy_of, copy_tokenizer, edit_json, inspect

pytestmark = pytest.mark.filterwarnings("error::diffulex.DiffulexWarning")


@pytest.mark.parametrize(
    ("checkpoint", "family", "alignment", "strategy", "defaults"),
    [
        ("sdar", "sdar", "no_shift", "block", {"block_size": 4}),
        ("sdar-moe", "sdar_moe", "no_shift", "block", {"block_size": 4}),
        ("fast-dllm-v2", "fast_dllm_v2", "shift", "fast_dllm_v2", {"block_size": 32}),
        ("a2d-qwen3", "a2d", "no_shift", "bd3lm", {"block_size": 32}),
        ("llada", "llada", "no_shift", "fast_dllm_v1", {}),
        ("dream", "dream", "shift", "fast_dllm_v1", {}),
        ("llada2", "llada2", "no_shift", "block", {"block_size": 32, "confidence_from": "filtered"}),
        ("a2d-qwen2", "a2d_qwen2", "no_shift", "bd3lm", {"block_size": 32}),
        ("a2d-llama", "a2d_llama", "no_shift", "bd3lm", {"block_size": 32}),
        ("wedlm", "wedlm", "no_shift", "wedlm", {}),
        ("wedlm-qwen2", "wedlm", "no_shift", "wedlm", {}),
        ("nemotron-diffusion", "nemotron_diffusion", "no_shift", "self_speculation", {"block_size": 8}),
        (
            *("llada22", "llada2", "no_shift", "indel"),
            {"block_size": 8, "confidence_from": "filtered", "delete_token_id": 314, "split_token_id": 315},
        ),
    ],
)
def test_families_are_detected_without_weights(tmp_path, checkpoint, family, alignment, strategy, defaults):
    folder = copy_of(CHECKPOINTS / checkpoint, tmp_path)
    (folder / "model.safetensors").unlink()
    info = inspect(folder)
    assert (info.family, info.alignment, info.default_strategy) == (family, alignment, strategy)
    assert info.strategy_defaults == defaults
    assert (info.mask_token_id, info.stop_ids, info.num_tokens) == (319, {318}, 320)
    assert pickle.loads(pickle.dumps(info)) == info

    edit_json(folder / "config.json", architectures=...)
    assert inspect(folder).family == family


def test_demo_is_the_bundled_model_even_beside_a_folder_of_that_name(tmp_path, monkeypatch):
    copy_of(CHECKPOINTS / "llada", tmp_path).rename(tmp_path / "demo")
    monkeypatch.chdir(tmp_path)
    assert (inspect("demo").family, inspect("./demo").family) == ("sdar", "llada")


def test_model_name_wins_over_the_config():
    info = inspect(CHECKPOINTS / "dream", model_name="diffucoder")
    assert (info.family, info.origins["model_name"]) == ("diffucoder", "the model_name option")
    with pytest.raises(UsageError, match="Did you mean 'dream'"):
        inspect(CHECKPOINTS / "dream", model_name="draem")


@pytest.mark.parametrize("key", ["block_size", "bd_size"])
def test_the_trained_block_size_comes_from_the_config(tmp_path, key):
    folder = copy_of(CHECKPOINTS / "sdar", tmp_path)
    edit_json(folder / "config.json", **{key: 16})
    assert inspect(folder).strategy_defaults == {"block_size": 16}


@pytest.mark.parametrize(
    ("keys", "dtype"), [({}, "bfloat16"), ({"torch_dtype": "float16"}, "float16"), ({"dtype": "float32"}, "float32")]
)
def test_dtype(tmp_path, keys, dtype):
    folder = copy_of(CHECKPOINTS / "llada", tmp_path)
    edit_json(folder / "config.json", **keys)
    assert inspect(folder).dtype == dtype


@pytest.mark.parametrize(
    ("checkpoint", "changes", "message"),
    [
        ("llada", {"architectures": ["LLaDAVModel"]}, "'LLaDAVModel' is not supported.*set model_name"),
        ("llada", {"alibi": True}, "alibi is true, but only false"),
        ("llada", {"block_type": "sequential"}, "block_type"),
        ("llada", {"scale_logits": True}, "scale_logits"),
        ("sdar", {"hidden_act": "gelu"}, "hidden_act"),
        ("sdar", {"hidden_size": ...}, "config.json: hidden_size is missing"),
        ("sdar", {"num_hidden_layers": "2"}, 'num_hidden_layers must be a whole number of at least 1, not "2"'),
        ("sdar", {"eos_token_id": ["</s>"]}, "eos_token_id must be a list of whole numbers"),
        ("sdar", {"num_key_value_heads": 3}, "4 attention heads can't share 3"),
        ("sdar", {"rope_scaling": {"type": "mrope", "factor": 2}}, "'mrope' is not supported"),
        ("sdar", {"rope_scaling": {"type": "llama3", "factor": 2}}, "can't compute RoPE .*low_freq_factor"),
        ("llada", {"rope_scaling": {"type": "yarn", "factor": 2}}, "max_position_embeddings is missing"),
        ("sdar", {"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ("sdar", {"rope_scaling": {"factor": 2}}, "rope_type is missing"),
        ("sdar", {"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "differ by layer"),
        ("sdar", {"quantization_config": {"quant_method": "fp8"}}, "quantized"),
        ("sdar-moe", {"expert_capacity": 6}, "expert_capacity is 6, which changes what the model computes"),
        ("llada2", {"expert_capacity": 6}, "block_size is missing"),
        ("llada22", {"expert_capacity": 3}, "4 experts, out of only 3"),
        ("llada-moe", {"clip_qkv": 8}, "clip_qkv is 8"),
        ("llada-moe", {"moe_router_enable_expert_bias": True}, "moe_router_enable_expert_bias is true"),
        ("llada-moe", {"moe_layer_freq": [1]}, "an entry for each of 2 layers"),
        ("sdar", {"final_logit_softcapping": 30.0}, "final_logit_softcapping is 30.0"),
        ("dream", {"attn_logit_softcapping": 50}, "attn_logit_softcapping is 50"),
        ("llada", {"clip_qkv": 8}, "clip_qkv is 8"),
        ("sdar", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "under rope_parameters: llama_4_scaling_beta"),
        ("sdar", {"rope_theta": None}, "rope_theta must be a number above 0, not null"),
        ("llada", {"rope_theta": ..., "rope_parameters": {"rope_theta": None}}, "rope_theta .* not null"),
        ("sdar", {"rms_norm_eps": None}, "rms_norm_eps .* not null"),
        ("llada2", {"routed_scaling_factor": None}, "routed_scaling_factor .* not null"),
        ("llada2", {"partial_rotary_factor": None}, "partial_rotary_factor .* not null"),
        ("llada", {"rope": None}, "rope is null, but only true"),
        ("sdar-moe", {"num_experts_per_tok": 9}, "9 experts, out of only 8"),
        ("llada2", {"n_group": 3}, "2 of 3 groups"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, checkpoint, changes, message):
    folder = copy_of(CHECKPOINTS / checkpoint, tmp_path)
    edit_json(folder / "config.json", **changes)
    with pytest.raises(UsageError, match=message):
        inspect(folder)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("", "is empty"),
        (CHECKPOINTS / "absent", "absent doesn't exist"),
        ("./absent", "absent doesn't exist"),
        (CHECKPOINTS, "has no config.json"),
        (CHECKPOINTS / "sdar" / "model.safetensors", "is a file"),
        (ADAPTERS / "llada-d2f", "is an adapter.*lora_path"),
    ],
)
def test_what_is_not_a_checkpoint(path, message):
    with pytest.raises(UsageError, match=message):
        inspect(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, encoding):
    folder = copy_of(CHECKPOINTS / "sdar", tmp_path)
    expected = inspect(folder)
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert inspect(folder) == expected


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"a": 1\n"b": 2}', ", line 3: not valid JSON"),
        (b'{\n"\xe9": 1}', ", line 2: not UTF-8"),
        (b"[]", " must hold a JSON object"),
        (b"version https://git-lfs.github.com/spec/v1\n", ".*git lfs pull"),
    ],
)
def test_malformed_json_names_the_file_and_the_line(tmp_path, file, content, message):
    folder = copy_of(CHECKPOINTS / "sdar", tmp_path)
    (folder / file).write_bytes(content)
    with pytest.raises(UsageError, match=f"sdar/{file}{message}"):
        inspect(folder)


@pytest.mark.slow
def test_loading_runs_no_checkpoint_code_and_imports_peft_only_for_an_adapter(tmp_path):
    folder = copy_of(CHECKPOINTS / "dream", tmp_path)
    for module in ("configuration_dream", "modeling_dream", "tokenization_dream"):
        (folder / f"{module}.py").write_text("raise SystemExit('ran')")
    auto_map = {"AutoTokenizer": ["tokenization_dream.DreamTokenizer", None]}
    edit_json(folder / "tokenizer_config.json", auto_map=auto_map, tokenizer_class="DreamTokenizer")
    script = (
        "import sys, support.models\n"
        "support.models.load(sys.argv[1])\n"
        "print('peft' in sys.modules)\n"
        "support.models.load(sys.argv[1], lora_path=support.models.ADAPTERS / 'dream-d2f')"
    )
    command = [sys.executable, "-c", script, folder]
    done = subprocess.run(command, cwd=CHECKPOINTS.parents[1], input="y\n", capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "False\n", "")


def test_an_unknown_key_gets_one_warning(tmp_path):
    folder = copy_of(CHECKPOINTS / "sdar", tmp_path)
    edit_json(folder / "config.json", my_gate=2, rope_scaling={"type": "linear", "factor": 2, "my_phase": 1})
    with pytest.warns(DiffulexWarning, match="sdar doesn't know, and runs without: my_gate, my_phase") as warned:
        inspect(folder)
    assert len(warned) == 1


@pytest.mark.parametrize(
    "changes",
    [
        {"final_logit_softcapping": None, "expert_capacity": 0, "logit_scale": 1.0},
        {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 1000000}},
        {"rope_parameters": {"rope_theta": None}, "max_position_embeddings": 32768},
        {"use_sliding_window": True, "sliding_window": 4},
    ],
    ids=str,
)
def test_a_key_that_changes_nothing_passes_in_silence(tmp_path, changes):
    folder = copy_of(CHECKPOINTS / "sdar", tmp_path)
    edit_json(folder / "config.json", **changes)
    assert inspect(folder).architecture.layers == inspect(CHECKPOINTS / "sdar").architecture.layers


@pytest.mark.parametrize("config", sorted(OUTSIDE_DATA.glob("published/*/config.json")), ids=lambda p: p.parent.name)
def test_published_configs_load_without_a_warning(tmp_path, config):
    shutil.copyfile(config, tmp_path / "config.json")
    copy_tokenizer(tmp_path)
    edit_json(tmp_path / "config.json", mask_token_id=319)
    assert inspect(tmp_path).architecture.parameters() > 4e9


SAVED_AS = {"sdar": "qwen3", "a2d-qwen3": "qwen3", "wedlm": "qwen3"} | dict.fromkeys(
    ("dream", "fast-dllm-v2", "a2d-qwen2", "wedlm-qwen2"), "qwen2"
)


def saved_as(tmp_path, checkpoint, stock, **changes):
    """As transformers writes the config of a model that was trained in one of its own classes."""
    folder = copy_of(CHECKPOINTS / checkpoint, tmp_path)
    config = transformers.CONFIG_MAPPING[stock].from_json_file(folder / "config.json")
    config.architectures = [f"{stock.title()}ForCausalLM"]
    config.save_pretrained(folder)
    edit_json(folder / "config.json", **{"model_type": stock} | changes)
    return folder


@pytest.mark.parametrize("checkpoint", SAVED_AS)
def test_a_diffusion_model_saved_under_an_autoregressive_class_is_known_by_its_auto_map(tmp_path, checkpoint):
    ours, theirs = inspect(saved_as(tmp_path, checkpoint, SAVED_AS[checkpoint])), inspect(CHECKPOINTS / checkpoint)
    for fact in ("family", "alignment", "default_strategy", "mask_token_id", "architecture"):
        assert getattr(ours, fact) == getattr(theirs, fact)


@pytest.mark.parametrize(
    ("checkpoint", "stock", "changes", "sign"),
    [
        ("sdar", "qwen3", {"mask_token_id": 0}, "mask_token_id"),
        ("sdar", "qwen3", {"block_size": 4}, "block_size"),
        ("dream", "qwen2", {}, "mask_token_id"),
        ("fast-dllm-v2", "qwen2", {}, "bd_size"),
        ("a2d-llama", "llama", {"model_type": "a2d-llama"}, "the model_type a2d-llama"),
        ("a2d-llama", "llama", {"is_causal": False}, "is_causal"),
        ("a2d-llama", "llama", {"auto_map": {"AutoModel": "mine.MyDenoiser"}}, "the class MyDenoiser"),
    ],
)
def test_any_other_sign_of_diffusion_asks_for_the_family(tmp_path, checkpoint, stock, changes, sign):
    folder, family = (
        saved_as(tmp_path, checkpoint, stock, **{"auto_map": ...} | changes),
        inspect(CHECKPOINTS / checkpoint).family,
    )
    with pytest.raises(UsageError, match=f"{sign}.*Set model_name"):
        inspect(folder)
    with warnings.catch_warnings(action="ignore"):  # of keys that the named family doesn't know
        assert [inspect(folder, model_name=name).family for name in (family, stock)] == [family, stock]


def test_a_mask_in_the_generation_config_is_a_sign_but_a_copy_of_the_stock_code_is_not(tmp_path):
    auto_map = {"AutoModel": "copy.LlamaModel", "AutoModelForCausalLM": "copy.LlamaForCausalLM"}
    folder = saved_as(tmp_path, "a2d-llama", "llama", auto_map=auto_map, mask_token_id=None)
    assert inspect(folder).family == "llama"
    edit_json(folder / "generation_config.json", mask_token_id=319)
    with pytest.raises(UsageError, match=r"mask_token_id.*Set model_name"):
        inspect(folder)
