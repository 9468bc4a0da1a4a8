"""The corners that no golden case reaches, on models whose probabilities are scripted."""

import pytest

from diffulex import SamplingParams
from support import EOS, MASK, drain, engine_of, load, script
from support.pairs import ANY_MODEL, VARIANTS, params

pytestmark = pytest.mark.filterwarnings("ignore:.*not trained for")

PROMPT = [1] * 8
MASKED = [variant for variant in VARIANTS if variant != "autoregressive"]
THRESHOLDED = ["block", "multi_bd", "d2f", "fast_dllm_v1", "fast_dllm_v2", "edit", "dmax"]


def model_for(strategy, probabilities, **options):
    """`probabilities` takes an offset from the prompt's end."""
    shift = strategy == "fast_dllm_v2"
    llm = load("fast-dllm-v2" if shift else "sdar", decoding_strategy=strategy, **options)
    return script(llm, lambda row: probabilities(row + shift - len(PROMPT)))


def order(output):
    steps = {}
    for write in output.trace:
        steps.setdefault(write.step, []).append(write.offset)
    return [sorted(step) for step in steps.values()]


@pytest.mark.parametrize("strategy", THRESHOLDED)
def test_flat_logits_end_in_one_step_a_token_with_ties_to_the_left_and_the_lowest_id(strategy):
    no_editing = {"max_post_edit_steps": 0} if strategy == "edit" else {}
    llm = model_for(strategy, lambda _: {0: 1 / 320}, block_size=8, accept_threshold=0.99, **no_editing)
    output = llm.generate([PROMPT], SamplingParams(0, 8, trace=True))[0]
    assert (output.token_ids, output.nfe) == ([0] * 8, 8)
    assert order(output) == [[offset] for offset in range(8)]
    assert {write.how for write in output.trace} == {"forced"}


def loaded_for(variant):
    return load("sdar" if variant in ANY_MODEL else "fast-dllm-v2")


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("variant", MASKED)
def test_the_mask_is_never_a_candidate(variant, temperature):
    llm = script(loaded_for(variant), lambda _: {MASK: 0.9, 7: 0.1})
    assert llm.generate([PROMPT], params(variant, temperature))[0].token_ids == [7] * 14


@pytest.mark.parametrize("variant", MASKED)
def test_a_mask_or_an_eos_in_the_prompt_is_just_a_token(variant):
    llm = script(loaded_for(variant), lambda _: {7: 0.99})
    prompt = [5, EOS, 5, 5, EOS, MASK, 5]
    request = engine_of(llm).requests[llm.add_request(prompt, params(variant))]
    assert drain(llm)[0].token_ids == [7] * 14
    assert request.course.seq.tokens[:7] == prompt


@pytest.mark.parametrize(
    ("strategy", "first_step"),
    [("block", 1), ("multi_bd", 1), ("d2f", 1), ("edit", 1), ("fast_dllm_v1", 8), ("dmax", 8)],
)
def test_a_confidence_equal_to_the_threshold(strategy, first_step):
    llm = model_for(strategy, lambda _: {7: 0.5, 9: 0.5}, block_size=8, accept_threshold=0.5)
    output = llm.generate([PROMPT], SamplingParams(0, 8, trace=True))[0]
    assert output.trace[0].confidence == 0.5
    assert len(order(output)[0]) == first_step


def test_an_eos_as_the_first_token_ends_its_request_while_another_runs():
    llm = script(load("sdar"), lambda row: {EOS if row == 4 else 7: 0.99})
    empty, other = llm.generate([[1] * 4, PROMPT], SamplingParams(0, 12))
    assert (empty.text, empty.token_ids, empty.finish_reason, empty.nfe) == ("", [], "eos", 1)
    assert (other.token_ids, other.nfe) == ([7] * 12, 3)


@pytest.mark.parametrize("strategy", ["block", "multi_bd", "d2f", "fast_dllm_v1"])
def test_work_ends_once_all_before_the_eos_is_filled(strategy):
    special = {5: {EOS: 0.99}, 3: {7: 0.6}, 6: {7: 0.1}, 7: {7: 0.1}}
    llm = model_for(strategy, lambda offset: special.get(offset, {7: 0.99}), block_size=8)
    output = llm.generate([PROMPT], SamplingParams(0, 256, trace=True))[0]
    assert (output.token_ids, output.finish_reason) == ([7] * 5, "eos")
    assert order(output) == [[0, 1, 2, 4, 5], [3]]


def test_dream_reads_confidence_after_temperature_and_top_p():
    llm = model_for("timestep", lambda offset: {7: [0.6, 0.7, 0.8][offset]})
    first = [
        order(llm.generate([PROMPT], SamplingParams(temperature, 3, top_p=0.9, seed=0, trace=True))[0])[0]
        for temperature in (0.1, 0)
    ]
    assert first == [[0], [2]]


@pytest.mark.parametrize(
    ("strategy", "options", "confidence"),
    [
        ("semi_ar", {}, 0.6),
        ("bd3lm", {}, 0.6),
        ("dmax", {}, 0.6),
        ("fast_dllm_v1", {}, 0.6),
        ("block", {}, 0.36 / 0.52),
        ("multi_bd", {}, 0.36 / 0.52),
        ("block", {"confidence_from": "filtered"}, 1),
        ("d2f", {}, 1),
        ("timestep", {}, 1),
        ("edit", {}, 1),
    ],
)
def test_each_strategy_reads_confidence_where_its_authors_do(strategy, options, confidence):
    llm = model_for(strategy, lambda _: {7: 0.6, 9: 0.4}, **options)
    output = llm.generate([PROMPT], SamplingParams(0.5, 4, top_k=1, trace=True))[0]
    assert output.trace[0].confidence == pytest.approx(confidence, abs=1e-5)


def test_the_seed_of_fast_dllm_v2_is_an_argmax_at_any_temperature():
    llm = model_for("fast_dllm_v2", lambda _: {7: 0.01}, block_size=8)
    tokens = llm.generate([PROMPT], SamplingParams(5, 24, ignore_eos=True, seed=0))[0].token_ids
    assert tokens[::8] == [7, 7, 7] and tokens.count(7) < 6


@pytest.mark.parametrize("strategy", ["block", "semi_ar", "bd3lm"])
def test_a_requests_block_size_sets_its_schedule(strategy):
    llm = model_for(strategy, lambda _: {7: 0.5}, block_size=32)
    its = SamplingParams(0, 16, trace=True, decoding_options={"block_size": 8, "steps_per_block": 8})
    assert order(llm.generate([PROMPT], its)[0]) == [[offset] for offset in range(16)]


@pytest.mark.parametrize("strategy", ["edit", "dmax"])
def test_an_eos_that_is_edited_away_neither_stops_nor_streams(strategy):
    said = {"first": EOS}
    llm = model_for(strategy, lambda offset: {7: 0.3} if offset else {said["first"]: 0.99}, block_size=4)
    llm.add_request(PROMPT, SamplingParams(0, 4, trace=True))
    [output] = llm.step()[0]
    assert output.draft_ids[0] == EOS and not output.is_finished
    said["first"] = 9
    while not output.is_finished:
        assert output.token_ids == []
        llm.step()
    assert output.token_ids == [9, 7, 7, 7]
    assert [write.how for write in output.trace if write.offset == 0] == ["accepted", "edited"]


def test_dmax_leaves_no_mask_when_its_threshold_is_above_its_convergence_test():
    llm = model_for("dmax", lambda _: {7: 0.93}, block_size=4, accept_threshold=0.95)
    assert llm.generate([PROMPT], SamplingParams(0, 8))[0].token_ids == [7] * 8
