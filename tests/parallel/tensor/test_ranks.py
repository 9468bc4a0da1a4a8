"""Real ranks on gloo."""

import dataclasses
import os
import signal
import subprocess
import warnings
from pathlib import Path

import psutil
import pytest
import torch

from diffulex import SamplingParams, UsageError
from diffulex.engine.run import pool_size
from diffulex.engine.run.decoder_runner import DecoderRunner
from diffulex.kernels.pool import page_bytes
from diffulex.parallel.tensor import leader
from support import (
    DECODE_FILES,
    answer,
    assert_golden,
    case_params,
    checkpoint,
    decode_file,
    load,
    run_golden,
    run_preempted,
)
from support.parallel import (
    DENSE,
    LORA,
    MOE,
    OWN_STRATEGY,
    Golden,
    assert_only_loopback,
    descendants,
    is_alive,
    script,
    wait_for,
)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    golden = Golden(DENSE, tmp_path_factory.mktemp("dense"), tensor_parallel_size=2)
    with golden.llm:
        yield golden
    assert not any(map(is_alive, golden.processes))


def test_a_dense_model_gives_the_golden_tokens(dense):
    dense.check_with_and_without_preemption()


@pytest.mark.slow
def test_branches_hooks_hidden_keys_and_guesses(dense):
    dense.check_wider_steps()


def test_activations_have_the_heads_of_all_ranks(dense):
    its = SamplingParams(0, 4, output_hidden_states=True, output_attentions=True)
    ours, theirs = (llm.generate([[1, 2, 3]], its)[0].activations[0] for llm in (dense.reconfigure(), dense.single()))
    torch.testing.assert_close(ours.attentions, theirs.attentions, atol=1e-3, rtol=0)
    torch.testing.assert_close(ours.hidden_states, theirs.hidden_states, atol=1e-3, rtol=1e-3)


def test_without_the_override_the_mask_id_is_the_wrong_one(dense):
    with pytest.raises(AssertionError):
        run_golden(dense.single(mask_token_id=None), dense.file["cases"])


@pytest.mark.slow
def test_lora_beside_another_engine_until_its_worker_is_killed(dense, tmp_path):
    lora = Golden(LORA, tmp_path, tensor_parallel_size=2)
    with lora.llm as llm:
        lora.check_with_and_without_preemption()
        llm.add_request([1, 2, 3], SamplingParams(0, 64, ignore_eos=True))
        llm.step()
        (worker,) = lora.processes
        worker.kill()
        for _ in range(2):
            with pytest.raises(RuntimeError, match=f"rank 1 failed. Process {worker.pid} was killed by SIGKILL"):
                llm.step()
    run_golden(dense.reconfigure(), dense.file["cases"][:1])


@pytest.mark.slow
def test_experts_and_soft_inputs_and_shared_threads(tmp_path):
    torch.set_num_threads(2)
    try:
        moe = Golden(MOE, tmp_path, tensor_parallel_size=2)
        with moe.llm:
            assert torch.get_num_threads() == 1
            moe.check_with_and_without_preemption()
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


