"""Splits a chat's reply into its reasoning, its content and its tool calls. transformers does the parsing."""

import dataclasses
import functools
import json
import re
import uuid
from collections.abc import Sequence
from typing import Any

from diffulex.contract.errors import UsageError
from diffulex.contract.outputs import FinishReason
from diffulex.contract.params import SamplingParams
from diffulex.text.capped import capped
from diffulex.text.chat import ChatOptions
from diffulex.text.reply_formats import Field, Parsers, Thought, Wanted, fields_of, formats_of

_REASONING = ("reasoning_content", "reasoning", "thinking")
_ANY_START = {"start_anchor_pattern": r"\A"}


class ReplyFormat:
    """That of the replies to one prompt. Calls are read only if a tool may be called, and otherwise stay text."""

    def __init__(self, tokenizer: Any, prompt: Sequence[Any], options: ChatOptions, parsers: Parsers) -> None:
        self._tokenizer, self._tools, text = tokenizer, options.tools, tokenizer.decode(prompt)
        source = tokenizer.get_chat_template(options.chat_template, options.tools or None)
        self._options, self._formats = options, formats_of(parsers, source, text, options.continue_final_message)
        if tokenizer.response_template and parsers.reasoning_parser == parsers.tool_call_parser == "auto":
            template, self._prefix = tokenizer.response_template, text
            try:
                tokenizer.get_response_parser(template, prefix="")
            except ValueError as error:
                raise UsageError(f"The tokenizer's response_template is faulty: {error} Name a parser.") from None
        else:
            template, self._prefix = _ANY_START | {"fields": fields_of(*self._formats)}, ""
        regions = {name: _region(field) for name, field in template["fields"].items() if name != "tool_calls"}
        self._call: Field = template["fields"].get("tool_calls", {}) if options.callable_tools else {}
        if self._call:
            # A call is first cut out with its delimiters, so that one that doesn't parse can go back whole.
            closing = _pattern(self._call, "close") or r"\Z"
            regions["tool_calls"] = {
                "open_pattern": f"(?P<opening>{_pattern(self._call, 'open')})(?P<closing>)",  # empty until it closes
                "close_pattern": f"(?P<closing>{closing})",
                "content_args": {"strip": False},
                "transform": ["{opening}", "{content}", "{closing}"],
            }
        self._template = template | {"fields": regions}

    def shaped(self, params: SamplingParams) -> SamplingParams:
        """With a pattern for the whole reply, if calls are enforced or the content that has one isn't all of it."""
        options, pattern, (calls, thought) = self._options, params.structured_outputs, self._formats
        if not (options.enforces_calls or (pattern and (self._call or (thought and thought.is_open)))):
            return params
        functions = json.dumps(options.callable_tools)
        one_call = not (options.parallel_tool_calls and isinstance(options.tool_choice, str))
        wanted = Wanted(json.dumps(pattern) if pattern else None, functions, options.must_call, one_call)
        return dataclasses.replace(params, structured_outputs={"regex": _reply_regex(wanted, calls, thought)})

    def parser(self) -> Any:
        """None if replies are plain text."""
        is_plain = len(self._template["fields"]) == 1
        return None if is_plain else self._tokenizer.get_response_parser(self._template, prefix=self._prefix)

    def message(self, text: str, ending: FinishReason | None) -> dict[str, Any]:
        (reply := Reply(self)).read(text, ending)
        return message(reply.texts, reply.calls)

    def calls_in(self, text: str) -> list[dict[str, Any]]:
        """In OpenAI's shape. There are none unless all of it parses."""
        template = _ANY_START | {"fields": {"calls": self._call | {"repeats": False}}}
        try:
            parsed = self._tokenizer.parse_response(text, template, prefix="", tools=self._tools)["calls"]
            return [_as_call(each) for each in (parsed if isinstance(parsed, list) else [parsed])]
        except (ValueError, KeyError, RecursionError):
            return []


class Reply:
    """One reply, read as its text grows. The parts only grow too, and don't depend on how the text came in."""

    def __init__(self, form: ReplyFormat | None = None) -> None:
        self.texts = {"content": "", "reasoning_content": ""}
        self.calls: list[dict[str, Any]] = []
        self._form, self._parser = form, None if form is None else form.parser()
        self._read = 0
        self._spaces = dict.fromkeys(self.texts, "")
        self._has_regions = False

    def read(self, text: str, ending: FinishReason | None) -> None:
        """`text` is all of it so far."""
        piece, self._read = text[self._read :], len(text)
        if self._parser is None:
            self.texts["content"] = text
            return
        for event in [*self._parser.feed(piece), *(self._parser.finalize()[1] if ending else ())]:
            part = "reasoning_content" if event["field"] in _REASONING else "content"
            self._has_regions |= part == "reasoning_content"
            if event["field"] == "tool_calls" and event["type"] == "region_close":
                self._add_call(event["value"], is_cut=ending not in ("eos", "stop"))
            elif event["field"] != "tool_calls" and event["type"] == "region_chunk":
                self._add_text(part, event["text"])
        if ending and not self._has_regions:
            self.texts["content"] += self._spaces["content"]

    def _add_call(self, parts: list[str], is_cut: bool) -> None:
        assert self._form is not None
        text, closing = "".join(parts), parts[-1]
        if calls := [] if is_cut and not closing else self._form.calls_in(text):
            self.calls += calls
            self._has_regions = True
        else:
            self._add_text("content", text)

    def _add_text(self, part: str, text: str) -> None:
        """White space waits for what follows, since that which sets reasoning and calls apart is not content."""
        text = self._spaces[part] + text
        if self._has_regions and not self.texts[part]:
            text = text.lstrip()
        self.texts[part] += (said := text.rstrip())
        self._spaces[part] = text[len(said) :]


def message(texts: dict[str, str], calls: list[dict[str, Any]]) -> dict[str, Any]:
    """A reply in OpenAI's shape, which the next request takes as it is."""
    parts = {name: part for name, part in {**texts, "tool_calls": calls}.items() if part}
    return {"role": "assistant", "content": None if calls else "", **parts}


@functools.lru_cache(32)
def _reply_regex(wanted: Wanted, calls: str, thought: Thought | None) -> str:
    from diffulex.text.forms import reply_regex  # which loads jsonschema

    return capped(reply_regex, wanted, calls, thought)


def _as_call(parsed: Any) -> dict[str, Any]:
    match parsed.get("function", parsed) if isinstance(parsed, dict) else None:
        case {"name": str(name), "arguments": dict(arguments)} if name:
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        case {"name": str(name), **rest} if name and not rest:
            text = "{}"
        case _:
            raise ValueError(parsed)
    (name + text).encode()  # a lone surrogate could not come back in a prompt
    # Mistral's templates take only ids of nine letters or digits.
    return {"id": uuid.uuid4().hex[:9], "type": "function", "function": {"name": name, "arguments": text}}


def _pattern(field: Field, side: str) -> str:
    literals = field.get(side, [])
    listed = [literals] if isinstance(literals, str) else sorted(literals, key=len, reverse=True)
    return field.get(f"{side}_pattern", "|".join(map(re.escape, listed)))


def _region(field: Field) -> Field:
    """Where a field starts and ends. Its text is taken as it is."""
    ends = {key: value for key, value in field.items() if key.startswith(("open", "close"))}
    return ends | {"transform": "{content}"}
