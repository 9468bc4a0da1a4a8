"""The oracle fills each block in every order, with plain forwards of the whole text, and takes the mean."""

import functools
import itertools
import random
from statistics import fmean

import pytest
import torch
from lm_eval.api.instance import Instance

from diffulex import SamplingParams
from diffulex.bench.adapter import DiffulexLM
from diffulex.bench.tasks.likelihood import likelihood_params, maskings
from support import MASK, load
from support.models import load_golden, logits_of, some_ids

SIZE = 4


def on_grid(position, context):
    return position - position % SIZE + SIZE


def after_prompt(position, context):
    return context if position < context else position - (position - context) % SIZE + SIZE


LAYOUTS = {  # checkpoint, strategy: the end of each position's block, and the shift
    ("llada", "semi_ar"): (None, 0),
    ("dream", "fast_dllm_v1"): (None, 1),
    ("sdar", "block"): (on_grid, 0),
    ("fast-dllm-v2", "multi_bd"): (on_grid, 1),
    ("dream", "d2f"): (after_prompt, 1),
}


class Oracle:
    def __init__(self, name, strategy, context):
        self.model, self.context = load_golden(name), context
        self.block_end, self.shift = LAYOUTS[name, strategy]

    def blocks(self, length):
        ends = functools.partial(self.end, length=length)
        return [list(group) for _, group in itertools.groupby(range(len(self.context), length), ends)]

    def end(self, position, length):
        return self.block_end(position, len(self.context)) if self.block_end else length

    def logprobs(self, text, masked):
        end = self.end(masked[0], len(text))
        ids = [MASK if p in masked or p >= len(text) else text[p] for p in range(end)]
        logits = logits_of(self.model, torch.tensor(ids), torch.tensor([self.end(p, len(text)) for p in range(end)]))
        return {position: logits[position - self.shift].log_softmax(-1) for position in masked}

    def bound(self, continuation):
        text = self.context + continuation
        logprobs = functools.cache(lambda masked: self.logprobs(text, masked))

        def chain(order):
            return sum(logprobs(tuple(sorted(order[i:])))[p][text[p]].item() for i, p in enumerate(order))

        return sum(fmean(map(chain, itertools.permutations(block))) for block in self.blocks(len(text)))

    def greedy(self, count, num_tokens):
        text = self.context + [MASK] * count
        for masked in self.blocks(len(text)):
            while masked:
                rows = self.logprobs(text, masked)
                for row in rows.values():
                    row[MASK] = row[num_tokens:] = -torch.inf
                surest = max(masked, key=lambda position: rows[position].softmax(-1).max())
                text[surest] = int(rows[surest].argmax())
                masked.remove(surest)
        return text[len(self.context) :]


def scores(llm, context, continuations, draws=128, seeds=None):
    seeds = seeds or [0] * len(continuations)
    params = [likelihood_params(llm.config, each, draws, seed) for each, seed in zip(continuations, seeds, strict=True)]
    outputs = llm.generate([context] * len(params), params)
    assert [output.error for output in outputs] == [None] * len(outputs)
    return outputs


@pytest.mark.slow
@pytest.mark.parametrize("context_length", [2, 8, 11])
@pytest.mark.parametrize(("name", "strategy"), LAYOUTS)
@torch.inference_mode()
def test_short_continuations_get_the_exact_bound(name, strategy, context_length):
    context = some_ids(context_length).tolist()
    oracle, llm = Oracle(name, strategy, context), load(name, decoding_strategy=strategy, block_size=SIZE, page_size=2)
    longest = 7 if oracle.block_end else 4
    greedy = oracle.greedy(longest, llm.config.model.num_tokens)
    continuations = [greedy, [*greedy[:-1], (greedy[-1] + 1) % 300], [5], some_ids(longest, seed=1).tolist()]
    for _ in ("cold", "from the prefix cache"):
        results = [output.result for output in scores(llm, context, continuations)]
        assert [logprob for logprob, _ in results] == pytest.approx(list(map(oracle.bound, continuations)), abs=2e-3)
        assert [is_greedy for _, is_greedy in results] == [True, False, False, False]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "strategy"), [("llada", "semi_ar"), ("dream", "fast_dllm_v1"), ("sdar", "block")])
