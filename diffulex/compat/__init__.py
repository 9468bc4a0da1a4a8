"""The names and quirks of the original Diffulex (SJTU-DENG-Lab/Diffulex).

Its results, result files and routes are made where ours are, each in a file named `original.py`.
"""

from diffulex.compat.options import from_original

__all__ = ["from_original"]
