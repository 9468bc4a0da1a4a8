"""Padding and buffer reuse, with stand-ins for CUDA's recorder."""

import dataclasses
import itertools
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from diffulex import Diffulex, SamplingParams, UsageError
from diffulex.engine.run import recorder
from diffulex.engine.run import runner as runner_module
from diffulex.engine.run.graphs import Graphs
from diffulex.engine.work import Soft, Work
from diffulex.kernels.sampling import RESULTS, SETTINGS, Settings
from diffulex.kernels.selfcheck import KernelError, random_batch
from support import DECODE_FILES, adapter, answer, decode_file, load, load_for, run_golden
from support.gemma_oracle import build_gemma
from support.graphs import rerun, tape


@pytest.fixture
def replayed(monkeypatch):
    """For each forward since, whether a graph ran it."""
    replayed, hold = [], Graphs.hold
    monkeypatch.setattr(Graphs, "hold", lambda *args: replayed.append(hold(*args)) or replayed[-1])
    return replayed


def captured(llm, record):
    runner = llm._backend.runner
    runner.capture(record)
    for layer in runner.pool.scales or runner.pool.layers:
        layer.data.fill_(torch.nan)
    return runner


@pytest.mark.slow
@pytest.mark.parametrize("name", DECODE_FILES)
def test_padded_batches_give_the_golden_tokens(name, replayed):
    file = decode_file(name)
    with load_for(file, max_num_batched_tokens=128, max_num_reqs=3) as llm:
        captured(llm, rerun)
        run_golden(llm, file["cases"][:5])
    assert any(replayed)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="With a GPU, real graphs are tested instead.")
@pytest.mark.parametrize("model", ["llada2", "gemma"])
def test_a_recording_of_the_triton_path_serves_other_batches(model, replayed, monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.setattr(runner_module, "MAX_BLOCK_SIZE", 8)  # Long key ranges would be split, and slow to interpret.
    options = {"max_num_batched_tokens": 32, "max_num_reqs": 2, "max_model_len": 32, "page_size": 4}
    if model == "gemma":
        build_gemma(tmp_path)
        start = lambda **more: Diffulex(tmp_path, max_denoising_steps=2, **options, **more)  # noqa: E731
    else:
        options |= {"quantization": "fp8", "kv_cache_dtype": "int8"}
        start = lambda **more: load(model, decoding_strategy="dmax", block_size=4, **options, **more)  # noqa: E731
    prompts, params = [list(range(5, 18)), [7, 9, 4]], SamplingParams(0, 3, seed=0)
    with start() as eager, start(kernels="triton") as llm:
        captured(llm, tape)
        outputs = llm.generate(prompts, params)
        assert list(map(answer, outputs)) == list(map(answer, eager.generate(prompts, params)))
    assert [output.finish_reason for output in outputs] == ["length"] * 2
    assert replayed and all(replayed)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="With a GPU, real graphs are tested instead.")
