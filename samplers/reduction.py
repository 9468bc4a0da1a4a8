"""Reduces rows of logits, on the device, to the few numbers that a prediction holds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffulex.sampling import Draw, Head

from .drawing import draw_tokens, filter_logits

Columns = dict[str, Tensor]


class Kind(NamedTuple):
    """What draws must have in common to be reduced together. Every row is computed as it would be alone."""

    sampled: bool = False
    filtered: bool = False
    has_top_k: bool = False
    top_p_first: bool = False
    distribution: str = "untempered"
    argmax: bool = False
    margin: bool = False
    entropy: bool = False
    top_k: int = 0
    logprob: bool = False
    embedding: bool = False

    @classmethod
    def of(cls, draw: Draw) -> "Kind":
        wants, sampled = draw.wants, draw.temperature > 0
        has_filter = bool(draw.top_k) or (draw.top_p is not None and draw.top_p < 1)
        filtered = has_filter and (sampled or (wants.filter_greedy and wants.distribution == "filtered"))
        return cls(
            sampled,
            filtered,
            filtered and bool(draw.top_k),
            filtered and wants.top_p_first,
            wants.distribution if sampled or filtered else "untempered",
            wants.argmax,
            wants.margin,
            wants.entropy,
            wants.top_k,
            wants.logprob_of is not None,
            wants.embedding,
        )


PLAIN = Kind()
"""Greedy, with only a token and a confidence: one fused pass, and no copy of the logits."""


class Reducer:
    """Reduces the rows of some draws of one kind, any slice at a time."""

    def __init__(self, kind: Kind, draws: Sequence[Draw], head: Head, num_tokens: int) -> None:
        self.kind, self._head, self._num_tokens = kind, head, num_tokens
        counts = [len(draw.positions) for draw in draws]
        self.size = sum(counts)

        def on_device(values: object, dtype: type, repeats: list[int] | int = counts) -> Tensor:
            return head.upload(torch.from_numpy(np.repeat(np.array(values, dtype), repeats)))

        self._banned = on_device([-1 if draw.banned is None else draw.banned for draw in draws], np.int64)
        if kind.sampled:
            limits = (min(max(draw.temperature, 1e-30), 1e30) for draw in draws)  # what float32 can divide by
            self._temperature = on_device(list(limits), np.float32)
            self._seeds = on_device([draw.seed for draw in draws], np.int64)
            self._positions = on_device([position for draw in draws for position in draw.positions], np.int64, 1)
        if kind.filtered:
            top_k = [min(draw.top_k or num_tokens, num_tokens) for draw in draws]
            self._most, self._top_k = max(top_k), on_device(top_k, np.int64)
            self._top_p = on_device([1 if draw.top_p is None else draw.top_p for draw in draws], np.float32)
        if kind.logprob:
            self._scored = on_device([token for draw in draws for token in draw.wants.logprob_of or ()], np.int64, 1)

    def __call__(self, logits: Tensor, rows: slice) -> Columns:
        """`logits` holds those rows, and is used up."""
        columns = {} if self.kind == PLAIN else self._from_distribution(logits, rows)
        # Even when more is wanted, greedy values come from the one fused op, so that tracing cannot move a token.
        argmax, confidence = self._head.argmax_confidence(logits, self._num_tokens, self._banned[rows])
        if "confidence" in columns:
            confidence = torch.where(confidence.isnan(), confidence, columns["confidence"])
        if self.kind.argmax:
            columns["argmax"] = argmax
        return {"token": argmax, **columns, "confidence": confidence}

    def _from_distribution(self, logits: Tensor, rows: slice) -> Columns:
        kind, columns = self.kind, {}
        if kind.logprob:
            columns["logprob"] = logits.float().log_softmax(-1).gather(-1, self._scored[rows, None])[:, 0]
        ids = torch.arange(self._num_tokens, device=logits.device)
        untempered = logits[:, : self._num_tokens].masked_fill(ids == self._banned[rows, None], -torch.inf).float()
        tempered = filtered = untempered
        if kind.sampled:
            tempered = filtered = (untempered - untempered.amax(-1, keepdim=True)).div_(self._temperature[rows, None])
        if kind.filtered:
            filtered = filter_logits(tempered, self._top_k[rows], self._top_p[rows], self._most, kind.top_p_first)
        probs = {"untempered": untempered, "tempered": tempered, "filtered": filtered}[kind.distribution].softmax(-1)
        if kind.sampled:
            columns["token"] = draw_tokens(filtered, self._seeds[rows], self._positions[rows])
            columns["confidence"] = probs.gather(-1, columns["token"][:, None])[:, 0]
        elif kind.filtered:
            columns["confidence"] = probs.amax(-1)
        if kind.margin:
            first, second = probs.topk(2).values.unbind(-1)
            columns["margin"] = first - second
        if kind.entropy:
            columns["entropy"] = torch.special.entr(probs).sum(-1)
        if kind.top_k:
            columns["top_ids"] = _best_ids(untempered, kind.top_k)
            columns["top_probs"] = probs.gather(-1, columns["top_ids"])
        if kind.embedding:
            padded = torch.nn.functional.pad(probs, (0, logits.shape[1] - self._num_tokens))
            columns["embedding"] = self._head.expected_embedding(padded)
        return columns


def _best_ids(logits: Tensor, count: int) -> Tensor:
    """Like topk, but ties go to the lowest id, which topk leaves open."""
    bits = (logits + 0.0).view(torch.int32)  # adding zero turns -0.0 into 0.0
    ordered = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).long()  # integers in the order of the floats
    return (ordered << 32).sub_(torch.arange(logits.shape[1], device=logits.device)).topk(count).indices
