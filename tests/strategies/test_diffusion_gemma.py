"""Whole generations against transformers' own loop, given the same random draws."""

import dataclasses
import random

import pytest
import torch
from transformers.models.diffusion_gemma.generation_diffusion_gemma import EntropyBoundSamplerConfig

from diffulex import Diffulex, SamplingParams, UsageError
from diffulex.kernels.torch.sampler import draw_tokens
from support import EOS, answer, preempt
from support.gemma_oracle import CANVAS, build_gemma

SETTINGS = {
    "runs out of steps": {"max_denoising_steps": 5, "entropy_bound": 0.1, "confidence_threshold": 1e-12},
    "keeps more draws": {"max_denoising_steps": 6, "entropy_bound": 4.0, "confidence_threshold": 1e-12},
    "ends when sure": {"max_denoising_steps": 12, "confidence_threshold": 0.9, "stability_threshold": 0},
    "ends when stable": {"max_denoising_steps": 12, "entropy_bound": 99.0, "confidence_threshold": 9.0},
}
DEFAULTS = {"t_max": 0.8, "t_min": 0.4, "entropy_bound": 0.1, "stability_threshold": 1}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    oracle = build_gemma(folder)
    return oracle, Diffulex(folder, device="cpu", page_size=4, num_pages=14, max_num_batched_tokens=20)


class OurDraws:
    """Stands in for torch's global generator, and hands out what a request with this seed draws."""

    def __init__(self, seed, prompt_len):
        self.rng, self.start, self.steps, self.fresh = random.Random(str(seed)), prompt_len - CANVAS, 0, True

    def randint(self, *_, **__):
        self.start += CANVAS * self.fresh
        self.fresh = True
        return torch.tensor([self.rng.choices(range(320), k=CANVAS)])

    def multinomial(self, probs, *_, **__):
        self.steps, self.fresh = self.steps + 1, False
        high, low = torch.tensor(divmod(self.rng.getrandbits(62), 2**31), dtype=torch.int32)
        return draw_tokens(probs.log(), low, high, self.start + torch.arange(CANVAS, dtype=torch.int32)[:, None])


@pytest.mark.slow
@pytest.mark.parametrize("prompt_len", [3, 12, 21], ids=["within the window", "as long as it", "past it"])
@pytest.mark.parametrize("name", SETTINGS)
def test_generations_equal_the_librarys(pair, monkeypatch, name, prompt_len):
    (oracle, llm), options = pair, DEFAULTS | SETTINGS[name]
    prompt = random.Random(prompt_len).choices(range(316), k=prompt_len)
    output = llm.generate([prompt], SamplingParams(max_tokens=3 * CANVAS, seed=7, decoding_options=options))[0]

    draws = OurDraws(7, prompt_len)
    monkeypatch.setattr(torch, "randint", draws.randint)
    monkeypatch.setattr(torch, "multinomial", draws.multinomial)
    sampler = EntropyBoundSamplerConfig(entropy_bound=options.pop("entropy_bound"))
    result = oracle.generate(
        torch.tensor([prompt]), max_new_tokens=3 * CANVAS, sampler_config=sampler, eos_token_id=EOS, **options
    )
    expected = [*result.sequences[0, prompt_len:].tolist(), EOS]
    assert output.token_ids == expected[: expected.index(EOS)]
    assert output.nfe == draws.steps
    assert (output.nfe < 3 * options["max_denoising_steps"]) == name.startswith("ends")


@pytest.mark.slow
def test_a_tight_pool_and_a_preemption_at_every_step_change_nothing(pair):
    llm = pair[1]
    its = SamplingParams(max_tokens=19, ignore_eos=True, seed=1, decoding_options={"max_denoising_steps": 3})
    prompts = [[*range(14), index] for index in range(16)]
    alone = [llm.generate([prompt], its)[0] for prompt in prompts]
    together = llm.generate(prompts, its)
    assert [answer(output) for output in together] == [answer(output) for output in alone]
    assert sum(output.preemptions for output in together) > 0 and len(alone[0].token_ids) == 19
    req_id = llm.add_request(prompts[0], its)
    [output] = llm.step()[0]
    while not output.is_finished:
        assert output.preemptions > output.nfe or preempt(llm, req_id)
        llm.step()
    assert answer(output) == answer(alone[0])
    capped = llm.generate(prompts[:1], dataclasses.replace(its, max_nfe=4))[0]
    assert (capped.finish_reason, capped.token_ids) == ("max_nfe", alone[0].token_ids[:CANVAS])


def test_no_other_strategy_runs_this_model(pair):
    with pytest.raises(UsageError, match=r"Valid choices: diffusion_gemma\."):
        pair[1].generate([[1]], SamplingParams(decoding_strategy="block"))


def test_the_argmax_that_is_written_has_its_own_log_probability(pair):
    options = {"max_denoising_steps": 3, "t_max": 5, "t_min": 4}
    own, listed = pair[1].generate(
        [[5, 6, 7]] * 2, [SamplingParams(1, CANVAS, seed=0, logprobs=k, decoding_options=options) for k in (0, 1)]
    )
    assert [list(best) for best in listed.top_logprobs] == [[token] for token in own.completion_ids] != []
    assert own.logprobs == pytest.approx([max(best.values()) for best in listed.top_logprobs], abs=1e-4)
