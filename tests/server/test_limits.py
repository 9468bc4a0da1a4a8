"""The key, the limits, and bad input."""

import contextlib
import json

import pytest

from diffulex import SamplingParams
from diffulex.contract.options import options_of
from diffulex.plugins import registry
from diffulex.text.chat import ChatOptions
from support.server import SDAR, answer_on, until

SHORT = {"prompt": "Tom has", "temperature": 0, "max_tokens": 4}
USER = {"role": "user", "content": "Hi"}
LIMIT = 4 << 20


@pytest.mark.parametrize("authorization", ["", "Bearer", "Bearer sesam", "Basic sesame", "Bearer sésame"])
def test_the_key_guards_all_but_health_and_the_page(server, authorization):
    headers = {"Authorization": authorization.encode()}
    posts = [
        "/v1/completions",
        "/v1/chat/completions",
        "/generate",
        "/start_profile",
        "/stop_profile",
        "/playground/run",
    ]
    for path in posts:
        assert server.http.post(path, json=SHORT, headers=headers).status_code == 401
    for path in ["/v1/models", "/metrics", "/playground/options", "/docs", "/health/"]:
        assert server.http.get(path, headers=headers).status_code == 401
    for path in ["/health", "/"]:
        assert server.http.get(path, headers=headers).status_code == 200


def test_without_a_key_foreign_pages_are_refused_on_every_route(start):
    server = start(*SDAR).ready()
    port = server.http.base_url.port
    foreign = [{"Host": name} for name in ("page.invalid", f"127.0.0.1.page.invalid:{port}", "localhost.invalid")]
    foreign += [{"Origin": each} for each in ("http://page.invalid", "null", "", f"http://127.0.0.1:{port + 1}")]
    for headers in [*foreign, {"Host": "page.invalid", "Origin": "http://page.invalid"}]:
        for path in ("/v1/completions", "/generate", "/playground/run", "/tokenize", "/stop_profile"):
            response = server.http.post(path, json=SHORT, headers=headers)
            assert (response.status_code, "--allowed-" in response.text) == (403, True)
        assert {server.http.get(path, headers=headers).status_code for path in ("/", "/metrics")} == {403}
    assert server.metrics()["forwards_total"] == 0
    own = [{}, {"Origin": server.url}, {"Origin": f"http://localhost:{port}"}, {"Host": f"[::1]:{port}"}]
    for headers in [*own, {"Host": "LOCALHOST:9", "Origin": "http://localhost:9"}]:  # the last is through a tunnel
        assert server.http.post("/generate", content=json.dumps(SHORT), headers=headers).status_code == 200


def test_a_flag_or_a_key_lets_other_names_in(start, server):
    allowing = start(*SDAR, "--allowed-hosts", "Lab.invalid", "--allowed-origins", '["http://ui.invalid:3/"]').ready()

    def status(server, **headers):
        return server.http.post("/generate", json=SHORT, headers=headers).status_code

    assert status(allowing, host="lab.invalid:80", origin="http://lab.invalid:80") == 200
    assert status(allowing, origin="http://ui.invalid:3") == status(server, host="proxy.invalid") == 200
    assert status(allowing, origin="http://ui.invalid") == status(allowing, host="ui.invalid") == 403
    asking = {"Origin": "http://ui.invalid:3", "Access-Control-Request-Method": "POST"}
    assert allowing.http.options("/generate", headers=asking).headers["access-control-allow-origin"] == asking["Origin"]
    anyone = start(*SDAR, "--allowed-hosts", "*", "--allowed-origins", "*").ready()
    assert status(anyone, host="a.invalid", origin="http://b.invalid") == 200


WITH_TEXT = """
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from diffulex import option
from diffulex.strategies.block import BlockDiffusion


@dataclass(frozen=True, kw_only=True)
class Mine(BlockDiffusion):
    table: str | None = option(None, "A file.")
    path: Path | None = None
    tables: tuple[str, ...] = ()
    weights: dict[str, float] | None = None
    either: int | str = 0
    anything: Any = None
    bare: list | None = None
    secret: int = option(0, "", from_clients=False)
    phrase: str = option("", "", from_clients=True)
    mode: Literal["a", "b"] | int = "a"
    pairs: tuple[tuple[int, float], ...] = ()
"""


