"""A request's own changes to its logits: `logit_bias`, `allowed_token_ids` and `min_tokens`."""

import math

import numpy as np

from diffulex.contract.errors import UsageError
from diffulex.contract.sequence import Sequence
from diffulex.engine.work import Bias, Biased


class Controls:
    def __init__(self, seq: Sequence) -> None:
        params, positions = seq.params, seq.writable(0, seq.limit)
        added, rest = dict(params.logit_bias or {}), 0.0
        if params.allowed_token_ids:
            added, rest = {token: added.get(token, 0.0) for token in params.allowed_token_ids}, -math.inf
        ends = dict.fromkeys({*seq.model.stop_ids, *seq.stop_ids} if params.min_tokens else (), -math.inf)
        self._early, self._later = _bias(added | ends, rest), _bias(added, rest)
        self._until = positions[params.min_tokens] if params.min_tokens < len(positions) else seq.limit
        open_ids = np.full(seq.model.vocab_size, rest == 0)
        open_ids[self._early.tokens] = self._early.values > -math.inf
        if not any(token != seq.mask_id for token in np.flatnonzero(open_ids[: seq.model.num_tokens])[:2]):
            raise UsageError("allowed_token_ids, logit_bias and min_tokens together leave no token to draw.")

    def of(self, first: int, positions: np.ndarray) -> list[Biased]:
        """For the predictions of these positions, which start at that row."""
        is_early = positions < self._until
        parts = [(self._early, is_early), (self._later, ~is_early)]
        return [Biased(bias, first + np.flatnonzero(rows)) for bias, rows in parts if len(bias.tokens) and rows.any()]


def controls_of(seq: Sequence) -> Controls | None:
    """None if there are none. It refuses any of the request's ids that is outside the vocabulary."""
    params, size = seq.params, seq.model.vocab_size
    for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
        if strays := [token for token in getattr(params, name) or () if not 0 <= token < size]:
            raise UsageError(f"{name} has the id {strays[0]}, and the vocabulary has {size} tokens.", field=name)
    return Controls(seq) if params.logit_bias or params.allowed_token_ids or params.min_tokens else None


def _bias(added: dict[int, float], rest: float) -> Bias:
    return Bias(np.array([*added], np.int64), np.array([*added.values()], np.float32), rest)
