"""Every reply that an enforced form allows is parsed back into what was asked for."""

import json
import random
import re
from unittest import mock

import jsonschema
import pytest
from transformers import PreTrainedTokenizerFast

from diffulex import SamplingParams, UsageError
from diffulex.text import replies
from diffulex.text.chat import ChatOptions
from diffulex.text.reply_formats import Parsers
from support import checkpoint
from support.patterns import compiled, random_match

ARGUMENTS = {
    "properties": {"s": {"type": "string"}, "t": {"maxLength": 3}, "e": {"enum": ["x y", 1]}, "o": {"required": ["k"]}},
    "required": ["s"],
}
ARGUMENTS["properties"]["o"]["additionalProperties"] = {"type": "number"}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": ARGUMENTS, "strict": True}}, {"name": "g"}]


@pytest.fixture(scope="module")
def form_of():
    tokenizer = PreTrainedTokenizerFast.from_pretrained(checkpoint("sdar"))

    def form_of(calls, prompt="Hi", pattern=None, thought="qwen3", **options):
        parsers = Parsers(tool_call_parser=calls, reasoning_parser=thought)
        form = replies.ReplyFormat(tokenizer, tokenizer.encode(prompt), ChatOptions(**options), parsers)
        return form, form.shaped(SamplingParams(structured_outputs=pattern)).structured_outputs

    with mock.patch.object(replies, "capped", lambda function, *arguments: function(*arguments)):
        yield form_of


@pytest.mark.parametrize("prompt", ["Hi", "Hi <think>\n"])
@pytest.mark.parametrize("calls", ["hermes", "gemma4", "llama3_json"])
def test_a_required_call_parses_and_is_valid(form_of, calls, prompt):
    if calls == "llama3_json" and prompt != "Hi":
        with pytest.raises(UsageError, match="reasoning"):
            form_of(calls, prompt, tools=TOOLS, tool_choice="required")
        return
    form, pattern = form_of(calls, prompt, tools=TOOLS, tool_choice="required")
    automaton, rng, names = compiled(**pattern), random.Random(0), set()
    for _ in range(25):
        message = form.message(random_match(automaton, rng), "eos")
        assert message["content"] is None
        for call in (each["function"] for each in message["tool_calls"]):
            jsonschema.validate(json.loads(call["arguments"]), ARGUMENTS if call["name"] == "f" else {"const": {}})
            names.add(call["name"])
    assert names == {"f", "g"}


def test_what_each_choice_leaves_open(form_of):
    def call(name, arguments):
        return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'

    f, g = call("f", '{"s": "a < b"}'), call("g", "{}")
    texts = ["a <b>", "no", f"So.\n{f}", f, g, f"{f}\n{g}", call("f", "{}"), call("f", '{"s": "</tool_call>"}')]

    def allowed(**options):
        return [at for at, text in enumerate(texts) if re.fullmatch(form_of("hermes", **options)[1]["regex"], text)]

    assert allowed(tools=TOOLS) == [0, 1, 2, 3, 4, 5]
    assert allowed(tools=TOOLS, parallel_tool_calls=False) == [0, 1, 2, 3, 4]
    assert allowed(tools=TOOLS, tool_choice="required") == [3, 4, 5]
    assert allowed(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "g"}}) == [4]
    assert allowed(tools=TOOLS, pattern={"regex": "(?i)^NO$"}) == [1, 3, 4, 5]
    assert form_of("hermes", tools=TOOLS, tool_choice="none")[1] is form_of("hermes", tools=TOOLS[1:])[1] is None


def test_content_follows_the_reasoning_that_the_prompt_has_opened(form_of):
    form, pattern = form_of("none", "Hi <think>\n", {"choice": ["yes"]})
    automaton, rng = compiled(**pattern), random.Random(0)
    assert {form.message(random_match(automaton, rng), "eos")["content"] for _ in range(20)} == {"yes"}


def test_what_cannot_be_enforced_is_refused_if_it_is_strict(form_of):
    tool = {"name": "f", "parameters": {"properties": {"n": {"multipleOf": 2}}}}
    assert form_of("hermes", tools=[tool], tool_choice="required")[1]
    with pytest.raises(UsageError, match=r"'f' is strict.*multipleOf"):
        form_of("hermes", tools=[tool | {"strict": True}])
    with pytest.raises(UsageError, match="this model's is pythonic"):
        form_of("pythonic", tools=TOOLS)
    with pytest.raises(UsageError, match="names none of the request's tools"):
        form_of("hermes", tools=TOOLS, tool_choice={"function": {"name": "h"}})
