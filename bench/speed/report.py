"""The lines that `diffulex speed` prints."""

import torch
import transformers

from diffulex.devices import cpu_name
from diffulex.engine.run.runner import DTYPES
from diffulex.kernels import select_ops
from diffulex.kernels.cpu import COps

from . import caches
from .formats import Variant
from .memory import MEMORY_WORK
from .run import MemoryUse, Race
from .survey import Step
from .works import ENGINE, FLOOR, GREEDY, Work


def machine(device: str, dtype: str) -> dict[str, str | int]:
    cpu = f"{cpu_name()} ({torch.backends.cpu.get_cpu_capability()})"
    ops = select_ops(device, dtype=DTYPES[dtype])
    return {
        "device": cpu if device == "cpu" else torch.cuda.get_device_name(device),
        "kernels": ops.name,
        **({"instructions": ops.target} if isinstance(ops, COps) else {}),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
    }


def race_lines(name: str, race: Race) -> list[str]:
    ours = race.timings[ENGINE].median
    lines = [f"{name}: {race.work.describe()}"]
    for contender, timing in race.timings.items():
        engine = Variant("", timing.format).name(ENGINE)
        speed = timing.median / race.timings[engine].median
        if contender == ENGINE:
            note = (
                f"{ours / race.work.steps * 1e3:.1f} ms a step, prompts included; {race.distinct_tokens} distinct ids"
            )
        elif contender.startswith(GREEDY):
            note = f"sampling takes {1 / speed:.2f} times as long"
        elif contender == engine:
            note = f"{timing.median / ours:.2f} of the time of {ENGINE}"
        elif contender.startswith(FLOOR):
            note = f"{engine} runs at {speed:.0%} of its speed"
        else:
            note = f"{engine} runs at {speed:.2f}x its speed"
        if timing.answers:
            note += f"; {timing.agreeing} of {timing.answers} answers agree"
        spread = f"({min(timing.seconds):.2f} to {max(timing.seconds):.2f})"
        lines.append(f"  {contender:<23}{timing.median:7.3f} s  {spread:<18}{note}")
    return lines + [f"  {rival:<23}left out: {reason}" for rival, reason in race.left_out.items()]


def survey_lines(name: str, steps: list[Step]) -> list[str]:
    lines = [f"{name}: one step", "  requests   rows       step      floor   floor's speed   host's share"]
    lines += [
        f"  {step.requests:>8} {step.rows:>6} {step.seconds * 1e3:>7.2f} ms {step.floor * 1e3:>7.2f} ms "
        f"{step.floor / step.seconds:>15.0%} {step.host / step.seconds:>14.0%}"
        for step in steps
    ]
    for step in steps:
        lines.append(f"  The costliest kernels for {step.requests} at once:")
        lines += [f"    {seconds * 1e3:8.3f} ms  {kernel[:100]}" for kernel, seconds in step.kernels.items()]
    return lines


def host_lines(times: list[tuple[Work, float]]) -> list[str]:
    rows = (f"  {work.requests:>3} at once, prompt {work.prompt:<5}{seconds * 1e3:6.2f} ms" for work, seconds in times)
    return ["host: a step with the model stubbed out", *rows]


def cache_lines(costs: dict[str, caches.Cost]) -> list[str]:
    whole, work = costs[caches.BASELINE].seconds, caches.WORK
    return [f"caches: one forward, after a prompt of {work.prompt} and with {work.tokens} tokens to write"] + [
        f"  {name:<13}{seconds * 1e3:8.1f} ms {positions:7.0f} positions   {seconds / whole:.2f} of the first's time"
        for name, (seconds, positions) in costs.items()
    ]


def memory_lines(name: str, use: MemoryUse) -> list[str]:
    sizes = f"peak {use.peak / 1e6:,.0f} MB, weights {use.weights / 1e6:,.0f} MB, K/V in use {use.kv / 1e6:,.0f} MB"
    return [f"{name}: loading, then {MEMORY_WORK.describe()}", f"  {sizes}"]
