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


@pytest.mark.slow
def test_a_client_that_stalls_is_dropped(start):
    server = start(*SDAR, "--client-timeout", 0.3).ready()
    assert answer_on(server.send("/generate", b"{", {"Content-Length": 100})).status_code == 408
    endless = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with server.send("/generate", endless, receive_buffer=1024):
        until(lambda: server.metrics()["requests_total:disconnected"] == 1)
        server.until_idle()
    assert "Traceback" not in server.log()
