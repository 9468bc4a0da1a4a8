"""Warnings, shown once and kept for the results."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from diffulex.contract.errors import DiffulexWarning


@contextmanager
def noted(shown: set[str]) -> Iterator[list[str]]:
    """Once the block ends, the list holds its warnings. Those not among `shown` are passed on and join it."""
    messages: list[str] = []
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", DiffulexWarning)
            yield messages
    finally:
        for each in caught:
            text = str(each.message)
            if issubclass(each.category, DiffulexWarning) and text not in messages:
                messages.append(text)
            if text not in shown:
                shown.add(text)
                warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)


@contextmanager
def overheard(keep: Callable[[str], None]) -> Iterator[None]:
    """For a long block: its warnings are shown when they happen, and go to `keep` as well."""
    show = warnings.showwarning

    def keep_and_show(message: Warning | str, category: type[Warning], *rest: Any, **named: Any) -> None:
        if issubclass(category, DiffulexWarning):
            keep(str(message))
        show(message, category, *rest, **named)

    with warnings.catch_warnings():
        warnings.showwarning = keep_and_show
        yield
