"""Nothing about scheduling changes a token."""

import dataclasses
import pickle
import random

import pytest

from diffulex import Diffulex, SamplingParams
from diffulex.plugins import registry
from support import MASK, answer, drain, engine_of, load, preempt
from support.gemma_oracle import build_gemma
from support.pairs import ON_MODEL, VARIANTS, every_pair, params

pytestmark = pytest.mark.filterwarnings("ignore:.*not trained for")

BRANCHING = ("semi_ar-guided", "lopa-block", "lopa-full")
PROMPT = [17, 250, 3, 99, 141, 58, 188, 7, 31, 200]


def random_request(rng, model, starts):
    variant = rng.choice(ON_MODEL[model])
    options = {}
    if "sub_block_size" in VARIANTS[variant][1]:
        sub_block = rng.choice([1, 2, 4])
        options = {"sub_block_size": sub_block, "block_size": sub_block * rng.choice([1, 2, 3])}
    elif "block_size" in VARIANTS[variant][1]:
        options = {"block_size": rng.choice([1, 3, 4, 8, 11])}
    prompt = rng.choice(starts)[: rng.randint(0, 24)] + [rng.randrange(320) for _ in range(rng.randint(1, 6))]
    drawing = rng.choice([{}, {}, {"temperature": 0.9}, {"temperature": 1.3, "top_p": 0.9, "top_k": 20}])
    others = {"max_tokens": rng.randint(1, 24), "ignore_eos": rng.random() < 0.5, "seed": rng.randrange(99)}
    return prompt, params(variant, options=options, **drawing, **others)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("model", ON_MODEL)
