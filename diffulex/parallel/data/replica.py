"""A replica's life: it steps its engine for as long as it has work, and reports on the side."""

import dataclasses
import pickle
import time
from collections import Counter
from queue import SimpleQueue

import torch

from diffulex.contract.errors import UsageError
from diffulex.contract.outputs import Output
from diffulex.engine.engine import Engine
from diffulex.engine.run.keeper import Commit
from diffulex.parallel import start_engine
from diffulex.parallel.data.messages import (
    Abort,
    Add,
    Command,
    Conclude,
    Configure,
    Prepare,
    Progress,
    Report,
    dumps,
    unpack_job,
)
from diffulex.parallel.process import Failure

_REPORT_SECONDS = 0.02
"""Progress is reported at most this often. An ending is reported at once, since it makes room."""


class Replica:
    _engine: Engine

    def __init__(self, inbox: "SimpleQueue[bytes]", outbox: "SimpleQueue[bytes | Failure]") -> None:
        self._inbox, self._outbox = inbox, outbox
        self._handled = 0
        self._news: dict[int, Output] = {}
        self._refused: list[Progress] = []
        self._is_prefill = False
        self._filled: Counter[int] = Counter()
        self._traced: dict[int, int] = {}
        self._reported_at = 0.0
        self._commit: Commit | None = None
        self._refusal: str | None = None

    def run(self) -> None:
        try:
            while True:
                self._obey(pickle.loads(self._inbox.get()))
                while self._engine.requests and self._inbox.empty():
                    self._step()
        finally:
            if self._handled:
                self._engine.close()

    def _obey(self, commands: list[Command]) -> None:
        for command in commands:
            match command:
                case Configure(config, tokenizer, _) if self._handled:
                    self._engine.reconfigure(config, tokenizer)
                case Configure(config, tokenizer, threads):
                    torch.set_num_threads(threads)
                    self._engine = start_engine(config, tokenizer)
                case Add():
                    self._add(command)
                case Prepare() | Conclude():
                    self._change(command)
                case Abort(req_id):
                    self._engine.abort(req_id)
                    for record in (self._news, self._filled, self._traced):
                        record.pop(req_id, None)
            self._handled += 1
        if self._inbox.empty():
            self._report()

    def _change(self, command: Prepare | Conclude) -> None:
        commit, self._commit, self._refusal = self._commit, None, None
        try:
            if isinstance(command, Prepare):
                self._commit = self._engine.prepare(command.change)
            elif command.commits and commit is not None:
                commit()
        except UsageError as error:
            self._refusal = str(error)

    def _add(self, command: Add) -> None:
        try:
            job = unpack_job(command)
        except Exception as error:
            cause = f"A replica can't load the strategy. {Failure.of(error).cause}"
            self._refused.append(Progress(command.req_id, cause))
        else:
            self._engine.add(job)

    def _step(self) -> None:
        outputs, is_prefill = self._engine.step()
        self._is_prefill |= is_prefill
        for output in outputs:
            self._news[output.req_id] = output
            self._filled[output.req_id] += output.new_tokens
        is_due = time.monotonic() > self._reported_at + _REPORT_SECONDS and self._outbox.empty()
        if is_due or any(output.is_finished for output in outputs):
            self._report()

    def _report(self) -> None:
        updates = self._refused + [self._update(output) for output in self._news.values()]
        report = Report(
            updates, self._is_prefill, self._engine.stats(), self._handled, self._engine.description, self._refusal
        )
        self._outbox.put(pickle.dumps(report))
        self._news, self._refused = {}, []
        self._is_prefill, self._reported_at = False, time.monotonic()

    def _update(self, output: Output) -> Progress:
        copy = dataclasses.replace(output, new_tokens=self._filled.pop(output.req_id, 0))
        trace_from = self._traced.pop(output.req_id, 0)
        if output.trace is not None:
            copy.trace = output.trace[trace_from:]
            if not output.is_finished:
                self._traced[output.req_id] = len(output.trace)
        if output.result is not None:
            try:
                copy.result = dumps(output.result)
            except Exception as error:
                copy.result, copy.finish_reason = None, "error"
                copy.error = f"The strategy's result can't leave its replica. {Failure.of(error).cause}"
        return Progress(output.req_id, copy, trace_from)
