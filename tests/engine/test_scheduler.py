"""Batching, the token budget, prefix sharing and aborts."""

import pytest
import torch

from diffulex import SamplingParams, UsageError
from support import answer, drain, engine_of, load, preempt, running, script
from support.pairs import every_pair, params

pytestmark = pytest.mark.filterwarnings("ignore:.*not trained for")

TEXT = [(37 * index) % 311 for index in range(64)]


def record_batches(llm):
    runner, batches = engine_of(llm).runner, []
    forward = runner.forward
    runner.forward = lambda batch: (batches.append(batch), forward(batch))[1]
    return batches


@every_pair
def test_prompts_of_any_length_alone_together_and_reversed(shared, model, variant):
    llm = shared(model, enable_prefix_caching=False)
    prompts = [TEXT[length : 2 * length] for length in (1, 7, 8, 19)] + [TEXT[:40]]
    its = params(variant, max_tokens=10)
    alone = [answer(llm.generate([prompt], its)[0]) for prompt in prompts]
    assert [answer(output) for output in llm.generate(prompts, its)] == alone
    assert [answer(output) for output in llm.generate(prompts[::-1], its)] == alone[::-1]


@pytest.mark.parametrize("variant", ["block", "d2f", "fast_dllm_v1-dual", "fast_dllm_v2-cache", "autoregressive"])
def test_unused_slots_may_hold_nan(shared, variant):
    prompts, its = [TEXT[:5], TEXT[5:7], TEXT[:40]], params(variant, max_tokens=6)
    llm = load("fast-dllm-v2", num_pages=16)
    for tensor in pool_tensors(llm):
        tensor.fill_(torch.nan)
    expected = shared("fast-dllm-v2").generate(prompts, its)
    assert [answer(output) for output in llm.generate(prompts, its)] == [answer(output) for output in expected]


def pool_tensors(llm):
    return [layer.data for layer in engine_of(llm).runner.pool.layers]


def test_a_long_prompt_is_split_within_the_budget_and_costs_no_nfe(shared):
    llm = load("sdar", max_num_batched_tokens=10)
    batches = record_batches(llm)
    output = llm.generate([TEXT], params("block"))[0]
    assert [len(batch.ids) for batch in batches[:8]] == [8] * 8
    assert max(len(batch.ids) for batch in batches) <= 10
    assert answer(output) == answer(shared("sdar").generate([TEXT], params("block"))[0])


def test_a_span_that_cannot_be_split_runs_alone_and_soon():
    llm = load("sdar", max_num_batched_tokens=16)
    batches = record_batches(llm)
    llm.generate([TEXT[:3], TEXT[:40]], [params("block", max_tokens=40, ignore_eos=True), params("d2f")])
    oversized = [(index, len(batch.starts) - 1) for index, batch in enumerate(batches) if len(batch.ids) > 16]
    assert oversized == [(1, 1)]


def test_only_predicted_rows_reach_the_head():
    llm = load("sdar")
    batches = record_batches(llm)
    llm.generate([TEXT[:9]], params("block", max_tokens=3, options={"accept_threshold": None, "steps_per_block": 4}))
    assert [(len(batch.ids), len(batch.wanted)) for batch in batches] == [(12, 3), (4, 2), (4, 1)]


def test_a_quick_request_does_not_wait_and_a_newcomer_joins_the_next_forward():
    llm = script(load("sdar", block_size=32), lambda row: {7: 0.5})
    quick = llm.add_request([1] * 32, SamplingParams(0, 160, decoding_options={"accept_threshold": 0}))
    slow = llm.add_request([2] * 32, SamplingParams(0, 64))
    for _ in range(3):
        llm.step()
    newcomer = llm.add_request([3] * 32, SamplingParams(0, 8))
    outputs, is_prefill = llm.step()
    assert [output.req_id for output in outputs] == [quick, slow, newcomer] and is_prefill
    outputs, is_prefill = llm.step()
    assert [output.finish_reason for output in outputs] == ["length", None, None] and not is_prefill


def test_max_num_reqs_bounds_the_batch():
    llm = load("sdar", max_num_reqs=2)
    batches = record_batches(llm)
    llm.generate([[index] for index in range(5)], params("block"))
    assert max(len(batch.starts) - 1 for batch in batches) == 2


