"""What passes between the driver and a replica. A replica handles commands in the order sent."""

import dataclasses
import io
import pickle
import sys
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle

from diffulex.config import Config
from diffulex.contract.outputs import Output, Stats
from diffulex.contract.strategy import Strategy
from diffulex.engine.run.keeper import Change
from diffulex.engine.schedule.job import Job
from diffulex.plugins.files import Sources, import_sources, sources_of


class Configure(NamedTuple):
    """Load the model or, the next time, start afresh on it."""

    config: Config
    tokenizer: Any
    threads: int


class Add(NamedTuple):
    req_id: int
    files: list[Sources]
    job: bytes
    """Pickled apart, so that a strategy that can't be loaded fails its own request only."""


class Abort(NamedTuple):
    req_id: int


class Prepare(NamedTuple):
    """Check a change. It is made only once every replica has accepted it."""

    change: Change


class Conclude(NamedTuple):
    """Make the change that was prepared, or drop it."""

    commits: bool


Command = Configure | Add | Abort | Prepare | Conclude


class Progress(NamedTuple):
    req_id: int
    output: Output | str
    """The cause, if the request failed outside an engine.

    Or else a copy, in which `result` is pickled, and `new_tokens` and `trace` cover the steps since the last update.
    """
    trace_from: int = 0

    @property
    def is_last(self) -> bool:
        return isinstance(self.output, str) or self.output.is_finished


class Report(NamedTuple):
    updates: list[Progress]
    is_prefill: bool
    stats: Stats
    handled: int
    """How many commands the replica has carried out so far."""
    description: str = ""
    refusal: str | None = None
    """Of the latest `Prepare` or `Conclude`."""


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        # In a dataclass that travels by value, a copy of this sentinel would read as every field's default.
        if value is dataclasses.MISSING:
            return getattr, (dataclasses, "MISSING")
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def pack_job(job: Job) -> Add:
    """The job with its strategy's code: a strategy file as its sources, a script's or a notebook's class by value."""
    modules = [sys.modules[cls.__module__] for cls in _classes(job.strategy) if cls.__module__ in sys.modules]
    files = {id(sources): sources for module in reversed(modules) if (sources := sources_of(module.__name__))}
    by_value = {module for module in modules if not sources_of(module.__name__) and not _is_installed(module)}
    added = [module for module in by_value if module.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        return Add(job.id, list(files.values()), dumps(job))
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)


def unpack_job(command: Add) -> Job:
    for sources in command.files:
        import_sources(sources)
    job: Job = pickle.loads(command.job)
    return job


def _classes(strategy: Strategy[Any]) -> list[type]:
    """Its own, and those of the strategies among its options."""
    inner = [value for value in vars(strategy).values() if isinstance(value, Strategy)]
    return [*type(strategy).__mro__, *(cls for each in inner for cls in _classes(each))]


def _is_installed(module: ModuleType) -> bool:
    package = module.__name__.partition(".")[0]
    return package == "diffulex" or package in sys.stdlib_module_names or "-packages/" in str(module.__spec__)
