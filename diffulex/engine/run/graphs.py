"""A step as CUDA graphs: the forward, for each bucket of rows, and the head with the sampler, for each of predictions.

A graph replays fixed shapes at fixed addresses. So its inputs are padded to a bucket and copied into its buffer.
Visibility and the sampler's settings are data, which lets one graph serve any mix of requests and strategies.
"""

import bisect
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from diffulex.contract.engine_options import EngineOptions
from diffulex.contract.layers import FoldedAttention
from diffulex.engine.run.head import Head
from diffulex.engine.run.layer_stages import Ran
from diffulex.engine.run.recorder import Recorder
from diffulex.engine.run.ticket import Sampled
from diffulex.engine.work import NO_LAYERS, Layers
from diffulex.kernels import Pool
from diffulex.kernels.batch import Batch
from diffulex.kernels.sampling import BEST, RESULTS, SETTINGS, Settings
from diffulex.kernels.selfcheck import TOLERANCE, KernelError

BUCKETS = (1, 2, 4, 8, 16, 32, 48, *range(64, 256, 32), *range(256, 512, 64), *range(512, 4097, 128))
"""A larger forward runs long enough to hide the cost of its launches."""
_BEST = 20
"""The tokens that a recorded sampler can list for a row, which is the most that OpenAI's API takes."""
_GREEDY = np.array([Settings()], SETTINGS)


@dataclass
class _Graph:
    inputs: Tensor
    replay: Callable[[], object]
    eager: Callable[[], object]
    is_checked: bool = False
    groups: Sequence[Tensor | Exception] = ()
    """What its layer stages give."""


