"""What a trainer gets: `n` answers, and each token's step and log-probability."""

import dataclasses
import math
from dataclasses import dataclass

import pytest
import torch

from diffulex import Forward, SamplingParams, Strategy, UsageError, Wants
from support import DECODE_FILES, EOS, MASK, decode_file, load, load_for, preempt, run_golden, script
from support.pairs import VARIANTS, every_pair, params
from support.stock import run_stock, stock

pytestmark = pytest.mark.filterwarnings("ignore:.*not trained for")

PROMPTS = [[17, 250, 3, 99, 141, 58, 188, 7, 31, 200], [5, 6, 7]]
IN_PAIRS = {strategy for strategy, _ in VARIANTS.values()}


def replayed(name, prompt, output, step, temperature, block):
    """The distributions at the generated positions in this step, from the step map and stock transformers."""
    written = [*output.samples, *output.tail]
    ids = prompt + [MASK if each is None or each.step >= step else each.token for each in written]
    logits = run_stock(stock(name), ids, block).logits[0, len(prompt) - (name == "dream") :].clone()
    logits[:, MASK] = -torch.inf
    return (logits / (temperature or 1)).log_softmax(-1)


def assert_same_samples(ours, theirs):
    assert (ours.completion_ids, ours.step_map) == (theirs.completion_ids, theirs.step_map)
    assert ours.logprobs == pytest.approx(theirs.logprobs, abs=2e-3)
    assert [each and each[:2] for each in ours.tail] == [each and each[:2] for each in theirs.tail]


@pytest.mark.parametrize(
    ("name", "strategy", "options", "block", "settings"),
    [
        ("sdar", "block", {"block_size": 8, "accept_threshold": 0.5}, 8, {"temperature": 0}),
        ("sdar", "block", {"block_size": 8, "confidence_from": "filtered"}, 8, {"temperature": 1.7, "top_k": 4}),
        ("dream", "timestep", {"steps": 5}, None, {"temperature": 0.8, "top_p": 0.7}),
    ],
)
def test_a_replay_in_transformers_gives_the_same_numbers(shared, name, strategy, options, block, settings):
    its = SamplingParams(
        max_tokens=11, seed=3, n=2, logprobs=3, decoding_strategy=strategy, decoding_options=options, **settings
    )
    outputs = shared(name, page_size=4).generate(PROMPTS, its)
    for prompt, output in zip([prompt for prompt in PROMPTS for _ in range(2)], outputs, strict=True):
        assert output.completion_ids == [sample.token for sample in output.samples] != []
        assert block is None or (len(prompt) + len(output.samples) + len(output.tail)) % block == 0
        rows = {step: replayed(name, prompt, output, step, its.temperature, block) for step in set(output.step_map)}
        for offset, (token, step) in enumerate(zip(output.completion_ids, output.step_map, strict=True)):
            row, best = rows[step][offset], output.top_logprobs[offset]
            assert output.logprobs[offset] == pytest.approx(row[token].item(), abs=2e-3)
            assert output.entropies[offset] == pytest.approx(torch.special.entr(row.exp()).sum().item(), abs=2e-3)
            assert list(best) == row.topk(3).indices.tolist()
            assert list(best.values()) == pytest.approx(row.topk(3).values.tolist(), abs=2e-3)


def test_n_answers_are_those_of_consecutive_seeds_and_share_the_prompt():
    llm, prompts = load("sdar", page_size=4, block_size=4), [list(range(20, 38)), list(range(50, 59))]
    outputs = llm.generate(prompts, [SamplingParams(2, 6, n=3, seed=-1), SamplingParams(2, 6, n=2, seed=7)])
    alone = llm.generate(prompts[:1] * 3 + prompts[1:] * 2, [SamplingParams(2, 6, seed=s) for s in (-1, 0, 1, 7, 8)])
    assert [output.token_ids for output in outputs] == [output.token_ids for output in alone]
    assert [output.cached_tokens for output in outputs] == [0, 16, 16, 0, 8]
    assert outputs[0].logprobs is outputs[0].step_map is outputs[0].tail is None
    unseeded = llm.generate(prompts[:1], SamplingParams(50, 6, n=4, ignore_eos=True))
    assert len({tuple(output.token_ids) for output in unseeded}) == 4


def test_refusals(shared):
    with pytest.raises(UsageError, match="one id for one answer"):
        shared("sdar").add_request([1], SamplingParams(n=2))
    with pytest.raises(UsageError, match="Prompt 1: logprobs must be below the model's 320 tokens"):
        shared("sdar").generate(PROMPTS, [SamplingParams(n=2), SamplingParams(logprobs=320)])
    assert shared("sdar").is_finished()


def test_the_eos_has_its_step_and_log_probability_and_the_tail_follows_it():
    rows = {3: {40: 0.6}, 4: {EOS: 0.7}, 5: {41: 0.8}}
    llm = script(load("sdar", block_size=8), lambda row: {MASK: 0} | rows.get(row, {42: 0.1}))
    [output] = llm.generate([[1, 2, 3]], SamplingParams(0, 20, logprobs=0))
    assert (output.token_ids, output.completion_ids, output.step_map) == ([40], [40, EOS], [3, 2])
    assert output.logprobs == pytest.approx([math.log(0.6), math.log(0.7)], abs=1e-4)
    assert [each and each[:2] for each in output.tail] == [(41, 1), None, None]
    assert llm.generate([[1, 2, 3]], SamplingParams(0, 20))[0].completion_ids == [40, EOS]
    assert llm.generate([[1, 2, 3]], SamplingParams(0, 1, logprobs=0))[0].completion_ids == [40]


