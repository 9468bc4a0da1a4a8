"""How models write their reasoning and their tool calls, under vLLM's names and as transformers' response templates."""

import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from diffulex.contract.options import Checked, option

Field = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Parsers(Checked):
    """By default a reply's format is told from the tokenizer."""

    reasoning_parser: Literal["auto", "none", "qwen3", "deepseek_r1", "gemma4"] = option(
        "auto", "How the model marks its reasoning."
    )
    tool_call_parser: Literal[
        "auto", "none", "hermes", "qwen3_coder", "qwen3_xml", "gemma4", "llama3_json", "pythonic"
    ] = option("auto", "How the model writes a tool call.")


class Wanted(NamedTuple):
    """What a request asks of its reply. It is made of text, so that it can be a cache's key."""

    pattern: str | None
    """`structured_outputs` as JSON, for the content."""
    functions: str
    """As JSON, those that may be called."""
    must_call: bool
    one_call: bool


class Thought(NamedTuple):
    """The tags around a reply's reasoning."""

    opening: str
    closing: str
    is_open: bool
    """The reply starts inside them."""


def _call(name: str, arguments: str) -> Field:
    return {"transform": {"function": {"name": name, "arguments": arguments}}}


_THOUGHTS = {
    "qwen3": ("<think>", "</think>"),
    "deepseek_r1": ("<think>", "</think>"),
    "gemma4": ("<|channel>thought", "<channel|>"),
}
_XML: Field = {
    "open_pattern": r"<tool_call>\s*<function=(?P<name>[^<>\n]+)>",
    "close_pattern": r"</function>\s*</tool_call>",
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
} | _call("{name}", "{content}")
_CALLS: dict[str, Field] = {
    "hermes": {"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
    "qwen3_coder": _XML,
    "qwen3_xml": _XML,
    "gemma4": {
        "open_pattern": r"<\|tool_call>call:(?P<name>[\w.-]+)",
        "close": "<tool_call|>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
    }
    | _call("{name}", "{content}"),
    "llama3_json": {"open_pattern": r"\A\s*(?:<\|python_tag\|>)?(?=\{)", "content": "json"}
    | _call("{content.name}", "{content.parameters}"),
    "pythonic": {"open_pattern": r"\A\s*(?=\[)", "content": "python-call-list"},
}
# What a chat template holds if it teaches that format. The first that is found counts.
_THOUGHT_SIGNS = {"<|channel>thought": "gemma4", "</think>": "qwen3"}
_CALL_SIGNS = {"<|tool_call>": "gemma4", "<function=": "qwen3_coder", "<tool_call>": "hermes"}


def formats_of(parsers: Parsers, chat_template: str, prompt: str, continues: bool) -> tuple[str, Thought | None]:
    """Of the calls and the reasoning in the reply to this prompt."""
    calls = _chosen(parsers.tool_call_parser, _CALL_SIGNS, chat_template)
    if (name := _chosen(parsers.reasoning_parser, _THOUGHT_SIGNS, chat_template)) == "none":
        return calls, None
    opening, closing = _THOUGHTS[name]
    is_open = prompt.rfind(opening) > prompt.rfind(closing) if continues else prompt.rstrip().endswith(opening)
    # R1 starts to reason unasked, and may leave the opening out.
    is_open |= name == "deepseek_r1" and not continues and not prompt.rstrip().endswith(closing)
    return calls, Thought(opening, closing, is_open)


def fields_of(calls: str, thought: Thought | None) -> dict[str, Field]:
    """Those of a response template."""
    fields: dict[str, Field] = {"content": {}}
    if calls != "none":
        fields["tool_calls"] = _CALLS[calls]
    if thought is not None:
        opening, closing, is_open = thought
        # Only at the start, since further on a model may be speaking of the tag.
        starts = re.escape(opening) + f"|(?={_anything_but(opening)})" * is_open
        fields["reasoning_content"] = {"open_pattern": rf"\A\s*+(?:{starts})", "close": closing}
    return fields


def _anything_but(tag: str) -> str:
    """Unlike a negative lookahead, this doesn't match while a stream may yet complete the tag."""
    return "|".join(f"{re.escape(tag[:at])}[^{re.escape(tag[at])}]" for at in range(len(tag)))


def _chosen(name: str, signs: dict[str, str], chat_template: str) -> str:
    return next((signs[sign] for sign in signs if sign in chat_template), "none") if name == "auto" else name
