"""The regex of a chat's whole reply, where its content has a pattern or its tool calls are enforced.

It runs under `capped`.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from diffulex.contract.errors import UsageError
from diffulex.text.patterns import regex_of
from diffulex.text.regexes import either, plain, without
from diffulex.text.reply_formats import Thought, Wanted
from diffulex.text.schemas import Json


class _Hermes(Json):
    """No string holds the tag that ends a call."""

    unescaped = ((0x20, 0x21), (0x23, 0x3B), (0x3D, 0x5B), (0x5D, 0x10FFFF))
    escapes: Mapping[str, str] = {**Json.escapes, "<": r"\u003c"}

    def string(self, schema: dict[str, Any]) -> str:
        is_free = schema.keys().isdisjoint(("minLength", "maxLength", "pattern", "format"))
        return Json(True).string({"pattern": without("</to")}) if is_free else super().string(schema)


class _Gemma(Json):
    """Bare keys, and strings between special tokens, in which nothing is escaped."""

    quote = '<|"|>'
    escapes: Mapping[str, str] = {}
    unescaped = ((0x09, 0x0A), (0x20, 0x3B), (0x3D, 0x10FFFF))

    def key(self, name: str | None) -> str:
        if name is not None and not re.fullmatch(r"\w+", name):
            raise UsageError(f"The gemma4 format can't hold the property {name!r}.")
        return r"[A-Za-z_]\w*" if name is None else name

    def literal(self, value: Any) -> str:
        return re.escape(self.quote + value + self.quote) if isinstance(value, str) else super().literal(value)


class _Format(NamedTuple):
    opening: str | None
    """None if a call is the whole reply."""
    call: Callable[[str, Any], str]


def _hermes(name: str, schema: Any) -> str:
    call = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
    return rf"<tool_call>\n?{re.escape(call)}{_Hermes(schema).regex()}\}}\n?</tool_call>"


def _gemma(name: str, schema: Any) -> str:
    return re.escape(f"<|tool_call>call:{name}") + _Gemma(schema).regex() + re.escape("<tool_call|>")


def _llama(name: str, schema: Any) -> str:
    return re.escape(f'{{"name": {json.dumps(name, ensure_ascii=False)}, "parameters": ') + Json(schema).regex() + "}"


_FORMATS = {
    "hermes": _Format("<tool_call>", _hermes),
    "gemma4": _Format("<|tool_call>", _gemma),
    "llama3_json": _Format(None, _llama),
}


def reply_regex(wanted: Wanted, call_format: str, thought: Thought | None) -> str:
    """Reasoning comes before a fixed form only if the prompt has opened it."""
    ways = [] if wanted.pattern is None or wanted.must_call else [plain(regex_of(json.loads(wanted.pattern)))]
    is_free = not (ways or wanted.must_call)
    if functions := json.loads(wanted.functions):
        if (form := _FORMATS.get(call_format)) is None:
            known = ", ".join(_FORMATS)
            advice = "To name its format, set tool_call_parser."
            raise UsageError(f"Calls are enforced in the formats {known}, and this model's is {call_format}. {advice}")
        if form.opening is None and thought and thought.is_open:
            raise UsageError(f"A call in the format {call_format} is the whole reply, but the prompt opens reasoning.")
        call = either([form.call(each["name"], _arguments(each)) for each in functions])
        calls = call if wanted.one_call or form.opening is None else rf"(?:{call}\n?)*{call}"
        if not is_free:
            ways.append(calls)
        elif form.opening is None:
            ways = [calls, r"\s*(?:[^\s{](?s:.)*)?"]
        else:
            ways = [f"{without(form.opening)}(?:{calls})?"]
    if thought is None or not (thought.is_open or is_free):
        return either(ways)
    rest = rf"{without(thought.closing)}{re.escape(thought.closing)}\n{{0,2}}"
    return (rest if thought.is_open else f"(?:{re.escape(thought.opening)}{rest})?") + either(ways)


def _arguments(function: dict[str, Any]) -> Any:
    """A function that isn't strict may have a schema that can't be enforced. Then any object will do."""
    schema = function.get("parameters") or {"properties": {}}
    try:
        if not isinstance(schema, dict) or schema.get("type", "object") != "object":
            raise UsageError("Its parameters must be the schema of an object.")
        Json(schema := schema if "$ref" in schema else schema | {"type": "object"}).regex()
    except UsageError as error:
        if function.get("strict"):
            raise UsageError(f"The tool {function['name']!r} is strict. {error}") from None
        return {"type": "object"}
    return schema
