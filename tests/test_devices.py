"""Saying where a model runs, and why not elsewhere."""

import logging
import re
import types

import psutil
import pytest
import torch

from diffulex import Diffulex, DiffulexWarning, UsageError, devices
from diffulex.config import resolve_config
from diffulex.engine.run import weights_fit as fit
from diffulex.kernels import select_ops
from support import checkpoint, engine_of, load
from support.gemma_oracle import build_gemma
from support.models import CHECKPOINTS, copy_of, edit_json, inspect
from support.models import load as load_model

pytestmark = pytest.mark.filterwarnings("error::diffulex.DiffulexWarning")


def test_one_line_says_where_it_runs(capsys, caplog):
    llm = load("sdar", kernels="torch", num_pages=64)
    llm.reconfigure(device="cpu", kernels="torch", num_pages=32)
    line = "on cpu in float32 with the torch kernels, using 0.5 MiB for weights and up to 2.0 MiB for K/V."
    how = "(family sdar, strategy block, alignment no_shift)"
    assert capsys.readouterr().err == f"Diffulex runs {checkpoint('sdar')!r} {how} {line}\n"
    with caplog.at_level(logging.WARNING, "diffulex"):
        load("sdar")
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("name", ["sdar", "sdar-moe", "llada2", "a2d-qwen3", "llada", "gemma"])
def test_the_size_of_the_weights_is_known_from_the_config(tmp_path, name):
    folder = (build_gemma(tmp_path), tmp_path)[1] if name == "gemma" else CHECKPOINTS / name
    matrices = sum(weight.numel() for weight in load_model(folder).parameters() if weight.dim() > 1)
    assert inspect(folder).architecture.parameters() == matrices


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A config for 32 GiB in float32, with no weights to read."""
    folder = copy_of(CHECKPOINTS / "sdar", tmp_path)
    (folder / "model.safetensors").unlink()
    edit_json(folder / "config.json", vocab_size=2**26)
    monkeypatch.setattr(psutil, "swap_memory", lambda: types.SimpleNamespace(free=0))
    return folder


@pytest.mark.parametrize(
    ("free", "advice"),
    [
        (20, "dtype='bfloat16', which needs 16.0"),
        (9, "quantization='int8', which needs 8.0"),
        (7, "a machine with 8.0"),
    ],
)
def test_weights_that_cannot_fit_are_refused_before_loading(large, monkeypatch, free, advice):
    monkeypatch.setattr(fit, "available_ram", lambda: free * 2**30)
    with pytest.raises(UsageError, match=rf"need 32.0 GiB .* cpu has {free}.0 GiB free. They would fit with {advice}"):
        Diffulex(large, device="cpu")


def test_the_start_up_line_and_the_estimate_count_the_format(capsys):
    with Diffulex("demo", device="cpu", quantization="int8", kv_cache_dtype="int8") as llm:
        estimate = fit.weight_bytes(engine_of(llm).config.model, "float32", "int8")
    size = re.search(r"using ([\d.]+) MiB for int8 weights and up to .* for int8 K/V", capsys.readouterr().err)[1]
    assert float(size) == pytest.approx(estimate / 2**20, abs=0.15)


def test_a_small_gpu_is_told_how_many_would_do(large, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(fit, "_free", lambda device: (5 if device.type == "cuda" else 20) * 2**30)
    with pytest.raises(UsageError, match=r"tensor_parallel_size=4, on as many such GPUs; or device='cpu'"):
        fit.check_weights_fit(resolve_config(str(large), {"dtype": "bfloat16"}))


@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
def test_a_containers_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "memory").mkdir()
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        (tmp_path / name).write_text("1000\n")
    monkeypatch.setattr(devices, "_CGROUP", tmp_path)
    assert devices.available_ram() == 0


@pytest.fixture
def driver(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(version):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho 'NVIDIA A100, {version}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


@pytest.mark.parametrize(
    ("version", "advice"), [("535.104.05", "whl/cu126"), ("580.65", "whl/cu130"), ("470.82", "driver of version 525")]
)
def test_a_gpu_that_pytorch_cannot_use_is_named_with_what_to_install(driver, monkeypatch, version, advice):
    driver(version)
    message = f"NVIDIA A100, with driver {re.escape(version)}, but PyTorch .*{advice}"
    with pytest.warns(DiffulexWarning, match=f"Running on the CPU.*{message}"):
        assert resolve_config("demo", {}).options.device == "cpu"
    with pytest.raises(UsageError, match=message):
        resolve_config("demo", {"device": "cuda"})
    resolve_config("demo", {"device": "cpu"})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    resolve_config("demo", {})


def test_mps_is_suggested_on_a_mac_and_runs_the_pytorch_ops(driver, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(UsageError, match="finds no Apple GPU"):
        resolve_config("demo", {"device": "mps"})
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    with pytest.warns(DiffulexWarning, match="device='mps' .* never been run on a Mac"):
        assert resolve_config("demo", {}).options.device == "cpu"
    assert resolve_config("demo", {"device": "mps"}).options.device == "mps"
    assert select_ops("mps").name == "torch"
