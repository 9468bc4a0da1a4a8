"""The two alignments. They differ only in which row predicts a position."""

from .sampler import Sampler


class NoShiftSampler(Sampler):
    """Row p predicts position p."""

    shift = 0


class ShiftSampler(Sampler):
    """Row p - 1 predicts position p. Where that row lies before the span, the engine runs it again, storing nothing."""

    shift = 1


SAMPLERS = {"no_shift": NoShiftSampler, "shift": ShiftSampler}
