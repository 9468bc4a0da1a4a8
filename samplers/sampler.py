"""The host's two ends of sampling: from requests' settings to one table, and from its results to predictions."""

import dataclasses
import functools
import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from diffulex.contract.strategy import Drawn, Prediction, Wants
from diffulex.kernels.sampling import BEST, DISTRIBUTIONS, RESULTS, SETTINGS, Settings

_SWITCHES = [field.name for field in dataclasses.fields(Wants) if field.type is bool]
_EXTRAS = [name for name in _SWITCHES if name in RESULTS]
"""Each is a switch of `Wants`, a column of the results and a part of a `Prediction`."""
_ID_COLUMNS = ("token", "argmax", "id")

_as_drawn: Any = functools.partial(tuple.__new__, Drawn)


@dataclass(slots=True)
class Draw:
    """One span's share of a step's sampling. Only its positions and its seed may change once it has been used."""

    positions: Sequence[int]
    wants: Wants
    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    seed: int = 0
    """Below 2**62. With the position, it fixes a row's noise, whatever else is in the batch."""
    banned: int | None = None
    logprobs: int | None = None
    """Fill `Prediction.drawn`, with this many of the best tokens."""
    settings: bytes = field(default=b"", init=False)
    """Its row of the table, less the position and the seed."""
    has_extras: bool = field(default=False, init=False)


class Sampler:
    shift: int
    """Position p is predicted by row p - shift."""

    def __init__(self, num_tokens: int) -> None:
        self._num_tokens = num_tokens

    def table(self, draws: Sequence[Draw], positions: np.ndarray | None = None) -> np.ndarray:
        """The `SETTINGS` of each position of each draw. `positions` are those, if the caller has them at hand."""
        counts = np.array([*map(len, [draw.positions for draw in draws])], np.int64)
        words = np.frombuffer(b"".join([draw.settings or self._settle(draw) for draw in draws]), np.int32)
        table = words.reshape(-1, len(Settings._fields)).repeat(counts, 0).view(SETTINGS)[:, 0]
        if positions is None:
            positions = np.array(array("q", itertools.chain.from_iterable(draw.positions for draw in draws)))
        table["position"] = positions
        if any(seeds := [draw.seed for draw in draws]):
            table["seed_high"], table["seed_low"] = np.divmod(np.repeat(seeds, counts), 2**31)
        if scored := [draw.wants.logprob_of for draw in draws if draw.wants.logprob_of is not None]:
            asks = np.repeat([draw.wants.logprob_of is not None for draw in draws], counts)
            table["scored"][asks] = [*itertools.chain.from_iterable(scored)]
        return table

    def predictions(self, draws: Sequence[Draw], results: np.ndarray, embeddings: Tensor | None) -> list[Prediction]:
        # Every draw takes its share of these two in turn: zip stops at the last position without reading further.
        tokens, confidences = iter(_column(results, "token")), iter(_column(results, "confidence"))
        predictions = [
            Prediction(dict(zip(draw.positions, tokens)), dict(zip(draw.positions, confidences)))  # noqa: B905
            for draw in draws
        ]
        if not any([draw.has_extras for draw in draws]):  # noqa: C419
            return predictions
        counts = [len(draw.positions) for draw in draws]
        for draw, prediction, end, count in zip(draws, predictions, itertools.accumulate(counts), counts, strict=True):
            if draw.has_extras:
                _add_extras(prediction, draw, results[end - count : end])
            if draw.wants.embedding and embeddings is not None:
                prediction.embedding = embeddings[end - count : end]
        if any(draw.logprobs is not None for draw in draws):
            _add_drawn(predictions, draws, counts, results)
        return predictions

    def _settle(self, draw: Draw) -> bytes:
        wants = draw.wants
        shared = wants if wants.logprob_of is None else dataclasses.replace(wants, logprob_of=())
        options = draw.temperature, draw.top_p, draw.top_k, draw.banned, draw.logprobs
        draw.settings, draw.has_extras = _settings(self._num_tokens, shared, *options)
        return draw.settings


@functools.lru_cache(maxsize=1024)
def _settings(
    num_tokens: int,
    wants: Wants,
    temperature: float,
    top_p: float | None,
    top_k: int | None,
    banned: int | None,
    logprobs: int | None,
) -> tuple[bytes, bool]:
    temperature = min(max(temperature, 1e-30), 1e30) if temperature > 0 else 0  # float32 divides by it
    filtered = temperature or (wants.filter_greedy and wants.distribution == "filtered")
    settings = Settings(
        temperature=temperature,
        top_p=top_p if filtered and top_p is not None else 1,
        top_k=top_k if filtered and top_k and top_k < num_tokens else 0,
        distribution=DISTRIBUTIONS.index(wants.distribution),
        banned=-1 if banned is None else banned,
        drawn=logprobs is not None,
        best=min(max(wants.top_k, logprobs or 0), num_tokens),
        probs=wants.embedding,
        **{name: getattr(wants, name) for name in _SWITCHES if name in Settings._fields},
    )
    extras = [*(getattr(wants, name) for name in _EXTRAS), wants.top_k, wants.embedding, settings.drawn]
    return np.array([settings], SETTINGS).tobytes(), any(extras) or wants.logprob_of is not None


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
