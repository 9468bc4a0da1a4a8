import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from diffulex.contract.errors import UsageError
from diffulex.kernels import select_ops
from diffulex.loading import Shard, build_model
from support import ROOT
from support.gemma_oracle import build_gemma
from support.models import CHECKPOINTS, copy_of, edit_json, edit_tensors, inspect, load


def uneven_with_biases(tmp_path):
    """A vocabulary and an MLP width that two ranks can't halve, and a bias that must not be added twice."""
    folder, generator = copy_of(CHECKPOINTS / "sdar", tmp_path), torch.Generator().manual_seed(0)
    edit_json(folder / "config.json", vocab_size=323, intermediate_size=95, attention_bias=True)
    changes = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if ".mlp." in name:
            changes[name] = tensor[:95, :95].contiguous()
        elif len(tensor) == 320:
            changes[name] = torch.cat([tensor, -tensor[:3]])
        elif name.endswith("_proj.weight"):
            changes[name.replace("weight", "bias")] = torch.randn(len(tensor), generator=generator)
    edit_tensors(folder / "model.safetensors", changes)


@pytest.mark.slow
def test_two_processes_give_the_logits_of_one(tmp_path):
    uneven_with_biases(tmp_path)
    # Its full-attention layer has one K/V head, which both ranks must hold.
    build_gemma(tmp_path / "gemma")
    command = [sys.executable, "-m", "support.sharded_ranks", tmp_path]
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    env["PYTHONPATH"] = str(ROOT / "tests")
    ranks = [subprocess.Popen([*command, rank, "2"], env=env, stdout=subprocess.PIPE, text=True) for rank in "01"]
    try:
        results = [(rank.communicate(timeout=240)[0].split(), rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert results == [(["gemma", "sdar"], 0)] * 2


@pytest.mark.parametrize("name", ["sdar", "llada2"])
def test_a_rank_reads_only_its_slice(name):
    tensors, shares = load_file(CHECKPOINTS / name / "model.safetensors"), {}

    class Counting:
        names = tensors.keys()

        def copy(self, name, shape, index, out):
            shares[name] = shares.get(name, 0) + out.numel() / tensors[name].numel()
            out.copy_(tensors[name][index])

    architecture, ops = inspect(CHECKPOINTS / name).architecture, select_ops("cpu", "torch")
    build_model(architecture, Counting(), ops=ops, device="cpu", dtype=torch.float32, shard=Shard(1, 2))
    matrices = [name for name, tensor in tensors.items() if tensor.dim() == 2 and not name.endswith(".gate.weight")]
    assert {shares[name] for name in matrices} == {0.5}


def test_neighbouring_ranks_share_a_kv_head():
    tensors = load_file(CHECKPOINTS / "sdar" / "model.safetensors")
    q, k, v = (tensors[f"model.layers.0.self_attn.{part}_proj.weight"].split(32) for part in "qkv")
    for rank in range(4):
        model = load(CHECKPOINTS / "sdar", shard=Shard(rank, 4))
        assert torch.equal(
            model.layers[0].attention.qkv_proj.weight.read(), torch.cat([q[rank], k[rank // 2], v[rank // 2]])
        )


def test_a_size_that_does_not_fit_is_refused_before_any_weight_is_read(tmp_path):
    with pytest.raises(UsageError, match=r"tensor_parallel_size 3 .* 4 attention heads .* Sizes that fit: 1, 2, 4\."):
        inspect(CHECKPOINTS / "sdar", tensor_parallel_size=3)
    folder = copy_of(CHECKPOINTS / "sdar", tmp_path)
    edit_json(folder / "config.json", num_attention_heads=28, num_key_value_heads=4)
    assert inspect(folder).architecture.tensor_parallel_sizes() == (1, 2, 4, 28)
