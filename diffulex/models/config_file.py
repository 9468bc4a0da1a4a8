"""Typed access to the JSON settings of a checkpoint or an adapter."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from diffulex.contract.errors import UsageError

_REQUIRED: Any = object()


@dataclass(frozen=True)
class ConfigFile:
    """A JSON object whose errors name the file and the key, and which remembers what was read.

    A null is not the same as an absent key, since the authors' code doesn't take its default for one. It counts as
    absent only where the reader says `nullable`, and as false in a flag.
    """

    values: Mapping[str, Any]
    """As they stand in the file."""
    origin: str = "config.json"
    """The file, for messages."""
    read: set[str] = field(default_factory=set, compare=False)
    """The keys that were asked for."""
    _sections: dict[str, "ConfigFile"] = field(default_factory=dict, compare=False)

    def __contains__(self, key: str) -> bool:
        """Whether the key has a value other than null."""
        self.read.add(key)
        return self.values.get(key) is not None

    def whole(self, key: str, default: int = _REQUIRED, *, low: int = 1, nullable: bool = False) -> int:
        """A whole number. Without a default, the key must be there."""
        expected = f"a whole number of at least {low}"
        return int(self._get(key, default, expected, lambda value: _is_whole(value, low), nullable))

    def number(self, key: str, default: float = _REQUIRED, *, nullable: bool = False) -> float:
        """A number above 0."""
        return float(self._get(key, default, "a number above 0", lambda v: _is_number(v) and v > 0, nullable))

    def flag(self, key: str, default: bool = False) -> bool:
        """True or false."""
        return self._get(key, default, "true or false", lambda value: isinstance(value, bool), nullable=not default)

    def text(self, key: str, default: str = _REQUIRED) -> str:
        """A string."""
        return self._get(key, default, "a string", lambda value: isinstance(value, str))

    def texts(self, key: str) -> list[str]:
        """A list of strings, which is empty if the key is absent."""
        return self._list(key, "a list of strings", lambda value: isinstance(value, str))

    def indices(self, key: str) -> list[int]:
        """A list of whole numbers, likewise."""
        return [int(index) for index in self._list(key, "a list of whole numbers", lambda value: _is_whole(value, 0))]

    def section(self, key: str) -> "ConfigFile":
        """A nested object, empty if the key is absent."""
        values = self._get(key, {}, "an object", lambda value: isinstance(value, Mapping))
        return self._sections.setdefault(key, ConfigFile(values, f"{self.origin}, under {key}"))

    def with_defaults(self, **defaults: Any) -> "ConfigFile":
        """The same file, with these values for the keys that it leaves out."""
        return replace(self, values={**defaults, **self.values})

    def unread(self) -> Iterator[tuple["ConfigFile", str]]:
        """The keys that nobody has asked for, here and in the sections that were opened, each with its object."""
        yield from ((self, key) for key in self.values if key not in self.read)
        for section in self._sections.values():
            yield from section.unread()

    def pick(self, **keys: str) -> dict[str, Any]:
        """The values of those keys that are present, each under its keyword."""
        return {name: self.values[key] for name, key in keys.items() if key in self}

    def expect(self, **supported: Any) -> None:
        """Refuse a setting that describes another computation than the one implemented."""
        for key, value in supported.items():
            differs = self.values[key] != value if key in self else key in self.values and value is not False
            if differs:
                raise self.error(f"{key} is {json.dumps(self.values[key])}, but only {json.dumps(value)} is supported")

    def error(self, problem: str) -> UsageError:
        """An error to raise, which names the file."""
        return UsageError(f"{self.origin}: {problem}.")

    def _list(self, key: str, expected: str, valid: Callable[[Any], bool]) -> list[Any]:
        """A lone value counts as a list of one, which is how `eos_token_id` is usually written."""
        found = self._get(key, [], expected, lambda value: all(map(valid, _listed(value))))
        return _listed(found)

    def _get(self, key: str, default: Any, expected: str, valid: Callable[[Any], bool], nullable: bool = True) -> Any:
        if key not in self and (nullable or key not in self.values):
            if default is _REQUIRED:
                raise self.error(f"{key} is missing")
            return default
        if not valid(self.values[key]):
            raise self.error(f"{key} must be {expected}, not {json.dumps(self.values[key])}")
        return self.values[key]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _is_whole(value: Any, low: int) -> bool:
    return _is_number(value) and value == int(value) and value >= low
