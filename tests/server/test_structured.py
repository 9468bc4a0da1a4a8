"""Patterns, logit controls and enforced tool calls through the official client, on a model with random weights."""

import contextlib
import json
import re
from importlib import metadata
from typing import Literal
from unittest import mock

import openai
import pydantic
import pytest
from transformers import PreTrainedTokenizerFast

from diffulex import SamplingParams
from support import EOS, ROOT, checkpoint, load
from support.server import SDAR, RiggedServer

pytestmark = pytest.mark.slow

ASKED = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 80, "seed": 0}


class Pet(pydantic.BaseModel):
    name: str
    kind: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=0, le=30)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(checkpoint("sdar"))
    tokenizer.chat_template = metadata.distribution("trl").locate_file("trl/chat_templates/qwen3.jinja").read_text()
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("structured"))
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with contextlib.closing(RiggedServer(folder / "log", [*SDAR, "--tokenizer-path", folder])) as server:
        http = openai.DefaultHttpxClient(trust_env=False)
        yield openai.OpenAI(base_url=f"{server.ready().url}/v1", api_key="none", max_retries=0, http_client=http)
        assert "Traceback" not in server.log()


def test_the_client_parses_an_answer_whole_and_streamed(client):
    choices = client.chat.completions.parse(**ASKED, response_format=Pet, n=2).choices
    with client.chat.completions.stream(**ASKED, response_format=Pet) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == choices[0].message.parsed
    assert isinstance(choices[1].message.parsed, Pet) and choices[0].message.parsed != choices[1].message.parsed
    reply = client.chat.completions.create(**ASKED, response_format={"type": "json_object"}).choices[0].message
    assert isinstance(json.loads(reply.content), dict)


def test_a_completion_takes_vllms_fields(client):
    more = {"structured_outputs": {"regex": "(ab)+", "json": None}, "min_tokens": 4}
    answer = client.completions.create(model="m", prompt=["a", "b"], logit_bias={str(EOS): 100}, extra_body=more)
    assert [choice.text for choice in answer.choices] == ["abab"] * 2
    more = {"allowed_token_ids": [70, 71], "stop_token_ids": [71], "min_tokens": 2, "return_token_ids": True}
    answer = client.completions.create(model="m", prompt="a", logit_bias={"71": 100}, extra_body=more)
    assert answer.choices[0].token_ids == [70, 70, 71]


def test_a_forced_strict_call_parses_over_http_and_in_python(client, folder):
    tools, forced = [openai.pydantic_function_tool(Pet)], {"type": "function", "function": {"name": "Pet"}}
    (choice,) = client.chat.completions.parse(**ASKED | {"max_tokens": 128}, tools=tools, tool_choice=forced).choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and isinstance(call.function.parsed_arguments, Pet)
    llm = load("sdar", tokenizer_path=folder)
    (output,) = llm.chat(ASKED["messages"], SamplingParams(1, 128, seed=0), tools=tools, tool_choice=forced)
    assert output.message["tool_calls"][0]["function"]["arguments"] == call.function.arguments


@pytest.mark.parametrize(
    ("param", "cause", "fields"),
    [
        ("response_format", "recursive", {"type": "json_schema", "json_schema": {"schema": {"items": {"$ref": "#"}}}}),
        ("response_format", "must be text", {"type": "xml"}),
        ("structured_outputs", "at most 80 tokens", {"regex": "a{99}"}),
        ("structured_outputs", "takes one of", {"grammar": "root ::= x"}),
        ("tool_choice", "names none", "required"),
    ],
)
def test_a_refusal_names_its_field(client, param, cause, fields):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        client.chat.completions.create(**ASKED, extra_body={param: fields})
    assert caught.value.param == param


def test_the_cookbook(client, capsys):
    programs = re.findall(r"```python\n(.*?)```", (ROOT / "docs/cookbook/structured-output.md").read_text(), re.DOTALL)
    with mock.patch("openai.OpenAI", lambda **_: client), mock.patch("diffulex.Diffulex", lambda _: load("sdar")):
        exec("\n".join(programs), names := {})
    assert json.loads(capsys.readouterr().out.splitlines()[0]).keys() == {"name", "age"}
    assert names["messages"][2]["role"] == "tool"
