import re
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import torch
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file

from diffulex.contract.errors import DiffulexWarning, UsageError
from diffulex.loading import checkpoint, tensor_files
from support.models import (
    ADAPTERS,
    CHECKPOINTS,
    assert_golden,
    copy_of,
    edit_json,
    edit_tensors,
    inspect,
    load,
    logits_of,
    some_ids,
)

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def sdar(tmp_path):
    return copy_of(CHECKPOINTS / "sdar", tmp_path)


def split_in_two(folder):
    tensors = load_file(folder / "model.safetensors")
    weight_map = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    edit_json(folder / checkpoint.INDEX, weight_map=weight_map)


def test_shards_read_in_small_chunks(sdar, monkeypatch):
    split_in_two(sdar)
    monkeypatch.setattr(checkpoint, "_CHUNK_BYTES", 5000)
    assert_golden(load(sdar), "sdar")


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_narrow_dtypes_are_widened_exactly(sdar, stored):
    tensors = {name: tensor.to(stored) for name, tensor in load_file(sdar / "model.safetensors").items()}
    edit_tensors(sdar / "model.safetensors", tensors)
    assert torch.equal(load(sdar).layers[1].mlp.gate_up_proj.weight.read()[96:], tensors[UP].float())


def test_a_training_checkpoint_stacks_its_experts_and_denies_its_qk_norm(tmp_path):
    folder = copy_of(CHECKPOINTS / "llada2", tmp_path)
    edit_json(folder / "config.json", use_qk_norm=False)
    tensors, changes = load_file(folder / "model.safetensors"), {}
    for first in [name for name in tensors if ".experts.0." in name]:
        each = [first.replace(".experts.0.", f".experts.{expert}.") for expert in range(16)]
        changes |= dict.fromkeys(each, ...)
        changes[first.replace(".0.", ".").removesuffix(".weight")] = torch.stack([tensors[name] for name in each])
    edit_tensors(folder / "model.safetensors", changes)
    assert_golden(load(folder), "llada2")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: ...}, f"lacks the tensor {UP}"),
        ({UP: torch.zeros(97, 64)}, f"shape [97, 64] for {UP}, but the config calls for [96, 64]"),
        ({UP: torch.zeros(96, 64, dtype=torch.int8)}, f"stores {UP} as I8"),
        (
            {"model.layers.0.self_attn.o_proj.bias": torch.zeros(64)},
            "no place for: model.layers.0.self_attn.o_proj.bias",
        ),
    ],
)
def test_every_tensor_is_placed_or_named(sdar, changes, message):
    edit_tensors(sdar / "model.safetensors", changes)
    with pytest.raises(UsageError, match=re.escape(message)):
        load(sdar)


def test_the_wrong_family_is_noticed():
    with pytest.warns(DiffulexWarning), pytest.raises(UsageError, match=r"no place for: .*k_norm.*model_name"):
        load(CHECKPOINTS / "sdar", model_name="llama")


def test_old_rope_buffers_are_skipped(sdar):
    edit_tensors(sdar / "model.safetensors", {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)})
    assert_golden(load(sdar), "sdar")


def test_a_tied_checkpoint_that_stores_its_head_too(tmp_path):
    folder = copy_of(CHECKPOINTS / "a2d-qwen3", tmp_path)
    embedding = load_file(folder / "model.safetensors")["model.embed_tokens.weight"].clone()
    edit_tensors(folder / "model.safetensors", {"lm_head.weight": embedding})
    tied = load(folder)
    assert tied.head.weight is tied.embedding.weight

    edit_tensors(folder / "model.safetensors", {"lm_head.weight": -embedding})
    with pytest.warns(DiffulexWarning, match=r"lm_head\.weight differs"):
        torch.testing.assert_close(logits_of(load(folder), some_ids()), -logits_of(tied, some_ids()))


@pytest.mark.parametrize("kept", [0, 4, 100, -1])
def test_a_truncated_file(sdar, kept):
    file = sdar / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(UsageError, match=r"model\.safetensors is truncated"):
        load(sdar)


