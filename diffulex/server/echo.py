"""A completion's `echo`: the prompt before the answer, with its log-probabilities where the model defines them."""

import dataclasses
import math
import sys
from dataclasses import dataclass, field
from typing import Any

from diffulex.contract.facts import Need
from diffulex.contract.options import Option
from diffulex.contract.params import SamplingParams
from diffulex.contract.sequence import Sample, Sequence
from diffulex.contract.strategy import Forward, Prediction, Strategy, Wants
from diffulex.server.call import Call
from diffulex.server.errors import invalid
from diffulex.server.service import Order, Service

ECHO = Option("echo", bool, False, False, (), "Give the prompt before the answer. max_tokens may then be 0.")
_ROWS = 256
"""Predicted in one forward, since each takes a row of logits."""


@dataclass(frozen=True)
class Echo:
    text: str = ""
    samples: tuple[Sample, ...] = ()
    """Under `logprobs`, one for each token. The first has none, since nothing predicts it."""
    offsets: list[int] | None = None
    """Where each token starts, in a prompt that came as text."""


@dataclass
class _Scores:
    samples: list[Sample] = field(default_factory=list)
    stored: int = 0


@dataclass(frozen=True, kw_only=True)
class PromptScorer(Strategy[_Scores]):
    """Its result is a sample for each of `tokens` but the first. The request's prompt is that first one."""

    needs_mask = False
    needs_shift = True
    patience = sys.maxsize  # it fills nothing

    tokens: Any
    """Not checked one by one, which would hold up the engine's thread."""

    def start(self, seq: Sequence) -> _Scores:
        return _Scores()

    def plan(self, seq: Sequence, state: _Scores) -> Forward:
        first, start = len(state.samples) + 1, state.stored
        end = min(first + _ROWS, len(self.tokens)) - 1
        see, wants = range(start + 1, end + 1), Wants(logprob_of=self.tokens[first : end + 1])
        return Forward(start, end, see, range(first, end + 1), end, self.tokens[start:end], wants=wants)

    def apply(self, seq: Sequence, state: _Scores, prediction: Prediction) -> None:
        for position, logprob in prediction.logprob.items():
            drawn = prediction.drawn[position]
            state.samples.append(Sample(self.tokens[position], 0, logprob, drawn.entropy, dict(drawn.best)))
        state.stored = len(state.samples)
        if state.stored == len(self.tokens) - 1:
            seq.finish(state.samples)

    def preempt(self, seq: Sequence, state: _Scores) -> None:
        state.stored = 0

    def needs(self) -> set[Need]:
        return {"causal"}


def require_scores(service: Service) -> None:
    model = service.encoder.config.model
    if "autoregressive" not in model.trained_for or not (model.alignment == "shift" or model.also_shifted):
        raise invalid(
            ECHO.name,
            f"echo with logprobs needs a model that predicts from left to right. {service.model_name} fills masks in "
            "any order, so a prompt's token has no one probability. `diffulex bench` scores texts by its lower bound.",
        )


async def echoes(service: Service, order: Order, call: Call, given: list[Any], special: bool) -> list[Echo]:
    """One for each of the prompts that were `given`. They are scored beside the answers, and in their turn."""
    encoder, asked, prompts = service.encoder, call.params[0], call.prompts[:: call.copies]
    if any(None in ids for ids in prompts):
        raise invalid(ECHO.name, "echo takes no suffix and no holes, since the answer does not follow such a prompt.")
    scores: list[tuple[Sample, ...]] = [()] * len(prompts)
    if asked.logprobs is not None:
        common = SamplingParams(0, logprobs=asked.logprobs, adapter=asked.adapter, speculative_steps=0)
        # One more token ends each, so that a prompt of a single token needs no case of its own.
        params = [
            dataclasses.replace(
                common, max_tokens=len(ids), decoding_strategy=PromptScorer, decoding_options={"tokens": [*ids, 0]}
            )
            for ids in prompts
        ]
        scoring = dataclasses.replace(order, encode=lambda: [ids[:1] for ids in prompts], params=params, copies=1)
        endings = await (await service.start(scoring, "ending", beside=call)).endings()
        firsts = [Sample(ids[0] or 0, 0, math.nan, math.nan, {}) for ids in prompts]
        scores = [(first, *ending.result[:-1]) for first, ending in zip(firsts, endings, strict=True)]

    def echo(prompt: Any, samples: tuple[Sample, ...]) -> Echo:
        if isinstance(prompt, str):
            return Echo(prompt, samples, encoder.offsets(prompt, special) if samples else None)
        return Echo(encoder.decode(prompt), samples)

    return await service.off_loop(lambda: list(map(echo, given, scores)), order.body_bytes)
