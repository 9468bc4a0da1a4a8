"""One step of each large shape, beside its floor and with where its time goes: what to know first of a new card.

A request has a prompt of 128 tokens and one block of 32 rows, or a canvas of 256. The time is the median of five steps,
and the ten costliest kernels come from a profile of the next. The host's share is the time in which the GPU runs no
kernel. On a CPU it is the time outside the model and the sampler.
"""

import itertools
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType

from diffulex import SamplingParams
from diffulex.config import resolve_config
from diffulex.contract.errors import DiffulexWarning
from diffulex.engine.engine import Engine
from diffulex.engine.run.decoder_runner import DecoderRunner
from diffulex.engine.run.ticket import Ticket
from diffulex.engine.run.weights_fit import check_weights_fit
from diffulex.engine.schedule.intake import Intake
from diffulex.engine.work import Work as LaunchedWork
from diffulex.kernels.linear import multiplied
from diffulex.loading import load_tokenizer
from diffulex.models.adapters import OWN, Factor, Size

from .clock import seconds_of
from .floor import Floor, counting_products
from .shapes import Shape
from .works import Work

SURVEYED = (
    ("8B", None),
    ("8B", "int8"),
    ("LLaDA2-mini", None),
    ("LLaDA-8B", None),
    ("LLaDA-8B-D2F", None),
    ("DiffusionGemma", None),
)
"""Each shape, and the format of its weights if that is not the run's dtype."""
REQUESTS = (1, 8, 64)
_TIMED = 5
_LAUNCH = "the C kernels, and Python between ops"
"""What a CPU's profile can't see into."""


@dataclass(frozen=True)
class Step:
    requests: int
    rows: int
    seconds: float
    floor: float
    host: float
    """The seconds in which a GPU runs nothing. On a CPU, those outside the model and the sampler."""
    kernels: dict[str, float]
    """The seconds of the ten costliest."""


class _Runner(DecoderRunner):
    """It notes its last launch."""

    rows, seconds = 0, 0.0

    def launch(self, work: LaunchedWork) -> Ticket:
        began = time.perf_counter()
        with torch.profiler.record_function(_LAUNCH):
            ticket = super().launch(work)
        self.rows, self.seconds = len(work.batch.ids), time.perf_counter() - began
        return ticket


class Survey:
    """One shape, loaded once for any number of requests."""

    def __init__(self, shape: Shape, folder: Path, most_requests: int, options: dict[str, Any]) -> None:
        self._work = Work(block=shape.block, tokens=2 * shape.block)
        # All prompts go in at once, so that the requests keep in step. A given pool needs no trial of the worst case.
        rows = most_requests * self._work.length
        room = {"max_model_len": self._work.length, "max_num_reqs": most_requests, "max_num_batched_tokens": rows}
        room |= {"page_size": 32, "num_pages": rows // 32 + 2 * most_requests}
        with warnings.catch_warnings(action="ignore", category=DiffulexWarning):  # these weights have no training
            config = resolve_config(str(folder), {**shape.strategy, **room, **options, "enforce_eager": True})
        check_weights_fit(config)
        self.runner = runner = _Runner(config)
        _adapt(runner, shape)
        tokenizer = load_tokenizer(config.model)
        self._engine = Engine(config, tokenizer, runner)
        self._intake = Intake(config, tokenizer, self._engine.num_pages, itertools.count())
        self._seeds = itertools.count()
        if runner.device.type == "cuda" and runner.ops.capturable:
            runner.capture(at_once=False)  # only the graphs that these steps need

    def step(self, requests: int) -> Step:
        """The median of a block's second to sixth step. The floor is the fourth's, and the profile the seventh's."""
        engine, runner = self._engine, self.runner
        with counting_products() as products:
            for _ in self._steps(requests, _TIMED // 2 + 1):
                products.clear()
                engine.step()
        floor = Floor(products, runner.device, runner.dtype, multiplied(runner.model))
        for _ in self._steps(requests, _TIMED + 1):  # compiles kernels, and records graphs
            engine.step()
        times, outside = list[float](), list[float]()
        for number in self._steps(requests, _TIMED + 1):
            if number < _TIMED:
                times.append(seconds_of(engine.step, runner.device)[0])
                outside.append(times[-1] - runner.seconds)
            else:
                kernels = self._profile()
        seconds = statistics.median(times)
        host = max(0.0, seconds - sum(kernels.values())) if runner.device.type == "cuda" else statistics.median(outside)
        return Step(requests, runner.rows, seconds, floor.seconds(), host, dict(Counter(kernels).most_common(10)))

    def _steps(self, requests: int, count: int) -> Iterator[int]:
        """Take in new prompts, let the caller take so many steps, and end the requests."""
        work, engine = Work(requests=requests), self._engine
        params = SamplingParams(0, self._work.tokens, ignore_eos=True)
        prompts = work.prompts(engine.config.model.vocab_size, next(self._seeds))
        outputs = [engine.add(self._intake(prompt, params, watched=False)) for prompt in prompts]
        engine.step()
        yield from range(count)
        for output in outputs:
            if output.error or output.nfe != count + 1:
                raise RuntimeError(f"A request of the benchmark failed: {output.error or 'it missed a step'}")
            engine.abort(output.req_id)

    def _profile(self) -> dict[str, float]:
        """The seconds of each kernel in one step. On a CPU an op stands for one."""
        with torch.profiler.profile(acc_events=True) as profiler:
            self._engine.step()
        events = profiler.key_averages()
        if self.runner.device.type != "cuda":
            return {event.key: event.self_cpu_time_total / 1e6 for event in events}
        ran = [event for event in events if event.device_type == DeviceType.CUDA and event.key != _LAUNCH]
        if not ran:
            warnings.warn("The profiler saw no kernel, so the host's share is wrong. Is CUPTI at hand?", stacklevel=1)
        return {event.key: event.self_device_time_total / 1e6 for event in ran}


def _adapt(runner: DecoderRunner, shape: Shape) -> None:
    """Give it the shape's LoRA, if any, as its own and unmerged."""
    parts = [part for layer in runner.model.linears for part in layer.parts if part.path.endswith(shape.adapted)]
    size, generator = Size(rank=32, scale=1.0, has_bias=False), torch.Generator(runner.device).manual_seed(0)
    factors: dict[tuple[str, Factor], torch.Tensor] = {
        (part.path, factor): torch.randn(sizes, generator=generator, device=runner.device) * 0.01
        for part in parts
        for factor, sizes in size.shapes(*part.shape).items()
    }
    runner.write_adapter(OWN, {part.path: size for part in parts}, factors)
