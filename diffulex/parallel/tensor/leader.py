"""Tensor parallelism. Rank 0 is this process: it alone schedules and samples, and the workers mirror its runner."""

import weakref
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from diffulex.config import Config
from diffulex.contract.outputs import Output
from diffulex.engine.engine import Engine
from diffulex.engine.run.graphs import Graphs, Recorder
from diffulex.engine.run.probe import Ask, Seen
from diffulex.engine.run.runner import Runner
from diffulex.kernels.batch import Batch
from diffulex.loading.updates import Base, fitted
from diffulex.models.adapters import Factors, Size
from diffulex.parallel.devices import for_process, gpus
from diffulex.parallel.tensor.team import Team


class LeadingRunner(Runner):
    def __init__(self, config: Config) -> None:
        size, threads = config.options.tensor_parallel_size, torch.get_num_threads()
        self._devices = [f"cuda:{index}" for index in gpus(config)[:size]] or ["cpu"] * size
        self.workers = Team()
        self._recorded: weakref.WeakSet[Graphs] = weakref.WeakSet()
        self._stop = weakref.finalize(self, _stop, self.workers, self._recorded, threads)
        try:
            torch.set_num_threads(share := max(1, threads // size))
            group = self.workers.start([for_process(config, device=device) for device in self._devices], share)
            super().__init__(config, group.shard)
            self.workers.replies()
        except BaseException:
            self._stop()
            raise

    def configure(self, config: Config) -> None:
        with self.workers.calling("configure", for_process(config)):
            super().configure(config)

    def usable_memory(self, utilization: float) -> int:
        """The tightest rank's. Rank 0's own needs are the largest, since it samples too."""
        with self.workers.calling("usable_memory", utilization, wants_reply=True):
            least: int = min(super().usable_memory(utilization), *self.workers.replies())
        return least // len(self._devices) if self.device.type == "cpu" else least  # CPU ranks share one memory

    def allocate(self, num_pages: int, page_size: int) -> None:
        with self.workers.calling("allocate", num_pages, page_size, wants_reply=True):
            super().allocate(num_pages, page_size)
            self.workers.replies()

    def capture(self, record: Recorder | None = None) -> None:
        with self.workers.calling("capture", record, wants_reply=True):
            super().capture(record)
            self.workers.replies()

    def write_adapter(self, slot: int, sizes: Mapping[str, Size], factors: Factors) -> None:
        with self.workers.calling("write_adapter", slot, sizes, factors, wants_reply=True):
            super().write_adapter(slot, sizes, factors)
            self.workers.replies()

    def write_base(self, base: Base) -> None:
        """Tensors go one at a time, since every rank gets each one whole."""
        each: Iterable[Base] = [base]
        if isinstance(base, dict):
            stored = fitted("The update", base, self.model).stored
            each = ({name: tensor.rows(0, tensor.shape[0])} for name, tensor in stored.items())
        for some in each:
            with self.workers.calling("write_base", some, wants_reply=True):
                super().write_base(some)
                self.workers.replies()

    def set_asleep(self, asleep: bool) -> None:
        with self.workers.calling("set_asleep", asleep, wants_reply=True):
            super().set_asleep(asleep)
            self.workers.replies()

    def forward(self, batch: Batch) -> Tensor:
        with self.workers.calling("forward", batch):
            return super().forward(batch)

    def probe(self, batch: Batch, asks: list[Ask]) -> tuple[Tensor, list[Seen]]:
        with self.workers.calling("probe", batch, asks):
            return super().probe(batch, asks)

    def copy_slots(self, pairs: Tensor) -> None:
        with self.workers.calling("copy_slots", pairs):
            super().copy_slots(pairs)

    def logits(self, hidden: Tensor) -> Tensor:
        with self.workers.calling("logits", hidden):
            return super().logits(hidden)

    def embed(self, ids: Tensor) -> Tensor:
        with self.workers.calling("embed", ids):
            return super().embed(ids)

    def expected_embedding(self, probs: Tensor) -> Tensor:
        with self.workers.calling("expected_embedding", probs):
            return super().expected_embedding(probs)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._stop()

    def _record(self) -> None:
        super()._record()
        assert self._graphs is not None
        self._recorded.add(self._graphs)


class TensorParallelEngine(Engine):
    runner: LeadingRunner

    def step(self) -> tuple[list[Output], bool]:
        stepped = super().step()
        # On a GPU the runner's calls only queue work, so a worker's death shows after them, and as wrong numbers.
        self.runner.workers.check()
        return stepped


def _stop(workers: Team, recorded: weakref.WeakSet[Graphs], threads: int) -> None:
    for graphs in recorded:  # first, since NCCL won't end while a CUDA graph holds its collectives
        graphs.clear()
    workers.close()
    torch.set_num_threads(threads)
