"""`diffulex speed`"""

import argparse
import dataclasses
import json
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

import torch

from diffulex.bench.speed import report
from diffulex.bench.speed.formats import FORMATS, Variant
from diffulex.bench.speed.run import Bench, Race
from diffulex.bench.speed.shapes import SHAPES
from diffulex.bench.speed.survey import REQUESTS, SURVEYED, Step
from diffulex.bench.speed.works import RIVALS, WORKS
from diffulex.cli import flags
from diffulex.config import resolve_config
from diffulex.contract.errors import UsageError
from diffulex.engine.run.runner import DTYPES

FORMAT = 1


def main(argv: list[str]) -> int:
    args = _parse(argv)
    # The engine chooses and checks the device, and any model will do for that.
    device = str(resolve_config("demo", {"device": args.device}).options.device)
    dtype = args.dtype or ("float32" if device == "cpu" else "bfloat16")
    if args.threads:
        torch.set_num_threads(args.threads)
    if args.survey or (args.shape and not SHAPES[args.shape].works):
        return _survey(args, device, dtype)
    args.shape = args.shape or "135M"
    shape = SHAPES[args.shape]
    names = list(dict.fromkeys(args.work or shape.works))
    formats = [format for format in FORMATS if shape.in_all_formats and format != dtype]
    requests = {} if args.requests is None else {"requests": args.requests}
    works = {name: dataclasses.replace(WORKS[name], **requests) for name in names if name in WORKS}
    if "num_experts" in shape.config and "full-attention" in works:
        raise UsageError(f"full-attention uses Dream's layout, which has no experts as {args.shape} does.")
    if args.trace and not works:
        raise UsageError(f"--trace needs a timed work: one of {', '.join(WORKS)}.")

    setting = _announce(args, device, dtype)
    results: dict[str, Any] = {}
    races: list[Race] = []
    with tempfile.TemporaryDirectory(prefix="diffulex-speed-") as scratch:
        bench = Bench(shape, Path(scratch), device, dtype, args.rounds)
        for name in names:
            if name == "host":
                times = bench.host()
                lines = report.host_lines(times)
                results[name] = [{"work": dataclasses.asdict(work), "seconds": seconds} for work, seconds in times]
            elif name == "caches":
                costs = bench.cache_costs()
                lines, results[name] = report.cache_lines(costs), {key: cost._asdict() for key, cost in costs.items()}
            elif name == "memory":
                lines = []
                for format in args.formats or [None, *(formats if args.formats is None else ())]:
                    use, key = bench.memory(format), Variant(dtype, format).name(name)
                    lines, results[key] = lines + report.memory_lines(key, use), dataclasses.asdict(use)
            else:
                usual = formats if works[name].requests == 1 and not works[name].temperature else ()
                races.append(bench.race(works[name], args.against, usual if args.formats is None else args.formats))
                lines, results[name] = report.race_lines(name, races[-1]), dataclasses.asdict(races[-1])
            print("", *lines, sep="\n", flush=True)
            _save(args.json, setting, results)
        if args.trace:
            bench.trace(next(iter(works.values())), args.trace)

    # Rounding can flip a near-tie now and then, and in half precision often. A fault changes nearly every answer.
    if dtype == "float32" and any(2 * t.agreeing < t.answers for race in races for t in race.timings.values()):
        print("The engine's tokens differ from transformers', so these times don't compare.", file=sys.stderr)
        return 1
    return 0


def _survey(args: argparse.Namespace, device: str, dtype: str) -> int:
    """A shape that doesn't fit or fails is named, and the others still run."""
    if args.work or args.trace:
        raise UsageError("--work and --trace don't apply to a survey, which is all that some shapes have.")
    cases = [(args.shape, None)] if args.shape else list(SURVEYED)
    if args.formats is not None:
        shapes = dict.fromkeys(name for name, _ in cases)
        cases = [(name, format) for name in shapes for format in (None, *args.formats) if format != dtype]
    setting, status, began = _announce(args, device, dtype), 0, time.perf_counter()
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(prefix="diffulex-speed-") as scratch:
        for shape, format in cases:
            name, steps, problem = Variant(dtype, format).name(shape), list[Step](), None
            bench = Bench(SHAPES[shape], Path(scratch), device, dtype, args.rounds)
            try:
                steps.extend(bench.survey(format, [args.requests] if args.requests else REQUESTS))
            except (UsageError, torch.OutOfMemoryError) as error:
                problem = str(error)
            except Exception as error:
                traceback.print_exc()
                problem, status = repr(error), 1
            lines = report.survey_lines(name, steps) if steps else []
            print("", *lines, *[f"{name}: left out: {problem}"] * bool(problem), sep="\n", flush=True)
            results[name] = {"steps": list(map(dataclasses.asdict, steps)), "left_out": problem}
            _save(args.json, setting, {"survey": results})
    print(f"\nThis took {time.perf_counter() - began:.0f} s.")
    return status if any(result["steps"] for result in results.values()) else 1


def _announce(args: argparse.Namespace, device: str, dtype: str) -> dict[str, Any]:
    setting = {"shape": args.shape or "all", "dtype": dtype, "rounds": args.rounds, **report.machine(device, dtype)}
    print(", ".join(f"{key} {value}" for key, value in setting.items()), flush=True)
    return setting


def _save(path: Path | None, setting: dict[str, Any], results: dict[str, Any]) -> None:
    if path:
        path.write_text(json.dumps({"format": FORMAT, **setting, "results": results}, indent=2) + "\n")


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="diffulex speed",
        description="Time the engine on random weights, beside transformers, llama.cpp and the matrix products alone.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--shape", choices=SHAPES, help="The model's sizes. Default: 135M, or for a survey the large ones.")
    add(
        "--survey",
        action="store_true",
        help="Time a step for 1, 8 and 64 requests beside its floor, with the host's share and the costliest kernels.",
    )
    add(
        "--work",
        choices=[*WORKS, "host", "memory", "caches"],
        nargs="+",
        help="What to measure. The default suits the shape.",
    )
    add("--against", choices=RIVALS, nargs="*", default=RIVALS, help="Whom to compare with. Default: all that apply.")
    add(
        "--formats",
        choices=FORMATS,
        nargs="*",
        help="Formats of weights to time beside --dtype, and for memory to measure in its place. "
        "Default: all for the 135M shape's memory and greedy works of one request, and otherwise none.",
    )
    add("--rounds", type=int, default=3, help="Runs of each contender, of which the median counts. Default: 3.")
    add("--requests", type=int, help="Requests at once, in place of each work's own number.")
    add("--threads", type=int, help="CPU threads. By default PyTorch's choice.")
    add("--device", help="cpu, cuda or cuda:N. By default cuda if there is one.")
    add("--dtype", choices=DTYPES, help="By default float32 on a CPU and bfloat16 on a GPU.")
    add("--json", type=Path, metavar="FILE", help="Also write every measurement here.")
    add("--trace", type=Path, metavar="FILE", help="Write a torch profiler trace of the first timed work here.")
    args = flags.parse(parser, argv)
    for name in ("rounds", "requests", "threads"):
        if vars(args)[name] is not None and vars(args)[name] < 1:
            raise UsageError(f"--{name} must be at least 1.")
    for path in filter(None, (args.json, args.trace)):
        if path.is_dir() or not path.parent.is_dir():
            raise UsageError(f"Cannot write {path}: name a file in a folder that exists.")
    return args