@pytest.mark.parametrize("model", ["sdar", "fast-dllm-v2"])
@pytest.mark.parametrize(
    ("variant", "block_size", "reused"),
    [
        ("block", 8, 16),  # the third block differs, so its first pages must not be shared
        ("bd3lm", 8, 14),  # its grid is counted back from the prompt's end: 6, 14, 22
        ("d2f", 8, 0),  # every row sees the whole prompt
        ("fast_dllm_v1-dual", 8, 0),
    ],
)
def test_prompts_that_share_a_start_share_only_what_is_equal(shared, model, variant, block_size, reused):
    first, second = TEXT[:30], TEXT[:21] + TEXT[40:49]
    its = params(variant, options={"block_size": block_size})
    llm = load(model, page_size=2)
    llm.generate([first], its)
    output = llm.generate([second], its)[0]
    assert output.cached_tokens == reused
    assert answer(output) == answer(shared(model, enable_prefix_caching=False).generate([second], its)[0])


def test_equal_tokens_under_another_visibility_are_not_shared():
    llm = load("fast-dllm-v2", page_size=4)
    each = [params("autoregressive"), params("block"), params("block", options={"block_size": 8}), params("d2f")]
    assert [llm.generate([TEXT[:16]], its)[0].cached_tokens for its in each] == [0, 0, 0, 0]
    assert [llm.generate([TEXT[:16]], its)[0].cached_tokens for its in each] == [16, 16, 16, 16]


@pytest.mark.parametrize("variant", ["multi_bd", "d2f", "fast_dllm_v2", "autoregressive"])
def test_a_shifted_model_finds_its_row_in_a_fully_cached_prompt(variant):
    llm = load("fast-dllm-v2", page_size=8)
    cold, warm = (llm.generate([TEXT[:16]], params(variant))[0] for _ in range(2))
    assert warm.cached_tokens == 16 and answer(warm) == answer(cold)


def test_requests_that_arrive_together_compute_their_prefix_once():
    llm = load("sdar", page_size=8)
    outputs = llm.generate([[*TEXT[:48], index] for index in range(5)], params("block"))
    assert [output.cached_tokens for output in outputs] == [0, 48, 48, 48, 48]


def test_a_block_still_being_written_is_not_shared(shared):
    llm, prompt = load("sdar", page_size=16), TEXT[:21]
    each = [params("block", 1.0, 30, seed=seed, options={"block_size": 8}) for seed in (1, 2)]
    llm.add_request(prompt, each[0])
    llm.step()
    llm.add_request(prompt, each[1])
    outputs = sorted(drain(llm), key=lambda output: output.req_id)
    expected = shared("sdar", enable_prefix_caching=False).generate([prompt] * 2, each)
    assert outputs[1].cached_tokens == 16
    assert [answer(output) for output in outputs] == [answer(output) for output in expected]


@pytest.mark.parametrize("variant", ["block", "multi_bd", "edit", "dmax"])
def test_stored_kv_is_that_of_the_final_tokens(variant):
    decoded, prefilled = (load("sdar", page_size=4, num_pages=16) for _ in range(2))
    output = decoded.generate([TEXT[:6]], params(variant, max_tokens=30, ignore_eos=True))[0]
    prefilled.generate([TEXT[:6] + output.token_ids[:14]], params("block", max_tokens=1))
    for ours, fresh in zip(pool_tensors(decoded), pool_tensors(prefilled), strict=True):
        slots = ours.shape.index(17 * 4)
        torch.testing.assert_close(ours.narrow(slots, 0, 20), fresh.narrow(slots, 0, 20), atol=1e-4, rtol=0)


def test_idle_pages_go_before_a_request_is_preempted():
    llm = load("sdar", page_size=4, num_pages=20)
    llm.generate([TEXT], params("block", max_tokens=4))
    assert (llm.stats().pages_idle, llm.stats().pages_in_use) == (16, 0)
    outputs = llm.generate([[1], [2]], params("block", max_tokens=30, ignore_eos=True))
    assert [output.preemptions for output in outputs] == [0, 0]


def test_the_oldest_request_is_never_preempted():
    llm = load("sdar", page_size=4, num_pages=9)
    outputs = llm.generate([[1], [2], [3]], params("block", max_tokens=30, ignore_eos=True))
    assert outputs[0].preemptions == 0 and outputs[2].preemptions > 0


def test_a_request_that_can_never_fit_is_refused_at_once():
    llm = load("sdar", page_size=4, num_pages=5)
    assert llm.generate([[1] * 5], params("block", max_tokens=15, ignore_eos=True))[0].finish_reason == "length"
    with pytest.raises(UsageError, match=r"can never fit.* 6 K/V pages, and the pool has 5"):
        llm.add_request([1] * 5, params("block", max_tokens=16))
    assert llm.is_finished()