class Graphs:
    """Each is recorded when it is first needed, unless `record_usual` has done that. They must all go together."""

    def __init__(
        self,
        forward: Callable[[Batch, Layers], Ran],
        blend: Callable[[Tensor, Tensor], None],
        head: Head,
        pool: Pool,
        record: Recorder,
        options: EngineOptions,
        max_keys: int,
    ) -> None:
        self._forward, self._blend, self._head, self._pool, self._recorder = forward, blend, head, pool, record
        self._max_requests, self._max_keys = options.max_num_reqs, max_keys
        self._sizes = BUCKETS[: bisect.bisect_left(BUCKETS, options.max_num_batched_tokens) + 1]
        self._graphs: dict[Hashable, _Graph] = {}
        # They share their working memory, so whatever passes from one to the next lies outside it.
        self.soft = torch.zeros(self._sizes[-1], head.model.hidden_size, dtype=pool.dtype, device=pool.device)
        self._hidden = torch.zeros_like(self.soft)
        self._mixed = self.soft.new_zeros(len(self.soft), pool.page_size, dtype=torch.int64)
        self._results = self.soft.new_empty(len(self.soft), len(RESULTS) + _BEST * len(BEST), dtype=torch.float32)

    def record_usual(self, adapted: bool, head_is_adapted: bool) -> None:
        """The largest first, so that the others fit in the memory that it took."""
        for size in reversed(self._sizes):
            self._forward_graph(size, min(size, self._max_requests), adapted)
            self._head_graph(size, self._head.model.self_conditioned, head_is_adapted)

    def hold(self, batch: Batch) -> bool:
        return max(len(batch.ids), len(batch.wanted)) <= self._sizes[-1] and batch.max_keys <= self._max_keys

    def blend(self, table: Tensor, out: Tensor) -> None:
        """Into `out`, which is the start of `soft`."""
        size, width = self._bucket(len(table)), 1 << (table.shape[1] - 1).bit_length()
        table, blend, soft = F.pad(table, (0, 0, 0, width - table.shape[1])), self._blend, self.soft[:size]
        graph = self._graph(("blend", size, width), lambda: torch.zeros(size, width, 2), lambda its: blend(its, soft))
        self._replay(graph, table, out)

    def forward(self, batch: Batch, layers: Layers, adapted: bool) -> Ran:
        """What it gives holds until the next call. The batch and the tables are on the host, the soft inputs here."""
        size, spans = self._bucket(max(len(batch.ids), len(batch.wanted))), len(batch.page_table)
        requests = min(size, next(each for i in itertools.count() if (each := self._max_requests << i) >= spans))
        if layers:
            layers = layers.widened()._replace(fresh=self._bucket(layers.fresh) if layers.reuse else 0)
        graph = self._forward_graph(size, requests, adapted, layers)
        if batch.mixed is not None:
            _send(batch.mixed, self._mixed)
        packed = self._padded(batch, size, requests, adapted).packed(graph.inputs.is_cuda)
        inputs = torch.cat([layers.packed(), packed]) if layers else packed
        touched = self._touched(batch, layers) if layers and not graph.is_checked else None
        self._replay(graph, inputs, self._hidden[: max(1, len(batch.wanted))], touched)
        return Ran(self._hidden[: len(batch.wanted)], graph.groups)

    def sample(self, table: np.ndarray, adapters: Tensor | None, adapted: bool) -> Sampled | None:
        """From the hidden states that `forward` has left. None if no graph can."""
        count, wants_soft = len(table), bool(table["probs"].any())
        if not count or table["best"].max() > _BEST:
            return None
        size = self._bucket(count)
        graph = self._head_graph(size, wants_soft, adapted)
        self._replay(graph, _head_inputs(size, table, adapters), self._results[:count, :2])
        return Sampled(self._results[:count], self.soft[:count].clone() if wants_soft else None)

    def clear(self) -> None:
        self._graphs.clear()

    def _bucket(self, rows: int) -> int:
        return self._sizes[bisect.bisect_left(self._sizes, rows)]

    def _padded(self, batch: Batch, size: int, requests: int, adapted: bool) -> Batch:
        if adapted and batch.adapters is None:
            batch = replace(batch, adapters=batch.ids[:0])
        width = -(-self._max_keys // batch.page_size)
        return batch.padded(size, requests + 1, width, self._pool.num_pages * self._pool.page_size)

    def _forward_graph(self, size: int, requests: int, adapted: bool, layers: Layers = NO_LAYERS) -> _Graph:
        stages = [(group.key, *(it.shape for it in group.tables.values())) for group in layers.groups]
        key = "forward", size, requests, adapted, layers.fresh, *(it.shape for it in layers.reuse.values()), *stages
        if key in self._graphs:
            return self._graphs[key]
        layout, tables = (
            self._padded(Batch.empty(requests, self._pool.page_size), size, requests, adapted),
            layers.packed(),
        )
        # The functions hold no `self`: a cycle would leave it to the collector when the graphs die.
        forward, soft, mixed, hidden = self._forward, self.soft[:size], self._mixed[:size], self._hidden[:size]
        groups: list[Tensor | Exception] = [
            soft.new_zeros(group.tables["keys"].shape if group.kind is FoldedAttention else 0, dtype=torch.float32)
            for group in layers.groups
        ]

        def run(inputs: Tensor) -> None:
            batch = replace(layout.view_of(inputs[len(tables) :]), soft=soft, mixed=mixed)
            ran = forward(batch, layers.view_of(inputs))
            hidden.copy_(ran.hidden)
            for index, (buffer, its) in enumerate(zip(groups, ran.groups, strict=True)):
                if isinstance(its, Exception):  # a replay would go on without the function, and never raise
                    groups[index] = its
                elif isinstance(buffer, Tensor) and len(its):
                    buffer.copy_(its)

        graph = self._graph(key, lambda: torch.cat([torch.full_like(tables, -1), layout.packed()]), run)
        graph.groups = groups
        return graph

    def _head_graph(self, size: int, wants_soft: bool, adapted: bool) -> _Graph:
        head, hidden, results, soft = self._head, self._hidden[:size], self._results[:size], self.soft[:size]

        def run(inputs: Tensor) -> None:
            settings, adapters = inputs[:-size].view(size, -1), inputs[-size:].long() if adapted else None
            sampled = head.sample(hidden, adapters, settings, _BEST, range(size * wants_soft))
            results.copy_(sampled.rows)
            if sampled.embeddings is not None:
                soft.copy_(sampled.embeddings)

        return self._graph(("head", size, wants_soft, adapted), lambda: _head_inputs(size, _GREEDY, None), run)

    def _graph(self, key: Hashable, blank: Callable[[], Tensor], run: Callable[[Tensor], object]) -> _Graph:
        if key not in self._graphs:
            inputs = blank().to(self._pool.device)
            self._graphs[key] = _Graph(inputs, self._recorder(eager := lambda: run(inputs)), eager)
        return self._graphs[key]

    def _touched(self, batch: Batch, layers: Layers) -> Tensor:
        """The slots of all pages that a forward with these stages may change."""
        size, slots = self._pool.page_size, (self._pool.num_pages + 1) * self._pool.page_size
        planes = layers.reuse.get("places", batch.ids[:0]) % slots // size
        pages = torch.cat([batch.page_table.clamp(min=0).flatten(), planes.flatten()]).unique()
        return (pages[:, None] * size + torch.arange(size)).flatten().to(self._pool.device)

    def _replay(self, graph: _Graph, inputs: Tensor, result: Tensor, touched: Tensor | None = None) -> None:
        _send(inputs, graph.inputs)
        if graph.is_checked:
            graph.replay()
        else:
            self._check(graph, result, touched)

    def _check(self, graph: _Graph, result: Tensor, touched: Tensor | None) -> None:
        """Before its first use, a graph must give what an eager run does, on inputs that it was not recorded with.

        Both run padded. Equal shapes round alike, where a deep model in 16 bits would magnify any difference. A
        layer stage changes what it reads, so its `touched` slots wait on the host for the second run.
        """
        found, parts = [], () if touched is None else touched.split(self._pool.page_size * 16)
        saved = [[each.cpu() for each in self._pool.take(None, slots)] for slots in parts]
        for run in (graph.replay, graph.eager):
            for slots, its in zip(parts, saved, strict=True):
                self._pool.put(None, slots, [each.to(slots.device) for each in its])
            result.zero_()
            run()
            found.append(result.float().nan_to_num(0, 0, 0))
        if (error := (found[0] - found[1]).norm() / found[1].norm()) > TOLERANCE[self._pool.dtype]:
            raise KernelError(
                f"A CUDA graph for {len(result)} rows differs from an eager forward by {error:.1%} on "
                f"{self._pool.device} in {self._pool.dtype}. Please report this; enforce_eager=True runs without them."
            )
        graph.is_checked = True


def _send(inputs: Tensor, buffer: Tensor) -> None:
    buffer[: len(inputs)].copy_(inputs.pin_memory() if buffer.is_cuda else inputs, non_blocking=True)


def _head_inputs(size: int, table: np.ndarray, adapters: Tensor | None) -> Tensor:
    """The settings of `size` rows, and then their adapters' slots."""
    settings = np.concatenate([table.view(np.int32), _GREEDY.repeat(size - len(table)).view(np.int32)])
    slots = torch.zeros(0) if adapters is None else adapters
    return torch.cat([torch.from_numpy(settings), F.pad(slots.int(), (0, size - len(slots)))])
