"""The path by which users' copies of the GSM8K task files name their scorers."""

from diffulex.bench.tasks.gsm8k import first_candidate, judge, last_box, target, two_candidates

__all__ = ["first_candidate", "judge", "last_box", "target", "two_candidates"]
