"""Tool calls and reasoning through the official client, under Qwen3's template."""

import contextlib
import re
from importlib import metadata
from unittest import mock

import openai
import pytest
from transformers import PreTrainedTokenizerFast

from support import ROOT, checkpoint
from support.server import SDAR, RiggedServer

CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1234, "b": 4321}}\n</tool_call>'
TEXT = f"<think>\nAdd<|bos|> them.\n</think>\n\nOne moment.\n{CALL}\n{CALL}"
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
ASKED = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS}


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = PreTrainedTokenizerFast.from_pretrained(checkpoint("sdar"))
    tokenizer.chat_template = metadata.distribution("trl").locate_file("trl/chat_templates/qwen3.jinja").read_text()
    return tokenizer


@pytest.fixture(scope="module")
def client(tokenizer, tmp_path_factory):
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("tools"))
    flags = ["--tokenizer-path", folder, "--decoding-strategy", f"{ROOT}/tests/support/reciting.py:Reciting"]
    flags += ["--says", tokenizer.encode(TEXT), "--enable-auto-tool-choice"]
    with contextlib.closing(RiggedServer(folder / "log", [*SDAR, *flags])) as server:
        http = openai.DefaultHttpxClient(trust_env=False)
        yield openai.OpenAI(base_url=f"{server.ready().url}/v1", api_key="none", max_retries=0, http_client=http)
        assert "Traceback" not in server.log()


def test_a_reply_whole_and_streamed_and_as_history(client):
    asked = ASKED | {"n": 2, "logprobs": True, "extra_body": {"skip_special_tokens": True}}
    with client.chat.completions.stream(**asked) as stream:
        choices = [*stream.get_final_completion().choices, *client.chat.completions.create(**asked).choices]
    for choice in choices:
        reply, calls = choice.message, choice.message.tool_calls
        assert (choice.finish_reason, reply.reasoning_content, reply.content) == (
            "tool_calls",
            "Add them.",
            "One moment.",
        )
        assert [(each.function.name, each.function.arguments) for each in calls] == [
            ("add", '{"a": 1234, "b": 4321}')
        ] * 2
        assert "".join(each.token for each in choice.logprobs.content) == TEXT + "<|eos|>"
        results = [{"role": "tool", "tool_call_id": each.id, "content": "5555"} for each in calls]
        # The client's helpers add what they have parsed, which is no part of the prompt.
        for history in (reply, reply.model_dump() | {"parsed": {"name": "Tom", "text": "x"}}):
            client.chat.completions.create(
                **ASKED | {"messages": [*ASKED["messages"], history, *results]}, max_tokens=1
            )
    assert len({call.id for choice in choices for call in choice.message.tool_calls}) == 8


def test_calls_that_are_not_wanted_or_are_cut_off_stay_text(client, tokenizer):
    (choice,) = client.chat.completions.create(**ASKED, tool_choice="none").choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None) and choice.message.content.endswith(CALL)
    (choice,) = client.chat.completions.create(**ASKED, max_tokens=len(tokenizer.encode(TEXT)) - 2).choices
    assert (choice.finish_reason, len(choice.message.tool_calls)) == ("length", 1)
    assert '"b": 4321' in choice.message.content


def test_the_cookbooks_agent_loop(client, tokenizer, capsys):
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/cookbook/tools.md").read_text(), re.DOTALL)
    create = client.chat.completions.create

    def reciting(**asked):
        last = asked["messages"][-1]
        says = tokenizer.encode(f"It is {last['content']}." if last["role"] == "tool" else CALL)
        return create(**asked, extra_body={"decoding_options": {"says": says}})

    with (
        mock.patch("openai.OpenAI", lambda **_: client),
        mock.patch.object(client.chat.completions, "create", reciting),
    ):
        exec(program, {})
    assert capsys.readouterr().out == "It is 5555.\n"
