"""Tensor parallelism. Rank 0 is this process: it alone schedules, and the workers mirror its runner."""

import dataclasses
import weakref
from typing import Any

import torch

from diffulex.config import Config
from diffulex.engine.run.decoder_runner import DecoderRunner
from diffulex.engine.run.graphs import Graphs
from diffulex.engine.run.ticket import Ticket
from diffulex.engine.work import Work
from diffulex.parallel.devices import for_process, gpus
from diffulex.parallel.tensor.team import Team


class LeadingRunner(DecoderRunner):
    def __init__(self, config: Config) -> None:
        size, threads = config.options.tensor_parallel_size, torch.get_num_threads()
        devices = [f"cuda:{index}" for index in gpus(config)[:size]] or ["cpu"] * size
        self.workers = Team()
        self._recorded: weakref.WeakSet[Graphs] = weakref.WeakSet()
        self._stop = weakref.finalize(self, _stop, self.workers, self._recorded, threads)
        try:
            torch.set_num_threads(share := max(1, threads // size))
            group = self.workers.start([for_process(config, device=device) for device in devices], share)
            super().__init__(config, group.shard)
            self.workers.replies()
        except BaseException:
            self._stop()
            raise

    def launch(self, work: Work) -> Ticket:
        """The stages' functions stay here, since they are the user's code."""
        layers = work.layers._replace(
            groups=[each._replace(function=None, arguments=()) for each in work.layers.groups]
        )
        with self.workers.calling("launch", dataclasses.replace(work, hooks=[], biased=[], chains=[], layers=layers)):
            ticket = super().launch(work)
        ticket.check = self.workers.check  # on a GPU a worker's death shows only later, and as wrong numbers
        return ticket

    def on_ranks(self, method: str, *args: Any) -> Any:
        theirs = [for_process(each) if isinstance(each, Config) else each for each in args]
        with self.workers.calling(method, *theirs, wants_reply=True):
            result = super().on_ranks(method, *args)
            self.workers.replies()
        self._recorded.update([self.graphs] if self.graphs else [])
        return result

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._stop()


def _stop(workers: Team, recorded: weakref.WeakSet[Graphs], threads: int) -> None:
    for graphs in recorded:  # first, since NCCL won't end while a CUDA graph holds its collectives
        graphs.clear()
    workers.close()
    torch.set_num_threads(threads)
