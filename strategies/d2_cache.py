"""d²Cache (arXiv:2509.23094): after one full forward, only the rows near the writing or much attended to."""

import itertools
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from diffulex import FoldedAttention, Forward, Prediction, Sequence, option

from .templates import Block, Blocks, Layerwise


def rollout(values: Tensor, spread: Tensor) -> Tensor:
    return (values + spread) / 2


@dataclass(frozen=True, kw_only=True)
class D2Cache(Layerwise):
    """Masks are ranked by their confidence in the first step, and by how much of the text around them is known."""

    block_size: int = option(1024, "Positions in a block. The authors' is the whole answer.", low=1)
    min_tokens_per_step: int = option(1, "Tokens that each step writes at least.", low=1)
    accept_threshold: float | None = option(None, "Also write the tokens whose score reaches this.", low=0, high=1)
    mask_rows: int = option(32, "Masks that each step computes.", low=1)
    rollout_share: float = option(0.1, "The share of the attention whose rows are computed too.", low=0, high=1)
    certainty_sigma: float = option(10.0, "How far a known token makes its neighbours certain.", low=0.01, high=1e6)
    certainty_order: bool = option(True, "Score a token by its certainty as well as its confidence.")
    gap_width: int = option(0, "Rows that are at most so far apart are joined by those between them.", low=0)

    def plan(self, seq: Sequence, state: Blocks) -> Forward:
        block, wants, stage = state.blocks[-1], self.wants_as_published(seq), FoldedAttention(function=rollout)
        if not state.cached:
            return Forward(0, seq.limit, seq.limit, seq.masked(0, seq.limit), wants=wants, layers=stage)
        rows, shift = self.notes(state)["rows"], seq.model.alignment == "shift"
        predict = [position for position in seq.masked(block.start, block.end) if position - shift in rows]
        return Forward(rows[0], rows[-1] + 1, seq.limit, predict, wants=wants, rows=rows, layers=stage)

    def denoise(self, seq: Sequence, block: Block, prediction: Prediction) -> None:
        weight = self.density(seq) if self.certainty_order else np.ones(seq.limit)
        masked = [position for position in seq.masked(block.start, block.end) if position in prediction.token]
        scores = {position: prediction.confidence[position] * weight[position] for position in masked}
        if self.accept_threshold is not None:
            seq.accept(prediction, [position for position in masked if scores[position] >= self.accept_threshold])
        seq.accept(prediction, sorted(masked, key=lambda at: -scores[at])[: self.min_tokens_per_step], forced=True)

    def apply(self, seq: Sequence, state: Blocks, prediction: Prediction) -> None:
        block, notes = state.blocks[-1], self.notes(state)
        before = seq.masked(block.start, block.end)
        # The authors mean to update these in each step, but their update has no effect.
        first = notes.setdefault("confidence", prediction.confidence)
        super().apply(seq, state, prediction)
        if not (masked := seq.masked(0, seq.limit)):
            return
        prompt, shift, density = seq.prompt_len, seq.model.alignment == "shift", self.density(seq)
        furthest = masked[self.mask_rows - 1] if len(masked) >= self.mask_rows else seq.limit - 1
        # Their code rounds by the masks that the block had, where its size was probably meant.
        end = prompt + ((furthest - prompt) // len(before) + 1) * len(before)
        eligible = sorted((at for at in masked if at < end), key=lambda at: (at >= block.end, -first[at] * density[at]))
        picked = eligible[: self.mask_rows]
        rows = {at - shift for at in picked} - {prompt - 1} | set(before).difference(masked)
        rows |= self.attended(prediction.folded, rows)
        if shift:
            rows = rows | {prompt - 1} if prompt in picked else rows - {prompt - 1}
        for left, right in itertools.pairwise(sorted(rows)):
            rows.update(range(left, right) if right - left <= self.gap_width else ())
        # Theirs would write token 0 at a mask that has no row.
        upcoming = {at - shift for at in seq.masked(state.blocks[-1].start, state.blocks[-1].end)}
        notes["rows"] = sorted(rows if len(upcoming & rows) >= self.min_tokens_per_step else rows | upcoming)

    def attended(self, rolled_out: list[float], taken: set[int]) -> set[int]:
        """Of the other positions, the most attended to, up to `rollout_share` of their attention. At least one."""
        others = np.setdiff1d(np.arange(len(rolled_out)), list(taken))
        values = np.array(rolled_out)[others]
        order = np.argsort(-values, kind="stable")
        count = np.count_nonzero(values[order].cumsum() <= self.rollout_share * values.sum())
        return set(others[order[: max(1, count)]].tolist())

    def density(self, seq: Sequence) -> np.ndarray:
        """By position: a Gaussian mean of what is known. Past the end the answer counts as its last position does."""
        known = np.array([token is not None for token in seq.draft(seq.prompt_len)], float)
        size = len(known)
        bell = np.exp(-(np.arange(-3 * size, 3 * size) ** 2) / (2 * self.certainty_sigma**2))
        around = np.concatenate([np.ones(size), known, np.full(size, known[-1])])
        density = np.convolve(around, bell[size + 1 : 5 * size], "valid")[:size] / bell.sum()
        return np.concatenate([np.ones(seq.prompt_len), density])
