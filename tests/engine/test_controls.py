"""A request's logit controls, and the switches that strategies' authors have for the same purpose."""

import math

import pytest

from diffulex import SamplingParams, UsageError
from support import EOS, MASK, answer, load, script
from support.pairs import params

pytestmark = pytest.mark.filterwarnings("ignore:.*not trained for")

PROMPT = [17, 250, 3, 99]


def order_of(output):
    return [write.offset for write in output.trace]


def test_a_bias_is_added_to_the_logits_of_its_own_request(shared):
    asked = [SamplingParams(0, 1, logprobs=318, logit_bias=bias) for bias in (None, {"5": 2.5, 9: -math.inf})]
    plain, biased = (output.top_logprobs[0] for output in shared("llada").generate([PROMPT] * 2, asked))
    assert biased[5] - biased[8] == pytest.approx(plain[5] - plain[8] + 2.5, abs=1e-4) and 9 not in biased


@pytest.mark.parametrize("variant", ["block", "semi_ar-guided", "lopa-block", "edit", "autoregressive"])
def test_allowed_ids_and_the_least_length_hold(shared, variant):
    asked = [
        params(variant, 1, seed=0, allowed_token_ids=[5, 6, EOS], logit_bias={EOS: 1000}, min_tokens=6),
        params(variant, logit_bias={9: 100, 8: 50}, stop_token_ids=[9], min_tokens=3, ignore_eos=True),
        params(variant),
    ]
    llm = shared("fast-dllm-v2")
    allowed, stopped, plain = llm.generate([PROMPT] * 3, asked)
    assert len(allowed.token_ids) == 6 and {*allowed.token_ids} <= {5, 6} and allowed.finish_reason == "eos"
    assert (stopped.token_ids, stopped.completion_ids[-1]) == ([8, 8, 8], 9)
    assert answer(plain) == answer(llm.generate([PROMPT], asked[2])[0])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"logit_bias": {320: 1}}, "logit_bias has the id 320"),
        ({"logit_bias": {1: math.nan}}, "logit_bias must be"),
        ({"stop_token_ids": [-1]}, "stop_token_ids has the id -1"),
        ({"allowed_token_ids": []}, "at least one"),
        ({"allowed_token_ids": [EOS, MASK], "min_tokens": 1}, "leave no token"),
        ({"min_tokens": 9}, "over max_tokens 8"),
    ],
)
def test_controls_that_cannot_work_are_refused(shared, given, cause):
    with pytest.raises(UsageError, match=cause):
        shared("sdar").generate([PROMPT], SamplingParams(0, 8, **given))


def test_lladas_switches_ban_the_eos_or_write_it_last():
    rows = {4: {10: 0.6}, 5: {11: 0.5, EOS: 0.45}, 6: {EOS: 0.9, 12: 0.05}}
    llm = script(load("llada", decoding_strategy="semi_ar"), rows.get)

    def run(**options):
        return llm.generate([PROMPT], SamplingParams(0, 3, trace=True, decoding_options=options))[0]

    assert order_of(run()) == [2, 0, 1]
    for scale in (0, 1):
        late = run(confidence_eos_eot_inf=True, cfg_scale=scale)
        assert (late.token_ids, order_of(late)) == ([10, 11], [1, 0, 2])  # 0.5 of the 0.55 that the EOS leaves
        assert run(logits_eos_inf=True, cfg_scale=scale).token_ids == [10, 11, 12]


def test_the_penalty_lowers_the_left_neighbours_token_but_not_at_a_blocks_start():
    llm = script(load("llada2", decoding_strategy="edit", block_size=4), lambda _: {99: 0.6, 7: 0.3})

    def run(penalty):
        return llm.generate([PROMPT], SamplingParams(0, 4, decoding_options={"penalty_lambda": penalty}))[0].token_ids

    assert run(0.6) == [99] * 4
    assert run(3) == [99, 7, 99, 7]


def test_banned_tokens_are_not_listed_among_the_best():
    [output] = load("sdar").generate([[1, 2]], SamplingParams(0, 4, logprobs=3, allowed_token_ids=[50, 51]))
    assert [set(best) for best in output.top_logprobs] == [{50, 51}] * 4


@pytest.mark.parametrize("control", [{"min_tokens": 2}, {"logit_bias": {EOS: -math.inf}}])
def test_a_strategy_that_writes_the_eos_itself_refuses_to_ban_it(control):
    with pytest.raises(UsageError, match="daedal writes the EOS itself"):
        load("llada").generate([[1, 2]], SamplingParams(decoding_strategy="daedal", **control))
