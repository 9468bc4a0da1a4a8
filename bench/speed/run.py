"""Runs the contenders in turn, round after round, so that a machine's moods fall on all alike."""

import contextlib
import dataclasses
import functools
import gc
import statistics
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch

from diffulex import Diffulex, DiffulexWarning
from diffulex.contract.errors import UsageError
from diffulex.engine.run.runner import DTYPES

from . import caches, host, llama_cpp, memory
from .clock import seconds_of
from .floor import Floor, counting_products
from .formats import GGUF_TYPES, Variant, write_int4
from .shapes import SHAPES, Shape, write_checkpoint
from .stock import StockLoop
from .survey import Step, Survey
from .works import ENGINE, FLOOR, GREEDY, LLAMA_CPP, TRANSFORMERS, TRANSFORMERS_BATCHED, Tokens, Work

Contender = Callable[[Tokens], tuple[float, Tokens | None]]
"""Gives its seconds for these prompts, and its answers if they should be the engine's."""


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)
    answers: int = 0
    agreeing: int = 0
    """Answers that equal the engine's in every token."""
    format: str | None = None
    """Of its weights, if they are not in the run's dtype."""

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
    """A folder for configs and tokenizers."""
    device: str
    dtype: str
    rounds: int

    def race(self, work: Work, against: Collection[str], formats: Sequence[str] = ()) -> Race:
        """The engine and its rivals in the run's dtype, and beside them in each of `formats`."""
        shape = self._shape_for(work)
        reasons = {rival: self._why_not(rival, shape) for rival in work.rivals if rival in against}
        rivals = [rival for rival, reason in reasons.items() if reason is None]
        variants = [Variant(self.dtype, format) for format in (None, *formats) if format != self.dtype]
        self._check_room(shape, variants, copies=2 if set(rivals) - {FLOOR, GREEDY} else 1)
        race = Race(work, {}, {rival: why for rival, why in reasons.items() if why})
        seen: set[int] = set()
        with contextlib.ExitStack() as engines:
            contenders: dict[str, Contender] = {}
            for variant in variants:
                llm = engines.enter_context(self._engine(shape, variant, work, eager=True))
                contenders |= (its := self._contenders(llm, shape, variant, work, rivals))
                race.timings |= {name: Timing(format=variant.format) for name in its}
            for number in range(self.rounds):
                # New prompts each round, or the prefix cache would know them.
                prompts = work.prompts(shape.config["vocab_size"], seed=number + 1)
                results = {name: contenders[name](prompts) for name in race.timings}
                ours = results[ENGINE][1] or []
                seen.update(token for answer in ours for token in answer)
                for name, (seconds, answers) in results.items():
                    race.timings[name].seconds.append(seconds)
                    # Each contender draws its own noise, so only greedy answers can agree.
                    if answers is not None and name not in (ENGINE, GREEDY) and not work.temperature:
                        race.timings[name].answers += len(answers)
                        race.timings[name].agreeing += sum(a == b for a, b in zip(answers, ours, strict=True))
        race.distinct_tokens = len(seen)
        return race

    def trace(self, work: Work, path: Path) -> None:
        """Write a Chrome trace of the engine on this work."""
        shape = self._shape_for(work)
        with self._engine(shape, Variant(self.dtype), work, eager=False) as llm:
            work.generate(llm, work.prompts(shape.config["vocab_size"], seed=0))
            with torch.profiler.profile(record_shapes=True) as profiler:
                work.generate(llm, work.prompts(shape.config["vocab_size"], seed=1))
        profiler.export_chrome_trace(str(path))

    def survey(self, format: str | None, requests: Sequence[int]) -> Iterator[Step]:
        variant = Variant(self.dtype, format)
        folder, options = self._checkpoint(self.shape, variant), {"device": self.device, **variant.options()}
        survey = Survey(self.shape, folder, max(requests), options)
        with contextlib.closing(survey.runner):
            yield from map(survey.step, requests)

    def host(self) -> list[tuple[Work, float]]:
        """The median seconds per step without the model."""
        folder = self._checkpoint(SHAPES["tiny"], Variant(self.dtype))
        rounds = [[host.seconds_per_step(folder, work, n) for work in host.HOST_WORKS] for n in range(self.rounds)]
        return list(zip(host.HOST_WORKS, map(statistics.median, zip(*rounds, strict=True)), strict=True))

    def cache_costs(self) -> dict[str, caches.Cost]:
        folder = self._checkpoint(self.shape, variant := Variant(self.dtype))
        options = {"decoding_strategy": caches.BASELINE, "max_model_len": caches.WORK.length, "max_num_reqs": 8}
        # The shape's family was trained for none of these, and its weights for nothing.
        with (
            warnings.catch_warnings(action="ignore", category=DiffulexWarning),
            Diffulex(folder, device=self.device, **variant.options(), **options) as llm,
        ):
            return caches.costs(llm, caches.WORK, self.rounds)

    def memory(self, format: str | None = None) -> MemoryUse:
        config, work, variant = self.shape.config, memory.MEMORY_WORK, Variant(self.dtype, format)
        per_position = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
        peak = memory.peak_bytes(self._checkpoint(self.shape, variant), self.device, variant)
        kv = per_position * work.requests * work.length * DTYPES[variant.dtype].itemsize
        return MemoryUse(peak, variant.stored_bytes(self.shape), kv)

    @property
    def _dtype(self) -> torch.dtype:
        return DTYPES[self.dtype]

    def _contenders(
        self, llm: Diffulex, shape: Shape, variant: Variant, work: Work, rivals: list[str]
    ) -> dict[str, Contender]:
        """Each is warmed up. `llm` comes in eager, so that its products can be counted, and leaves with graphs."""
        device, prompts = torch.device(self.device), work.prompts(shape.config["vocab_size"], seed=0)
        folder, dtype = self._checkpoint(shape, Variant(self.dtype)), DTYPES[variant.dtype]

        def timed(decode: Callable[[Tokens], Tokens]) -> Contender:
            def run(prompts: Tokens) -> tuple[float, Tokens | None]:
                seconds, answers = seconds_of(lambda: decode(prompts), device)
                return seconds, None if variant.format else answers

            return run

        with counting_products() as products:
            work.generate(llm, prompts)
        llm.reconfigure(device=self.device, **variant.options(), **work.options())
        contenders = {ENGINE: timed(functools.partial(work.generate, llm))}
        if GREEDY in rivals:
            greedy = dataclasses.replace(work, temperature=0)
            # Backwards, or the prefix cache would know the prompts from the engine's turn.
            contenders[GREEDY] = timed(lambda prompts: greedy.generate(llm, [prompt[::-1] for prompt in prompts]))
        if variant.is_float and {TRANSFORMERS, TRANSFORMERS_BATCHED} & set(rivals):
            stock = StockLoop(shape, folder, device, dtype)
            stock.batched(dataclasses.replace(work, answers=1, steps_per_block=1), prompts[:1])
            loops = {TRANSFORMERS: stock.one_at_a_time, TRANSFORMERS_BATCHED: stock.batched}
            contenders |= {name: timed(functools.partial(loops[name], work)) for name in rivals if name in loops}
        if FLOOR in rivals:
            floor = Floor(products, device, dtype)
            contenders[FLOOR] = lambda _: (floor.seconds(), None)
        contenders = {variant.name(name): contender for name, contender in contenders.items()}
        if LLAMA_CPP in rivals and (kind := GGUF_TYPES.get(variant.format) if variant.format else "F32"):
            program = llama_cpp.LlamaCpp(shape, folder, kind)
            contenders[f"{LLAMA_CPP}-{kind}" if variant.format else LLAMA_CPP] = lambda _: (program.seconds(work), None)
        return contenders

    def _shape_for(self, work: Work) -> Shape:
        return self.shape.as_dream() if work.full_attention else self.shape

    def _why_not(self, rival: str, shape: Shape) -> str | None:
        if rival == LLAMA_CPP:
            return llama_cpp.why_not(torch.device(self.device), self._dtype)
        return "it has no model of this family" if rival not in (FLOOR, GREEDY) and shape.twin is None else None

    def _engine(self, shape: Shape, variant: Variant, work: Work, eager: bool) -> Diffulex:
        folder = self._checkpoint(shape, variant)
        return Diffulex(folder, device=self.device, enforce_eager=eager, **variant.options(), **work.options())

    def _check_room(self, shape: Shape, variants: Sequence[Variant], copies: int = 1) -> None:
        gc.collect()
        torch.cuda.empty_cache()  # what an earlier shape held
        free = psutil.virtual_memory().available if self.device == "cpu" else torch.cuda.mem_get_info(self.device)[0]
        if (needed := copies * sum(variant.stored_bytes(shape) for variant in variants)) > free:
            advice = " --against floor needs half as much." if copies > 1 else ""
            raise UsageError(
                f"This needs {needed / 1e9:.0f} GB, and {self.device} has {free / 1e9:.0f} GB free.{advice}"
            )

    def _checkpoint(self, shape: Shape, variant: Variant) -> Path:
        """The shape's folder, written on first use if its weights fit."""
        is_int4 = variant.format == "int4"
        folder = self.scratch / f"{shape.config['architectures'][0]}-{shape.parameters()}{'-int4' * is_int4}"
        if not folder.exists():
            self._check_room(shape, [variant])
            (write_int4 if is_int4 else write_checkpoint)(shape, folder, self.device)
        return folder
