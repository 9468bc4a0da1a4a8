"""The two alignments. They differ only in which row predicts a position."""

from .sampler import BatchSampler


class NoShiftSampler(BatchSampler):
    """Row p predicts position p."""

    shift = 0


class ShiftSampler(BatchSampler):
    """Row p - 1 predicts position p. Where that row lies before the span, the engine runs it again, storing nothing."""

    shift = 1
