"""Starting, failing and stopping."""

import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from diffulex import SamplingParams, cli
from support.server import ENDLESS, PATIENCE, SDAR, Server, answer_on, events, until

SHORT = {"prompt": "Tom has", "temperature": 0, "max_tokens": 16}
STRATEGY = """
from dataclasses import dataclass

from diffulex import option
from diffulex.strategies.block import BlockDiffusion


@dataclass(frozen=True, kw_only=True)
class Moody(BlockDiffusion):
    give_up_at: int = option(1000, "The position at which it raises.", low=0)

    def denoise(self, seq, block, prediction):
        if block.end > self.give_up_at:
            raise KeyError(f"gave up at {self.give_up_at}")
        super().denoise(seq, block, prediction)
"""


@pytest.mark.slow
def test_it_is_ready_only_after_warm_up_and_listens_on_loopback(start):
    server = start(*SDAR, held=True)
    server.until_held()
    health = server.http.get("/health")
    assert (health.status_code, health.json()["status"]) == (503, "loading")
    refusal = server.post("/generate", **SHORT)
    assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
    server.release()
    assert server.ready().http.get("/health").status_code == 200
    assert server.metrics()["forwards_total"] == 0
    sockets = psutil.Process(server.pid).net_connections()
    assert [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN] == ["127.0.0.1"]


@pytest.mark.slow
def test_a_strategy_file_brings_its_options_and_fails_only_its_request(start, tmp_path, llm):
    (tmp_path / "moody.py").write_text(STRATEGY)
    server = start(*SDAR, "--decoding-strategy", f"{tmp_path}/moody.py:Moody", "--give-up-at", 12).ready()
    failed = server.post("/v1/completions", **SHORT)
    assert (failed.status_code, "gave up at 12" in failed.text) == (500, True)
    assert server.post("/generate", **SHORT).status_code == 503
    last = events(server.post("/generate", stream=True, **SHORT))[-1]
    assert (last.keys(), last["event"]) == ({"event", "id", "message"}, "error")
    answer = server.post("/generate", decoding_options={"give_up_at": 100}, **SHORT).json()
    assert answer["token_ids"] == llm.generate("Tom has", SamplingParams(0, 16))[0].token_ids
    own = server.http.get("/playground/options").json()["strategies"][0]
    assert (own["label"], own["options"][-1]["name"], own["options"][-1]["default"]) == ("Moody", "give_up_at", 12)
    assert server.health()["status"] == "ready"


@pytest.mark.slow
def test_mask_token_id_reaches_the_engine(start):
    server = start(*SDAR, "--mask-token-id", 316).ready()
    snapshots = events(server.post("/generate", stream=True, **SHORT))
    assert any(316 in each["token_ids"] for each in snapshots)


@pytest.mark.slow
def test_an_engine_failure_reaches_every_caller_then_health_then_the_exit_status(start):
    server = start(*SDAR, "--max-num-reqs", 1).ready()
    server.hold()
    streaming = server.send("/v1/completions", ENDLESS | {"stream": True})
    server.step(3)
    queued = server.send("/generate", ENDLESS)
    unsent = server.send("/generate", b"{", {"Content-Length": 9})
    until(lambda: server.health()["queue_depth"] == 1)
    server.break_engine()
    health = until(lambda: (response := server.http.get("/health")).status_code == 503 and response.json())
    assert health["status"] == "failed"
    assert "fell off the bus" in events(answer_on(streaming))[-1]["error"]["message"]
    assert [answer_on(each).status_code for each in (queued, unsent)] == [503, 503]
    assert server.exit_status() == 1
    assert "RuntimeError: the device fell off the bus" in server.log()


@pytest.mark.slow
def test_sigterm_stops_admission_and_lets_open_requests_end(start, llm):
    server = start(*SDAR, "--drain-timeout", 1000).ready()
    server.hold()
    running = server.send("/generate", SHORT)
    unsent = server.send("/generate", b"{", {"Content-Length": 9})
    server.step()
    os.kill(server.pid, signal.SIGTERM)
    until(lambda: server.health()["status"] == "draining")
    assert server.http.get("/health").status_code == server.post("/generate", **SHORT).status_code == 503
    server.release()
    assert answer_on(running).json()["token_ids"] == llm.generate("Tom has", SamplingParams(0, 16))[0].token_ids
    assert server.exit_status() == 0  # long before the budget is spent
    assert answer_on(unsent).status_code == 503


