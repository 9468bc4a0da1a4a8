"""What each format costs a causal model: how far its predictions on GSM8K's text lie from those in float32.

python -m diffulex.bench.quality HuggingFaceTB/SmolLM2-135M-Instruct gsm8k/test.jsonl
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diffulex.config import resolve_config
from diffulex.console.mishaps import run_command
from diffulex.contract.engine_options import EngineOptions
from diffulex.engine.run.decoder_runner import DecoderRunner
from diffulex.kernels import Format
from diffulex.kernels.linear import multiplied
from diffulex.loading import inspect_model, load_tokenizer
from diffulex.loading.files import read_text

OPTIONS: list[dict[str, Any]] = [
    {"dtype": "bfloat16"},
    {"quantization": "int8"},
    {"quantization": "fp8"},
    {"kv_cache_dtype": "int8"},
    {"quantization": "int8", "kv_cache_dtype": "int8"},
]
CHECKPOINTS = [Format("int8"), Format("int4", 32), Format("fp4", 16)]
"""These stand in for quantised checkpoints: the layers are rounded to the nearest value, with no calibration."""


def predictions(runner: DecoderRunner, texts: list[Tensor]) -> Iterator[Tensor]:
    return (runner.logits_of(ids).float().log_softmax(1) for ids in texts)


def distance(runner: DecoderRunner, texts: list[Tensor], exact: list[Tensor]) -> tuple[float, float]:
    """The mean KL divergence from the exact predictions, in nats, and the share of equal top tokens."""
    divergence = equal = 0.0
    for theirs, ours in zip(exact, predictions(runner, texts), strict=True):
        divergence += float((theirs.exp() * (theirs - ours)).sum())
        equal += float((theirs.argmax(1) == ours.argmax(1)).sum())
    count = sum(map(len, texts))
    return divergence / count, equal / count


def rounded(runner: DecoderRunner, format: Format) -> DecoderRunner:
    for matrix in multiplied(runner.model.layers):
        for expert in range(matrix.experts) if matrix.experts else [None]:
            matrix.write(0, format.decode(format.encode(matrix.read(expert=expert))), expert)
    return runner


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("problems", type=Path, help="JSON lines, each with a question and an answer")
    parser.add_argument("--limit", type=int, default=16, help="how many problems to read")
    args = parser.parse_args(arguments)

    def runner(**options: Any) -> DecoderRunner:
        return DecoderRunner(resolve_config(args.model, {"dtype": "float32", **options}))

    tokenizer = load_tokenizer(inspect_model(args.model, EngineOptions()))
    problems = map(json.loads, read_text(args.problems).splitlines()[: args.limit])
    texts = [torch.tensor(tokenizer.encode(f"Question: {p['question']}\nAnswer: {p['answer']}")) for p in problems]
    exact = list(predictions(runner(), texts))
    print(f"{sum(map(len, texts))} tokens\n\n| Format | Mean KL | Equal top tokens |\n|---|---|---|")

    def report(label: str, candidate: DecoderRunner) -> None:
        divergence, equal = distance(candidate, texts, exact)
        print(f"| {label} | {divergence:.4f} | {equal:.1%} |", flush=True)

    for options in OPTIONS:
        report(", ".join(f'`{name}="{value}"`' for name, value in options.items()), runner(**options))
    for format in CHECKPOINTS:
        report(f"Layers in {format.kind}, a scale for each {format.group or 'row'}", rounded(runner(), format))
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
