"""A JSON schema as a regular expression, all of whose matches are valid under it.

outlines-core's own passes over keywords such as `minimum`, and lets a `pattern` break out of its quotes.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from jsonschema import Draft202012Validator as Validator
from jsonschema.exceptions import SchemaError

from diffulex.contract.errors import UsageError
from diffulex.text.regexes import NOTHING, Ranges, either, one_of, plain, repeat

FREE_DEPTH = 3
"""How deep a value may nest where the schema leaves it open. No regular expression can count brackets."""

_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "integer": _BOUNDS,
    "number": (),
    "boolean": (),
    "null": (),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "object": ("properties", "required", "additionalProperties"),
}
_ASSERTIONS = {*Validator.VALIDATORS, "minContains", "maxContains", "dependencies", "additionalItems", "$recursiveRef"}
"""Any other keyword is an annotation, such as `title`."""
_DAY = "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DATE = f"(?:[12][0-9]{{3}}-(?:{_DAY})|(?:2000|[12][0-9](?:0[48]|[2468][048]|[13579][26]))-02-29)"
_TIME = r"(?:[01][0-9]|2[0-3])(?::[0-5][0-9]){2}(?:\.[0-9]{1,6})?(?:Z|[+-](?:[01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": r"[a-z0-9]+(?:[._+-][a-z0-9]+)*@(?:[a-z0-9]+(?:-[a-z0-9]+)*\.)+[a-z]{2,6}",
}
_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,2})?"


class Json:
    """Writes properties in the schema's order and no others, with at most a space between any two parts."""

    quote = '"'
    unescaped: tuple[tuple[int, int], ...] = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0x10FFFF))
    escapes: Mapping[str, str] = {each: json.dumps(each)[1:-1] for each in '"\\\b\f\n\r\t'}

    def __init__(self, schema: Any) -> None:
        try:
            Validator.check_schema(schema)
        except SchemaError as error:
            raise UsageError(f"The schema is not valid at {error.json_path}: {error.message[:200]}.") from None
        self._root, self._open = schema, ["#"]

    def regex(self) -> str:
        return self._value(self._root, FREE_DEPTH)

    def key(self, name: str | None) -> str:
        """None is any name."""
        return self.string({}) if name is None else self.literal(name)

    def literal(self, value: Any) -> str:
        if isinstance(value, dict):
            return _inside("{}", ", ?".join(f"{self.key(key)}: ?{self.literal(its)}" for key, its in value.items()))
        if isinstance(value, list):
            return _inside("[]", ", ?".join(map(self.literal, value)))
        return re.escape(json.dumps(value, ensure_ascii=False))

    def _value(self, schema: Any, depth: int) -> str:
        if isinstance(schema, bool):
            return self._value({}, depth) if schema else NOTHING
        asked = [key for key in schema if key in _ASSERTIONS and (key, schema[key]) != ("uniqueItems", False)]
        if "enum" in schema or "const" in schema:
            _allow(asked, "enum", "const", "type", *_BOUNDS, "minLength", "maxLength", "format")
            listed = schema["enum"] if "enum" in schema else [schema["const"]]
            return either([self.literal(value) for value in filter(Validator(schema).is_valid, listed)])
        if "$ref" in schema:
            _allow(asked, "$ref")
            return self._follow(schema["$ref"], depth)
        if "anyOf" in schema or len(schema.get("allOf", ())) == 1:
            _allow(asked, key := "anyOf" if "anyOf" in schema else "allOf")
            return either([self._value(each, depth) for each in schema[key]])
        implied = [kind for kind, keys in _KEYWORDS.items() if not {*keys}.isdisjoint(asked)]
        free = [kind for kind in _KEYWORDS if kind != "integer" and (depth or kind not in ("array", "object"))]
        kinds = schema.get("type", implied or free)
        kinds = [kinds] if isinstance(kinds, str) else kinds
        _allow(asked, "type", *(key for keys in _KEYWORDS.values() for key in keys))
        if "number" in kinds and (bounds := [key for key in asked if key in _BOUNDS]):
            raise UsageError(f"The schema's keyword {bounds[0]!r} is supported for an integer, but not for a number.")
        return either([self._typed(kind, schema, depth) for kind in kinds])

    def _typed(self, kind: str, schema: dict[str, Any], depth: int) -> str:
        match kind:
            case "string":
                return self.string(schema)
            case "integer":
                return _integer(schema)
            case "array":
                return _inside("[]", self._items(schema, depth))
            case "object":
                return _inside("{}", self._properties(schema, depth))
        return {"number": _NUMBER, "boolean": "true|false", "null": "null"}[kind]

    def _follow(self, reference: str, depth: int) -> str:
        if reference in self._open:
            raise UsageError(f"The schema is recursive at {reference!r}, and no regular expression can match that.")
        target, (start, *path) = self._root, unquote(reference).split("/")
        try:
            for name in path:
                target = target[int(name) if isinstance(target, list) else name.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            target = None
        if start != "#" or not Validator(Validator.META_SCHEMA).is_valid(target):
            raise UsageError(f"The schema's $ref {reference!r} names no schema inside it.")
        self._open.append(reference)
        regex = self._value(target, depth)
        self._open.pop()
        return regex

    def _inner(self, schema: Any, depth: int) -> str:
        """Only the levels that the schema says nothing about count towards the depth."""
        return self._value({}, depth - 1) if schema is True else self._value(schema, depth)

    def string(self, schema: dict[str, Any]) -> str:
        given = [key for key in _KEYWORDS["string"] if key in schema]
        if not {"pattern", "format"}.isdisjoint(given):
            _allow(given, given[-1])
        if "format" in schema and schema["format"] not in _FORMATS:
            raise UsageError(f"The schema's format {schema['format']!r} is not one of {', '.join(_FORMATS)}.")
        free = repeat("(?s:.)", int(schema.get("minLength", 0)), _whole(schema.get("maxLength")))
        pattern = _FORMATS[schema["format"]] if "format" in schema else schema.get("pattern", free)
        return re.escape(self.quote) + plain(pattern, self._character) + re.escape(self.quote)

    def _character(self, ranges: Ranges) -> str:
        shared = [(max(low, start), min(high, end)) for low, high in ranges for start, end in self.unescaped]
        others = [each for each in self.escapes if any(low <= ord(each) <= high for low, high in ranges)]
        escapes = [re.escape(self.escapes[each]) for each in others]
        return either([one_of([(low, high) for low, high in shared if low <= high]), *escapes])

    def _items(self, schema: dict[str, Any], depth: int) -> str:
        low, high = int(schema.get("minItems", 0)), _whole(schema.get("maxItems"))
        item = self._inner(schema.get("items", True), depth)
        if first := [self._inner(each, depth) for each in schema.get("prefixItems", ())][:high]:
            low, high = max(0, low - len(first)), None if high is None else high - len(first)
            return ", ?".join(first) + repeat(f", ?{item}", low, high if "items" in schema or high == 0 else low)
        return _listed(item, low, high)

    def _properties(self, schema: dict[str, Any], depth: int) -> str:
        other, required = schema.get("additionalProperties", True), schema.get("required", ())
        named = schema.get("properties", {})
        named = named | {name: other for name in required if name not in named}
        if not named and ("properties" not in schema or schema.get("additionalProperties")):
            return _listed(f"{self.key(None)}: ?{self._inner(other, depth)}", 0, None)
        parts = [(f"{self.key(name)}: ?{self._inner(its, depth)}", name in required) for name, its in named.items()]
        # Those before the anchor end with a comma, and those after it start with one.
        anchors = [at for at, (_, is_required) in enumerate(parts) if is_required][:1]
        ways = [
            "".join(f"(?:{part}, ?)?" for part, _ in parts[:at]) + parts[at][0] for at in anchors or range(len(parts))
        ]
        rest = parts[anchors[0] + 1 :] if anchors else []
        tail = "".join(f"(?:, ?{part})" + "?" * (not is_required) for part, is_required in rest)
        return either(ways if anchors else [*ways, ""]) + tail


def _allow(asked: list[str], *keywords: str) -> None:
    for key in (key for key in asked if key not in keywords):
        beside = f" beside {keywords[0]!r}" * (keywords[0] != "type")
        advice = " Use anyOf." * (key == "oneOf")
        raise UsageError(f"The schema's keyword {key!r} is not supported{beside}.{advice}")


def _whole(count: float | None) -> int | None:
    return None if count is None else int(count)


def _inside(brackets: str, content: str) -> str:
    return f"\\{brackets[0]} ?(?:{content}) ?\\{brackets[1]}"


def _listed(item: str, low: int, high: int | None) -> str:
    """With the repeat first, both copies of the item advance in step, and so take the states of one."""
    some = repeat(f"{item}, ?", max(0, low - 1), None if high is None else high - 1) + item
    return some if low else f"(?:{some})?"


def _integer(schema: dict[str, Any]) -> str:
    least, above, most, below = (schema.get(key) for key in _BOUNDS)
    low = max(-math.inf if least is None else math.ceil(least), -math.inf if above is None else math.floor(above) + 1)
    high = min(math.inf if most is None else math.floor(most), math.inf if below is None else math.ceil(below) - 1)
    return either([*_naturals(max(low, 0), high), *(f"-{each}" for each in _naturals(max(-high, 1), -low))])


def _naturals(low: Any, high: Any) -> Iterator[str]:
    """The range as runs of numbers that share all but their last so many digits. `high` may be infinite."""
    while low <= high:
        digits = str(low)
        if high == math.inf and low == 10 ** (len(digits) - 1):
            yield f"[1-9][0-9]{{{len(digits) - 1},}}"
            return
        free = max(n for n in range(len(digits)) if low % 10**n == 0 and low + 10**n - 1 <= high)
        yield digits[: len(digits) - free] + "[0-9]" * free
        low += 10**free
