"""Checks of one value in a plan. Each error names the field."""

import numbers
from array import array
from collections import abc
from typing import Any

from diffulex.contract.errors import StrategyError

WHOLE = (int, numbers.Integral)
LISTS = (list, range, tuple, abc.Sequence)
"""The abstract classes come last, since asking them is slow."""


def expect(name: str, value: object, kind: Any, allowed: str) -> None:
    if not isinstance(value, kind):
        raise StrategyError(f"Its `{name}` must be {allowed}, not {type(value).__name__}.")


def listed(name: str, values: Any) -> abc.Sequence[int]:
    expect(name, values, LISTS, "a list, a tuple or a range")
    return values


def whole_numbers(name: str, values: Any) -> "array[int]":
    try:
        return array("q", values)
    except (TypeError, OverflowError):
        raise StrategyError(f"Its `{name}` must be a list of whole numbers, one for each position.") from None


def within(name: str, values: abc.Iterable[int], low: int, end: int) -> None:
    try:
        ordered = sorted(values)  # they usually are, which makes this cheaper than min and max
        is_whole = isinstance(sum(ordered), WHOLE)
    except TypeError:
        is_whole = False
    if not is_whole:
        raise StrategyError(f"Its `{name}` holds something other than whole numbers.")
    if ordered and (ordered[0] < low or ordered[-1] >= end):
        raise StrategyError(f"Its `{name}` runs from {ordered[0]} to {ordered[-1]}, outside {low}..{end - 1}.")
