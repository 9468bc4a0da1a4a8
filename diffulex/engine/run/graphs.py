"""CUDA graphs, one for each bucket of row counts.

A graph replays fixed shapes at fixed addresses. So a batch is padded to its bucket and copied into the bucket's
buffer. Visibility is data, which lets one graph serve any mix of requests and strategies.
"""

import bisect
import contextlib
import functools
import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from diffulex.contract.errors import UsageError
from diffulex.kernels import Pool
from diffulex.kernels.batch import Batch
from diffulex.kernels.selfcheck import TOLERANCE, KernelError, random_batch

BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
"""A larger forward runs long enough to hide the cost of its launches."""
_MOST_BRANCHES = 64
"""In a graph whose tables list slots. Each takes a row as long as the longest request."""

Recorder = Callable[[Callable[[], object]], Callable[[], object]]
"""Records the device work of a function, and returns a function that replays it."""


_idle_streams: defaultdict[int, list[torch.cuda.Stream]] = defaultdict(list)
"""By device: those whose recorder and graphs are gone."""
_known_streams: set[int] = set()
_POOLED_STREAMS = 32
"""PyTorch hands out this many streams in turn, so a new one may be one that is in use."""


class _Lease:
    """A stream on which no other recorder has a graph.

    Destroying a graph frees the cuBLAS workspace of the stream that it was recorded on, and any other graph from that
    stream then crashes (pytorch/pytorch#193402). So only graphs that die together may share one.
    """

    def __init__(self) -> None:
        idle = _idle_streams[torch.cuda.current_device()]
        fresh = (torch.cuda.Stream() for _ in range(_POOLED_STREAMS))
        stream = idle.pop() if idle else next((each for each in fresh if each.cuda_stream not in _known_streams), None)
        if stream is None:
            raise UsageError(f"{_POOLED_STREAMS} engines have graphs on this GPU. Exit one, or set enforce_eager=True.")
        _known_streams.add(stream.cuda_stream)
        self.stream = stream
        weakref.finalize(self, idle.append, stream)


def cuda_recorder() -> Recorder:
    """Its graphs share their working memory, which is safe since they run one at a time and keep nothing in it.

    They must be dropped together, and the recorder with them.
    """
    memory, lease = torch.cuda.graph_pool_handle(), _Lease()

    def record(run: Callable[[], object]) -> Callable[[], object]:
        stream = lease.stream
        # Compiling kernels and setting up cuBLAS can't be recorded, so a first run does that.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()
        graph = torch.cuda.CUDAGraph()
        with _uncollected(), torch.cuda.graph(graph, pool=memory, stream=stream, capture_error_mode="thread_local"):
            run()
        return functools.partial(_replay, graph, run, lease)

    return record


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Collecting a forgotten engine would destroy its graphs, which CUDA forbids during a recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _replay(graph: torch.cuda.CUDAGraph, *kept_alive: object) -> None:
    """A graph holds only the addresses of the tensors that its function reads."""
    graph.replay()


@dataclass(frozen=True)
class _Graph:
    requests: int
    inputs: Tensor
    replay: Callable[[], object]
    eager: Callable[[], object]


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
        """The hidden states of `batch.wanted`, or None if no graph holds the batch. The batch is on the CPU."""
        bucket = bisect.bisect_left(self._sizes, max(len(batch.ids), len(batch.wanted)))
        if bucket == len(self._sizes) or batch.max_keys > self._max_keys:
            return None
        size = self._sizes[bucket]
        if (size, batch.page_size) not in self._graphs:  # most engines never see a branch
            self._graphs[size, batch.page_size] = self._record(size, batch.page_size)
        graph = self._graphs[size, batch.page_size]
        if len(batch.page_table) >= graph.requests:
            return None
        self._feed(graph, size, batch)
        if batch.soft is not None:
            self._soft[: len(batch.soft)].copy_(batch.soft)
        graph.replay()
        return self._hidden[: len(batch.wanted)].clone()  # the next replay overwrites the buffer

    def check(self, vocab_size: int) -> None:
        """Raise KernelError unless each graph gives what an eager forward does, on a batch that it never saw.

        Both run on the padded batch. Equal shapes round alike, where a deep model in 16 bits would magnify any
        difference. The pool is left as it was.
        """
        pool, generator = self._pool, torch.Generator().manual_seed(0)
        for (size, page_size), graph in self._graphs.items():
            requests = min(2, graph.requests - 1, pool.num_pages)
            length = min(size // requests, 24, pool.num_pages // requests * pool.page_size)
            batch, pages = random_batch([(0, length)] * requests, page_size, generator)
            batch.ids = torch.randint(vocab_size, batch.ids.shape, generator=generator)
            used = [layer[:, :, : pages * page_size] for layer in pool.layers + pool.scales]
            saved, results = [each.clone() for each in used], []
            self._feed(graph, size, batch)
            for run in (graph.replay, graph.eager):
                self._hidden.zero_()
                run()
                results.append(self._hidden[: len(batch.wanted)].float().nan_to_num(0, 0, 0))
            for each, before in zip(used, saved, strict=True):
                each.copy_(before)
            replayed, eager = results
            if (error := (replayed - eager).norm() / eager.norm()) > TOLERANCE[pool.dtype]:
                raise KernelError(
                    f"The CUDA graph for {size} rows differs from an eager forward by {error:.1%} on {pool.device} in "
                    f"{pool.dtype}. Please report this; enforce_eager=True runs without graphs."
                )

    def clear(self) -> None:
        """Destroy the graphs. No batch fits afterwards."""
        self._sizes, self._graphs = (), {}

    def _feed(self, graph: _Graph, size: int, batch: Batch) -> None:
        packed = self._padded(batch, size, graph.requests).packed(graph.inputs.is_cuda)
        graph.inputs[: len(packed)].copy_(packed, non_blocking=True)

    def _padded(self, batch: Batch, size: int, requests: int) -> Batch:
        if self._adapted and batch.adapters is None:
            batch = replace(batch, adapters=batch.ids[:0])
        width = -(-self._max_keys // batch.page_size)
        return batch.padded(size, requests, width, self._pool.num_pages * self._pool.page_size)

    def _record(self, size: int, page_size: int) -> _Graph:
        requests = min(size, self._max_requests if page_size == self._pool.page_size else _MOST_BRANCHES) + 1
        layout = self._padded(Batch.empty(requests - 1, page_size), size, requests)
        inputs, soft, hidden = layout.packed().to(self._pool.device), self._soft[:size], self._hidden[:size]

        forward = self._forward  # and not `self`: a cycle would leave it to the collector when the graphs die

        def run() -> None:
            batch = layout.view_of(inputs)
            batch.soft = soft
            hidden.copy_(forward(batch))

        return _Graph(requests, inputs, self._recorder(run), run)
