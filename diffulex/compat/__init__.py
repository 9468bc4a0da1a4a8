"""The names and quirks of the original Diffulex (SJTU-DENG-Lab/Diffulex). Nothing else in the package knows them."""

from diffulex.compat.options import from_original

__all__ = ["from_original"]
