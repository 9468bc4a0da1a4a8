"""Tests a strategy against the engine's invariants, and a family against a reference."""

from diffulex.check.family import check_family
from diffulex.check.trials import check_strategy
from diffulex.check.witness import CheckFailed

__all__ = ["CheckFailed", "check_family", "check_strategy"]
