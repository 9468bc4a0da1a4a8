"""What a step costs besides the model: scheduling, pages, batching, sampling and the strategy."""

import itertools
import time
from pathlib import Path

import torch

from diffulex.config import resolve_config
from diffulex.engine.engine import Engine
from diffulex.engine.run.decoder_runner import DecoderRunner
from diffulex.engine.run.head import Head
from diffulex.engine.run.ticket import Ticket
from diffulex.engine.schedule.intake import Intake
from diffulex.engine.work import Work as LaunchedWork
from diffulex.loading import load_tokenizer

from .works import Work

HOST_WORKS = [Work(requests=requests, prompt=prompt, tokens=128) for requests in (1, 128) for prompt in (128, 4096)]


class _StubRunner(DecoderRunner):
    """Its logits are a few columns wide, since reducing them over a vocabulary is the device's work."""

    def launch(self, work: LaunchedWork) -> Ticket:
        head = Head(self.ops, self.config.model, lambda logits, _: logits)
        return Ticket(head.run(torch.rand(len(work.table), 4), work))


def seconds_per_step(folder: Path, work: Work, seed: int) -> float:
    """The mean over the steps after the prompts have gone in."""
    room = {"device": "cpu", "max_num_batched_tokens": work.requests * work.length}
    config = resolve_config(str(folder), work.options() | room)
    tokenizer = load_tokenizer(config.model)
    engine = Engine(config, tokenizer, _StubRunner(config))
    intake = Intake(config, tokenizer, engine.num_pages, itertools.count())
    for prompt in work.prompts(config.model.vocab_size, seed):
        engine.add(intake(prompt, work.params(), watched=False))
    engine.step()
    began, steps = time.perf_counter(), 0
    while engine.requests:
        engine.step()
        steps += 1
    return (time.perf_counter() - began) / steps
