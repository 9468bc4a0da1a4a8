"""The checks. Each takes a device, raises if it fails, and may give a few words on what it found."""

import contextlib
import dataclasses
import itertools
import json
import logging
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diffulex.api import Diffulex
from diffulex.bench.speed.clock import seconds_of
from diffulex.bench.speed.shapes import SHAPES, Shape, write_checkpoint
from diffulex.bench.speed.works import Work
from diffulex.check.trials import run_trials
from diffulex.console.logs import borrowed_logger
from diffulex.console.terminal import gib
from diffulex.contract.params import SamplingParams
from diffulex.engine.engine import Engine
from diffulex.engine.run.decoder_runner import DecoderRunner
from diffulex.kernels import AttentionShape, Format, Routing, select_ops
from diffulex.kernels.selfcheck import Comparison

Check = Callable[[str], str | None]

TIMED = "the time of a step"
_SMALL: dict[str, Any] = {"num_pages": 256, "max_model_len": 256, "max_num_reqs": 32}
"""Several checks may share the card."""


class Skipped(Exception):
    """The check has no meaning on this machine."""


def checks() -> dict[str, Check]:
    kernels = {
        "norms and activations": _pointwise,
        "attention": _attention,
        "experts": _experts,
        "quantised products": _products,
        "the sampler": _sampler,
    }
    return {
        "the install": _install,
        **{f"kernels against their twins, {name}": partial(_twins, each) for name, each in kernels.items()},
        "graphs against eager forwards": _graphs,
        **{f"invariants in float32, {name}": partial(_invariants, name) for name in ("dmax", "diffusion_gemma")},
        "bfloat16 against float32": partial(_close_to_float32, 0.05, dtype="bfloat16"),
        "float16 against float32": partial(_close_to_float32, 0.01, dtype="float16"),
        "int8 against float32": partial(_close_to_float32, 0.1, quantization="int8", kv_cache_dtype="int8"),
        "the bundled model's answers": _answers,
        TIMED: _step_time,
    }


def _usual_dtype(device: str) -> str:
    if device == "cpu":
        return "float32"
    return "bfloat16" if device != "mps" and torch.cuda.get_device_capability(device) >= (8, 0) else "float16"


def _install(device: str) -> str:
    ops = select_ops(device, dtype=getattr(torch, dtype := _usual_dtype(device)))
    found = f"{device} runs the {ops.name} kernels in {dtype}"
    if device.startswith("cuda"):
        card, free = torch.cuda.get_device_properties(device), torch.cuda.mem_get_info(device)[0]
        found += f" on {card.name} (sm_{card.major}{card.minor}, {gib(free)} of {gib(card.total_memory)} free)"
    return found


@torch.inference_mode()
def _twins(run: Callable[[Comparison], None], device: str) -> None:
    dtype = getattr(torch, _usual_dtype(device))
    ops = select_ops(device, dtype=dtype)
    if (device, ops.name) == ("cpu", "torch"):
        raise Skipped("the torch kernels are the twins")
    run(Comparison(ops, torch.device(device), dtype))


def _pointwise(compare: Comparison) -> None:
    compare.norms(33, 4096)
    compare.act_mul(33, 12288)
    compare.linear(33, 4096, 256)


def _attention(compare: Comparison) -> None:
    """At the shapes of Dream and of DiffusionGemma's two kinds of layer."""
    usual = AttentionShape(heads=28, kv_heads=4, head_dim=128, scale=128**-0.5)
    crowd = [(3 * index, 3 * index + 1 + index % 7) for index in range(90)]
    for spans in ([(1000, 1032)], crowd):
        compare.attention(usual, spans, 32, normed=False)
    compare.attention(usual, [(0, 70), (200, 232)], 32, branching=True, kv_dtype="int8")
    compare.attention(AttentionShape(heads=16, kv_heads=8, head_dim=256, scale=1, window=100), [(150, 190)], 32)
    wide = AttentionShape(heads=16, kv_heads=2, head_dim=512, scale=1)
    compare.attention(wide, [(150, 190)], 32, pairs=64, keys_as_values=True)


def _experts(compare: Comparison) -> None:
    for rows in (4, 150):
        compare.experts(rows, 512, 192, 32, 8, "silu", shared=True)
    for routing in (Routing(8), Routing(8, sigmoid=True, groups=(8, 4)), Routing(8, sigmoid=True, blocks=(32, 48))):
        compare.route(37, 256, routing)


def _products(compare: Comparison) -> None:
    formats = [Format("int8"), Format("fp8", 128), Format("int4", 32, zero_points=True), Format("fp4", 16)]
    formats += [Format("int8", eight_bit_inputs=True), Format("fp8", eight_bit_inputs=True)]
    for format, rows in itertools.product(formats, (5, 70)):
        compare.linear(rows, 1024, 200, format=format)


def _sampler(compare: Comparison) -> None:
    compare.sample(151936, 151669)