def test_random_mixed_batches_equal_their_solo_runs(shared, model, seed):
    rng = random.Random(seed)
    starts = [[rng.randrange(316) for _ in range(24)] for _ in range(2)]
    requests = [random_request(rng, model, starts) for _ in range(16)]
    requests += requests[:4]
    solo = shared(model, enable_prefix_caching=False)
    expected = [solo.generate([prompt], [its])[0] for prompt, its in requests]

    page_size = rng.choice([1, 2, 3, 5, 8])
    num_pages = -(-(30 + 24 + 12) // page_size) - (-54 // page_size)  # the longest prompt, limit, block and branch
    budget = rng.choice([9, 32, 4096])
    llm = load(model, page_size=page_size, num_pages=num_pages, max_num_batched_tokens=budget, max_num_reqs=8)
    arrivals, ids, ended = rng.sample(range(len(requests)), len(requests)), {}, []
    while arrivals or not llm.is_finished():
        for _ in range(min(len(arrivals), rng.randint(0, 4))):
            index = arrivals.pop()
            ids[llm.add_request(*requests[index])] = index
        if ids and rng.random() < 0.1:
            preempt(llm, rng.choice(list(ids)))
        ended += [output for output in llm.step()[0] if output.is_finished]

    assert sorted(output.req_id for output in ended) == sorted(ids)
    for output in ended:
        prompt, its = requests[ids[output.req_id]]
        assert answer(output) == answer(expected[ids[output.req_id]]), (prompt, its)
        assert output.finish_reason == ("length" if len(output.token_ids) == its.max_tokens else "eos")
        assert output.finish_reason == "length" or not its.ignore_eos
        assert MASK not in output.token_ids or its.decoding_strategy == "autoregressive"
    stats = llm.stats()
    assert stats.preemptions > 0
    assert (stats.pages_in_use, stats.running, stats.waiting, stats.finished) == (0, 0, 0, len(requests))


@pytest.mark.slow
@every_pair
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_preemption_at_each_step_and_again_in_the_rebuild(shared, model, variant, temperature):
    its = params(variant, temperature, seed=3, ignore_eos=True)
    expected = shared(model, enable_prefix_caching=False).generate([PROMPT], its)[0]
    # With so small a budget, a rebuild takes several steps.
    llm = shared(model, enable_prefix_caching=False, max_num_batched_tokens=8, page_size=4)
    in_the_rebuild = 0
    for step in range(1, expected.nfe):
        req_id = llm.add_request(PROMPT, its)
        while llm.step()[0][0].nfe < step:
            pass
        assert preempt(llm, req_id)
        [output] = llm.step()[0]
        twice = preempt(llm, req_id)
        assert twice or output.is_finished
        in_the_rebuild += twice and output.nfe == step
        drain(llm)
        assert answer(output) == answer(expected)
        assert output.preemptions == 1 + twice
    assert expected.nfe > 2
    # Under full attention with no cache there is nothing to rebuild.
    assert in_the_rebuild or variant in ("semi_ar", "semi_ar-guided", "timestep", "fast_dllm_v1-none", "wino")


@pytest.mark.slow
@every_pair
def test_a_pool_for_one_and_a_half_requests_finishes_sixteen(shared, model, variant):
    prompts = [[index, *PROMPT[: 1 + index % 3]] for index in range(16)]
    each = [params(variant, 0.8 * (index % 2), 20, seed=index, ignore_eos=True) for index in range(16)]
    expected = shared(model).generate(prompts, each)
    outputs = shared(model, page_size=2, num_pages=24 if variant in BRANCHING else 18).generate(prompts, each)
    assert [answer(output) for output in outputs] == [answer(output) for output in expected]
    takes_all_its_pages_at_once = registry.find_strategy(VARIANTS[variant][0]).fills_holes
    assert takes_all_its_pages_at_once or sum(output.preemptions for output in outputs) > 0


@every_pair
def test_state_and_sequence_survive_pickling_at_every_step(shared, model, variant):
    llm, its = shared(model), params(variant, 0.8, seed=5)
    expected = llm.generate([PROMPT], its)[0]
    added = engine_of(llm).requests[llm.add_request(PROMPT, its)]
    request = added.course
    while not llm.is_finished():
        embed = request.seq.embed
        request.seq, request.strategy, request.state = pickle.loads(
            pickle.dumps((request.seq, request.strategy, request.state))
        )
        request.seq.embed = embed
        llm.step()
    assert answer(added.output) == answer(expected)


@pytest.mark.slow
@every_pair
@pytest.mark.parametrize("disturbed", [False, True], ids=["", "preempted"])
def test_every_way_to_stop(shared, model, variant, disturbed):
    check_every_way_to_stop(shared(model, max_model_len=len(PROMPT) + 14), params(variant, ignore_eos=True), disturbed)


@pytest.mark.parametrize("disturbed", [False, True], ids=["", "preempted"])
def test_every_way_to_stop_a_canvas(tmp_path, disturbed):
    build_gemma(tmp_path)
    llm = Diffulex(tmp_path, device="cpu", max_model_len=len(PROMPT) + 14, max_denoising_steps=3)
    check_every_way_to_stop(llm, SamplingParams(max_tokens=14, ignore_eos=True, seed=1), disturbed)


def check_every_way_to_stop(llm, free, disturbed):
    whole = llm.generate([PROMPT], free)[0]

    def run(its):
        req_id = llm.add_request(PROMPT, its)
        [output] = llm.step()[0]
        while not output.is_finished:
            if disturbed and output.nfe >= output.preemptions:
                assert preempt(llm, req_id)
            llm.step()
        assert MASK not in output.token_ids and llm.stats().pages_in_use == 0
        return output

    def ending(**changes):
        output = run(dataclasses.replace(free, **changes))
        return output.finish_reason, output.token_ids

    assert ending() == ("length", whole.token_ids) and len(whole.token_ids) == 14
    assert ending(max_tokens=999) == ("length", whole.token_ids)
    assert ending(max_repetition_run=1) == ("repetition", whole.token_ids[:1])

    capped = run(dataclasses.replace(free, max_nfe=2))
    assert (capped.finish_reason, capped.nfe) == ("max_nfe", 2)
    assert capped.token_ids == whole.token_ids[: len(capped.token_ids)]

    stop = whole.text[len(whole.text) // 2 :][:3]
    stopped = run(dataclasses.replace(free, stop=stop))
    assert (stopped.finish_reason, stopped.text) == ("stop", whole.text.partition(stop)[0])

    # Any token will do for an EOS. It may open fewer blocks, but those never affect earlier ones.
    eos, intake = whole.token_ids[6], llm._intake
    original = intake._config
    intake._config = dataclasses.replace(original, model=dataclasses.replace(original.model, stop_ids={eos}))
    try:
        assert ending(ignore_eos=False) == ("eos", whole.token_ids[: whole.token_ids.index(eos)])
    finally:
        intake._config = original
