"""Many clients at once: batching, leaving, lagging, and the long run."""

import http.client
import json
import random
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from diffulex import SamplingParams
from support import decode_file
from support.server import ENDLESS, PATIENCE, SDAR, answer_on, events, until

pytestmark = pytest.mark.slow

SHORT = {"prompt": "Tom has", "temperature": 0, "max_tokens": 16, "ignore_eos": True}


def open_prompts(server):
    health = server.health()
    return health["running"] + health["queue_depth"]


def assert_freed_within_a_step(server):
    """Let the held step run. A request that outlived it would show in the totals beside the next one."""
    before = server.metrics()
    server.release()
    nfe = server.post("/generate", **SHORT).json()["nfe"]
    after = server.metrics()
    assert after["forwards_total"] - before["forwards_total"] == after["nfe_total"] - before["nfe_total"] == 1 + nfe
    assert after["pages_in_use"] == 0


def test_requests_share_batches_and_metrics_count_them(server):
    before = server.metrics()
    server.hold()
    waiting = [server.send(path, SHORT) for path in ["/generate", "/v1/completions"] * 4]
    until(lambda: open_prompts(server) == 8)
    server.release()
    answers = [answer_on(each).json() for each in waiting]
    after = server.metrics()
    grown = {name: after[name] - before[name] for name in after}
    nfe = answers[0]["nfe"]
    assert len({answer["id"] for answer in answers}) == 8
    assert nfe <= grown["forwards_total"] < 4 * nfe
    assert (grown["nfe_total"], grown["generated_tokens_total"]) == (8 * nfe, 8 * 16)
    assert grown["prompt_tokens_total"] == 8 * answers[1]["usage"]["prompt_tokens"]
    assert grown["request_latency_seconds_count"] == grown["time_to_first_token_seconds_count"] == 8
    assert (grown["requests_total:length"], after["pages"], after["pages_in_use"]) == (8, 512, 0)


@pytest.mark.parametrize("many", [{"n": 16}, {"prompt": [[5] * length for length in range(1, 17)]}], ids=["n", "list"])
def test_the_answers_of_a_request_share_one_turn(start, many):
    server = start(*SDAR, "--max-num-batched-tokens", 64, "--max-num-reqs", 16).ready()
    server.hold()
    large = {"prompt": [5], "max_tokens": 400, "ignore_eos": True, "decoding_options": {"block_size": 32}}
    with server.send("/v1/completions", large | many):
        server.step(4)
        server.until_held()
        short = server.send("/generate", SHORT | {"max_tokens": 4})
        until(lambda: open_prompts(server) == 17)
        for _ in range(20):  # it has at most 8 steps, and every other forward
            server.step()
        until(lambda: server.metrics()["requests_total:length"] == 1)
        assert answer_on(short).status_code == 200


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_is_freed_within_a_step_wherever_it_is(start, stream):
    server = start(*SDAR, "--num-pages", 12, "--page-size", 4, "--max-num-reqs", 2).ready()
    asked = {"temperature": 0, "max_tokens": 40, "ignore_eos": True, "stream": stream}
    server.hold()
    clients = []
    for index in range(3):
        clients.append(server.send("/generate", asked | {"prompt": [index + 1] * 4}))
        until(lambda: open_prompts(server) == len(clients))
        server.step(2)
    running, preempted, queued = clients
    while not server.metrics()["preemptions_total"]:
        server.step()
        server.until_held()
    assert (server.health()["running"], server.health()["queue_depth"]) == (1, 2)
    for count, leaver in enumerate([queued, preempted, running], 1):
        leaver.close()
        until(lambda count=count: server.metrics()["requests_total:disconnected"] == count)
    assert_freed_within_a_step(server)


def test_a_deadline_ends_a_request_even_in_the_middle_of_a_step(server):
    server.hold()
    running = server.send("/v1/completions", ENDLESS | {"stream": True, "timeout": 2})
    server.until_held()
    queued = server.post("/generate", **ENDLESS, timeout=0.05)
    assert (queued.status_code, queued.json()["error"]["code"]) == (504, "timeout")
    assert events(answer_on(running))[-1]["error"]["code"] == "timeout"
    assert_freed_within_a_step(server)


def test_a_request_cannot_lift_the_servers_deadline(start):
    server = start(*SDAR, "--request-timeout", 0.2).ready()
    server.hold()
    response = server.post("/v1/completions", **ENDLESS, timeout=1000)
    assert (response.status_code, "0.2 s" in response.text) == (504, True)


def test_a_slow_reader_holds_up_nobody_and_loses_only_stale_snapshots(server, llm):
    asked = ENDLESS | {"max_tokens": 1200, "decoding_options": {"steps_per_block": 1}, "stream": True}
    finished = server.metrics()["requests_total:length"]
    slow = server.send("/generate", asked, receive_buffer=1024)
    assert server.post("/generate", **SHORT).json()["text"] == llm.generate("Tom has", SamplingParams(0, 16))[0].text
    until(lambda: server.metrics()["requests_total:length"] == finished + 2, "the unread request to end")
    *snapshots, final = events(answer_on(slow))
    assert (final["nfe"], len(final["token_ids"])) == (301, 1200)
    assert len(snapshots) < 250
    assert [each["nfe"] for each in snapshots[-64:]] == list(range(238, 302))


def test_two_thousand_requests_from_64_clients_under_preemption(start, llm):
    server = start(*SDAR, "--num-pages", 400, "--page-size", 2).ready()
    cases = [(name, case) for name in ("block", "multi_bd") for case in decode_file(f"{name}.sdar")["cases"]]
    cases = [(name, case) for name, case in cases if case["forwards"] <= 16]
    process, address = psutil.Process(server.pid), (server.http.base_url.host, server.http.base_url.port)

    def ask(index):
        rng = random.Random(index)
        strategy, case = rng.choice(cases)
        stream, leaves = rng.random() < 0.5, index % 10 == 0
        asked = {"prompt": case["prompt_ids"], "temperature": 0, "max_tokens": case["max_tokens"], "stream": stream}
        asked |= {"stream_mode": "block_append", "decoding_strategy": strategy, "decoding_options": case["options"]}
        connection = http.client.HTTPConnection(*address, timeout=PATIENCE)
        connection.request("POST", "/generate", json.dumps(asked))
        if leaves:  # at once, or on the first words
            if stream:
                with connection.getresponse() as response:
                    response.readline()
            return connection.close()
        with connection.getresponse() as response:
            assert response.status == 200
            body = response.read().decode()
        connection.close()
        parts = [json.loads(line[6:]) for line in body.split("\n\n")[:-2]] if stream else [json.loads(body)]
        expected = (case["output_ids"], llm.tokenizer.decode(case["output_ids"]))
        assert (parts[-1]["token_ids"], parts[-1]["text"]) == expected
        if stream:
            ids = [token for part in parts[:-1] for token in part["token_ids"]]
            assert (ids, "".join(part["text"] for part in parts[:-1])) == expected
        return parts[-1]["id"]

    with ThreadPoolExecutor(64) as clients:
        ids = list(clients.map(ask, range(500)))
        server.until_idle()
        memory, files = process.memory_info().rss, process.num_fds()
        ids += clients.map(ask, range(500, 2000))
    server.until_idle()
    metrics = server.metrics()
    assert len(set(ids) - {None}) == 1800
    assert metrics["preemptions_total"] > 100
    assert metrics["requests_total:disconnected"] > 50
    assert metrics["pages_in_use"] == 0
    assert process.memory_info().rss - memory < 6 << 20
    until(lambda: process.num_fds() <= files, "the sockets to close")
    assert "Traceback" not in server.log()
