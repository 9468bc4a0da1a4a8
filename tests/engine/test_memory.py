import dataclasses

import psutil
import pytest
import torch

from diffulex import SamplingParams
from diffulex.contract.engine_options import MAX_BLOCK_SIZE
from diffulex.contract.errors import UsageError
from diffulex.engine.run import pool_size as memory
from diffulex.kernels import AttentionShape, Pool
from diffulex.kernels.pool import page_bytes
from support import load

OPTIONS = {"num_pages": None, "page_size": 32, "max_model_len": 64, "max_num_reqs": 10}
REQUEST = (64 + MAX_BLOCK_SIZE) // 32


@pytest.fixture
def engine():
    with load("sdar", **OPTIONS) as llm:
        yield llm._backend


def size_of_page(engine):
    return sum(layer.nbytes for layer in engine.runner.pool.layers) // (engine.num_pages + 1)


@pytest.mark.parametrize(
    ("room", "pages"),
    [(10**6, 10 * REQUEST), (401, 100), (REQUEST + 5, REQUEST), (11, 10)],
    ids=["every request", "a quarter", "one request", "what there is"],
)
def test_a_cpu_pool_takes_a_modest_share(engine, monkeypatch, room, pages):
    size = size_of_page(engine)
    monkeypatch.setattr(memory, "usable_memory", lambda *_: room * size)
    assert engine.runner.open_pool() == pages
    assert engine.runner.pool.layers[0].shape[2] == (pages + 1) * 32


def test_a_pool_that_cannot_fit_is_a_clear_error(monkeypatch):
    with pytest.raises(UsageError, match="Lower num_pages"):
        load("sdar", num_pages=10**12)
    monkeypatch.setattr(memory, "usable_memory", lambda *_: 0)
    with pytest.raises(UsageError, match="No memory is left"):
        load("sdar", **OPTIONS)


def test_reconfiguring_sizes_the_pool_for_the_new_limits():
    with load("sdar", **OPTIONS) as llm:
        llm.reconfigure(device="cpu", **{**OPTIONS, "max_model_len": 128})
        assert llm.stats().num_pages == 10 * (REQUEST + 2)


def test_unused_pages_cost_a_cpu_nothing():
    shapes = [AttentionShape(heads=8, kv_heads=heads, head_dim=128, scale=1) for heads in (2, 8)]
    before = psutil.Process().memory_info().rss
    pool = Pool(shapes, 4095, 32, torch.float32, torch.device("cpu"))
    assert sum(layer.nbytes for layer in pool.layers) == 4096 * page_bytes(shapes, 32, torch.float32) > 10**9
    assert psutil.Process().memory_info().rss - before < 10**8


@pytest.mark.parametrize("graphs", [False, True])
def test_gpu_sizing_leaves_room_for_the_worst_forward_and_its_sampling(engine, monkeypatch, graphs):
    """The real profiling run, against a made-up allocator."""
    peak, sampled = [1000], []
    forward, sample = engine.runner.forward, engine.runner.ops.sample

    def costly_forward(batch):
        peak[0] += len(batch.ids)
        return forward(batch)

    def costly_sampling(logits, *settings):
        peak[0] += 500
        sampled.append(len(logits))
        return sample(logits, *settings)

    monkeypatch.setattr(engine.runner, "forward", costly_forward)
    monkeypatch.setattr(engine.runner.ops, "sample", costly_sampling)
    monkeypatch.setattr(memory, "usable_memory", lambda _, utilization: int(10000 * utilization))
    readings = {"memory_reserved": lambda _: 1000, "max_memory_reserved": lambda _: peak[0]}
    for name in ("reset_peak_memory_stats", "synchronize", *readings):
        monkeypatch.setattr(torch.cuda, name, readings.get(name, lambda _: None))
    options = dataclasses.replace(engine.config.options, max_num_batched_tokens=16)
    engine.runner.configure(dataclasses.replace(engine.config, options=options))
    spare = memory._spare_gpu_memory(engine.runner, graphs)
    longest_span = 64 + MAX_BLOCK_SIZE
    assert sampled == [longest_span]
    assert spare == 9000 - 1000 - (longest_span + 500) * (1 + graphs)


@pytest.mark.gpu
def test_a_full_batch_stays_within_the_gpu_budget():
    budget = 2**31
    share = budget / torch.cuda.mem_get_info()[1]
    with load("sdar", device="cuda", num_pages=None, max_num_reqs=1024, gpu_memory_utilization=share) as llm:
        torch.cuda.reset_peak_memory_stats()
        llm.generate([[index % 300] * 200 for index in range(256)], SamplingParams(1.0, 8, top_p=0.9))
        assert budget / 2 < torch.cuda.max_memory_reserved() < budget * 1.05
