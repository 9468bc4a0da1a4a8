"""Gathers the layer stages of a launch's spans into a few tables, so that the device serves many requests at once."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffulex.contract.layers import FoldedAttention, FreshRows, KeptKeys
from diffulex.engine.planes import Planes
from diffulex.engine.schedule.course import Step
from diffulex.engine.schedule.flatten import slots_of
from diffulex.engine.schedule.request import Request
from diffulex.engine.work import Layers, StageGroup


class Placed(NamedTuple):
    """A step with its request, and its first row in the batch."""

    request: Request
    step: Step
    first: int

    def rows(self, positions: Sequence[int]) -> np.ndarray:
        return self.first + np.searchsorted(self.step.spans[0].rows, np.asarray(positions, np.int64))


def gather(
    staged: list[Placed], rows: int, planes: Planes, page_size: int, scratch_page: int
) -> tuple[Layers, list[list[Step]]]:
    """`rows` are those of the whole batch. Also gives the steps of each group, in the order of its tables."""
    members = defaultdict[tuple[Any, ...], list[tuple[Step, dict[str, Any]]]](list)
    reusing, places, idle = list[np.ndarray](), list[np.ndarray](), list[np.ndarray]()
    for each in staged:
        request, span, stage = each.request, each.step.spans[0], each.step.forward.layers
        slots, size = slots_of(np.array(request.pages, np.int64), page_size), 0
        tables: dict[str, Any] = {}
        match stage:
            case FreshRows(always=always, among=among, count=count):
                reusing.append(each.rows(span.rows))
                places.append(planes.places("deltas", request.planes["deltas"], span.rows, scratch_page))
                idle.append(np.setdiff1d(reusing[-1], each.rows(always), assume_unique=True))
                rows -= len(idle[-1]) - count
                tables = {"among": each.rows(among), "count": [count]} if among else {}
            case KeptKeys(queries=queries, among=among, count=count):
                tables = {"queries": each.rows(queries), "keys": slots[list(among)], "targets": slots[:count]}
            case FoldedAttention():
                tables = {"queries": each.rows(span.stored), "positions": span.stored, "keys": slots[: max(span.see)]}
                size = len(span.stored).bit_length()  # padding a short span to a long one would cost rows times keys
        if tables and stage is not None:
            members[type(stage), stage.function, stage.arguments, size].append((each.step, tables))
    groups = [
        StageGroup(key[0], hash(key), key[1], key[2], {name: _padded([t[name] for _, t in its]) for name in its[0][1]})
        for key, its in members.items()
    ]
    joined = {"rows": reusing, "places": places, "idle": idle} if reusing else {}
    reuse = {name: torch.from_numpy(np.concatenate(parts)) for name, parts in joined.items()}
    return Layers(groups, reuse, rows), [[step for step, _ in its] for its in members.values()]


def _padded(lists: list[Any]) -> Tensor:
    table = np.full((len(lists), max(1, *map(len, lists))), -1)
    for row, values in zip(table, lists, strict=True):
        row[: len(values)] = values
    return torch.from_numpy(table)
