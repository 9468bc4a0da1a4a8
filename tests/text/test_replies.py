"""Replies are cut from what real chat templates write for a message, and must give that message back."""

import json
from importlib import metadata

import pytest
from transformers import PreTrainedTokenizerFast

from diffulex import SamplingParams
from diffulex.text.chat import ChatOptions, ChatTemplate
from diffulex.text.replies import Reply, ReplyFormat, message
from diffulex.text.reply_formats import Parsers
from support import OUTSIDE_DATA, checkpoint, load
from support.reciting import Reciting

USER = {"role": "user", "content": "Is <think> a tag?"}
TYPES = {"name": "string", "zip": "string", "days": "integer", "hours": "array"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind, "description": key} for key, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}}]
ARGUMENTS = {"name": "Tromsø, {north}", "zip": "9008", "days": 3, "hours": [6, 18]}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"days": 3}}\n</tool_call>'


def template(name):
    if name[0].islower():
        return metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()
    if not (folder := OUTSIDE_DATA / "published" / name).is_dir():
        pytest.skip("needs the published checkpoints' tokenizer files")
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text()
    return json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]


@pytest.fixture
def tokenizer():
    return PreTrainedTokenizerFast.from_pretrained(checkpoint("sdar"))


def parts(reply):
    calls = [call["function"] for call in reply.get("tool_calls", ())]
    return reply.get("reasoning_content"), reply["content"], [(c["name"], json.loads(c["arguments"])) for c in calls]


def read(tokenizer, name, text, ending="eos", messages=(USER,), parsers=None, **options):
    """The reply's parts. They must not depend on how the text arrives, and the reply must be valid as history."""
    options = ChatOptions(**{"chat_template": template(name), "tools": TOOLS} | options)
    chat = ChatTemplate(tokenizer, options.chat_template)
    form = ReplyFormat(tokenizer, chat.encode_all([messages], options)[0], options, Parsers(**parsers or {}))
    whole, streamed = form.message(text, ending), Reply(form)
    for end in range(len(text) + 1):
        before = dict(streamed.texts)
        streamed.read(text[:end], ending if end == len(text) else None)
        assert all(streamed.texts[part].startswith(before[part]) for part in before)
    assert parts(message(streamed.texts, streamed.calls)) == parts(whole)
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "12"} for call in whole.get("tool_calls", ())]
    chat.encode_all([[USER, whole, *results], [USER, whole, *results, USER]], ChatOptions(tools=options.tools))
    return parts(whole)


