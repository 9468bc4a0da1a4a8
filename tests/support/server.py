"""Real server processes on loopback, for tests."""

import contextlib
import http.client
import json
import multiprocessing.forkserver
import os
import re
import runpy
import socket
import subprocess
import sys
import time
from unittest import mock

import httpx
from prometheus_client.parser import text_string_to_metric_families

from diffulex import Diffulex
from support import checkpoint

PATIENCE = 90
SDAR = ["--model", checkpoint("sdar"), "--device", "cpu"]
ENDLESS = {"prompt": "Tom has", "max_tokens": 4000, "ignore_eos": True, "temperature": 0}


def until(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.01)
    return result


def events(response):
    """The JSON events of a stream, which must end with [DONE]."""
    assert response.status_code == 200, response.read()
    assert response.headers["content-type"].startswith("text/event-stream")
    *blocks, done, rest = response.read().decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(block.removeprefix("data: ")) for block in blocks]


class Server:
    """A process that a user would start. `command` is what follows `python`."""

    def __init__(self, log, flags, command=("-m", "diffulex", "serve"), key=None, port=0):
        self.log_file, self.key = log, key
        log.touch()
        self.pid = self._start(command, [*map(str, flags), "--port", str(port), *(["--api-key", key] if key else [])])
        self.http = httpx.Client(
            timeout=PATIENCE, trust_env=False, verify=False, limits=httpx.Limits(max_connections=None)
        )
        try:
            self.url = self._await_log(r"Listening on (\S+)")[1]
        except BaseException:
            self.close()
            raise
        self.http.base_url = self.url
        self.http.headers.update({"Authorization": f"Bearer {key}"} if key else {})

    def _start(self, command, flags):
        with self.log_file.open("w") as log:
            environment = {**os.environ, "OMP_NUM_THREADS": "1"}
            self._process = subprocess.Popen(
                [sys.executable, *command, *flags], stdout=log, stderr=log, env=environment
            )
        return self._process.pid

    def _await_log(self, pattern):
        def found():
            ended = self.status() is not None
            match = re.search(pattern, self.log())
            assert match or not ended, self.log()
            return match

        return until(found, pattern)

    def status(self):
        return self._process.poll()

    def exit_status(self):
        until(lambda: self.status() is not None, "the process to end")
        return self.status()

    def ready(self):
        self._await_log("Ready: ")
        return self

    def log(self):
        return self.log_file.read_text()

    def close(self):
        self.http.close()
        if self.status() is None:
            self._process.kill()
        self.exit_status()

    def post(self, path, **fields):
        return self.http.post(path, content=json.dumps(fields))

    def health(self):
        return self.http.get("/health").json()

    def metrics(self):
        """By name without the `diffulex_` prefix; a label's value follows a colon. Absent ones are 0."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return _Zeros({":".join([s.name.removeprefix("diffulex_"), *s.labels.values()]): s.value for s in samples})

    def until_idle(self):
        def idle():
            metrics = self.metrics()
            return metrics["requests_running"] == metrics["queue_depth"] == metrics["pages_in_use"] == 0

        until(idle, "the engine to be idle")

    def send(self, path, body=b"", headers=None, receive_buffer=None):
        """A client on a bare socket, which reads, sends more or leaves when the test says so."""
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Content-Length": len(body)} if headers is None else headers
        headers = {"Host": "localhost", **({"Authorization": f"Bearer {self.key}"} if self.key else {}), **headers}
        connection = socket.socket()
        connection.settimeout(PATIENCE)
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.connect((self.http.base_url.host, self.http.base_url.port))
        lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        connection.sendall("\r\n".join(lines).encode() + body)
        return connection


def answer_on(connection):
    """Read a whole response from a socket of `Server.send`, and close it."""
    with connection, contextlib.closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        return httpx.Response(response.status, headers=response.getheaders(), content=response.read())


class RiggedServer(Server):
    """The same command, forked after the imports, with an engine that a test can hold or break."""

    def __init__(self, log, flags, held=False, **named):
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["support.warm"])
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
            multiprocessing.forkserver.ensure_running()
        # Steps allowed, steps begun, whether one is waiting, and whether the next raises.
        self._rig = self._context.RawArray("q", [0 if held else sys.maxsize, 0, 0, 0])
        super().__init__(log, flags, **named)

    def _start(self, command, flags):
        self._process = self._context.Process(target=_run_rigged, args=([*command, *flags], self.log_file, self._rig))
        self._process.start()
        return self._process.pid

    def status(self):
        return self._process.exitcode

    def hold(self):
        """Stop the engine at the start of its next step that has work."""
        self._rig[0] = 0

    def until_held(self):
        until(lambda: self._rig[2] and self._rig[1] >= self._rig[0], "the engine to reach a step")

    def step(self, count=1):
        """Let a held engine take some steps. It may have run out of work afterwards."""
        self.until_held()
        self._rig[0] = target = self._rig[1] + count
        until(lambda: self._rig[1] >= target, "the steps")

    def release(self):
        self._rig[0] = sys.maxsize

    def break_engine(self):
        self._rig[3] = 1
        self.release()


def _run_rigged(words, log, rig):
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    os.dup2(2, 1)
    step, generate = Diffulex.step, Diffulex.generate

    def gate():
        while rig[1] >= rig[0]:
            rig[2] = 1
            time.sleep(0.002)
        rig[2] = 0
        rig[1] += 1
        if rig[3]:
            raise RuntimeError("the device fell off the bus")

    def gated_step(llm):
        if not llm.is_finished():
            gate()
        return step(llm)

    def gated_warm_up(llm, *args, **named):
        gate()
        return generate(llm, *args, **named)

    Diffulex.step, Diffulex.generate = gated_step, gated_warm_up
    _, module, *sys.argv[1:] = words
    runpy.run_module(module, run_name="__main__")


class _Zeros(dict):
    def __missing__(self, key):
        return 0
