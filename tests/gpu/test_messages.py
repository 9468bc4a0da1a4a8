"""What a user is told when the machine lacks something, with a stand-in for the card."""

import contextlib
import subprocess
import sysconfig

import pytest
import torch

from diffulex import SamplingParams, UsageError
from diffulex.cli import run_command
from diffulex.engine.run import decoder_runner as runner
from diffulex.kernels import select_ops
from support import engine_of, load

gpu = pytest.importorskip("diffulex.kernels.gpu")


@pytest.fixture
def failing_build(monkeypatch):
    def launch(*_, **__):
        raise subprocess.CalledProcessError(1, "gcc")

    monkeypatch.setattr(gpu.Card, "of", lambda _: gpu.Card(75))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch, "ones", launch)
    monkeypatch.setenv("CC", "sh")


@pytest.mark.usefixtures("failing_build")
class TestStartingTriton:
    def test_without_bfloat16(self):
        with pytest.raises(UsageError, match=r"capability 7\.5.*dtype='float16'"):
            select_ops("cuda", dtype=torch.bfloat16)

    def test_without_a_compiler(self, monkeypatch):
        monkeypatch.setenv("CC", "no-such-cc")
        with pytest.raises(UsageError, match="CC is 'no-such-cc'"):
            select_ops("cuda")
        monkeypatch.delenv("CC")
        monkeypatch.setenv("PATH", "")
        with pytest.raises(UsageError, match=r"apt install gcc.*kernels='torch'"):
            select_ops("cuda")

    def test_without_the_headers_and_with_them(self, monkeypatch, tmp_path):
        monkeypatch.setattr(sysconfig, "get_paths", lambda _: {"include": tmp_path})
        with pytest.raises(UsageError, match=r"Python\.h.*apt install python3\.\d+-dev"):
            select_ops("cuda")
        (tmp_path / "Python.h").touch()
        with pytest.raises(subprocess.CalledProcessError):
            select_ops("cuda")


def run_out(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def test_running_out_of_memory_while_loading(monkeypatch, capsys):
    monkeypatch.setattr(runner, "load_model", run_out)
    assert run_command(lambda: load("sdar")) == 1
    assert capsys.readouterr().err.startswith("error: The GPU ran out of memory. Free the card")


def test_running_out_of_memory_in_a_step(monkeypatch):
    with load("sdar") as llm:
        monkeypatch.setattr(engine_of(llm).runner.model, "logits", run_out)
        with pytest.raises(torch.OutOfMemoryError, match=r"Lower gpu_memory_utilization.*\nCUDA out of memory"):
            llm.generate([[5]], SamplingParams(0, 2))
