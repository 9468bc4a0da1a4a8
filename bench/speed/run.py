"""Runs the contenders in turn, round after round, so that a machine's moods fall on all alike."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch

from diffulex import Diffulex
from diffulex.engine.runner import DTYPES
from diffulex.errors import UsageError

from . import host, llama_cpp, memory
from .clock import seconds_of
from .floor import Floor, counting_products
from .shapes import SHAPES, Shape, write_checkpoint
from .stock import StockLoop
from .works import ENGINE, FLOOR, GREEDY, LLAMA_CPP, TRANSFORMERS, TRANSFORMERS_BATCHED, Tokens, Work

Contender = Callable[[Tokens], tuple[float, Tokens | None]]
"""Gives its seconds for these prompts, and its answers if they should be the engine's."""


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)
    answers: int = 0
    agreeing: int = 0
    """Answers that equal the engine's in every token."""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


@dataclass
class Race:
    work: Work
    timings: dict[str, Timing]
    left_out: dict[str, str]
    """The rivals that couldn't run, and why."""
    distinct_tokens: int = 0
    """In the engine's answers. Agreement would mean little if the model said one word throughout."""


@dataclass(frozen=True)
class MemoryUse:
    peak: int
    weights: int
    kv: int


@dataclass(frozen=True)
class Bench:
    shape: Shape
    scratch: Path
    """An empty folder for checkpoints."""
    device: str
    dtype: str
    rounds: int

    def race(self, work: Work, against: Collection[str]) -> Race:
        shape = self._shape_for(work)
        reasons = {rival: self._why_not(rival, shape) for rival in work.rivals if rival in against}
        rivals = [rival for rival, reason in reasons.items() if reason is None]
        folder = self._checkpoint(shape, copies=2 if set(rivals) - {FLOOR, GREEDY} else 1)
        race = Race(work, {name: Timing() for name in (ENGINE, *rivals)}, {r: why for r, why in reasons.items() if why})
        seen: set[int] = set()
        with self._engine(folder, work, eager=True) as llm:
            contenders = self._contenders(llm, shape, folder, work, rivals)
            for number in range(self.rounds):
                # New prompts each round, or the prefix cache would know them.
                prompts = work.prompts(shape.config["vocab_size"], seed=number + 1)
                results = {name: contenders[name](prompts) for name in race.timings}
                ours = results[ENGINE][1] or []
                seen.update(token for answer in ours for token in answer)
                for name, (seconds, answers) in results.items():
                    race.timings[name].seconds.append(seconds)
                    # Each contender draws its own noise, so only greedy answers can agree.
                    if answers is not None and name != ENGINE and not work.temperature:
                        race.timings[name].answers += len(answers)
                        race.timings[name].agreeing += sum(a == b for a, b in zip(answers, ours, strict=True))
        race.distinct_tokens = len(seen)
        return race

    def trace(self, work: Work, path: Path) -> None:
        """Write a Chrome trace of the engine on this work."""
        shape = self._shape_for(work)
        with self._engine(self._checkpoint(shape), work, eager=False) as llm:
            work.generate(llm, work.prompts(shape.config["vocab_size"], seed=0))
            with torch.profiler.profile(record_shapes=True) as profiler:
                work.generate(llm, work.prompts(shape.config["vocab_size"], seed=1))
        profiler.export_chrome_trace(str(path))

    def host(self) -> list[tuple[Work, float]]:
        """The median seconds per step without the model."""
        folder = self._checkpoint(SHAPES["tiny"])
        rounds = [[host.seconds_per_step(folder, work, n) for work in host.HOST_WORKS] for n in range(self.rounds)]
        return list(zip(host.HOST_WORKS, map(statistics.median, zip(*rounds, strict=True)), strict=True))

    def memory(self) -> MemoryUse:
        config, work, size = self.shape.config, memory.MEMORY_WORK, self._dtype.itemsize
        per_position = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"] * size
        peak = memory.peak_bytes(self._checkpoint(self.shape), self.device, self.dtype)
        return MemoryUse(peak, self.shape.parameters() * size, per_position * work.requests * work.length)

    @property
    def _dtype(self) -> torch.dtype:
        return DTYPES[self.dtype]

    def _contenders(
        self, llm: Diffulex, shape: Shape, folder: Path, work: Work, rivals: list[str]
    ) -> dict[str, Contender]:
        """Each is warmed up. `llm` comes in eager, so that its products can be counted, and leaves with graphs."""
        device, prompts = torch.device(self.device), work.prompts(shape.config["vocab_size"], seed=0)

        def timed(decode: Callable[[Tokens], Tokens]) -> Contender:
            return lambda prompts: seconds_of(lambda: decode(prompts), device)

        with counting_products() as products:
            work.generate(llm, prompts)
        llm.reconfigure(device=self.device, dtype=self.dtype, **work.options())
        contenders = {ENGINE: timed(functools.partial(work.generate, llm))}
        if GREEDY in rivals:
            greedy = dataclasses.replace(work, temperature=0)
            # Backwards, or the prefix cache would know the prompts from the engine's turn.
            contenders[GREEDY] = timed(lambda prompts: greedy.generate(llm, [prompt[::-1] for prompt in prompts]))
        if FLOOR in rivals:
            floor = Floor(products, device, self._dtype)
            contenders[FLOOR] = lambda _: (floor.seconds(), None)
        if TRANSFORMERS in rivals or TRANSFORMERS_BATCHED in rivals:
            stock = StockLoop(shape, folder, device, self._dtype)
            stock.batched(dataclasses.replace(work, steps_per_block=1), prompts[:1])
            contenders[TRANSFORMERS] = timed(functools.partial(stock.one_at_a_time, work))
            contenders[TRANSFORMERS_BATCHED] = timed(functools.partial(stock.batched, work))
        if LLAMA_CPP in rivals:
            program = llama_cpp.LlamaCpp(shape, folder)
            contenders[LLAMA_CPP] = lambda _: (program.seconds(work), None)
        return contenders

    def _shape_for(self, work: Work) -> Shape:
        return self.shape.as_dream() if work.full_attention else self.shape

    def _why_not(self, rival: str, shape: Shape) -> str | None:
        if rival == LLAMA_CPP:
            return llama_cpp.why_not(torch.device(self.device), self._dtype)
        return "it has no model of this family" if rival not in (FLOOR, GREEDY) and shape.twin is None else None

    def _engine(self, folder: Path, work: Work, eager: bool) -> Diffulex:
        return Diffulex(folder, device=self.device, dtype=self.dtype, enforce_eager=eager, **work.options())

    def _checkpoint(self, shape: Shape, copies: int = 1) -> Path:
        """The shape's folder, written on first use, if there is room for it and for `copies` of it in memory."""
        count = shape.parameters()
        folder = self.scratch / f"{shape.config['architectures'][0]}-{count}"
        free = psutil.virtual_memory().available if self.device == "cpu" else torch.cuda.mem_get_info(self.device)[0]
        if (needed := count * self._dtype.itemsize * copies) > free:
            advice = " --against floor needs half as much." if copies > 1 else ""
            raise UsageError(
                f"This needs {needed / 1e9:.0f} GB, and {self.device} has {free / 1e9:.0f} GB free.{advice}"
            )
        if not folder.exists():
            if 2 * count > psutil.disk_usage(str(self.scratch)).free:
                raise UsageError(f"The weights need {2 * count / 1e9:.0f} GB in {self.scratch.parent}. Set TMPDIR.")
            write_checkpoint(shape, folder)
        return folder
