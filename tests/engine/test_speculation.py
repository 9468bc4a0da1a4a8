"""Guessed steps change nothing but the number of forwards."""

import dataclasses
import json

import pytest
import torch

from diffulex import Diffulex, Hook, SamplingParams
from diffulex.strategies.block import BlockDiffusion
from support import ROOT, load
from support.pairs import every_pair, params

pytestmark = pytest.mark.filterwarnings("ignore:.*not trained for")

PROMPTS = [[17, 250, 3, 99, 141, 58, 188, 7, 31, 200], [5, 6, 7]]


def course(output):
    writes = [(write.step, write.offset, write.token, write.how) for write in output.trace]
    return output.token_ids, output.text, output.finish_reason, output.steps, writes


@every_pair
@pytest.mark.slow
def test_the_same_tokens_and_writes_in_no_more_forwards(shared, model, variant):
    llm, settings = shared(model, page_size=3), [{}, {"temperature": 0.3, "seed": 4, "max_nfe": 5}]
    plain, guessed = (
        llm.generate(PROMPTS, [params(variant, trace=True, speculative_steps=steps, **each) for each in settings])
        for steps in (0, 4)
    )
    assert list(map(course, guessed)) == list(map(course, plain))
    assert all(ours.nfe <= theirs.nfe == theirs.steps for ours, theirs in zip(guessed, plain, strict=True))
    assert llm.stats().pages_in_use == 0


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("llada", {"decoding_strategy": "semi_ar"}),
        ("llada", {"decoding_strategy": "semi_ar", "cfg_scale": 0.5}),
        ("llada", {"decoding_strategy": "fast_dllm_v1", "cache": "dual", "accept_threshold": 1}),
        ("sdar", {"decoding_strategy": "block", "accept_threshold": None}),
    ],
    ids=str,
)
def test_it_saves_forwards(model, options):
    outputs = load(model, block_size=16, speculative_steps=3, **options).generate(
        PROMPTS, SamplingParams(0, 32, ignore_eos=True)
    )
    assert sum(output.nfe for output in outputs) < sum(output.steps for output in outputs)


@pytest.mark.slow
def test_three_guesses_need_at_most_45_percent_of_the_bundled_models_forwards():
    lines = (ROOT / "bench/demo/data/test.jsonl").read_text().splitlines()[:12]
    prompts = [f"Question: {json.loads(line)['question']}\nAnswer:" for line in lines]
    with Diffulex("demo", device="cpu", accept_threshold=None) as llm:
        plain, guessed = (llm.generate(prompts, SamplingParams(0, 128, speculative_steps=steps)) for steps in (0, 3))
    assert [output.text for output in guessed] == [output.text for output in plain]
    assert sum(output.nfe for output in guessed) <= 0.45 * sum(output.nfe for output in plain)


@pytest.mark.parametrize("short", [{"num_pages": 6, "page_size": 4}, {"max_num_batched_tokens": 9}], ids=str)
def test_guesses_are_dropped_when_pages_or_rows_are_short(shared, short):
    its = params("block", trace=True, ignore_eos=True, options={"block_size": 8, "steps_per_block": 8})
    [output] = load("sdar", speculative_steps=8, **short).generate(PROMPTS[:1], its)
    assert course(output) == course(shared("sdar").generate(PROMPTS[:1], its)[0]) and output.preemptions == 0


def test_what_accepted_guesses_stored_serves_the_prefix_cache(shared):
    llm = load("sdar", page_size=4, speculative_steps=6, accept_threshold=None)
    [first] = llm.generate(PROMPTS[:1], SamplingParams(0, 30, ignore_eos=True))
    longer, its = PROMPTS[0] + first.token_ids[:22], SamplingParams(0, 8, decoding_options={"accept_threshold": None})
    [second] = llm.generate([longer], its)
    assert first.nfe < first.steps and second.cached_tokens == 32
    assert second.token_ids == shared("sdar", enable_prefix_caching=False).generate([longer], its)[0].token_ids


def shifted_by(logits, bias):
    return logits + bias


def test_a_fresh_tensor_among_a_hooks_arguments_is_compared_by_value(shared):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Biased(BlockDiffusion):
        as_tensor: bool = False

        def plan(self, seq, state):
            hook = Hook(shifted_by, (torch.zeros(1) if self.as_tensor else 0.0,))
            return dataclasses.replace(super().plan(seq, state), hook=hook)

    options = [{"block_size": 8, "accept_threshold": None, "as_tensor": each} for each in (False, True)]
    common = {"ignore_eos": True, "speculative_steps": 3, "decoding_strategy": Biased}
    each = [SamplingParams(0, 24, decoding_options=its, **common) for its in options]
    plain, tensor = shared("sdar").generate([[1, 2, 3]] * 2, each)
    assert tensor.nfe == plain.nfe < plain.steps
