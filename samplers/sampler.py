"""From the hidden states of a whole step to each request's prediction, with one copy to the device and one back."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffulex.contract.facts import ModelFacts
from diffulex.contract.strategy import Drawn, Prediction, Wants
from diffulex.kernels.sampling import BEST, DISTRIBUTIONS, RESULTS, SETTINGS, Draw, Head, Settings

_CHUNK_ELEMENTS = {"cpu": 1 << 23, "cuda": 1 << 27, "mps": 1 << 25}
"""Logits that exist at once, by device type."""
_SWITCHES = [field.name for field in dataclasses.fields(Wants) if field.type is bool]
_EXTRAS = [name for name in _SWITCHES if name in RESULTS]
"""Each is a switch of `Wants`, a column of the results and a part of a `Prediction`."""
_ID_COLUMNS = ("token", "argmax", "id")

_as_drawn: Any = functools.partial(tuple.__new__, Drawn)
_extras_of = operator.attrgetter(*_EXTRAS, "top_k")
_options_of = operator.attrgetter(
    *(name for name in Draw._fields if name not in ("positions", "wants", "seed")),
    *(f"wants.{field.name}" for field in dataclasses.fields(Wants) if field.name != "logprob_of"),
)


class BatchSampler:
    def __init__(self, model: ModelFacts) -> None:
        self._model = model

    def predict(self, runner: Head, hidden: Tensor, draws: Sequence[Draw]) -> list[Prediction]:
        if not draws:
            return []
        counts = [len(draw.positions) for draw in draws]
        results, embeddings = self._sample(runner, hidden, self._table(draws, counts))
        predictions = _predictions(draws, counts, results.cpu().numpy())
        if embeddings is not None:
            soft = [index for index, draw in enumerate(draws) if draw.wants.embedding]
            for index, embedding in zip(soft, embeddings.split([counts[index] for index in soft]), strict=True):
                predictions[index].embedding = embedding
        return predictions

    def worst_case(self, runner: Head, hidden: Tensor) -> None:
        rows = range(len(hidden))
        switches: dict[str, Any] = dict.fromkeys(_SWITCHES, True)
        wants = Wants(**switches, top_k=2, logprob_of=[0] * len(rows))
        self.predict(runner, hidden, [Draw(rows, wants, temperature=1.0, top_p=0.9, logprobs=2)])

    def _table(self, draws: Sequence[Draw], counts: list[int]) -> np.ndarray:
        """Each row's settings. Most draws differ only in their seeds and positions, so the rest is worked out once."""
        seen: dict[object, int] = {}
        places = [seen.setdefault(_options_of(draw), len(seen)) for draw in draws]
        distinct = dict(zip(places, draws, strict=True))
        shared = np.array([self._settings(draw) for draw in distinct.values()], SETTINGS)
        table = shared.take(np.repeat(places, counts))
        table["seed_high"], table["seed_low"] = np.divmod(np.repeat([draw.seed for draw in draws], counts), 2**31)
        table["position"] = np.fromiter(itertools.chain.from_iterable(draw.positions for draw in draws), np.int32)
        for draw, end, count in zip(draws, itertools.accumulate(counts), counts, strict=True):
            if draw.wants.logprob_of is not None:
                table["scored"][end - count : end] = draw.wants.logprob_of
        return table

    def _settings(self, draw: Draw) -> Settings:
        wants, num_tokens = draw.wants, self._model.num_tokens
        temperature = min(max(draw.temperature, 1e-30), 1e30) if draw.temperature > 0 else 0  # float32 divides by it
        filtered = temperature or (wants.filter_greedy and wants.distribution == "filtered")
        return Settings(
            temperature=temperature,
            top_p=draw.top_p if filtered and draw.top_p is not None else 1,
            top_k=draw.top_k if filtered and draw.top_k and draw.top_k < num_tokens else 0,
            distribution=DISTRIBUTIONS.index(wants.distribution),
            banned=-1 if draw.banned is None else draw.banned,
            drawn=draw.logprobs is not None,
            best=min(max(wants.top_k, draw.logprobs or 0), num_tokens),
            probs=wants.embedding,
            **{name: getattr(wants, name) for name in _SWITCHES if name in Settings._fields},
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


def _predictions(draws: Sequence[Draw], counts: list[int], results: np.ndarray) -> list[Prediction]:
    # Every draw takes its share of these two in turn: zip stops at the last position without reading further.
    tokens, confidences = iter(_column(results, "token")), iter(_column(results, "confidence"))
    predictions = [
        Prediction(dict(zip(draw.positions, tokens)), dict(zip(draw.positions, confidences)))  # noqa: B905
        for draw in draws
    ]
    for draw, prediction, end, count in zip(draws, predictions, itertools.accumulate(counts), counts, strict=True):
        if draw.wants.logprob_of is not None or any(_extras_of(draw.wants)):
            _add_extras(prediction, draw, results[end - count : end])
    if any(draw.logprobs is not None for draw in draws):
        _add_drawn(predictions, draws, counts, results)
    return predictions


def _add_drawn(predictions: list[Prediction], draws: Sequence[Draw], counts: list[int], results: np.ndarray) -> None:
    """Rollouts need this for every row of every step, so the columns are read once and no Python runs for a row."""
    columns = [_column(results, name) for name in ("token", "drawn_logprob", "drawn_entropy")]
    for draw, prediction, end, count in zip(draws, predictions, itertools.accumulate(counts), counts, strict=True):
        if draw.logprobs is not None:
            rows = slice(end - count, end)
            best = _best(results[rows], draw.logprobs, "logprob") if draw.logprobs else [()] * count
            values = zip(*(column[rows] for column in columns), best, strict=True)
            prediction.drawn = dict(zip(draw.positions, map(_as_drawn, values), strict=True))


def _add_extras(prediction: Prediction, draw: Draw, rows: np.ndarray) -> None:
    wants = draw.wants
    parts = {name: _column(rows, name) for name in _EXTRAS if getattr(wants, name)}
    if wants.logprob_of is not None:
        parts["logprob"] = _column(rows, "logprob")
    if wants.top_k:
        parts["top_k"] = _best(rows, wants.top_k, "probability")
    for name, values in parts.items():
        setattr(prediction, name, dict(zip(draw.positions, values, strict=True)))


def _column(rows: np.ndarray, name: str, names: tuple[str, ...] = RESULTS) -> list[Any]:
    values = rows[..., names.index(name)]
    return (values.astype(np.int64) if name in _ID_COLUMNS else values).tolist()


def _best(rows: np.ndarray, count: int, name: str) -> list[list[tuple[int, float]]]:
    """For each row, its best tokens paired with that column of theirs."""
    best = rows[:, len(RESULTS) :].reshape(len(rows), -1, len(BEST))[:, :count]
    return list(map(list, map(zip, _column(best, "id", BEST), _column(best, name, BEST))))
