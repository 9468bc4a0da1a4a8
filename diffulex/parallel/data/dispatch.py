"""Data parallelism: one queue of requests, handed out to whichever replica has room."""

import contextlib
import dataclasses
import pickle
import queue
import time
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch

from diffulex.config import Config
from diffulex.contract.errors import UsageError, warn
from diffulex.contract.outputs import Output, Stats
from diffulex.engine.run.keeper import Change, Update
from diffulex.engine.schedule.job import Job
from diffulex.engine.schedule.waiting import Waiting
from diffulex.parallel.data.link import RayLink
from diffulex.parallel.data.messages import Abort, Command, Conclude, Configure, Prepare, Progress, Report
from diffulex.parallel.data.tracked import Tracked
from diffulex.parallel.devices import for_process
from diffulex.parallel.process import Failure

_STEP_SECONDS = 0.01
"""The longest that `step` waits for news. Its caller holds the lock that an abort needs."""
_STATS_SECONDS = 1.0
"""How long `stats` waits for a replica to confirm an abort. One that is stuck must not hold up the others' requests."""
_SUSPECT = 2
"""A request that was on this many replicas when they died runs alone next. If that one dies too, the request fails."""


@dataclass(eq=False)
class _Replica:
    """A replica as of its latest report."""

    index: int
    held: dict[int, Tracked] = field(default_factory=dict)
    stats: Stats = field(default_factory=Stats)
    sent: int = 0
    handled: int = 0
    awaited: int = 0
    """Its `stats` are out of date until it has handled this many commands."""
    behind_since: float = 0.0
    failure: Failure | None = None
    refusal: str | None = None

    @property
    def is_behind(self) -> bool:
        return self.handled < self.awaited

    def spare_pages(self) -> int:
        promised = sum(request.prompt_pages for request in self.held.values() if not request.has_started)
        return self.stats.num_pages - self.stats.pages_in_use - promised

    def would_make_room(self, request: Tracked) -> bool:
        """Its scheduler takes a seat and pages from a group that has more than its share."""
        seats = Counter(each.group for each in self.held.values())
        return request.deaths < _SUSPECT and max(seats.values()) > seats[request.group] + 1


