"""The original Diffulex's routes: /generate, its streams, and the profiler."""

import json

import pytest

from diffulex import SamplingParams
from support import EOS, MASK, decode_file
from support.server import SDAR, events

SPEED = {"engine_decode_time_s", "engine_decode_tokens", "engine_decode_tps"}
REPLY = {"id", "text", "token_ids", "nfe", "steps", "finish_reason", "full_text", "full_token_ids", *SPEED}
PROGRESS = {"event", "id", "token_offset", "text", "token_ids", "nfe", "steps", "finished", *SPEED}
ASKED = {"prompt": "Tom has", "temperature": 0, "max_tokens": 20}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 20}


def test_reply_has_the_authors_tokens_and_the_originals_names(server, llm):
    reasons = set()
    for case in decode_file("multi_bd.sdar")["cases"]:
        reply = server.post(
            "/generate",
            prompt=case["prompt_ids"],
            temperature=0,
            max_tokens=case["max_tokens"],
            decoding_strategy="multi_bd",
            decoding_options=case["options"],
        ).json()
        assert reply.keys() == REPLY
        assert reply["id"].startswith("diffulex-")
        assert (reply["token_ids"], reply["text"]) == (case["output_ids"], llm.tokenizer.decode(case["output_ids"]))
        shown = case["output_ids"] + [EOS] * (case["finish"] == "eos")
        assert reply["full_token_ids"][: len(shown)] == shown
        assert MASK not in reply["full_token_ids"]
        assert reply["full_text"] == llm.tokenizer.decode(reply["full_token_ids"])
        reasons.add((case["finish"], reply["finish_reason"]))
    assert reasons == {("eos", "eos_token_generated"), ("length", "max_new_tokens_reached")}


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"max_nfe": 1}, "max_nfe_reached"),
        ({"max_repetition_run": 1}, "max_repetition_run_reached"),
        ({"prompt": [5] * 4094, "ignore_eos": True}, "max_model_len_reached"),
    ],
)
def test_other_finish_reasons(server, fields, reason):
    assert server.post("/generate", **ASKED | fields).json()["finish_reason"] == reason


def test_denoise_is_the_default_stream_and_shows_every_step(server, llm):
    (expected,) = llm.generate("Tom has", SamplingParams(0, 20))
    *snapshots, final = events(server.post("/generate", stream=True, **ASKED))
    assert (final.keys(), final["event"], final["token_ids"]) == (REPLY | {"event"}, "final", expected.token_ids)
    assert [each["nfe"] for each in snapshots] == list(range(1, expected.nfe + 1))
    assert [each["finished"] for each in snapshots] == [False] * (expected.nfe - 1) + [True]
    assert any(MASK in each["token_ids"] for each in snapshots)
    for each in snapshots:
        assert each.keys() == PROGRESS | {"absolute_start", "absolute_end", "erased"}
        assert (each["event"], each["id"], each["token_offset"]) == ("buffer_snapshot", final["id"], 0)
        assert each["absolute_end"] - len(each["token_ids"]) == each["absolute_start"] == expected.prompt_tokens
        assert each["text"] == llm.tokenizer.decode(each["token_ids"])
        assert all(token in (MASK, last) for token, last in zip(each["token_ids"], expected.token_ids, strict=False))


def test_block_append_sends_each_part_once(server):
    *parts, final = events(server.post("/generate", stream=True, stream_mode="block_append", **ASKED))
    assert len(parts) > 1
    ids = []
    for part in parts:
        assert (part.keys(), part["event"], part["token_offset"]) == (PROGRESS, "append", len(ids))
        ids += part["token_ids"]
    assert (ids, "".join(part["text"] for part in parts)) == (final["token_ids"], final["text"])


def test_chat_is_the_originals_when_stream_mode_is_sent(server):
    text = server.post("/v1/chat/completions", **CHAT).json()["choices"][0]["message"]["content"]
    sent = events(server.post("/v1/chat/completions", stream=True, stream_mode="denoise", **CHAT))
    assert {(each["object"], each["model"], each["id"][:9]) for each in sent} == {
        ("diffulex.chat.completion.denoise", "tiny", "chatcmpl-")
    }
    assert (sent[0]["event"], sent[-1]["event"], sent[-1]["text"]) == ("buffer_snapshot", "final", text)
    *chunks, last = events(server.post("/v1/chat/completions", stream=True, stream_mode="block_append", **CHAT))
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == text
    assert last["choices"] == [{"index": 0, "delta": {}, "finish_reason": "max_new_tokens_reached"}]
    assert last["usage"]["completion_tokens"] == 20


def test_other_fields_are_ignored_and_listed(server):
    assert server.post("/generate", logprobs=3, user="me", **ASKED).json()["ignored_fields"] == ["logprobs"]


def test_errors_carry_detail(server):
    for path, fields, status in [
        ("/generate", {}, 422),
        ("/generate", ASKED | {"max_tokens": "many"}, 422),
        ("/generate", ASKED | {"stream_mode": "fast"}, 422),
        ("/generate", {"prompt": [9999]}, 400),
        ("/v1/chat/completions", {"messages": []}, 400),
    ]:
        response = server.post(path, **fields)
        assert (response.status_code, type(response.json()["detail"])) == (status, str)


def test_profiler_writes_the_engines_ops(server):
    traces = server.log_file.parent / "traces"
    assert server.post("/stop_profile").status_code == 409
    assert server.post("/start_profile", profile_prefix="run-1").json() == {"status": "ok"}
    assert server.http.post("/start_profile").status_code == 409
    server.post("/generate", **ASKED | {"max_tokens": 2})
    assert server.http.post("/stop_profile").json() == {"status": "ok"}
    (trace,) = traces.glob("run-1.*")
    assert any(event["name"].startswith("aten::") for event in json.loads(trace.read_text())["traceEvents"])


@pytest.mark.parametrize("prefix", ["../up", "a/b", "a\\b", "..", ".hidden", "", "a\n", "a\0", "x" * 300, 5])
def test_profile_prefix_is_a_plain_name(server, prefix):
    response = server.post("/start_profile", profile_prefix=prefix)
    assert (response.status_code, "profile_prefix" in response.text) == (400, True)


@pytest.mark.slow
def test_profiler_records_only_its_window_of_steps(start, tmp_path):
    window = ["--profiler-delay-iterations", 2, "--profiler-max-iterations", 3]
    server = start(*SDAR, "--profiler", "torch", "--torch-profiler-dir", tmp_path / "traces", *window).ready()
    server.post("/start_profile")
    assert server.post("/generate", **ASKED).json()["nfe"] > 5
    server.post("/stop_profile")
    (trace,) = (tmp_path / "traces").iterdir()
    events = [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
    assert events.count("aten::cos") == 3  # a forward works out its rotation once
