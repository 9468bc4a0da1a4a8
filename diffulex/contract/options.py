"""Options, declared once as dataclass fields. Python, YAML, flags and HTTP all read these declarations."""

import contextlib
import dataclasses
import functools
import json
import math
import numbers
import os
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from diffulex.contract.errors import UsageError, warn

T = TypeVar("T")

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}
_LISTS, _MAPPINGS = (Sequence, list, tuple), (Mapping, dict)
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def option(
    default: T, help: str, *, low: float | None = None, high: float | None = None, from_clients: bool | None = None
) -> T:
    """Declare a dataclass field with its help text and its inclusive bounds, which in a list hold for each item.

    `from_clients` says whether a server's clients may set a strategy's option. By default they may, unless its type
    allows free text, which could name a file.
    """
    metadata = {"help": help, "low": low, "high": high, "from_clients": from_clients}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Option:
    name: str
    kind: type | None
    """bool, int, float or str. None for a list, a mapping, a union or anything else."""
    default: Any
    """`dataclasses.MISSING` if the option must be given."""
    optional: bool
    choices: tuple[Any, ...]
    help: str = ""
    low: float | None = None
    high: float | None = None
    members: tuple[Any, ...] = ()
    """Where `kind` is None, the types that the annotation allows. Without any, a value is passed on unchecked."""
    from_clients: bool = True

    def parse(self, value: Any) -> Any:
        """Check a value. Strings are read as the declared type, since flags and quoted YAML give nothing else."""
        members = self.members if self.kind is None else (self.kind,)
        if not members or (self.kind is None and value is self.default):
            return value
        if isinstance(value, str) and value in self.choices:
            return value
        is_free_text = str in members and not self.choices
        spells_none = isinstance(value, str) and not is_free_text and value.strip().lower() in ("none", "null")
        if self.optional and (value is None or spells_none):
            return None
        with contextlib.suppress(ValueError):
            parsed = self._read(value, members)
            if not self.choices or parsed in self.choices:
                return parsed
        expected = _one_of(self.choices) if self.choices else self._expected(members)
        is_text = isinstance(value, str) and any(_base(each) in _LISTS + _MAPPINGS for each in members)
        hint = " As text, it takes JSON." if is_text else ""
        raise UsageError(f"{self.name} must be {expected}, not {value!r}.{hint}", field=self.name)

    def _read(self, value: Any, members: tuple[Any, ...]) -> Any:
        """As the first of the types that fits, but the value's own type and literals come before the others."""
        if not members or (value is None and types.NoneType in members):
            return value
        for member in sorted(members, key=lambda each: _base(each) not in (type(value), Literal)):
            with contextlib.suppress(ValueError, OverflowError, RecursionError):
                return self._read_as(value, _base(member), typing.get_args(member))
        raise ValueError

    def _read_as(self, value: Any, base: Any, inner: tuple[Any, ...]) -> Any:
        if base in _LISTS:
            return self._list(value, base, inner)
        if base in _MAPPINGS:
            return self._mapping(json.loads(value) if isinstance(value, str) else value, inner or (Any, Any))
        if base is Literal:
            return inner[inner.index(value if value in inner else _convert(value, type(inner[0])))]
        # An infinite bias or bound is common among a list's or a mapping's numbers.
        is_infinite = base is float and self.kind is None and isinstance(value, float) and math.isinf(value)
        parsed = value if is_infinite else _convert(value, base)
        too_low = base in (int, float) and self.low is not None and parsed < self.low
        if too_low or (base in (int, float) and self.high is not None and parsed > self.high):
            raise ValueError
        return parsed

    def _list(self, value: Any, base: Any, inner: tuple[Any, ...]) -> Any:
        """Text is a JSON array, or items with commas between them. A lone number is a list of one."""
        if isinstance(value, str):
            words = [word.strip() for word in value.split(",")] if value.strip() else []
            value = json.loads(value) if value.lstrip().startswith("[") else words
        value = [value] if isinstance(value, numbers.Real) else value
        items = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(items, Collection) or isinstance(items, Mapping | bytes):
            raise ValueError
        hints = inner if base is tuple and inner and ... not in inner else (inner[:1] or (Any,)) * len(items)
        parsed = [self._read(item, _members(hint)) for item, hint in zip(items, hints, strict=True)]
        if type(value) in (list, tuple):
            return (type(value) if base is Sequence else base)(parsed)
        return value if parsed == list(items) else parsed  # an array or a set keeps what it can do

    def _mapping(self, value: Any, inner: tuple[Any, ...]) -> Any:
        if not isinstance(value, Mapping):
            raise ValueError
        keys, values = map(_members, inner)
        parsed = {_UNBOUNDED._read(key, keys): self._read(item, values) for key, item in value.items()}
        return value if type(value) is not dict and parsed == value else parsed  # a defaultdict stays one

    def _expected(self, members: tuple[Any, ...]) -> str:
        return " or ".join(self._describe(_base(each), typing.get_args(each)) for each in members) or "anything"

    def _describe(self, base: Any, inner: tuple[Any, ...]) -> str:
        if base is Literal:
            return _one_of(inner)
        if base in _LISTS:
            items = [self._expected(_members(hint)) for hint in inner or (Any, ...)]
            if base is tuple and inner and ... not in inner:
                return f"a list of {len(items)} items ({', '.join(items)})"
            return "a list" if items[0] == "anything" else f"a list (each item {items[0]})"
        if base in _MAPPINGS:
            keys, values = map(_members, inner or (Any, Any))
            return f"a mapping (each key {_UNBOUNDED._expected(keys)}, each value {self._expected(values)})"
        kind = _KINDS.get(base, "null")
        if base not in (int, float) or (self.low is None and self.high is None):
            return kind
        if self.low is not None and self.high is not None:
            return f"{kind} from {self.low} to {self.high}"
        return f"{kind} of at least {self.low}" if self.high is None else f"{kind} of at most {self.high}"


