"""What `vllm bench serve`, GuideLLM and vLLM's other clients send, and the schema that describes it."""

import json
from types import SimpleNamespace

import jsonschema
import pytest
from fastapi.openapi.models import OpenAPI

from diffulex import SamplingParams
from diffulex.server.app import create_app
from diffulex.server.openai import NEUTRAL
from diffulex.server.options import ServerOptions
from support import checkpoint
from support.server import SDAR, events

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "user", "content": [{"type": "text", "text": "Tom has"}]}]
STREAM = {"model": "tiny", "stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
VLLM = STREAM | {"temperature": 0.0, "top_k": -1, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
GUIDELLM = STREAM | {"stream_options": {"include_usage": True, "continuous_usage_stats": True}, "stop": None}
BODIES = [
    (TEXT, VLLM | {"prompt": "Tom has", "max_tokens": 12, "logprobs": None}),
    (CHAT, VLLM | {"messages": MESSAGES, "max_completion_tokens": 12}),
    (TEXT, GUIDELLM | {"prompt": "Tom has", "max_tokens": 12, "max_completion_tokens": 12, "temperature": 0}),
    (CHAT, GUIDELLM | {"messages": MESSAGES, "max_completion_tokens": 12, "temperature": 0}),
]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def text_of(chunks):
    pieces = [choice.get("delta", choice) for chunk in chunks for choice in chunk["choices"]]
    return "".join(piece.get("content", piece.get("text", "")) for piece in pieces)


def refusal(response):
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    assert error["param"] in error["message"]
    return error["param"]


@pytest.mark.parametrize(("path", "body"), BODIES)
def test_the_benchmarks_bodies(server, llm, path, body):
    params = SamplingParams(0, 12, ignore_eos=True)
    (expected,) = llm.chat(MESSAGES, params) if path == CHAT else llm.generate("Tom has", params)
    *chunks, last = events(server.post(path, **body))
    assert text_of(chunks) == expected.text
    assert last["choices"] == []  # vLLM reads the usage only from such a chunk
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (expected.prompt_tokens, 12)
    if "continuous_usage_stats" in body["stream_options"]:
        counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
        assert counts == sorted(counts)
        assert 0 < counts[path == CHAT] < counts[-1] == 12  # a chat opens without a token


def test_the_routes_that_the_benchmarks_probe(server, llm):
    (model,) = server.http.get("/v1/models").json()["data"]
    assert (model["id"], model["root"]) == ("tiny", checkpoint("sdar"))
    ids = server.post("/tokenize", model="tiny", prompt="Tom has 日本", add_special_tokens=False).json()["tokens"]
    assert ids == llm.tokenizer.encode("Tom has 日本", add_special_tokens=False)
    assert server.post("/detokenize", model="tiny", tokens=ids).json() == {"prompt": "Tom has 日本"}
    assert refusal(server.post("/tokenize", prompt="a", messages=MESSAGES)) == "prompt"
    assert [server.post("/detokenize", tokens=bad).status_code for bad in ("a", [-1], [10**30], [[1]])] == [400] * 4


def test_neutral_values_change_nothing_and_others_are_named(server):
    asked = {"messages": MESSAGES, "temperature": 0, "max_tokens": 8}
    neutral = {name: values[-1] for name, values in NEUTRAL.items()} | {"metadata": {"run": "1"}, "request_id": "r"}
    assert server.post(CHAT, **asked, **neutral).json()["choices"] == server.post(CHAT, **asked).json()["choices"]
    others = {"repetition_penalty": 1.1, "min_p": 0.1, "min_tokens": 9, "stop_token_ids": [-5], "top_k": -2}
    for name, value in (others | {"cache_salt": "x", "reasoning_effort": 3, "use_beam_search": True}).items():
        assert refusal(server.post(CHAT, **asked, **{name: value})) == name


@pytest.mark.slow
def test_skip_special_tokens(server, llm):
    params = [SamplingParams(50, 64, ignore_eos=True, seed=seed) for seed in range(8)]
    outputs = llm.generate(["Tom has"] * 8, params)
    seed, output = next((seed, each) for seed, each in enumerate(outputs) if "<|" in each.text)
    asked = {"prompt": "Tom has", "temperature": 50, "max_tokens": 64, "ignore_eos": True, "seed": seed}
    expected = "".join(output.text.split("<|eos|>")).replace("<|bos|>", "")
    assert "<|" not in expected
    assert server.post(TEXT, **asked, skip_special_tokens=False).json()["choices"][0]["text"] == output.text
    assert server.post(TEXT, **asked, skip_special_tokens=True).json()["choices"][0]["text"] == expected
    # These stop strings never match, but hold the text back in the middle of a special token.
    stream = server.post(TEXT, **asked, skip_special_tokens=True, stream=True, stop=["|>\0"])
    assert text_of(events(stream)) == expected


def test_what_the_template_leaves_out_is_named(server):
    for field, asked in [
        ("messages", {"messages": [{"role": "user", "content": "Hi", "name": "Tom"}]}),
        ("tools", {"tools": TOOLS}),
        ("tools", {"tools": TOOLS, "tool_choice": "none"}),
        ("documents", {"documents": [{"title": "T", "text": "x"}]}),
        ("chat_template_kwargs", {"chat_template_kwargs": {"enable_thinking": False}}),
        ("chat_template_kwargs", {"reasoning_effort": "low"}),
    ]:
        asked = {"messages": MESSAGES, "max_tokens": 1} | asked
        assert refusal(server.post(CHAT, **asked)) == field
        assert refusal(server.post(CHAT, **asked, stream=True, stream_mode="denoise")) == field
        assert server.post(CHAT, **asked, allow_dropped_parts=True).status_code == 200
    assert "ignores messages[0].name" in server.log()


@pytest.mark.slow
def test_the_options_that_vllm_and_transformers_share(server, start, llm):
    template = "{{ tools | tojson }}{{ documents | tojson }}{{ reasoning_effort }}" + llm.tokenizer.chat_template
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Tom has"}]
    assert refusal(server.post(CHAT, messages=messages, chat_template=template)) == "chat_template"
    trusting = start(*SDAR, "--trust-request-chat-template").ready()
    for options in [
        {"add_generation_prompt": False},
        {"continue_final_message": True, "add_generation_prompt": False},
        {"chat_template": template, "tools": TOOLS, "documents": [{"text": "x"}], "reasoning_effort": "low"},
    ]:
        ids = llm.tokenizer.apply_chat_template(messages, **{"add_generation_prompt": True} | options)["input_ids"]
        assert trusting.post("/tokenize", messages=messages, **options).json()["tokens"] == ids
        answer = trusting.post(CHAT, messages=messages, temperature=0, max_tokens=8, **options).json()
        assert answer["choices"][0]["message"]["content"] == llm.generate([ids], SamplingParams(0, 8))[0].text

    def tokens(**options):
        return trusting.post("/tokenize", messages=messages, chat_template=template, **options)

    assert tokens(tools=TOOLS, tool_choice="none").json() == tokens(tools=TOOLS).json() != tokens().json()
    assert tokens(tools=TOOLS, parallel_tool_calls=False).json() == tokens(tools=TOOLS).json()
    assert refusal(tokens(continue_final_message=True, add_generation_prompt=True)) == "continue_final_message"


@pytest.mark.slow
def test_the_schema_describes_what_is_sent_and_answered(server):
    document = server.http.get("/openapi.json").json()
    OpenAPI.model_validate(document)
    assert "://" not in json.dumps(document)
    for schema in document["components"]["schemas"].values():
        jsonschema.Draft202012Validator.check_schema(schema)

    def errors(value, holder):
        schema = holder["content"]["application/json"]["schema"] | {"components": document["components"]}
        return [error.message for error in jsonschema.Draft202012Validator(schema).iter_errors(value)]

    others = [("/generate", {"prompt": [1], "max_tokens": 2}), ("/detokenize", {"tokens": [1]})]
    for path, body in [*BODIES, *others, ("/tokenize", {"messages": MESSAGES})]:
        operation = document["paths"][path]["post"]
        assert errors(body, operation["requestBody"]) == []
        answer = server.post(path, **body | {"stream": None}).json()
        assert errors(answer, operation["responses"]["200"]) == []
        assert errors({}, operation["requestBody"])
        assert errors(server.post(path).json(), operation["responses"]["default"]) == []
    for path in ("/health", "/v1/models"):
        assert errors(server.http.get(path).json(), document["paths"][path]["get"]["responses"]["200"]) == []
    chat = document["components"]["schemas"]["ChatCompletionRequest"]["properties"]
    assert set(BODIES[1][1]) | set(BODIES[3][1]) <= set(chat)
    assert errors({"messages": MESSAGES, "temperature": -1}, document["paths"][CHAT]["post"]["requestBody"])


@pytest.mark.slow
def test_the_schema_has_every_public_route(server):
    app = create_app(SimpleNamespace(options=ServerOptions()), "127.0.0.1")
    routes = {route.path_format for route in app.routes if "playground" not in route.path}
    assert set(server.http.get("/openapi.json").json()["paths"]) == routes - {"/", "/openapi.json"}
