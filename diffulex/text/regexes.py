"""Spells a Python regular expression in the few forms that mean the same to `re` and to outlines-core's Rust.

The two differ on much: `\\w`, `a{,3}`, `[a&&b]`, letter case. So `re` parses it, and says what each class holds.
"""

import functools
import re
import sys
from collections.abc import Callable
from re import _parser  # type: ignore[attr-defined]
from typing import Any

import numpy as np

from diffulex.contract.errors import UsageError

Ranges = list[tuple[int, int]]
"""Of code points, both ends included."""
NOTHING = r"[^\U00000000-\U0010ffff]"

_CATEGORIES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w", "NOT_DIGIT": r"\D", "NOT_SPACE": r"\S", "NOT_WORD": r"\W"}
_REFUSED = {
    "ASSERT": "a lookahead or lookbehind",
    "ASSERT_NOT": "a lookahead or lookbehind",
    "FAILURE": "a lookahead or lookbehind",
    "AT": r"\b, \B, or an anchor that is not at its start or end",
    "ATOMIC_GROUP": "an atomic group",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "POSSESSIVE_REPEAT": "a possessive repeat",
}


def either(options: list[str]) -> str:
    options = [option for option in options if option != NOTHING]
    return f"(?:{'|'.join(options)})" if options else NOTHING


def repeat(part: str, low: int, high: int | None) -> str:
    if part == NOTHING or (high is not None and high < low):
        return NOTHING if low or (high or 0) < 0 else ""
    return f"(?:{part}){{{low},{'' if high is None else high}}}"


def one_of(ranges: Ranges) -> str:
    spelt = (_point(low) + f"-{_point(high)}" * (high > low) for low, high in ranges)
    return f"[{''.join(spelt)}]" if ranges else NOTHING


def without(tag: str) -> str:
    """Any text that doesn't hold the tag, whose first character must not recur in it."""
    first, starts = re.escape(tag[0]), range(1, len(tag))
    turns = [f"{re.escape(tag[:at])}(?:[^{first}{re.escape(tag[at])}][^{first}]*)?" for at in starts]
    return f"[^{first}]*{either(turns)}*"


def plain(pattern: str, spell: Callable[[Ranges], str] = one_of) -> str:
    """For a match of the whole text. `spell` writes each choice of one character."""
    try:
        parsed = _parser.parse(pattern)
    except (re.error, OverflowError, ValueError) as error:
        raise UsageError(f"The regex is not valid: {error}.") from None

    def sequence(nodes: Any, flags: int, is_first: bool, is_last: bool) -> str:
        last = len(nodes) - 1
        parts = [
            node(kind.name, value, flags, is_first and at == 0, is_last and at == last)
            for at, (kind, value) in enumerate(nodes)
        ]
        return NOTHING if NOTHING in parts else "".join(parts)  # outlines-core takes no dead end

    def node(kind: str, value: Any, flags: int, is_first: bool, is_last: bool) -> str:
        if kind == "LITERAL" and not flags & re.IGNORECASE:
            return spell([] if 0xD800 <= value <= 0xDFFF else [(value, value)])
        if kind in ("LITERAL", "NOT_LITERAL", "ANY", "IN"):
            return spell(_members(_source(kind, value), flags & (re.IGNORECASE | re.DOTALL | re.ASCII)))
        if kind == "BRANCH":
            return either([sequence(each, flags, is_first, is_last) for each in value[1]])
        if kind == "SUBPATTERN":
            return sequence(value[3], (flags | value[1]) & ~value[2], is_first, is_last)
        if kind in ("MAX_REPEAT", "MIN_REPEAT"):
            low, high, body = value
            inner = sequence(body, flags, is_first and high == 1, is_last and high == 1)
            return repeat(inner, low, None if high is _parser.MAXREPEAT else high)
        if kind == "AT" and (("BEGINNING" in value.name and is_first) or ("END" in value.name and is_last)):
            return ""
        raise UsageError(f"The regex has {_REFUSED[kind]}, which is not supported.")

    return sequence(parsed, parsed.state.flags, True, True)


def _point(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{code:02x}" if code < 256 else f"\\U{code:08x}"


def _source(kind: str, value: Any) -> str:
    """A node for one character, or an item of a class, as `re` takes it."""
    if kind == "IN":
        return f"[{''.join(_source(item.name, its) for item, its in value)}]"
    if kind == "RANGE":
        return "-".join(map(_point, value))
    if kind == "CATEGORY":
        return _CATEGORIES[value.name.removeprefix("CATEGORY_")]
    if kind in ("ANY", "NEGATE"):
        return "." if kind == "ANY" else "^"
    return _point(value) if kind == "LITERAL" else f"[^{_point(value)}]"


@functools.cache
def _members(source: str, flags: int) -> Ranges:
    """The characters that match with `re.ASCII` and without it. So `\\d` gives no Arabic digit, and nor does `\\D`."""
    ranges = [(1, 0xD7FF), (0xE000, sys.maxunicode)]  # a surrogate has no bytes, and the automaton sets NUL apart
    for each in {flags, flags | re.ASCII}:
        runs = functools.partial(re.compile(f"{source}+", each).finditer, _characters())
        ranges = [(run.start(), run.end() - 1) for low, high in ranges for run in runs(low, high + 1)]
    return ranges


@functools.cache
def _characters() -> str:
    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