class Replicas:
    """The replicas run on by themselves. Outputs change only in `step` and `abort`, as with a single engine."""

    def __init__(self, config: Config, tokenizer: Any, link: RayLink) -> None:
        self._link = link
        self._replicas = [_Replica(index) for index in range(config.options.data_parallel_size)]
        self._requests: dict[int, Tracked] = {}
        self._queue = Waiting[Tracked]()
        self._updates: list[Progress] = []
        self._is_prefill = False
        try:
            self.reconfigure(config, tokenizer)
        except BaseException:
            self.close()
            raise

    def reconfigure(self, config: Config, tokenizer: Any) -> None:
        self._options = options = config.options
        # A cluster grants a core to each rank. This machine's cores are all ours to share out.
        threads = torch.get_num_threads() // len(self._replicas) if options.ray_address is None else 0
        command = Configure(
            # Ray shows each replica its own GPUs only.
            for_process(config, data_parallel_size=1, device=str(options.device).partition(":")[0]),
            SimpleNamespace(backend_tokenizer=tokenizer.backend_tokenizer),  # spares them importing transformers
            max(threads, options.tensor_parallel_size),
        )
        self._check()
        starting = self._living()
        for replica in starting:
            self._send(replica, [command], awaited=True)
        while any(replica.is_behind for replica in starting):
            replica = self._receive(None)
            if replica in starting and replica.failure is not None:
                raise replica.failure.error("" if replica.failure.is_usage else "A replica failed to start.")
        self.num_pages = min(replica.stats.num_pages for replica in starting)
        self._totals = Stats()
        for replica in self._replicas:
            replica.stats.steps = 0  # a dead one's would linger

    def add(self, job: Job) -> Output:
        self._check()
        self._requests[job.id] = request = Tracked(job, self._options.page_size)
        self._queue.add(request)
        return request.output

    def step(self) -> tuple[list[Output], bool]:
        self._dispatch()
        self._receive_all(_STEP_SECONDS if self._requests and not self._updates else 0)
        self._dispatch()
        advanced = self._publish()
        if not advanced:  # answers that arrived before the end are still given
            self._check()
        is_prefill, self._is_prefill = self._is_prefill, False
        return advanced, is_prefill

    def abort(self, req_id: int) -> bool:
        """It needn't wait: the replica frees the pages before it takes any later command, and `stats` does wait."""
        request = self._requests.get(req_id)
        if request is None:
            return False
        request.output.finish_reason = "aborted"
        self._retire(request)
        return True

    def stats(self) -> Stats:
        self._receive_all(0)
        with contextlib.suppress(queue.Empty):
            while behind := [replica.behind_since for replica in self._living() if replica.is_behind]:
                if (seconds := max(behind) + _STATS_SECONDS - time.monotonic()) <= 0:
                    break
                self._receive(seconds)
        stats = dataclasses.replace(self._totals, waiting=len(self._queue))
        stats.steps = sum(replica.stats.steps for replica in self._replicas)
        stats.kernels = self._replicas[0].stats.kernels
        for replica in self._living():
            stats.running += replica.stats.running
            stats.waiting += len(replica.held) - replica.stats.running
            stats.num_pages += replica.stats.num_pages
            stats.pages_in_use += replica.stats.pages_in_use
            stats.pages_idle += replica.stats.pages_idle
        # From the outputs, so that work which a dead replica did and another repeats counts once.
        for request in self._requests.values():
            stats.count(request.output)
        return stats

    def change(self, change: Change) -> None:
        if isinstance(change, Update):
            change = change._replace(weights=change.weights.on_cpu())
        refusal = self._tell_all(Prepare(change))
        if refusal := self._tell_all(Conclude(refusal is None)) or refusal:
            raise UsageError(refusal)
        self.num_pages = min(replica.stats.num_pages for replica in self._living())

    def close(self) -> None:
        self._link.close()

    def _living(self) -> list[_Replica]:
        return [replica for replica in self._replicas if replica.failure is None]

    def _check(self) -> None:
        if not self._living():
            raise self._last_failure._replace(is_usage=False).error("Every replica has died. The last one:")

    def _tell_all(self, command: Command) -> str | None:
        """Wait until each replica has carried it out or has died. Gives the first refusal."""
        for replica in self._living():
            self._send(replica, [command], awaited=True)
        while any(replica.is_behind for replica in self._living()):
            self._receive(None)
        self._check()
        return next((replica.refusal for replica in self._living() if replica.refusal), None)

    def _send(self, replica: _Replica, commands: list[Command], awaited: bool = False) -> None:
        self._link.send(replica.index, pickle.dumps(commands))
        replica.sent += len(commands)
        if awaited:
            if not replica.is_behind:
                replica.behind_since = time.monotonic()
            replica.awaited = replica.sent

    def _dispatch(self) -> None:
        """In turn, each request to the replica with room that holds the fewest."""
        if not self._queue:
            return
        replicas = [each for each in self._living() if all(r.deaths < _SUSPECT for r in each.held.values())]
        spare = {replica.index: replica.spare_pages() for replica in replicas}
        commands: dict[int, list[Command]] = {}
        seats = Counter(request.group for replica in replicas for request in replica.held.values())
        while request := self._queue.first(seats):
            most = 1 if request.deaths >= _SUSPECT else self._options.max_num_reqs
            roomy = [
                r for r in replicas if not r.held or (len(r.held) < most and spare[r.index] >= request.prompt_pages)
            ] or [replica for replica in replicas if replica.would_make_room(request)]
            if not roomy:
                break
            replica = min(roomy, key=lambda each: len(each.held))
            replica.held[request.output.req_id] = request
            self._queue.discard(request)
            seats[request.group] += 1
            spare[replica.index] -= request.prompt_pages
            commands.setdefault(replica.index, []).append(request.command)
            if request.deaths >= _SUSPECT:
                replicas.remove(replica)
        for index, batch in commands.items():
            self._send(self._replicas[index], batch)

    def _receive_all(self, seconds: float) -> None:
        try:
            self._receive(seconds)
            for _ in range(self._link.mail.qsize()):
                self._receive(0)
        except queue.Empty:
            return

    def _receive(self, seconds: float | None) -> _Replica:
        index, message = self._link.mail.get(timeout=seconds)
        replica = self._replicas[index]
        if isinstance(message, Failure):
            self._bury(replica, message)
            return replica
        report: Report = pickle.loads(message)
        replica.stats, replica.handled, replica.refusal = report.stats, report.handled, report.refusal
        self.description = f"{report.description}, in each of {len(self._replicas)} replicas"
        self._is_prefill |= report.is_prefill
        for update in report.updates:
            if (request := replica.held.get(update.req_id)) is not None:
                request.has_started = True
                self._updates.append(update)
                if update.is_last:
                    del replica.held[update.req_id]
        return replica

    def _bury(self, replica: _Replica, failure: Failure) -> None:
        if replica.failure is not None:
            return
        replica.failure = self._last_failure = failure
        held, replica.held = replica.held, {}
        for req_id, request in reversed(held.items()):
            request.deaths, request.has_started = request.deaths + 1, False
            if request.deaths > _SUSPECT:
                cause = f"{request.deaths} replicas died under it, the last with no other request. {failure.cause}"
                self._updates.append(Progress(req_id, cause))
            else:
                self._queue.add(request, in_front=True)
        if replica.handled and (left := len(self._living())):
            warn(f"Replica {replica.index} has died with {len(held)} requests, leaving {left}. {failure.cause}")

    def _publish(self) -> list[Output]:
        updates, self._updates = self._updates, []
        advanced: dict[int, Output] = {}
        for update in updates:
            if (request := self._requests.get(req_id := update.req_id)) is None:
                continue
            if req_id not in advanced:
                request.output.new_tokens = 0
            if request.update(update):
                advanced[req_id] = request.output
            if request.output.is_finished:
                self._retire(request)
        return list(advanced.values())

    def _retire(self, request: Tracked) -> None:
        req_id = request.output.req_id
        del self._requests[req_id]
        self._queue.discard(request)
        for replica in self._replicas:
            if replica.held.pop(req_id, None) is not None:
                self._send(replica, [Abort(req_id)], awaited=True)
        self._totals.count(request.output)
        self._totals.finished += 1
