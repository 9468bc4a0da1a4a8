"""CUDA graphs, one for each bucket of row counts.

A graph replays fixed shapes at fixed addresses. So a batch is padded to its bucket and copied into the bucket's
buffer. Visibility is data, which lets one graph serve any mix of requests and strategies.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from diffulex.kernels import Pool
from diffulex.kernels.batch import Batch

BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
"""A larger forward runs long enough to hide the cost of its launches."""
_MOST_BRANCHES = 64
"""In a graph whose tables list slots. Each takes a row as long as the longest request."""

Recorder = Callable[[Callable[[], object]], Callable[[], object]]
"""Records the device work of a function, and returns a function that replays it."""


def cuda_recorder() -> Recorder:
    """Its graphs share their working memory, which is safe since they run one at a time and keep nothing in it."""
    memory = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream()

    def record(run: Callable[[], object]) -> Callable[[], object]:
        # Compiling kernels and setting up cuBLAS can't be recorded, so a first run does that.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=memory, stream=stream, capture_error_mode="thread_local"):
            run()
        return graph.replay

    return record


@dataclass(frozen=True)
class _Graph:
    requests: int
    inputs: Tensor
    replay: Callable[[], object]


class Graphs:
    def __init__(
        self,
        forward: Callable[[Batch], Tensor],
        pool: Pool,
        record: Recorder,
        *,
        hidden_size: int,
        max_rows: int,
        max_requests: int,
        max_keys: int,
        adapted: bool = False,
    ) -> None:
        self._forward, self._pool, self._recorder = forward, pool, record
        self._max_requests, self._max_keys, self._adapted = max_requests, max_keys, adapted
        self._sizes = BUCKETS[: bisect.bisect_left(BUCKETS, max_rows) + 1]
        self._soft = torch.zeros(self._sizes[-1], hidden_size, dtype=pool.dtype, device=pool.device)
        self._hidden = torch.empty_like(self._soft)
        # The largest first, so that the others fit in the memory that it took.
        self._graphs = {(size, pool.page_size): self._record(size, pool.page_size) for size in reversed(self._sizes)}

    def run(self, batch: Batch) -> Tensor | None:
        """The hidden states of `batch.rows`, or None if no graph holds the batch. The batch is on the CPU."""
        bucket = bisect.bisect_left(self._sizes, max(len(batch.ids), len(batch.rows)))
        if bucket == len(self._sizes) or batch.max_keys > self._max_keys:
            return None
        size = self._sizes[bucket]
        if (size, batch.page_size) not in self._graphs:  # most engines never see a branch
            self._graphs[size, batch.page_size] = self._record(size, batch.page_size)
        graph = self._graphs[size, batch.page_size]
        if len(batch.page_table) >= graph.requests:
            return None
        packed = self._padded(batch, size, graph.requests).packed(graph.inputs.is_cuda)
        graph.inputs[: len(packed)].copy_(packed, non_blocking=True)
        if batch.soft is not None:
            self._soft[: len(batch.soft)].copy_(batch.soft)
        graph.replay()
        return self._hidden[: len(batch.rows)].clone()  # the next replay overwrites the buffer

    def clear(self) -> None:
        """Destroy the graphs. No batch fits afterwards."""
        self._sizes, self._graphs = (), {}

    def _padded(self, batch: Batch, size: int, requests: int) -> Batch:
        if self._adapted and batch.adapters is None:
            batch = replace(batch, adapters=batch.ids[:0])
        width = -(-self._max_keys // batch.page_size)
        return batch.padded(size, requests, width, self._pool.num_pages * self._pool.page_size)

    def _record(self, size: int, page_size: int) -> _Graph:
        requests = min(size, self._max_requests if page_size == self._pool.page_size else _MOST_BRANCHES) + 1
        layout = self._padded(Batch.empty(requests - 1, page_size), size, requests)
        inputs, soft, hidden = layout.packed().to(self._pool.device), self._soft[:size], self._hidden[:size]

        def run() -> None:
            batch = layout.view_of(inputs)
            batch.soft = soft
            hidden.copy_(self._forward(batch))

        return _Graph(requests, inputs, self._recorder(run))