def test_free_text_in_a_strategy_is_the_operators_to_set(start, tmp_path):
    (tmp_path / "mine.py").write_text(WITH_TEXT)
    server = start(*SDAR, "--decoding-strategy", f"{tmp_path}/mine.py:Mine", "--table", "private.json").ready()
    closed = {"table": None, "path": "a", "tables": ["a"], "weights": {"a": 1}, "either": "a", "anything": "a"}
    closed |= {"bare": ["a"], "secret": 1}
    chat = {"messages": [USER], "max_tokens": 2}
    routes = [(path, SHORT) for path in ("/generate", "/v1/completions", "/playground/run")]
    for path, asked in [*routes, *(("/v1/chat/completions", chat | {"stream_mode": m}) for m in (None, "denoise"))]:
        for name, value in closed.items():
            for options in ({name: value}, json.dumps({name: value})):
                response = server.post(path, decoding_options=options, **asked)
                assert (response.status_code, f"operator sets {name}," in response.text) == (400, True)
        opened = {"phrase": "a", "mode": "b", "pairs": [[1, 0.5]]}
        assert server.post(path, decoding_options=opened, **asked).status_code == 200
    page = server.http.get("/playground/options")
    shown = {each["name"] for each in page.json()["strategies"][0]["options"]}
    assert shown >= opened.keys() and not shown & closed.keys() and "private" not in page.text


def test_wrong_routes_get_json_errors(server):
    assert server.http.get("/v1/embeddings").json()["error"]["code"] == "not_found"
    assert server.http.get("/generate").status_code == 405


def test_a_body_declared_too_large_is_refused_unread(server):
    response = answer_on(server.send("/generate", headers={"Content-Length": LIMIT + 1}))
    assert (response.status_code, response.headers["connection"]) == (413, "close")
    assert server.http.post("/generate", content=b" " * (LIMIT + 1)).status_code == 413
    assert server.http.post("/generate", content=json.dumps(SHORT).ljust(LIMIT)).status_code == 200