_UNBOUNDED = Option("key", None, None, False, ())


def _one_of(choices: tuple[Any, ...]) -> str:
    return "one of " + ", ".join(map(repr, choices))


def _base(hint: Any) -> Any:
    return typing.get_origin(hint) or hint


def _united(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if _base(hint) in (typing.Union, types.UnionType) else (hint,)


def _members(hint: Any) -> tuple[Any, ...]:
    """The types that an annotation allows, or none if one of them can't be checked."""
    known = (*_KINDS, *_LISTS, *_MAPPINGS, Literal, types.NoneType)
    return _united(hint) if all(_base(member) in known for member in _united(hint)) else ()


def _holds_no_text(hint: Any) -> bool:
    """Whether an annotation allows nothing but numbers, flags and fixed choices, at any depth."""
    if hint in (bool, int, float, types.NoneType, ...) or _base(hint) is Literal:
        return True
    return bool(_members(hint) and typing.get_args(hint)) and all(map(_holds_no_text, typing.get_args(hint)))


def _convert(value: Any, kind: type) -> Any:
    if kind is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if kind is str and type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device"):
        return str(value).removeprefix("torch.")
    if kind is bool and isinstance(value, bool):
        return value
    if kind is bool and isinstance(value, str) and value.strip().lower() in _BOOLEANS:
        return _BOOLEANS[value.strip().lower()]
    if kind in (int, float) and isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        # Whole numbers skip float(), which would round a 64-bit seed.
        if kind is int and (isinstance(value, numbers.Integral) or str(value).strip().isdecimal()):
            return int(str(value))
        number = float(value)
        if math.isfinite(number) and (kind is float or number.is_integer()):
            return kind(number)
    raise ValueError(value)


@functools.lru_cache(maxsize=256)
def _declared(cls: Any) -> dict[str, Option]:
    if strays := [name for name in dir(cls) if isinstance(getattr(cls, name, None), dataclasses.Field)]:
        warn(f"{cls.__name__} needs @dataclass(frozen=True), or else {', '.join(strays)} is no option.")
    hints = typing.get_type_hints(cls)
    declared = {}
    for field in dataclasses.fields(cls):
        hint = hints[field.name]
        first, *others = (member for member in _united(hint) if member is not types.NoneType)
        choices = typing.get_args(first) if _base(first) is Literal and not others else ()
        kind = type(choices[0]) if choices else first
        is_plain = kind in _KINDS and not others
        from_clients = field.metadata.get("from_clients")
        declared[field.name] = Option(
            name=field.name,
            kind=kind if is_plain else None,
            default=field.default if field.default_factory is dataclasses.MISSING else field.default_factory(),
            optional=types.NoneType in _united(hint),
            choices=choices,
            members=(first, *others) if not is_plain and _members(hint) else (),
            from_clients=_holds_no_text(hint) if from_clients is None else from_clients,
            **{key: field.metadata[key] for key in ("help", "low", "high") if key in field.metadata},
        )
    return declared


def options_of(cls: type) -> Mapping[str, Option]:
    """The options that a dataclass declares, by name."""
    return _declared(cls)


class Checked:
    """Base of frozen dataclasses whose fields are parsed and checked on construction."""

    def __post_init__(self) -> None:
        for name, declared in options_of(type(self)).items():
            object.__setattr__(self, name, declared.parse(vars(self)[name]))
