"""From hidden states to predictions, and the rules that pick which positions to write."""

from .rules import Score, above, best, guide, quota, schedule, wants_for

__all__ = ["Score", "above", "best", "guide", "quota", "schedule", "wants_for"]