def test_a_chunked_body_is_not_read_past_the_limit(server):
    connection, sent = server.send("/v1/completions", headers={"Transfer-Encoding": "chunked"}), 0
    with contextlib.suppress(ConnectionError):
        while sent < 16 * LIMIT:
            connection.sendall(b"10000\r\n" + b" " * 0x10000 + b"\r\n")
            sent += 0x10000
    assert LIMIT <= sent < 16 * LIMIT
    assert answer_on(connection).status_code == 413


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def tool_call(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": ["a"] * 65}, "limit of 64"),
        ({"prompt": ["a"] * 33, "n": 2}, "limit of 64"),
        ({"messages": [USER], "n": 10**12}, "limit of 64"),
        ({"prompt": "a", "n": 64, "max_tokens": 800, "logprobs": 20}, "1075200 log-probabilities, over the limit"),
        ({"prompt": "a", "stop": ["x"] * 17}, "at most 16 strings"),
        ({"prompt": "a", "stop": "x" * 257}, "256 characters"),
        ({"prompt": "a", "stop": [""]}, "stop must be"),
        ({"prompt": "a", "decoding_options": {"x" * 5000: 1}}, "decoding_options is over the limit of 4096"),
        ({"prompt": "a", "decoding_options": {"score": nested(40)}}, "levels"),
        ({"prompt": "a", "decoding_options": {"block_size": 10**6}}, "block_size must be"),
        ({"prompt": "a", "decoding_options": {"acept_threshold": 1}}, "Did you mean 'accept_threshold'"),
        ({"prompt": "a", "accept_threshold": 1}, "goes inside decoding_options"),
        ({"prompt": "a", "decoding_strategy": "fast_dllm_v2"}, "Valid choices"),
        ({"prompt": "ab " * (LIMIT // 4)}, "its first 32768 characters"),
        ({"prompt": [1] * 4096}, "too long"),
        ({"prompt": [[]] * (LIMIT // 5)}, "commas or brackets"),
        ({"prompt": ["a", ""], "stream": True}, "Prompt 1: The prompt is empty"),
        ({"prompt": [[1], [320]]}, "Prompt 1: The prompt holds 320"),
        ({"prompt": "\ud800"}, "not valid Unicode"),
        ({"messages": [{"role": "user", "content": "ab " * (LIMIT // 4)}]}, "its first 32768 characters"),
        ({"messages": [USER] * 6000}, "limit of 16384 values"),
        ({"messages": [tool_call(json.dumps([0] * 20000))]}, "limit of 16384 values"),
        ({"messages": [USER], "tools": [{"function": nested(40)}]}, "levels"),
        ({"messages": [USER, {"content": "Hi"}]}, "messages[1] must be an object with a role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [USER], "max_tokens": 2, "max_completion_tokens": 3}, "disagree"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_over_a_limit_gets_400_with_the_cause(server, fields, cause):
    before = server.metrics()["forwards_total"]
    response = server.post("/v1/chat/completions" if "messages" in fields else "/v1/completions", **fields)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
    assert server.metrics()["forwards_total"] == before


@pytest.mark.parametrize("path", ["/generate", "/v1/completions", "/v1/chat/completions", "/playground/run"])
def test_a_strategy_is_never_loaded_from_a_path(server, tmp_path, path):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    asked = {"messages": [USER]} if "chat" in path else SHORT
    response = server.post(path, decoding_strategy=f"{tmp_path}/mine.py:Mine", **asked)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "decoding_strategy")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"null", b"\xff\xfe\xfd", b"[" * 100_000, b'{"n":' + b"9" * 9000 + b"}"]
)
def test_a_body_that_is_no_json_object(server, body):
    assert server.http.post("/v1/completions", content=body).status_code == 400


ODD = [True, -1, 0, 0.5, 1e-300, 1e300, 2**63, 10**30, float("nan"), "", "\udfff", [], [None], [[{}]], {}, {"a": {}}]


@pytest.mark.slow
def test_no_value_of_any_field_harms_the_server(server):
    """Each is answered or refused. The fixture checks that the engine lives on."""
    sampled = {"max_tokens": 3, "seed": 0, "max_nfe": 3}
    fields = [*options_of(SamplingParams), "n", "stream", "stream_mode", "stream_options", "model", "user", "prompt"]
    asked = [("/v1/completions", {"prompt": "a", name: value}) for name in fields for value in ODD]
    asked += [("/generate", {"prompt": value}) for value in ODD]
    for value in ODD:
        names = ["messages", "max_completion_tokens", "reasoning_effort", "tool_choice", *options_of(ChatOptions)]
        chats = [{name: value} for name in names]
        chats += [{"messages": [USER | {name: value}]} for name in ("role", "content", "tool_calls", "name", "type")]
        chats += [{"messages": [tool_call("{}"), USER | {"role": "tool", "tool_call_id": value}]}]
        chats += [{"tools": [{"function": value}]}, {"chat_template_kwargs": {"m": value}}]
        asked += [("/tokenize", {"prompt": value}), ("/detokenize", {"tokens": value})]
        chats += [
            {"messages": [tool_call(value)]},
            {"messages": [USER | {"content": [{"type": "text", "text": value}]}]},
        ]
        asked += [("/v1/chat/completions", {"messages": [USER]} | chat) for chat in chats]
    for strategy in registry.strategy_names():
        for name, declared in options_of(registry.find_strategy(strategy)).items():
            for value in {int: [0, 1, 10**30], float: [0, 1e300]}.get(declared.kind, [[]]):
                asked += [
                    ("/generate", {"prompt": "a", "decoding_strategy": strategy, "decoding_options": {name: value}})
                ]
    answers = [(fields, server.post(path, **fields if "token" in path else sampled | fields)) for path, fields in asked]
    assert [(fields, each.text) for fields, each in answers if each.status_code not in (200, 400, 422)] == []


@pytest.mark.slow
def test_a_full_queue_answers_429_and_recovers(start):
    server = start(*SDAR, "--max-num-reqs", 1, "--max-queue", 2).ready()
    server.hold()
    waiting = [server.send("/generate", SHORT) for _ in range(3)]
    until(lambda: sum(server.health()[key] for key in ("running", "queue_depth")) == 3)
    for path, asked in [("/generate", SHORT), ("/v1/chat/completions", {"messages": [USER], "stream": True})]:
        response = server.post(path, **asked)
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert server.health()["rejections"] == {"queue_full": 2}
    assert server.metrics()["rejections_total:queue_full"] == 2
    server.release()
    assert [answer_on(each).status_code for each in waiting] == [200] * 3
    assert server.post("/v1/completions", **SHORT, n=3).status_code == 200
    assert "at most 3" in server.post("/v1/completions", **SHORT, n=4).text  # no retry would help
    assert server.post("/start_profile").status_code == 404  # no flag names a folder


@pytest.mark.parametrize("stream", [False, True])
def test_an_unread_answer_keeps_places_for_its_log_probabilities(start, stream):
    server = start(*SDAR, "--max-num-reqs", 2, "--max-queue", 2).ready()
    asked = {"messages": [USER], "max_tokens": 400, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    asked |= {"n": 2, "stream": stream, "decoding_options": {"block_size": 200, "steps_per_block": 1}}
    assert "6 places" in server.post("/v1/chat/completions", **asked | {"n": 3}).text
    unread = server.send("/v1/chat/completions", asked, receive_buffer=1024)
    until(lambda: server.metrics()["requests_total:length"] == 2)
    assert server.post("/generate", **SHORT).status_code == 429
    assert answer_on(unread).text.count('"top_logprobs"') == 800
    until(lambda: server.post("/v1/completions", **SHORT, n=4).status_code == 200)


@pytest.mark.slow
def test_a_client_that_stalls_is_dropped(start):
    server = start(*SDAR, "--client-timeout", 0.3).ready()
    assert answer_on(server.send("/generate", b"{", {"Content-Length": 100})).status_code == 408
    endless = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with server.send("/generate", endless, receive_buffer=1024):
        until(lambda: server.metrics()["requests_total:disconnected"] == 1)
        server.until_idle()
    long = {"prompt": [300] * 4000, "max_tokens": 1, "n": 32, "return_token_ids": True}  # half a megabyte, unstreamed
    with server.send("/v1/completions", long, receive_buffer=1024):
        until(lambda: server.log().count("A client read nothing") == 2)
    assert "Traceback" not in server.log()