@pytest.mark.slow
@pytest.mark.parametrize(("budget", "signals"), [(0.3, [signal.SIGTERM]), (1000, [signal.SIGINT, signal.SIGINT])])
def test_the_drain_ends_even_if_a_step_does_not(start, budget, signals):
    server = start(*SDAR, "--drain-timeout", budget).ready()
    server.hold()
    streaming = server.send("/v1/completions", ENDLESS | {"stream": True})
    server.step(3)
    waiting = server.send("/v1/completions", ENDLESS)
    until(lambda: server.health()["queue_depth"] == 1)
    for each in signals:
        os.kill(server.pid, each)
        until(lambda: "Draining" in server.log())
    assert server.exit_status() == 0
    assert events(answer_on(streaming))[-1]["error"]["code"] == "shutdown"
    assert answer_on(waiting).status_code == 503


def test_sigterm_while_torch_is_imported():
    command = [sys.executable, "-X", "importtime", "-m", "diffulex", "serve", *SDAR, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if " torch." in line)
        process.terminate()
        process.communicate(timeout=PATIENCE)
    assert process.returncode == 0


@pytest.mark.slow
def test_sigterm_while_loading(start):
    server = start(*SDAR, held=True)
    server.until_held()
    os.kill(server.pid, signal.SIGTERM)
    assert server.exit_status() == 0


@pytest.mark.slow
def test_the_real_command_exits_0_past_clients_that_never_send_or_read(start):
    server = start(*SDAR, "--drain-timeout", 0.5, kind=Server).ready()
    hasty = {"stream": True, "decoding_options": {"steps_per_block": 1}}
    with (
        server.send("/generate", b"{", {"Content-Length": 9}),
        server.send("/generate", ENDLESS | hasty, receive_buffer=1024),
    ):
        until(lambda: server.metrics()["generated_tokens_total"] > 800)
        os.kill(server.pid, signal.SIGTERM)
        assert server.exit_status() == 0
    assert "Traceback" not in server.log()


def test_a_model_that_cannot_load_is_a_short_message_and_status_2(start, tmp_path):
    server = start("--model", tmp_path, "--device", "cpu")
    assert server.exit_status() == 2
    assert "error: " in server.log()
    assert "Traceback" not in server.log()


LIMITS = ["max-queue", "max-body-bytes", "max-prompts", "max-stop-strings", "max-stop-length", "max-chat-values"]
LIMITS += ["max-option-bytes", "request-timeout", "client-timeout", "drain-timeout"]


def refusal(capsys, *flags):
    assert cli.main(["serve", "--port", "0", *map(str, flags)]) == 2
    return capsys.readouterr().err


@pytest.mark.parametrize("flag", LIMITS)
def test_a_nonsense_limit_fails_at_start_up(capsys, flag):
    for value in ("0", "-1", "nan", "inf", "many"):
        assert f"error: {flag.replace('-', '_')} must be" in refusal(capsys, *SDAR, f"--{flag}={value}")


def test_other_mistakes_fail_at_start_up(capsys, tmp_path, monkeypatch):
    assert "Name a model" in refusal(capsys)
    assert "Two models" in refusal(capsys, "demo", *SDAR)
    assert "Did you mean '--max-queue'" in refusal(capsys, *SDAR, "--max-queu", 3)
    assert "torch_profiler_dir" in refusal(capsys, *SDAR, "--profiler", "torch")
    (tmp_path / "file").touch()
    assert "Cannot write" in refusal(capsys, *SDAR, "--torch-profiler-dir", tmp_path / "file")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in refusal(capsys, *SDAR, "--port", taken.getsockname()[1])
    monkeypatch.setenv("DIFFULEX_API_KEY", "")
    assert "api_key is empty" in refusal(capsys, *SDAR)


@pytest.mark.slow
def test_a_neutral_field_passes_though_the_strategy_has_an_option_of_that_name(start, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import dataclasses\nfrom diffulex.strategies.block import BlockDiffusion\n"
        "@dataclasses.dataclass(frozen=True)\nclass Mine(BlockDiffusion):\n    repetition_penalty: float = 1.0\n"
    )
    server = start(*SDAR, "--decoding-strategy", f"{tmp_path}/mine.py:Mine").ready()
    assert server.post("/v1/completions", prompt="a", max_tokens=1, repetition_penalty=1).status_code == 200