def _graphs(device: str) -> str:
    """One batch of three strategies: plain and sampled, with soft inputs, and with guesses as branches."""
    kinds = [
        SamplingParams(0.7, 48, top_p=0.9, seed=0),
        SamplingParams(0, 48, decoding_strategy="dmax"),
        SamplingParams(0, 48, speculative_steps=3, decoding_options={"accept_threshold": None}),
    ]
    chats = _problems(len(kinds))[0]
    with _started("demo", device=device, dtype="float32", enforce_eager=True, **_SMALL) as llm:
        eager = llm.chat(chats, kinds, use_tqdm=False)
        llm.reconfigure(device=device, dtype="float32", **_SMALL)
        if not (is_real := device.startswith("cuda")):
            _runner(llm).capture(lambda run: run)
        for ours, theirs in zip(llm.chat(chats, kinds, use_tqdm=False), eager, strict=True):
            if ours.error or ours.token_ids != theirs.token_ids:
                raise AssertionError(ours.error or f"Graphs gave {ours.text!r}, and eager forwards {theirs.text!r}.")
    return "" if is_real else "only their padding, since there is no CUDA"


def _invariants(strategy: str, device: str) -> str:
    return f"{len(run_trials(strategy, {'device': device, 'dtype': 'float32'}, every_kind=False))} trials"


def _close_to_float32(tolerance: float, device: str, **options: str) -> str:
    options.setdefault("dtype", _usual_dtype(device))
    if options["dtype"] == "bfloat16" and _usual_dtype(device) == "float16":
        raise Skipped("this device has no bfloat16")
    got, exact = _logits(device=device, **options), _logits(device="cpu", kernels="torch")
    error = (got - exact).norm() / exact.norm()
    found = f"the logits differ by {error:.2%}, where {tolerance:.0%} is allowed"
    if not error <= tolerance:
        raise AssertionError(f"{found.capitalize()}.")
    return found


def _logits(**options: Any) -> Tensor:
    """The bundled model's, on the text of a problem."""
    with _started("demo", enforce_eager=True, **_SMALL, **options) as llm:
        ids = llm.tokenizer.encode(_problems(1)[0][0][0]["content"])
        return _runner(llm).logits_of(torch.tensor(ids)).float().cpu()


def _answers(device: str) -> str:
    chats, answers = _problems(32)
    with _started("demo", device=device, dtype=_usual_dtype(device), **_SMALL) as llm:
        outputs = llm.chat(chats, SamplingParams(0, 128), use_tqdm=False)
    right = sum(_result(output.text) == answer for output, answer in zip(outputs, answers, strict=True))
    if right < 28:
        raise AssertionError(f"Only {right} of 32 are right. The first is {outputs[0].error or outputs[0].text!r}.")
    return f"{right} of 32 right"


def _step_time(device: str) -> str:
    """On a few layers of a published shape, so that it fits any card."""
    name, work, where = "8B" if device.startswith("cuda") else "135M", Work(), torch.device(device)
    shape = Shape({**SHAPES[name].config, "num_hidden_layers": 4, "vocab_size": 16384}, None)
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoint(shape, folder := Path(scratch, "model"), device)
        with _started(folder, device=device, dtype=_usual_dtype(device), **work.options()) as llm:
            llm.add_request(work.prompts(16384, seed=0)[0], dataclasses.replace(work.params(), seed=0), stream=False)
            step = statistics.median(seconds_of(llm.step, where)[0] for _ in range(work.steps))
            size = shape.parameters() * _runner(llm).dtype.itemsize
    memory = torch.ones(2**28 if where.type == "cuda" else 2**26, device=where)
    bandwidth = memory.nbytes / min(seconds_of(lambda: memory.sum().item(), where)[0] for _ in range(5))
    return (
        f"{step * 1e3:.2f} ms for 32 rows on 4 layers of the {name} shape. Reading their {gib(size)} at the "
        f"{bandwidth / 1e9:.0f} GB/s of a plain sum takes {size / bandwidth * 1e3:.2f} ms"
    )


@contextlib.contextmanager
def _started(model: str | Path, **options: Any) -> Iterator[Diffulex]:
    with borrowed_logger() as logger:
        logger.setLevel(logging.ERROR)
        with Diffulex(model, **options) as llm:
            yield llm


def _runner(llm: Diffulex) -> DecoderRunner:
    engine = llm._backend
    assert isinstance(engine, Engine) and isinstance(engine.runner, DecoderRunner)
    return engine.runner


def _problems(count: int) -> tuple[list[list[dict[str, str]]], list[str]]:
    """As conversations, and their results."""
    lines = (resources.files("diffulex.bench.demo") / "data/test.jsonl").read_text().splitlines()[:count]
    rows = [json.loads(line) for line in lines]
    return [[{"role": "user", "content": row["question"]}] for row in rows], [_result(row["answer"]) for row in rows]


def _result(text: str) -> str:
    return text.rpartition("####")[2].strip()