@pytest.mark.parametrize("ending", ["stop", "max_nfe", "aborted"])
def test_the_lists_keep_in_step_with_the_ids_however_it_ends(shared, ending):
    llm, its = shared("sdar"), params("block", max_tokens=24, logprobs=0, ignore_eos=True)
    [whole] = llm.generate(PROMPTS[:1], its)
    change = {"stop": {"stop": whole.text[-6:-3]}, "max_nfe": {"max_nfe": 4}}.get(ending, {})
    req_id = llm.add_request(PROMPTS[0], dataclasses.replace(its, **change))
    while not llm.is_finished():
        [output] = llm.step()[0]
        assert [sample.token for sample in output.samples] == output.completion_ids
        if ending == "aborted" and output.token_ids:
            llm.abort_request(req_id)
    llm.step()
    assert output.finish_reason == ending and output.step_map == whole.step_map[: len(output.token_ids)]


@every_pair
@pytest.mark.slow
def test_every_strategy_reports_its_last_writes_however_it_is_scheduled(shared, model, variant):
    llm, its = shared(model, page_size=3), params(variant, 0.9, 9, seed=1, trace=True)
    settings = [{}, {"logprobs": 0}, {"logprobs": 0, "speculative_steps": 2, "trace": False}]
    without, plain, guessed = llm.generate(PROMPTS[:1] * 3, [dataclasses.replace(its, **each) for each in settings])
    assert plain.completion_ids == without.completion_ids
    last = {write.offset: write for write in plain.trace}
    assert [each and each[:2] for each in (*plain.samples, *plain.tail)] == [
        (last[offset].token, last[offset].step) if offset in last and last[offset].how != "erased" else None
        for offset in range(len(plain.samples) + len(plain.tail))
    ]
    assert all(logprob <= 0 for logprob in plain.logprobs)
    assert_same_samples(guessed, plain)
    req_id = llm.add_request(PROMPTS[0], dataclasses.replace(its, logprobs=0))
    while not llm.is_finished():
        [output] = llm.step()[0]
        if output.steps == 2 and not output.preemptions:
            preempt(llm, req_id)
    assert_same_samples(output, plain)


def test_holes_are_reported_in_their_order(shared):
    prompt = [5, None, 6, 7, None, None, 8]
    [output] = shared("dream").generate([prompt], params("timestep", options={"steps": 3}, logprobs=0))
    filled = dict(zip((1, 4, 5), output.samples, strict=True))
    for position, sample in filled.items():
        ids = [
            token or (filled[at].token if filled[at].step < sample.step else MASK) for at, token in enumerate(prompt)
        ]
        logits = run_stock(stock("dream"), ids).logits[0, position - 1, :MASK]
        assert sample.logprob == pytest.approx(logits.log_softmax(-1)[sample.token].item(), abs=2e-3)
    assert output.tail == []


def test_a_lookahead_has_the_log_probability_of_the_step_that_drew_it(shared):
    options = {"block_size": 8, "attention": "block", "accept_threshold": 1, "branches": 3}
    its = SamplingParams(0, 8, ignore_eos=True, logprobs=0, trace=True, decoding_strategy="lopa")
    [output] = shared("dream").generate([PROMPTS[0][:8]], dataclasses.replace(its, decoding_options=options))
    ahead = {write.offset for write in output.trace if write.how == "accepted"}
    assert ahead
    # A lookahead is the input of the step that writes it, so it counts as written in the step before.
    output.samples = [each._replace(step=each.step - (at in ahead)) for at, each in enumerate(output.samples)]
    for offset, sample in enumerate(output.samples):
        row = replayed("dream", PROMPTS[0][:8], output, sample.step, 0, 8)[offset]
        assert sample.logprob == pytest.approx(row[sample.token].item(), abs=2e-3)


@dataclass(frozen=True, kw_only=True)
class Contrary(Strategy):
    """Writes the second best, then what the step before drew, and then a token of its own."""

    def start(self, seq):
        seq.grow(seq.limit)
        return {}

    def plan(self, seq, state):
        return Forward(0, seq.limit, seq.limit, [3] if state else [1, 2], wants=Wants(top_k=2))

    def apply(self, seq, state, prediction):
        if state:
            seq.write(2, state["token"])
            seq.write(3, 99)
        else:
            seq.write(1, prediction.top_k[1][1][0])
            state["token"] = prediction.token[2]

    def preempt(self, seq, state):
        pass


def test_a_token_other_than_the_drawn_one_never_gets_its_value():
    llm = script(load("sdar"), lambda row: {MASK: 0, 10: 0.8 - row / 10, 11: 0.2})
    [output] = llm.generate([[1]], SamplingParams(0, 3, logprobs=1, decoding_strategy=Contrary))
    assert (output.completion_ids, output.step_map) == ([11, 10, 99], [1, 2, 2])
    assert output.logprobs == pytest.approx([math.log(0.2), math.log(0.6), math.nan], abs=1e-4, nan_ok=True)
    assert [list(best) for best in output.top_logprobs] == [[10], [10], []]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in DECODE_FILES if name.partition(".")[0] not in IN_PAIRS])
def test_the_other_strategies_keep_their_tokens_and_give_every_value(name):
    file = decode_file(name)
    with load_for(file) as llm:
        for output in run_golden(llm, file["cases"][:2], logprobs=0, output_attentions=[-1]):
            assert [sample.token for sample in output.samples] == output.completion_ids
            assert all(logprob <= 0 for logprob in output.logprobs) and len(output.activations) == output.steps
