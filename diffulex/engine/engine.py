"""One copy of the model at work: schedule, run, apply."""

import dataclasses
import functools
import time
from typing import Any, Protocol

import numpy as np
import torch

from diffulex.config import Config
from diffulex.contract.errors import UsageError
from diffulex.contract.outputs import Output, Stats
from diffulex.engine.run.changes import Change, Commit, Keeper, Sleep, Update
from diffulex.engine.run.module_runner import ModuleRunner
from diffulex.engine.run.pool_size import allocate_pool
from diffulex.engine.run.predicting import predict
from diffulex.engine.run.runner import Runner
from diffulex.engine.run.weights_fit import describe_weights, gib
from diffulex.engine.schedule.flatten import flatten, slots_of
from diffulex.engine.schedule.intake import Job
from diffulex.engine.schedule.request import Piece, Request
from diffulex.engine.schedule.scheduler import Scheduler
from diffulex.kernels.batch import Batch
from diffulex.kernels.pool import page_bytes
from diffulex.kernels.sampling import Sampler
from diffulex.plugins import registry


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
        self.sampler: Sampler = registry.find_sampler(config.model.alignment)(config.model)
        self.runner.configure(config)
        self._totals = Stats()
        self._set_asleep(False)
        self.requests: dict[int, Request] = {}
        self._decode = functools.partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=False)

    def add(self, job: Job) -> Output:
        job.seq.embed = self._embed
        slots = self._keeper.slots(job.seq.params.adapter)
        shift = 1 if job.strategy.needs_shift else self.sampler.shift
        request = Request(job, self._decode, self.config.options.page_size, shift, slots)
        self.requests[job.id] = request
        self.scheduler.add(request)
        return request.output

    @torch.inference_mode()
    def step(self) -> tuple[list[Output], bool]:
        began = time.perf_counter()
        pieces = self.scheduler.schedule()
        is_prefill = any(piece.request.output.nfe == 0 for piece in pieces)
        # Requests that ask for activations get a model call of their own, so the others keep their graph and kernels.
        for is_probed in (False, True):
            if group := [piece for piece in pieces if (piece.request.collector is not None) == is_probed]:
                self._run(group, is_probed)
        for piece in pieces:
            self._apply(piece)
        seconds = time.perf_counter() - began
        for piece in pieces:
            piece.request.output.seconds += seconds
        touched = dict.fromkeys([piece.request for piece in pieces] + self._collect_ended())
        return [request.output for request in touched], is_prefill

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
        pool, outputs = self.scheduler.pool, [request.output for request in self.requests.values()]
        stats = dataclasses.replace(
            self._totals,
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            pages_in_use=pool.num_pages - pool.available,
            pages_idle=pool.idle,
        )
        for output in outputs:
            stats.count(output)
        return stats

    def change(self, change: Change) -> None:
        self.prepare(change)()

    def prepare(self, change: Change) -> Commit:
        """Check the change, and give the function that makes it."""
        if isinstance(change, Sleep):
            return functools.partial(self._set_asleep, True) if change.asleep else self._wake
        write, is_new = (
            self._keeper.prepare(change),
            isinstance(change, Update) and not self._keeper.holds(change.adapter),
        )

        def commit() -> None:
            if not is_new:
                self.scheduler.pool.forget_all()  # first, since the writing may be interrupted
            write()

        return commit

    def close(self) -> None:
        self.runner.close()

    def _wake(self) -> None:
        try:
            self._set_asleep(False)
        except (UsageError, torch.OutOfMemoryError) as error:
            self._set_asleep(True)
            raise UsageError(f"The engine can't wake up, and is still asleep. {error}") from error

    def _set_asleep(self, asleep: bool) -> None:
        """Waking sizes a new pool, from the memory that is free by then."""
        options = self.config.options
        self.runner.set_asleep(asleep)
        with torch.inference_mode():
            if asleep:
                self.num_pages = 0
            elif isinstance(self.runner, ModuleRunner):
                self.num_pages = self.runner.allocate_pool(options.num_pages)
            else:
                self.num_pages = allocate_pool(self.runner, self.sampler, options)
        self._totals.num_pages, self.description = self.num_pages, self._describe()
        self.scheduler = Scheduler(options, self.num_pages)

    def _describe(self) -> str:
        runner, options = self.runner, self.config.options
        if isinstance(runner, ModuleRunner):
            return f"{runner.device} in {options.dtype} {runner.describe()}"
        pool = self.num_pages * page_bytes(
            runner.model.attention_shapes, options.page_size, runner.dtype, options.kv_cache_dtype
        )
        card = f" ({torch.cuda.get_device_name(runner.device)})" if runner.device.type == "cuda" else ""
        kv = "K/V" if options.kv_cache_dtype == "auto" else f"{options.kv_cache_dtype} K/V"
        ranks = f" on each of {options.tensor_parallel_size} ranks" if options.tensor_parallel_size > 1 else ""
        return (
            f"{runner.device}{card} in {options.dtype} with the {runner.ops.name} kernels, using "
            f"{describe_weights(runner.model)} and up to {gib(pool)} for {kv}{ranks}"
        )

    def _run(self, pieces: list[Piece], is_probed: bool) -> None:
        steps = {step: piece.request for piece in pieces for step in (piece.step, *piece.guesses)}
        spans = {span: request.pages for step, request in steps.items() for span in step.spans}
        batch = flatten(spans, self.config.options.page_size, self.num_pages, self.runner)
        hidden = self._probe(batch, pieces) if is_probed else self.runner.forward(batch)
        self._totals.steps += 1
        predict(self.sampler, self.runner, hidden, list(steps))

    def _probe(self, batch: Batch, pieces: list[Piece]) -> torch.Tensor:
        asks, index, starts = [], 0, batch.starts.tolist()
        for request, step, _, _ in pieces:
            assert request.collector is not None
            asks.append(request.collector.ask(step.spans[0], index, starts[index]))
            index += len(step.spans)
        hidden, seen = self.runner.probe(batch, asks)
        for piece, own in zip(pieces, seen, strict=True):
            piece.step.seen = own
        return hidden

    def _apply(self, piece: Piece) -> None:
        request = piece.request
        if kept := request.advance(piece):
            # Later spans overwrite earlier ones.
            source = {row: slot for span in kept for row, slot in zip(span.stored, span.slots.tolist(), strict=True)}
            own = slots_of(np.array(request.pages, np.int64), self.config.options.page_size)
            self.runner.copy_slots(torch.tensor([list(source.values()), own[list(source)].tolist()], dtype=torch.int64))
        self.scheduler.conclude(request)
        if request.output.is_finished:
            self.scheduler.retire(request)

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
        return self.runner.embed(torch.tensor(ids, dtype=torch.int64))
