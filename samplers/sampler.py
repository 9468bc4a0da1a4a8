"""From the hidden states of a whole step to each request's prediction, with one copy to the device and one back."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffulex.facts import ModelFacts
from diffulex.sampling import BEST, DISTRIBUTIONS, RESULTS, SETTINGS, Draw, Head, Settings
from diffulex.strategy import Drawn, Prediction, Wants

_CHUNK_ELEMENTS = {"cpu": 1 << 23, "cuda": 1 << 27, "mps": 1 << 25}
"""Logits that exist at once, by device type."""
_SWITCHES = [field.name for field in dataclasses.fields(Wants) if field.type is bool]
_EXTRAS = [name for name in _SWITCHES if name in RESULTS]
"""Each is a switch of `Wants`, a column of the results and a part of a `Prediction`."""
_ID_COLUMNS = ("token", "argmax", "id")


class BatchSampler:
    def __init__(self, model: ModelFacts) -> None:
        self._model = model

    def predict(self, runner: Head, hidden: Tensor, draws: Sequence[Draw]) -> list[Prediction]:
        if not draws:
            return []
        counts = [len(draw.positions) for draw in draws]
        starts = list(itertools.accumulate(counts, initial=0))
        table = np.array([self._settings(draw) for draw in draws], SETTINGS).repeat(counts)
        table["position"] = np.fromiter(itertools.chain.from_iterable(draw.positions for draw in draws), np.int32)
        for draw, start, count in zip(draws, starts, counts, strict=False):
            if draw.wants.logprob_of is not None:
                table["scored"][start : start + count] = draw.wants.logprob_of
        results, embeddings = self._sample(runner, hidden, table)
        predictions = _predictions(draws, starts, results.cpu().numpy())
        if embeddings is not None:
            soft = [index for index, draw in enumerate(draws) if draw.wants.embedding]
            for index, embedding in zip(soft, embeddings.split([counts[index] for index in soft]), strict=True):
                predictions[index].embedding = embedding
        return predictions

    def worst_case(self, runner: Head, hidden: Tensor) -> None:
        rows, switches = range(len(hidden)), dict[str, Any].fromkeys(_SWITCHES, True)
        wants = Wants(**switches, top_k=2, logprob_of=[0] * len(rows))
        self.predict(runner, hidden, [Draw(rows, wants, temperature=1.0, top_p=0.9, logprobs=2)])

    def _settings(self, draw: Draw) -> Settings:
        wants, num_tokens = draw.wants, self._model.num_tokens
        temperature = min(max(draw.temperature, 1e-30), 1e30) if draw.temperature > 0 else 0  # float32 divides by it
        filtered = temperature or (wants.filter_greedy and wants.distribution == "filtered")
        return Settings(
            temperature,
            draw.top_p if filtered and draw.top_p is not None else 1,
            draw.top_k if filtered and draw.top_k and draw.top_k < num_tokens else 0,
            wants.top_p_first,
            DISTRIBUTIONS.index(wants.distribution),
            -1 if draw.banned is None else draw.banned,
            draw.seed & 0x7FFFFFFF,
            draw.seed >> 31,
            wants.margin,
            wants.entropy,
            draw.logprobs is not None,
            min(max(wants.top_k, draw.logprobs or 0), num_tokens),
            wants.embedding,
        )

    def _sample(self, head: Head, hidden: Tensor, table: np.ndarray) -> tuple[Tensor, Tensor | None]:
        """Run the head over bounded chunks of rows. Gives every row's results, and the embeddings that were wanted."""
        soft, best = np.count_nonzero(table["probs"]), int(table["best"].max())
        order = None
        if not table["probs"][:soft].all():
            # With those rows first, their probabilities are a slice of each chunk and need no copy.
            ranks = np.argsort(-table["probs"], kind="stable")
            table, order = table[ranks], head.upload(torch.from_numpy(ranks))
            hidden = hidden[order]
        settings = head.upload(torch.from_numpy(table.view(np.int32).reshape(len(table), -1)))
        results, embeddings = [], []
        for start, end in _slices(len(hidden), max(1, _CHUNK_ELEMENTS[hidden.device.type] // self._model.vocab_size)):
            logits = head.logits(hidden[start:end]).contiguous()
            results.append(head.sample(logits, self._model.num_tokens, settings[start:end], best))
            if start < soft:
                embeddings.append(head.expected_embedding(logits[: soft - start]))
            del logits  # or two chunks would be alive at once
        joined = _joined(results)
        if order is not None:
            joined = torch.empty_like(joined).index_copy_(0, order, joined)
        return joined, _joined(embeddings) if embeddings else None


def _slices(size: int, most: int) -> Iterator[tuple[int, int]]:
    """Near-equal parts, since a small remainder would read the whole head for a few rows."""
    count = -(-size // most)
    return ((size * i // count, size * (i + 1) // count) for i in range(count))


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _predictions(draws: Sequence[Draw], starts: list[int], results: np.ndarray) -> list[Prediction]:
    # Every draw takes its share of these two in turn: zip stops at the last position without reading further.
    tokens, confidences = iter(_column(results, "token")), iter(_column(results, "confidence"))
    predictions = []
    for draw, (start, end) in zip(draws, itertools.pairwise(starts), strict=True):
        positions, wants, rows = draw.positions, draw.wants, results[start:end]
        prediction = Prediction(
            dict(zip(positions, tokens, strict=False)), dict(zip(positions, confidences, strict=False))
        )
        for name in _EXTRAS:
            if getattr(wants, name):
                setattr(prediction, name, dict(zip(positions, _column(rows, name), strict=True)))
        if wants.logprob_of is not None:
            prediction.logprob = dict(zip(positions, _column(rows, "logprob"), strict=True))
        if wants.top_k:
            prediction.top_k = dict(zip(positions, _best(rows, wants.top_k, "probability"), strict=True))
        if draw.logprobs is not None:
            parts = _column(rows, "drawn_logprob"), _column(rows, "drawn_entropy")
            drawn = map(Drawn, *parts, _best(rows, draw.logprobs, "logprob"))
            prediction.drawn = dict(zip(positions, drawn, strict=True))
        predictions.append(prediction)
    return predictions


def _column(rows: np.ndarray, name: str, names: tuple[str, ...] = RESULTS) -> list[Any]:
    values = rows[..., names.index(name)]
    return (values.astype(np.int64) if name in _ID_COLUMNS else values).tolist()


def _best(rows: np.ndarray, count: int, name: str) -> list[list[tuple[int, float]]]:
    """For each row, its best tokens paired with that column of theirs."""
    best = rows[:, len(RESULTS) :].reshape(len(rows), -1, len(BEST))[:, :count]
    return list(map(list, map(zip, _column(best, "id", BEST), _column(best, name, BEST))))
