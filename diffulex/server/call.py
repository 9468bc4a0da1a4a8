"""One HTTP request's stake in the engine."""

import asyncio
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

from diffulex.contract.outputs import FinishReason, Output
from diffulex.contract.params import SamplingParams
from diffulex.contract.sequence import Sample
from diffulex.server.errors import HttpError

Watch = Literal["ending", "text", "steps"]
"""What a caller wants to hear of: the end alone, settled text as it grows, or every denoising step."""

BACKLOG = 64
"""Snapshots kept for a call whose reader lags. Each holds its whole answer so far, so dropping one loses no text."""


@dataclass(frozen=True)
class Snapshot:
    """A copy of an `Output`, which is live and belongs to the engine's thread."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    text: str = ""
    token_ids: tuple[int, ...] = ()
    draft_ids: tuple[int | None, ...] = ()
    nfe: int = 0
    seconds: float = 0.0
    finish_reason: FinishReason | None = None
    error: str | None = None
    steps: int = 0
    max_tokens: int = 0
    completion_ids: tuple[int, ...] = ()
    samples: tuple[Sample, ...] | None = None
    result: Any = None

    @property
    def filled_ids(self) -> list[int]:
        return [*self.token_ids, *(token for token in self.draft_ids if token is not None)]

    def erased_since(self, before: "Snapshot") -> list[int]:
        """The offsets that held a token then, and are masks now."""
        then, now = (each.token_ids + each.draft_ids for each in (before, self))
        return [at for at, (old, new) in enumerate(zip(then, now, strict=False)) if old is not None and new is None]

    @classmethod
    def of(cls, output: Output) -> Self:
        values: dict[str, Any] = {each.name: getattr(output, each.name) for each in fields(cls)}
        values["cached_tokens"] = min(output.cached_tokens, output.prompt_tokens)
        values.update({name: tuple(value) for name, value in values.items() if isinstance(value, list)})
        return cls(**values)


class Call:
    """The answers that one request waits for. It lives on the event loop; the engine's thread only reads `watch`."""

    def __init__(self, params: list[SamplingParams], copies: int, watch: Watch, hides_answers: bool) -> None:
        self.id = uuid.uuid4().hex
        self.params, self.copies, self._hides_answers = params, copies, hides_answers
        self.watch = watch
        self.prompts: Sequence[Sequence[int | None]] = []
        """One for each answer, once they are encoded."""
        self.began = time.perf_counter()
        self.latest = [Snapshot()] * len(params)
        self.unfinished = len(params)
        self.failure: asyncio.Future[HttpError] = asyncio.get_running_loop().create_future()
        self._backlogs: dict[int, deque[Snapshot]] = {}
        self._changed = asyncio.Event()

    def push(self, index: int, snapshot: Snapshot) -> None:
        if self._hides_answers:
            ending: FinishReason | None = snapshot.finish_reason and "length"
            snapshot = replace(snapshot, text="", token_ids=(), completion_ids=(), samples=(), finish_reason=ending)
        self.latest[index] = snapshot
        self.unfinished -= snapshot.finish_reason is not None
        self._backlogs.setdefault(index, deque(maxlen=max(1, BACKLOG // len(self.params)))).append(snapshot)
        self._changed.set()

    def fail(self, error: HttpError) -> None:
        self.failure.set_result(error)
        self._changed.set()

    async def updates(self) -> AsyncIterator[tuple[int, Snapshot]]:
        """Each answer's snapshots in order, by its index, until all have ended. Raises the call's failure."""
        while True:
            if self._backlogs:
                index = next(iter(self._backlogs))
                backlog = self._backlogs.pop(index)
                snapshot = backlog.popleft()
                if backlog:
                    self._backlogs[index] = backlog  # at the back, so that the answers take turns
                yield index, snapshot
            elif self.failure.done():
                raise HttpError(self.failure.result().code, self.failure.result().message)
            elif not self.unfinished:
                return
            else:
                self._changed.clear()
                await self._changed.wait()

    async def endings(self) -> list[Snapshot]:
        async for _ in self.updates():
            pass
        return self.latest