@pytest.mark.parametrize(
    ("name", "end", "thinks", "count", "more"),
    [
        ("SDAR-8B-Chat", "<|im_end|>", True, 2, {}),
        ("LLaDA2.0-mini", "<|role_end|>", True, 2, {}),
        ("diffusion_gemma", "<|tool_response>", True, 2, {"chat_template_kwargs": {"enable_thinking": True}}),
        ("qwen3", "<|im_end|>", True, 2, {}),
        ("qwen3_5_think", "<|im_end|>", True, 2, {}),
        ("qwen3_coder", "<|im_end|>", False, 2, {}),
        ("llama3_1", "<|eot_id|>", False, 1, {"parsers": {"tool_call_parser": "llama3_json"}}),
    ],
)
def test_what_a_template_writes_is_read_back(tokenizer, name, end, thinks, count, more):
    calls = [{"type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}] * count
    said = {"role": "assistant", "content": "", "tool_calls": calls} | ({"reasoning_content": "Hm."} if thinks else {})
    given = {"chat_template": template(name), "tools": TOOLS, "tokenize": False, **more.get("chat_template_kwargs", {})}
    prompt = tokenizer.apply_chat_template([USER], add_generation_prompt=True, **given)
    whole = tokenizer.apply_chat_template([USER, said], **given)
    assert whole.startswith(prompt)
    text = whole.removeprefix(prompt).rpartition(end)[0]
    assert read(tokenizer, name, text, **more) == ("Hm." if thinks else None, None, [("weather", ARGUMENTS)] * count)


DAYS = [("weather", {"days": 3})]


@pytest.mark.parametrize(
    ("text", "ending", "expected"),
    [
        ("<think>\nA\n\nB\n</think>\n\nYes.\n", "eos", ("A\n\nB", "Yes.", [])),
        ("<think>\n\n</think>\n\nYes.", "eos", (None, "Yes.", [])),
        ("<think>\nStill </thi", "length", ("Still </thi", "", [])),
        (f"<think>{CALL}</think>No.", "eos", (CALL, "No.", [])),
        (f"One moment.\n{CALL}\n{CALL}\n", "eos", (None, "One moment.", DAYS * 2)),
        (f"A {CALL}B", "eos", (None, "A B", DAYS)),
        (CALL.removesuffix("</tool_call>"), "eos", (None, None, DAYS)),
        (f"{CALL}\n{CALL[:30]}", "length", (None, CALL[:30], DAYS)),
        (f"<tool_call>{{</tool_call>\n{CALL}", "eos", (None, "<tool_call>{</tool_call>", DAYS)),
        ('<tool_call>{"name": "now"}</tool_call>', "eos", (None, None, [("now", {})])),
    ],
)
def test_replies(tokenizer, text, ending, expected):
    assert read(tokenizer, "qwen3", text, ending) == expected


BAD = ["", "{", "[]", "3", '{"arguments": {}}', '{"name": 3, "arguments": {}}', '{"name": "f", "arguments": [1]}']
BAD += ['{"name": "f", "args": {}}', '{"name": "f", "arguments": {"a": NaN}}', r'{"name": "\ud800"}']
PLAIN = [
    "",
    " \n",
    "\n Yes. \n",
    "Write <think> first.",
    "a <tool_",
    *(f" <tool_call>{bad}</tool_call> " for bad in BAD),
]


@pytest.mark.parametrize("text", PLAIN)
def test_plain_text_and_a_call_that_does_not_parse_stay_as_they_are(tokenizer, text):
    assert read(tokenizer, "qwen3", text) == (None, text, [])


def test_the_prompt_and_the_parsers_decide(tokenizer):
    assert read(tokenizer, "qwen3", CALL, tools=None) == (None, CALL, [])
    thought, off = "<think>A</think>" + CALL, dict.fromkeys(("reasoning_parser", "tool_call_parser"), "none")
    assert read(tokenizer, "qwen3", thought, parsers=off) == (None, thought, [])
    assert read(tokenizer, "qwen3_5_think", "B", chat_template_kwargs={"enable_thinking": False}) == (None, "B", [])
    begun = {"messages": [USER, {"role": "assistant", "content": "<think>So"}], "continue_final_message": True}
    assert read(tokenizer, "qwen2_5", "A</think>B", parsers={"reasoning_parser": "qwen3"}, **begun) == ("A", "B", [])
    for text in ("A</think>B", "<think>A</think>B"):
        assert read(tokenizer, "qwen2_5", text, parsers={"reasoning_parser": "deepseek_r1"}) == ("A", "B", [])
    pythonic = {"tool_call_parser": "pythonic"}
    assert read(tokenizer, "qwen2_5", "[weather(days=3), weather(days=3)]", parsers=pythonic) == (None, None, DAYS * 2)
    assert read(tokenizer, "qwen2_5", "[1] is a note.", parsers=pythonic) == (None, "[1] is a note.", [])


def test_a_checkpoints_own_response_template_and_the_library(tokenizer, tmp_path):
    calls = {"open_pattern": r"<(?P<name>\w+)\(", "close": [")>", ")/>"], "content": "json", "repeats": True}
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"thinking": {"open": "[[", "close": "]]"}, "tool_calls": calls, "content": {}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    tokenizer.chat_template = template("qwen2_5")
    tokenizer.save_pretrained(tmp_path)
    text = '[[Hm.]] Wait. <no({)> <weather({"days": "3"})/>'
    with load("sdar", tokenizer_path=str(tmp_path), decoding_strategy=Reciting, says=tokenizer.encode(text)) as llm:
        outputs = llm.chat([[USER], [USER]], [SamplingParams(n=2), SamplingParams()], tools=TOOLS)
        assert [(each.text, parts(each.message)) for each in outputs] == [(text, ("Hm.", "Wait. <no({)>", DAYS))] * 3
        assert llm.chat([USER], reasoning_parser="none")[0].message == {"role": "assistant", "content": text}
