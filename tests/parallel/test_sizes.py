"""Sizes and addresses that can't work are refused before anything starts."""

import contextlib
import os
import socket
from types import SimpleNamespace

import pytest
import torch

from diffulex import UsageError
from diffulex.cli import main
from diffulex.config import resolve_config
from diffulex.parallel import largest_sizes, start_backend
from diffulex.parallel.data import link
from diffulex.parallel.devices import gpus
from diffulex.parallel.tensor import group
from support import checkpoint, load


@pytest.fixture
def on_gpus(monkeypatch):
    def config(count, device="cuda", **options):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        return resolve_config(checkpoint("sdar"), {"device": device, **options})

    return config


@pytest.mark.parametrize(
    ("count", "asked", "given"),
    [(1, (4, 2), (1, 1)), (3, (4, 2), (2, 1)), (8, (2, 8), (2, 4)), (8, (8, 1), (4, 1)), (8, (3, 2), (2, 2))],
)
def test_sizes_are_lowered_to_the_gpus_and_the_heads(on_gpus, count, asked, given):
    assert largest_sizes(on_gpus(count), *asked) == given


def test_a_cpu_counts_as_one_device():
    assert largest_sizes(resolve_config(checkpoint("sdar"), {"device": "cpu"}), 2, 2) == (1, 1)


@pytest.mark.parametrize(("tensor", "data"), [(4, 1), (1, 4), (2, 2)])
def test_too_few_gpus(on_gpus, tensor, data):
    config = on_gpus(4, "cuda:1", tensor_parallel_size=tensor, data_parallel_size=data)
    with pytest.raises(UsageError, match="need 4 GPUs, but PyTorch finds 3 from cuda:1 on"):
        start_backend(config, None)


def test_a_local_ray_sees_the_gpus_from_the_device_on(on_gpus, monkeypatch):
    config = on_gpus(3, "cuda:1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert link._visible(gpus(config)) == {"CUDA_VISIBLE_DEVICES": "1,2"}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,4,GPU-ab")
    assert link._visible(gpus(config)) == {"CUDA_VISIBLE_DEVICES": "4,GPU-ab"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 3}, "Sizes that fit: 1, 2, 4"),
        ({"data_parallel_size": 100_000}, "100000 processes"),
        ({"ray_address": "head-node"}, "must be HOST:PORT"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(UsageError, match=message):
        load("sdar", **options)


def test_an_address_where_nothing_listens():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(UsageError, match="Nothing answers"):
            load("sdar", ray_address=f"127.0.0.1:{unused.getsockname()[1]}")


def test_without_ray(monkeypatch):
    monkeypatch.setattr("diffulex.parallel.find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"diffulex\[ray\]"):
        load("sdar", data_parallel_size=2)


def test_nccl_is_kept_on_loopback_only_in_a_process_that_is_ours(monkeypatch):
    """NCCL reads these once, at its first use, so they would bind a trainer in the same process for good."""
    seen = []

    def note(*_):
        seen.append({name: value for name, value in os.environ.items() if name.startswith("NCCL_")})
        raise UsageError("That is all.")

    note.Options = SimpleNamespace
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if "NCCL" not in name})
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", note, raising=False)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    with pytest.raises(UsageError, match="That is all"):
        group._nccl(None, 0, 2, torch.device("cuda"))
    monkeypatch.setattr("diffulex.cli.generate.main", note)
    assert main(["generate"]) == 2
    assert seen == [{}, {"NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}] and "NCCL_SOCKET_IFNAME" not in os.environ
