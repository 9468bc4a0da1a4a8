"""Records a function's work as a CUDA graph."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable

import torch

from diffulex.contract.errors import UsageError
from diffulex.engine.garbage import uncollected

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
        # Collecting a forgotten engine would destroy its graphs, which CUDA forbids during a recording.
        with uncollected(), torch.cuda.graph(graph, pool=memory, stream=stream, capture_error_mode="thread_local"):
            run()
        return functools.partial(_replay, graph, run, lease)

    return record


def _replay(graph: torch.cuda.CUDAGraph, *kept_alive: object) -> None:
    """A graph holds only the addresses of the tensors that its function reads."""
    graph.replay()