def test_a_recording_switches_adapters_and_outlasts_updates(replayed, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(runner_module, "MAX_BLOCK_SIZE", 8)
    options = {"max_num_batched_tokens": 8, "max_num_reqs": 2, "max_model_len": 8, "block_size": 2}
    params, recordings = [SamplingParams(0, 1, logprobs=0, adapter=name) for name in (None, "qv")], []
    with load("dream", **options) as eager, load("dream", kernels="triton", **options) as llm:
        captured(llm, lambda run: recordings.append(run) or tape(run))

        def after(change):
            found = []
            for each in (llm, eager):
                change(each)
                found.append([output.logprobs[0] for output in each.generate([[7, 9]] * 2, params)])
            assert found[0] == pytest.approx(found[1], abs=1e-3)
            return found[0], len(recordings)

        first, count = after(lambda each: each.load_adapter("qv", adapter("dream-qv")))
        factor = {"model.layers.0.self_attn.v_proj.lora_A.weight": torch.ones(4, 64)}
        second, _ = after(lambda each: each.update_weights(factor, "qv"))
        third, final_count = after(lambda each: each.update_weights({"model.norm.weight": torch.full((64,), 0.1)}))
    assert first[0] == second[0] != third[0] and first[1] != second[1] and count == final_count
    assert replayed and all(replayed)


@pytest.fixture
def runners():
    """One with graphs and one without, on equal pools."""
    options = {"max_num_batched_tokens": 16, "max_num_reqs": 2, "max_model_len": 64, "page_size": 4}
    with load("sdar", **options) as llm, load("sdar", **options) as eager:
        pair = captured(llm, rerun), eager._backend.runner
        for runner in pair:
            for layer in runner.pool.layers:
                layer.data.zero_()
        yield pair


def some_batch(*spans):
    batch, _ = random_batch(spans, 4, torch.manual_seed(len(spans)))
    batch.ids = torch.randint(300, batch.ids.shape)
    return batch


def launched(runner, batch, **more):
    table = np.array([Settings(entropy=True)] * len(batch.wanted), SETTINGS)
    return runner.launch(Work(dataclasses.replace(batch), table, **more))


def rows_of(ticket):
    return ticket.wait().rows[:, [RESULTS.index(name) for name in ("token", "confidence", "entropy")]]


def test_a_replay_leaves_nothing_for_the_next_and_spoils_no_earlier_ticket(runners, replayed):
    soft, plain, no_rows = some_batch((0, 9), (2, 9)), some_batch((0, 11)), some_batch((0, 12))
    soft.is_soft, vectors = torch.arange(16) % 2 == 0, torch.randn(16, 64)
    vectors[1::2] = torch.nan
    no_rows.wanted, given = no_rows.wanted[:0], {"soft": Soft(None, [(torch.arange(16), vectors)])}
    works = [(soft, given), (plain, {}), (no_rows, {}), (soft, given)]
    tickets = [[launched(runner, batch, **more) for batch, more in works] for runner in runners]
    assert replayed == [True] * 4
    torch.testing.assert_close(*([rows_of(ticket) for ticket in each] for each in tickets), atol=1e-4, rtol=1e-4)
    # Padding writes to the scratch page alone.
    pools = ([layer[:, :, :-4] for layer in runner.pool.layers] for runner in runners)
    torch.testing.assert_close(*pools, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("spans", "is_held"), [([(0, 17)], False), ([(0, 1)] * 5, True), ([(1200, 1201)], False)])
def test_more_rows_or_keys_than_any_graph_holds_run_eagerly_but_more_spans_do_not(runners, replayed, spans, is_held):
    batch = some_batch(*spans)
    torch.testing.assert_close(*(rows_of(launched(runner, batch)) for runner in runners))
    assert replayed == [is_held]


def test_a_new_pool_drops_the_graphs_of_the_old(runners, replayed):
    runners[0].allocate(8, 4)
    assert np.isfinite(rows_of(launched(runners[0], some_batch((0, 4))))).all()
    assert not replayed


@pytest.mark.filterwarnings("ignore:.*not trained for")
@pytest.mark.parametrize("kind", ["forward", "head", "blend"])
def test_every_graph_is_checked_before_its_first_use(kind, monkeypatch):
    """Here one kind of graph ignores its inputs."""
    graph = Graphs._graph

    def planted(self, key, *how):
        made = graph(self, key, *how)
        if kind == key[0]:
            made.replay = lambda: None
        return made

    monkeypatch.setattr(Graphs, "_graph", planted)
    each = [SamplingParams(0, 8, decoding_strategy=name, speculative_steps=2) for name in ("block", "dmax")]
    with (
        load("sdar", max_num_batched_tokens=64, block_size=4) as llm,
        pytest.raises(KernelError, match="enforce_eager"),
    ):
        captured(llm, rerun)
        llm.generate([[1, 2, 3]] * 2, each)


def test_live_recorders_never_share_a_stream(monkeypatch):
    """PyTorch hands out its 32 streams in turn."""
    turns = itertools.cycle(range(32))
    monkeypatch.setattr(torch.cuda, "Stream", lambda: SimpleNamespace(cuda_stream=next(turns)))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(recorder, "_idle_streams", defaultdict(list))
    monkeypatch.setattr(recorder, "_known_streams", set())
    engine = recorder._Lease()
    passing = {recorder._Lease().stream.cuda_stream for _ in range(100)}
    assert len(passing) == 1 and engine.stream.cuda_stream not in passing
    others = [recorder._Lease() for _ in range(31)]
    assert len({lease.stream.cuda_stream for lease in [engine, *others]}) == 32
    with pytest.raises(UsageError, match="enforce_eager"):
        recorder._Lease()