def test_files_that_are_missing_or_hold_something_else(sdar):
    split_in_two(sdar)
    shutil.copyfile(sdar / "part-0.safetensors", sdar / "part-1.safetensors")
    with pytest.raises(UsageError, match=r"in both part-0\.safetensors and part-1"):
        load(sdar)
    (sdar / "part-1.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UsageError, match="git lfs pull"):
        load(sdar)
    (sdar / "part-1.safetensors").unlink()
    with pytest.raises(UsageError, match=r"lacks part-1\.safetensors"):
        load(sdar)
    (sdar / checkpoint.INDEX).unlink()
    (sdar / "part-0.safetensors").rename(sdar / "model-00001-of-00002.safetensors")
    with pytest.raises(UsageError, match=r"lacks model\.safetensors\. It has shards but no index"):
        load(sdar)


def test_each_shard_is_opened_once(tmp_path, monkeypatch):
    split_in_two(folder := copy_of(CHECKPOINTS / "llada2", tmp_path))
    opened, safe_open = [], tensor_files.safe_open
    monkeypatch.setattr(tensor_files, "safe_open", lambda path, kind: opened.append(path.name) or safe_open(path, kind))
    assert_golden(load(folder), "llada2")
    assert opened == ["part-0.safetensors", "part-1.safetensors"]


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("shards", [1, 2])
def test_bin_files(sdar, shards, zipped):
    tensors = load_file(sdar / "model.safetensors")
    files = ["pytorch_model.bin"] if shards == 1 else [f"pytorch_model-{n}-of-2.bin" for n in (1, 2)]
    weight_map = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        part = {name: tensors[name] for name in tensors if weight_map[name] == file}
        torch.save(part, sdar / file, _use_new_zipfile_serialization=zipped)
    (sdar / "model.safetensors").unlink()
    if shards > 1:
        edit_json(sdar / "pytorch_model.bin.index.json", weight_map=weight_map)
    assert_golden(load(sdar), "sdar")
    (sdar / files[0]).write_bytes((sdar / files[0]).read_bytes()[:5000])
    with pytest.raises(UsageError, match=f"{files[0]} is truncated"):
        load(sdar)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_bin_file_is_never_run(sdar):
    (sdar / "model.safetensors").unlink()
    torch.save({"weight": Touches(sdar / "ran")}, sdar / "pytorch_model.bin")
    with pytest.raises(UsageError, match="could run code"):
        load(sdar)
    assert not (sdar / "ran").exists()
    torch.save({"state_dict": {}, "step": 1}, sdar / "pytorch_model.bin")
    with pytest.raises(UsageError, match="must hold a plain state dict"):
        load(sdar)


@pytest.mark.parametrize(
    ("old", "new", "architecture"),
    [
        ("", "_orig_mod.", "OptimizedModule"),
        ("", "module.", "DistributedDataParallel"),
        ("", "module._orig_mod.", "SDARForCausalLM"),
        ("", "base_model.model.", "PeftModelForCausalLM"),
        (".mlp.", "._orig_mod.mlp.", "SDARForCausalLM"),
        (".mlp.", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp.", "FSDPSDARForCausalLM"),
    ],
)
def test_the_names_that_training_wrappers_leave(sdar, old, new, architecture):
    tensors = {name.replace(old, new, 1): each for name, each in load_file(sdar / "model.safetensors").items()}
    save_file(tensors, sdar / "wrapped.safetensors")
    (sdar / "wrapped.safetensors").replace(sdar / "model.safetensors")
    edit_json(sdar / "config.json", architectures=[architecture])
    assert_golden(load(sdar), "sdar")


def test_a_hub_id_fetches_weights_late_and_from_the_same_commit(tmp_path, monkeypatch):
    repos = {"lab/dream": copy_of(CHECKPOINTS / "dream", tmp_path), "lab/D2F": ADAPTERS / "dream-d2f"}
    split_in_two(repos["lab/dream"])
    (repos["lab/dream"] / "modeling_dream.py").touch()
    edit_json(repos["lab/dream"] / "generation_config.json", temperature=0.2)
    fetched = {}

    def snapshot_download(repo, revision, allow_patterns, tqdm_class, ignore_patterns=None):
        if repo not in repos:
            raise OSError("404 Client Error.\nRepository Not Found")
        snapshot = tmp_path / "cache" / repo / "c0ffee"
        snapshot.mkdir(parents=True, exist_ok=True)
        names = [file.name for file in repos[repo].iterdir()]
        for name in filter_repo_objects(names, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            shutil.copyfile(repos[repo] / name, snapshot / name)
            fetched[name] = revision
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert inspect("lab/dream", lora_path="lab/D2F").default_strategy == "d2f"
    small = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
    assert set(fetched) == {*small, "adapter_config.json", "adapter_model.safetensors"}
    assert_golden(load("lab/dream", lora_path="lab/D2F"), "dream+dream-d2f")
    assert fetched["part-0.safetensors"] == fetched["adapter_model.safetensors"] == "c0ffee"
    assert "modeling_dream.py" not in fetched
    assert inspect("lab/dream", revision="step-100").location.revision == "c0ffee"
    assert fetched["config.json"] == "step-100"
    with pytest.raises(UsageError, match="revision applies to a Hub id"):
        inspect(repos["lab/dream"], revision="step-100")
    with pytest.raises(UsageError, match=r"lab/typo is not a folder, and can't be fetched .* Repository Not Found"):
        inspect("lab/typo")


@pytest.mark.filterwarnings("error::diffulex.DiffulexWarning")
@pytest.mark.parametrize("inside", ["", "step-5/"])
@pytest.mark.parametrize("revision", [None, "c" * 40])
def test_offline_from_a_cache_that_lacks_files_which_transformers_did_not_read(tmp_path, monkeypatch, inside, revision):
    repo, commit = tmp_path / "models--lab--nemotron", "c" * 40
    folder = shutil.copytree(CHECKPOINTS / "nemotron-diffusion", repo / "snapshots" / commit / inside)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    listed = [*(path.name for path in folder.iterdir()), "vocab.json", "linear_spec_lora/adapter_config.json"]
    write_tree_cache(str(repo), commit, {inside + name: TreeCacheEntry(size=1, blob_id=commit) for name in listed})
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_golden(load(f"lab/nemotron/{inside}".rstrip("/"), revision=revision), "nemotron-diffusion")
    with pytest.raises(UsageError, match="lab/absent is not a folder, and can't be fetched"):
        inspect("lab/absent")


def test_weights_under_a_variants_name_or_one_that_the_config_gives(sdar):
    (sdar / "model.safetensors").rename(sdar / "model.ema.safetensors")
    assert_golden(load(sdar), "sdar")
    (sdar / "model.fp16.safetensors").touch()
    with pytest.raises(UsageError, match=r"model\.ema\.safetensors and model\.fp16.*transformers_weights"):
        load(sdar)
    edit_json(sdar / "config.json", transformers_weights="model.ema.safetensors")
    assert_golden(load(sdar), "sdar")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_needs_little_more_memory_than_the_weights(sdar):
    sizes = {320: 100_000, 64: 256, 96: 8192}
    edit_json(sdar / "config.json", vocab_size=100_000, hidden_size=256, intermediate_size=8192, num_key_value_heads=8)
    edit_json(sdar / "config.json", num_attention_heads=8)
    shapes = {name: tensor.shape for name, tensor in load_file(sdar / "model.safetensors").items()}
    tensors = {name: torch.ones([(sizes | {128: 256}).get(size, size) for size in shapes[name]]) for name in shapes}
    save_file(tensors, sdar / "model.safetensors")
    script = (
        "import re, sys, support.models as support\n"
        "def peak(): return int(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1]) * 1024\n"
        "support.load(support.CHECKPOINTS / 'sdar')\n"
        "before = peak()\n"
        "support.load(sys.argv[1])\n"
        "print(peak() - before)"
    )
    grown = int(subprocess.check_output([sys.executable, "-c", script, sdar], cwd=CHECKPOINTS.parents[1]))
    assert 0.9 < grown / (sdar / "model.safetensors").stat().st_size < 1.3
    (sdar / "model.safetensors").unlink()
