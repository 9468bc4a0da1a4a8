"""The names and quirks of the original Diffulex (SJTU-DENG-Lab/Diffulex). Nothing else in the package knows them."""

from collections.abc import Mapping
from typing import Any

__all__ = ["from_original"]


def from_original(model: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of `Diffulex` for options in the original's meaning. Ours may be among them."""
    from diffulex.compat import options as translator  # only now, since it loads torch

    return translator.from_original(model, options)