def test_only_loopback_is_used(dense):
    assert_only_loopback(dense.processes)
    listeners = [each for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
    assert {each.laddr.ip for each in listeners} == {"127.0.0.1"}
    assert not torch.distributed.is_initialized()


def test_sampling_with_a_strategy_that_the_workers_do_not_know(dense, tmp_path):
    (tmp_path / "own.py").write_text(OWN_STRATEGY)
    own = f"{tmp_path}/own.py:OneByOne"
    params = SamplingParams(0.8, 6, seed=1, top_p=0.9)
    (output,) = dense.reconfigure(decoding_strategy=own).generate([[5, 6, 7]], params)
    assert output.error is None
    assert answer(output) == answer(dense.single(decoding_strategy=own).generate([[5, 6, 7]], params)[0])


def test_the_pool_fits_the_tightest_rank(dense, monkeypatch):
    monkeypatch.setattr(pool_size, "usable_memory", lambda *_: 1 << 60)  # on rank 0 only
    runner = dense.llm._backend.runner
    assert 0 < runner.on_ranks("usable_memory") <= psutil.virtual_memory().total // 2
    page = page_bytes(runner.model.attention_shapes, 32, torch.float32)
    stats = dense.reconfigure(num_pages=None, max_num_reqs=1 << 30).stats()
    assert 0 < stats.num_pages * page < psutil.virtual_memory().total // 2


def test_the_engine_works_on_after_ctrl_c_in_a_forward(dense, monkeypatch, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    llm, forward = dense.reconfigure(), DecoderRunner.forward

    def interrupted(runner, batch):
        signal.raise_signal(signal.SIGINT)
        return forward(runner, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DecoderRunner, "forward", interrupted)
        llm.generate([[1, 2, 3]])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    run_golden(llm, dense.file["cases"][:2])


@pytest.mark.slow
def test_a_workers_load_error_reaches_the_user(monkeypatch):
    for_process = leader.for_process

    def misdirected(config, **options):
        location = dataclasses.replace(config.model.location, folder=Path(checkpoint("dream")))
        return dataclasses.replace(
            for_process(config, **options), model=dataclasses.replace(config.model, location=location)
        )

    monkeypatch.setattr(leader, "for_process", misdirected)
    before = descendants()
    with pytest.raises(UsageError, match=r"worker of rank 1 failed\. .*model\.layers"):
        load("sdar", tensor_parallel_size=2)
    assert descendants() == before


@pytest.mark.slow
def test_a_script_needs_no_guard_and_its_worker_ends_with_it(tmp_path):
    source = f"""{OWN_STRATEGY}
from support import load
llm = load("sdar", tensor_parallel_size=2, decoding_strategy=OneByOne)
print("ready")
sys.stdin.read()
"""
    with script(tmp_path, source, stdin=subprocess.PIPE) as (process, line):
        assert line == "ready"
        (worker,) = descendants(process.pid)
        assert os.getpgid(worker.pid) != os.getpgid(process.pid), "a terminal's Ctrl-C must not reach it"
        process.kill()
        wait_for(lambda: not is_alive(worker))


def test_a_step_is_one_message_whatever_it_holds(dense, monkeypatch):
    llm, sent = dense.reconfigure(speculative_steps=2), []
    team = llm._backend.runner.workers
    calling = team.calling
    monkeypatch.setattr(team, "calling", lambda method, *args: sent.append(method) or calling(method, *args))
    kinds = {"dmax": {}, "semi_ar": {"cfg_scale": 1.0}, "block": {}}
    each = [SamplingParams(0, 8, decoding_strategy=name, decoding_options=its) for name, its in kinds.items()]
    with warnings.catch_warnings(action="ignore"):
        outputs = llm.generate([[1, 2, 3]] * 4, [*each, SamplingParams(0, 4, output_attentions=True)])
    assert [output.error for output in outputs] == [None] * 4 and sent == ["launch"] * llm.stats().steps


@pytest.mark.slow
@pytest.mark.parametrize("model", ["llada", "dream"])
def test_the_methods_that_act_inside_layers_give_their_golden_tokens(model):
    methods = ("dllm_cache", "sparse_dllm", "d2_cache", "klass", "daedal", "prophet")
    files = [decode_file(name) for method in methods if (name := f"{method}.{model}") in DECODE_FILES]
    cases = [(file["strategy"], case) for file in files for case in file["cases"]]
    with load(model, tensor_parallel_size=2, page_size=8, num_pages=2048) as llm:
        each = [case_params(case, decoding_strategy=strategy) for strategy, case in cases]
        outputs = run_preempted(llm, [case["prompt_ids"] for _, case in cases], each)
        shaped = SamplingParams(1, 8, seed=0, min_tokens=3, structured_outputs={"regex": "(ab|c)+"})
        ours, theirs = (it.generate([[5, 6]], shaped)[0] for it in (llm, load(model)))
    assert ours.error is None and ours.token_ids == theirs.token_ids, "logit stages run on rank 0 alone"
    for output, (_, case) in zip(outputs, cases, strict=True):
        assert_golden(output, case)
    assert any(output.preemptions for output in outputs)