@torch.inference_mode()
def test_perplexity_sums_the_exact_bounds_of_a_texts_windows(name, strategy):
    llm = load(name, decoding_strategy=strategy, block_size=SIZE, page_size=2, max_model_len=5)
    ids = llm.tokenizer.encode(text := "QXZJQXZ", add_special_tokens=False)
    assert len(ids) == 7
    windows = [([llm.tokenizer.bos_token_id], ids[:4]), (ids[2:4], ids[4:])]
    expected = sum(Oracle(name, strategy, context).bound(own) for context, own in windows)
    found = DiffulexLM(llm).loglikelihood_rolling([Instance("loglikelihood_rolling", {}, (text,), 0)])
    assert found == pytest.approx([expected], abs=4e-3)


def test_a_one_token_choice_takes_one_forward():
    assert scores(load("llada"), [1, 2, 3], [[4]])[0].nfe == 1


@pytest.mark.slow
def test_drawn_maskings_have_the_weights_of_the_exact_sum_on_average():
    positions, rng, rounds = (3, 4, 5, 6), random.Random(0), 30_000
    exact, mean = maskings(positions, 15, rng), {}
    for _ in range(rounds):
        for subset, weight in maskings(positions, 3, rng).items():
            mean[subset] = mean.get(subset, 0) + weight / rounds
    assert len(exact) == 15
    assert mean == pytest.approx(exact, rel=0.05)


@pytest.mark.slow
def test_an_estimate_nears_the_bound_and_survives_preemption():
    context, continuation, seeds = some_ids(9).tolist(), some_ids(7, seed=1).tolist(), list(range(1, 9))
    roomy, tight = (load("sdar", block_size=8, page_size=4, num_pages=pages) for pages in (512, 9))
    exact = scores(roomy, context, [continuation])[0].result[0]
    estimates = [output.result[0] for output in scores(roomy, context, [continuation] * 8, 21, seeds)]
    assert len(set(estimates)) == 8 and fmean(estimates) == pytest.approx(exact, rel=0.03)
    longer = [some_ids(15, seed).tolist() for seed in seeds]
    crowded = scores(tight, context, longer, 4, seeds)
    assert sum(output.preemptions for output in crowded) > 0
    expected = [output.result[0] for output in scores(roomy, context, longer, 4, seeds)]
    assert [output.result[0] for output in crowded] == pytest.approx(expected, abs=1e-3)
    assert tight.generate([context], SamplingParams(0, 4))[0].error is None


@pytest.mark.parametrize(("name", "shift"), [("llada", 0), ("dream", 1)])
@torch.inference_mode()
def test_guidance_follows_lladas_formula(name, shift):
    """The mean, over the number l of masks and over their places, of L / l times their guided log-probabilities."""
    model, scale, context, continuation = load_golden(name), 1.5, some_ids(5).tolist(), some_ids(3, seed=1).tolist()
    text, see = context + continuation, torch.full((8,), 8)

    def term(masked):
        ids = [MASK if position in masked else token for position, token in enumerate(text)]
        prompted, unprompted = (logits_of(model, torch.tensor(each), see) for each in (ids, [MASK] * 5 + ids[5:]))
        logprobs = (unprompted + (scale + 1) * (prompted - unprompted)).log_softmax(-1)
        return 3 / len(masked) * sum(logprobs[position - shift, text[position]].item() for position in masked)

    expected = fmean(fmean(map(term, itertools.combinations(range(5, 8), count))) for count in (1, 2, 3))
    llm = load(name, decoding_strategy="semi_ar", cfg_scale=scale, speculative_steps=2)
    assert scores(llm, context, [continuation])[0].result[0] == pytest.approx(expected, abs=5e-3)
    unguided = scores(load(name, decoding_strategy="semi_ar"), context, [continuation])[0].result[0]
    assert abs(unguided - expected) > 1
