"""One copy of the model at work: schedule, run, apply."""

import dataclasses
import functools
import time
from typing import Any, Protocol

import torch

from diffulex.config import Config
from diffulex.contract.errors import UsageError
from diffulex.contract.outputs import Output, Stats
from diffulex.engine.garbage import uncollected
from diffulex.engine.planes import Planes
from diffulex.engine.run.keeper import Change, Commit, Forget, Keeper, Sleep, Update
from diffulex.engine.run.runner import Runner
from diffulex.engine.schedule.job import Job
from diffulex.engine.schedule.manifest import Manifest
from diffulex.engine.schedule.request import Request
from diffulex.engine.schedule.scheduler import Scheduler
from diffulex.samplers.alignment import SAMPLERS


class Backend(Protocol):
    """What `Diffulex` drives, from one thread at a time: an engine, or several replicas of one."""

    num_pages: int
    """The most that one request can have."""
    description: str
    """The device, dtype, kernels and memory, in a few words."""

    def add(self, job: Job) -> Output:
        """Queue a job. The output is live: later calls update this very object."""

    def step(self) -> tuple[list[Output], bool]:
        """Advance. Gives the requests that took part or ended, and whether one was at its first forward."""

    def abort(self, req_id: int) -> bool:
        """End a request now, if it hasn't ended. `step` does not report it."""

    def stats(self) -> Stats: ...

    def reconfigure(self, config: Config, tokenizer: Any) -> None:
        """Start afresh on the same weights. No request may be open."""

    def change(self, change: Change) -> None:
        """Make it on every device, or raise UsageError and change nothing. No open request may depend on it."""

    def close(self) -> None: ...


class Engine:
    def __init__(self, config: Config, tokenizer: Any, runner: Runner) -> None:
        self.runner = runner
        self._keeper = Keeper(runner)
        self.reconfigure(config, tokenizer)

    def reconfigure(self, config: Config, tokenizer: Any) -> None:
        self.config = config
        self.sampler = SAMPLERS[config.model.alignment](config.model.num_tokens)
        self.runner.on_ranks("configure", config)
        self._planes, self._tokenizer = Planes(config), tokenizer.backend_tokenizer
        self._totals = Stats(kernels=self.runner.choices)
        self._set_asleep(False)
        self.requests: dict[int, Request] = {}
        self._decode = functools.partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=False)

    def add(self, job: Job) -> Output:
        job.seq.embed, job.seq.tokenizer = self._embed, self._tokenizer
        slots = self._keeper.slots(job.seq.params.adapter)
        shift = 1 if job.strategy.needs_shift else self.sampler.shift
        request = Request(job, self._decode, self.config.options.page_size, shift, slots)
        self.requests[job.id] = request
        self.scheduler.add(request)
        return request.output

    @torch.inference_mode()
    def step(self) -> tuple[list[Output], bool]:
        began = time.perf_counter()
        self._heed_model()
        steps = self.scheduler.schedule()
        outputs = [request.output for request in steps]
        is_prefill = 0 in [output.nfe for output in outputs]
        if steps:
            manifest, moves = Manifest(steps, self.sampler), (self.scheduler.copies, self.scheduler.swaps)
            work = manifest.work(self._planes, self.config.options.page_size, self.num_pages, *moves)
            work.is_eager = self.runner.is_altered
            results = self.runner.launch(work).wait()
            with uncollected():  # thousands of objects live just so long, and would bring on collections of 0.1 s
                manifest.deliver(results)
                self.scheduler.advance()
            self._totals.steps += 1
        seconds = time.perf_counter() - began
        for output in outputs:
            output.seconds += seconds
        return outputs + [request.output for request in self._collect_ended() if request not in steps], is_prefill

    def abort(self, req_id: int) -> bool:
        request = self.requests.get(req_id)
        if request is None:
            return False
        if not request.output.is_finished:
            request.finish("aborted")
        self.scheduler.retire(request)
        self._forget(request)  # after an interrupted step others may have ended too, and the next step gives those
        return True

    def stats(self) -> Stats:
        pool = self.scheduler.pool
        stats = dataclasses.replace(
            self._totals,
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            pages_in_use=pool.num_pages - pool.available,
            pages_idle=pool.idle,
        )
        for request in self.requests.values():
            stats.count(request.output)
        return stats

    def change(self, change: Change) -> None:
        self.prepare(change)()

    def prepare(self, change: Change) -> Commit:
        """Check the change, and give the function that makes it."""
        if isinstance(change, Sleep):
            return functools.partial(self._set_asleep, True) if change.asleep else self._wake
        if isinstance(change, Forget):
            return self.scheduler.outdate
        write = self._keeper.prepare(change)
        is_new = isinstance(change, Update) and not self._keeper.holds(change.adapter)

        def commit() -> None:
            self._heed_model()
            if not is_new:
                self.scheduler.pool.forget_all()  # first, since the writing may be interrupted
            write()

        return commit

    def close(self) -> None:
        self.runner.close()

    def _heed_model(self) -> None:
        """Nothing that was computed under other weights, hooks or modules is used again."""
        if self.runner.has_changed():
            self.scheduler.outdate()
        # A hook may act on something that can't be seen from here, such as a strength that is being swept.
        self.scheduler.shares = self.config.options.enable_prefix_caching and not self.runner.is_altered

    def _wake(self) -> None:
        try:
            self._set_asleep(False)
        except (UsageError, torch.OutOfMemoryError) as error:
            self._set_asleep(True)
            raise UsageError(f"The engine can't wake up, and is still asleep. {error}") from error

    def _set_asleep(self, asleep: bool) -> None:
        """Waking sizes a new pool, from the memory that is free by then."""
        self.runner.on_ranks("set_asleep", asleep)
        self._totals.num_pages = self.num_pages = 0 if asleep else self.runner.open_pool()
        self.description = self.runner.describe()
        self.scheduler = Scheduler(self.config.options, self.num_pages)

    def _collect_ended(self) -> list[Request]:
        ended = list(self.scheduler.ended)
        for request in ended:
            self._forget(request)
        return ended

    def _forget(self, request: Request) -> None:
        del self.scheduler.ended[request], self.requests[request.output.req_id]
        self._totals.count(request.output)
        self._totals.finished += 1

    def _embed(self, ids: list[int]) -> torch.Tensor:
        # An id out of range would be a device-side assertion, which ends every request.
        if not all(0 <= token < self.config.model.vocab_size for token in ids):
            raise ValueError("It asked for the embedding of an id outside the vocabulary.")
        vectors: torch.Tensor = self.runner.on_ranks("embed", torch.tensor(ids, dtype=torch.int64))
        return vectors