@pytest.mark.parametrize("when", ["queued", "prefilling", "denoising", "skipped", "preempted"])
def test_abort_gives_one_ending_and_frees_the_pages(when):
    llm = load("sdar", max_num_batched_tokens=16, page_size=4)
    its = params("block", max_tokens=40, ignore_eos=True)
    if when == "skipped":
        llm.add_request(TEXT[:5], params("block", max_tokens=8, options={"block_size": 13}))
    req_id = llm.add_request(TEXT, its)
    for _ in range({"queued": 0, "prefilling": 2, "skipped": 1}.get(when, 6)):
        llm.step()
    assert when != "preempted" or preempt(llm, req_id)
    assert llm.abort_request(req_id) and not llm.abort_request(req_id)
    assert llm.stats().pages_in_use == (4 if when == "skipped" else 0)
    assert [output.finish_reason for output in llm.step()[0] if output.req_id == req_id] == ["aborted"]
    assert req_id not in [output.req_id for output in drain(llm)]


@pytest.mark.parametrize("budget", [20, 64, 100])
def test_requests_take_turns_when_the_budget_is_short(shared, budget):
    llm, its = load("llada", max_num_batched_tokens=budget), params("semi_ar", max_tokens=24, ignore_eos=True)
    prompts = [TEXT[index : index + 8] for index in range(8)] + [TEXT[:2]]
    ids, turns, ended = [llm.add_request(prompt, its) for prompt in prompts], [], {}
    while not llm.is_finished():
        outputs = llm.step()[0]
        turns += [output.req_id for output in outputs]
        ended |= {output.req_id: answer(output) for output in outputs if output.is_finished}
    assert turns[: 5 * len(ids)] == ids * 5
    assert [ended[req_id] for req_id in ids] == [answer(output) for output in shared("llada").generate(prompts, its)]


def test_a_short_request_passes_long_ones_that_fill_every_step():
    llm = load("llada", max_num_batched_tokens=128)
    for index in range(16):
        llm.add_request([index] * 8, params("semi_ar", max_tokens=56, ignore_eos=True))
    llm.step()
    short = llm.add_request([1], params("semi_ar", max_tokens=1))
    steps = next(step for step in range(1, 1000) if short in [output.req_id for output in llm.step()[0]])
    assert steps <= 8


def test_a_stream_of_newcomers_does_not_hold_up_a_running_request():
    llm = load("sdar", max_num_batched_tokens=8, max_num_reqs=4)
    running = llm.add_request([1], params("block", max_tokens=40, ignore_eos=True))
    for index in range(40):
        llm.add_request([index] * 7, params("block", max_tokens=1))
    turns = [running in [output.req_id for output in llm.step()[0]] for _ in range(20)]
    assert all(any(turns[start : start + 5]) for start in range(15))


def test_the_oldest_finishes_when_both_the_budget_and_the_pages_are_short(shared):
    llm, its = load("sdar", page_size=4, num_pages=12, max_num_batched_tokens=9), params("block", max_tokens=30)
    prompts = [TEXT[index : 2 * index] for index in range(1, 8)]
    outputs = llm.generate(prompts, its)
    assert outputs[0].preemptions == 0 < sum(output.preemptions for output in outputs)
    assert [answer(output) for output in outputs] == [answer(each) for each in shared("sdar").generate(prompts, its)]


SHORT_OF = {
    "rows": {"max_num_batched_tokens": 128},
    "seats": {"max_num_reqs": 4},
    "pages": {"page_size": 4, "num_pages": 48},
}


@pytest.mark.parametrize("options", SHORT_OF.values(), ids=SHORT_OF)
def test_a_group_of_many_answers_delays_a_newcomer_no_more_than_one_request(shared, options):
    llm, its = load("llada", **options), params("semi_ar", max_tokens=24, ignore_eos=True)
    prompts = [TEXT[index : index + 8] for index in range(16)]
    ids = [llm.add_request(prompt, its, group="many") for prompt in prompts]
    llm.step()
    short = llm.add_request([1] * 14, params("semi_ar", max_tokens=2, ignore_eos=True))
    steps = next(step for step in range(1, 999) if any(o.req_id == short and o.is_finished for o in llm.step()[0]))
    assert steps <= 4
    ended = {output.req_id: answer(output) for output in drain(llm)}
    assert [ended[req_id] for req_id in ids] == [answer(output) for output in shared("llada").generate(prompts, its)]


def test_a_group_alone_fills_the_budget_and_two_groups_even_out():
    llm, its = load("llada", max_num_reqs=6, max_num_batched_tokens=128), params("semi_ar", max_tokens=24)
    first = [llm.add_request([index] * 8, its, group=1) for index in range(8)]
    assert len(llm.step()[0]) == 4
    second = [llm.add_request([index] * 8, its, group=2) for index in range(8)]
    for _ in range(4):
        llm.step()
    assert running(llm) == first[:3] + second[:3]
