"""Real replicas on Ray. Starting them is slow, so each test checks much. test_replicas.py has the finer points."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from diffulex import SamplingParams, UsageError, cli
from diffulex.parallel.data.link import local_env
from support import answer, load
from support.parallel import (
    DENSE,
    LORA,
    MOE,
    OWN_STRATEGY,
    Golden,
    assert_only_loopback,
    descendants,
    is_alive,
    named,
    script,
    wait_for,
)
from support.server import SDAR, Server

pytestmark = pytest.mark.slow

REPLICA = "ray::DiffulexReplica"
BY_A_NEIGHBOUR = """
def leftmost(seq):
    import order
    return order.first(seq)
"""
UNPICKLABLE = """
import threading

lock = threading.Lock()

def leftmost(seq):
    with lock:
        return seq.first_masked
"""


@pytest.mark.filterwarnings("ignore:Replica . has died")
def test_a_local_ray_from_start_to_its_last_replica(tmp_path):
    untouched = signal.getsignal(signal.SIGTERM), sys.excepthook, dict(os.environ)
    dense = Golden(DENSE, tmp_path, data_parallel_size=2)
    with dense.llm as llm:
        assert (signal.getsignal(signal.SIGTERM), sys.excepthook, dict(os.environ)) == untouched
        assert_only_loopback(dense.processes)
        assert not named(dense.processes, "dashboard.py"), "it asks the cloud's metadata servers where it is"
        dense.check_with_and_without_preemption()
        dense.check_wider_steps()

        (tmp_path / "own.py").write_text(OWN_STRATEGY + UNPICKLABLE + BY_A_NEIGHBOUR)
        (tmp_path / "order.py").write_text("def first(seq):\n    return seq.first_masked")
        own = f"{tmp_path}/own.py:OneByOne"
        prompts = [[index + 1] * 5 for index in range(6)]
        params = [SamplingParams(0.8, 150, ignore_eos=True, seed=seed) for seed in range(6)]
        expected = dense.single(decoding_strategy=own).generate(prompts, params)
        dense.reconfigure(decoding_strategy=own, max_num_reqs=2)
        for name in ("own.py", "order.py"):
            (tmp_path / name).unlink()  # as on another machine
        ids = [llm.add_request(*each) for each in zip(prompts, params, strict=True)]
        live = {}
        while len([output for output in live.values() if output.text]) < 4:
            live |= {output.req_id: output for output in llm.step()[0]}
        first, last = named(dense.processes, REPLICA)
        first.kill()
        texts = dict.fromkeys(ids, "")
        while not llm.is_finished():
            for output in llm.step()[0]:
                assert output.text.startswith(texts[output.req_id])
                assert live.setdefault(output.req_id, output) is output
                texts[output.req_id] = output.text
        assert [answer(live[req_id]) for req_id in ids] == list(map(answer, expected))
        wait_for(lambda: llm.stats().num_pages == 512)
        stats = llm.stats()
        assert (stats.finished, stats.tokens, stats.nfe) == (6, 900, 900)

        last.kill()
        with pytest.raises(RuntimeError, match="Every replica has died"):
            llm.generate(prompts, params)
    assert not any(map(is_alive, dense.processes))


def test_tensor_parallel_replicas_from_a_script_end_when_it_is_killed(tmp_path):
    source = f"""{OWN_STRATEGY}
import pathlib
from diffulex import SamplingParams
from support.parallel import Golden
moe = Golden({MOE!r}, pathlib.Path({str(tmp_path)!r}), data_parallel_size=2, tensor_parallel_size=2)
moe.check_with_and_without_preemption()
moe.check_wider_steps()
print(moe.llm.generate([[1]], SamplingParams(0, 3, ignore_eos=True, decoding_strategy=OneByOne))[0].finish_reason)
sys.stdin.read()
"""
    with script(tmp_path, source, stdin=subprocess.PIPE) as (process, line):
        assert line == "length"
        started = descendants(process.pid)
        assert len(named(started, REPLICA)) == len(named(started, "diffulex.parallel.tensor.follower")) == 2
        assert_only_loopback(started)
        process.kill()
        wait_for(lambda: not any(map(is_alive, started)))


def test_joining_a_cluster(tmp_path, monkeypatch):
    env = local_env()
    for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN"):
        monkeypatch.setenv(name, env[name])
    source = "from diffulex.parallel.data import gateway\nprint(gateway.start_local(dict(CPU=2, GPU=0)))\ninput()"
    with script(tmp_path, source, stdin=subprocess.PIPE, env=os.environ | env) as (head, address):
        with pytest.raises(UsageError, match="each replica needs 2 CPU on one node, but the Ray cluster can hold 1"):
            load("sdar", ray_address=address, data_parallel_size=2, tensor_parallel_size=2)
        lora = Golden(LORA, tmp_path, ray_address=address, data_parallel_size=2)
        with lora.llm:
            replicas = named(descendants(head.pid), REPLICA)
            assert len(replicas) == 2
            lora.check_with_and_without_preemption()
        wait_for(lambda: not any(map(is_alive, replicas)))
        assert head.poll() is None
        head.communicate("\n")


def test_killing_a_replica_in_a_benchmark_changes_no_answer(tmp_path, monkeypatch, capsys):
    from diffulex.bench import store

    def bench(name, *overrides):
        common = ["eval.dataset_limit=24", "engine.device=cpu", "engine.max_num_reqs=3"]
        assert cli.main(["bench", *common, f"eval.output_dir={tmp_path / name}", *overrides]) == 0
        (folder,) = (tmp_path / name).iterdir()
        summary = json.loads((folder / "summary.json").read_text())
        samples = [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]
        assert any("has died" in each for each in summary["warnings"]) == (name == "replicas")
        answers = [(each["index"], each["response"], each["requests"][0]["nfe"]) for each in samples]
        return answers, [summary[key] for key in ("samples", "accuracy", "tpf")]

    def append_then_kill(path, record, append=store.append_line):
        append(path, record)
        done, victim = len(path.read_text().splitlines()), named(descendants(), REPLICA)[0]
        if done == 3:
            victim.suspend()  # so that it is sure to hold requests when it dies
        elif done == 15:
            victim.kill()

    expected, before = bench("alone"), descendants()
    monkeypatch.setattr(store, "append_line", append_then_kill)
    assert bench("replicas", "engine.data_parallel_size=2") == expected
    assert re.search("has died with [1-3] requests, leaving 1", capsys.readouterr().err)
    assert descendants() == before


def test_a_server_on_two_replicas_outlives_one_of_them(tmp_path):
    prompts = [f"Tom has {count}" for count in range(4)]
    expected = load("sdar").generate(prompts, SamplingParams(0, 400, ignore_eos=True))
    flags = [*SDAR, "--num-pages", 512, "--data-parallel-size", 2]
    with contextlib.closing(Server(tmp_path / "log", flags)) as server, ThreadPoolExecutor() as clients:
        started = descendants(server.ready().pid)
        victim = named(started, REPLICA)[0]
        victim.suspend()  # so that it is sure to hold requests when it dies
        fields = {"prompt": prompts, "max_tokens": 400, "temperature": 0, "ignore_eos": True}
        reply = clients.submit(server.post, "/v1/completions", **fields)
        wait_for(lambda: server.metrics()["forwards_total"] > 0)
        victim.kill()
        assert [choice["text"] for choice in reply.result().json()["choices"]] == [each.text for each in expected]
        assert server.health()["status"] == "ready" and "has died with 2 requests" in server.log()
    wait_for(lambda: not any(map(is_alive, started)))
