"""From the hidden states of a whole step to each request's prediction, with one copy to the host."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffulex.facts import ModelFacts
from diffulex.sampling import Draw, Head
from diffulex.strategy import Prediction, Wants

from .reduction import PLAIN, Columns, Kind, Reducer

# Logits that exist at once, by device type. Anything but a plain reduction makes about ten float32 copies of its
# rows, so it takes a sixteenth as many at a time.
_CHUNK_ELEMENTS = {"cpu": 1 << 23, "cuda": 1 << 27, "mps": 1 << 25}
_NARROWING = 16
_ID_COLUMNS = ("token", "argmax", "top_ids")


class BatchSampler:
    def __init__(self, model: ModelFacts) -> None:
        self._model = model

    def predict(self, head: Head, hidden: Tensor, draws: Sequence[Draw]) -> list[Prediction]:
        if not draws:
            return []
        groups: dict[Kind, list[int]] = {}
        for index, draw in enumerate(draws):
            groups.setdefault(Kind.of(draw), []).append(index)
        if len(groups) > 1:
            parts = hidden.split([len(draw.positions) for draw in draws])
            hidden = torch.cat([parts[index] for members in groups.values() for index in members])
        reducers = [
            Reducer(kind, [draws[index] for index in members], head, self._model.num_tokens)
            for kind, members in groups.items()
        ]
        predictions: dict[int, Prediction] = {}
        for members, columns in zip(groups.values(), _to_host(self._reduce(head, hidden, reducers)), strict=True):
            start = 0
            for index in members:
                predictions[index] = _prediction(draws[index].positions, columns, start)
                start += len(draws[index].positions)
        return [predictions[index] for index in range(len(draws))]

    def worst_case(self, head: Head, hidden: Tensor) -> None:
        rows = range(len(hidden))
        wants = Wants(margin=True, entropy=True, top_k=2, logprob_of=[0] * len(rows), embedding=True)
        self.predict(head, hidden, [Draw(rows, wants, temperature=1.0, top_p=0.9)])

    def _reduce(self, head: Head, hidden: Tensor, reducers: list[Reducer]) -> list[Columns]:
        """Run the head over bounded chunks of rows, and give each reducer its part of each chunk."""
        chunk = max(1, _CHUNK_ELEMENTS[hidden.device.type] // self._model.vocab_size)
        bounds = list(itertools.accumulate((reducer.size for reducer in reducers), initial=0))
        parts: list[list[Columns]] = [[] for _ in reducers]
        for start, end in _slices(0, len(hidden), chunk):
            logits = head.logits(hidden[start:end])
            for reducer, found, (first, last) in zip(reducers, parts, itertools.pairwise(bounds), strict=True):
                width = chunk if reducer.kind == PLAIN else max(1, chunk // _NARROWING)
                for low, high in _slices(max(start, first), min(end, last), width):
                    found.append(reducer(logits[low - start : high - start], slice(low - first, high - first)))
            del logits  # or two chunks would be alive at once
        return [
            found[0] if len(found) == 1 else {name: torch.cat([part[name] for part in found]) for name in found[0]}
            for found in parts
        ]


def _slices(start: int, end: int, most: int) -> Iterator[tuple[int, int]]:
    """Near-equal parts, since a small remainder would read the whole head for a few rows."""
    count = -(-(end - start) // most)
    return ((start + (end - start) * i // count, start + (end - start) * (i + 1) // count) for i in range(count))


def _to_host(groups: list[Columns]) -> list[dict[str, Any]]:
    """The step's one copy to the host. Ids travel as float32, which is exact below 2**24. Embeddings stay behind."""
    travelling = [(index, name) for index, columns in enumerate(groups) for name in columns if name != "embedding"]
    flat = torch.cat([groups[index][name].float().flatten() for index, name in travelling]).cpu().numpy()
    arrived: list[dict[str, Any]] = [dict(columns) for columns in groups]
    for index, name in travelling:
        column = groups[index][name]
        values, flat = flat[: column.numel()].reshape(column.shape), flat[column.numel() :]
        arrived[index][name] = (values.astype(np.int64) if name in _ID_COLUMNS else values).tolist()
    for columns in arrived:
        if "top_ids" in columns:
            ranked = zip(columns.pop("top_ids"), columns.pop("top_probs"), strict=True)
            columns["top_k"] = [list(zip(ids, probs, strict=True)) for ids, probs in ranked]
    return arrived


def _prediction(positions: Sequence[int], columns: dict[str, Any], start: int) -> Prediction:
    end, parts = start + len(positions), dict[str, Any]()
    for name, values in columns.items():
        parts[name] = values[start:end] if name == "embedding" else dict(zip(positions, values[start:end], strict=True))
    return Prediction(**parts)
