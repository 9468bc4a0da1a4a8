"""`structured_outputs` holds under every strategy, and under all that the engine does to a request."""

import dataclasses
import json
import pickle
import random
import re

import jsonschema
import pytest
from tokenizers import Tokenizer, decoders, models

from diffulex import Diffulex, SamplingParams, UsageError
from diffulex.plugins import registry
from diffulex.strategies.block import BlockDiffusion
from diffulex.text.constraints import automaton_of
from support import answer, drain, engine_of, load, preempt
from support.gemma_oracle import build_gemma
from support.pairs import VARIANTS, params
from support.patterns import in_process, random_regex, random_schema  # noqa: F401

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore:.*not trained for")]

PROMPT = [17, 250, 3, 99, 141]
PATTERN = {"regex": r"\{(é|日[a-c]+), (\d{1,2}|no thing)(;[^;]*)?\}"}
MOVING = ("daedal", "indel")
OTHERS = sorted({*registry.strategy_names()} - {name for name, _ in VARIANTS.values()} - {*MOVING, "diffusion_gemma"})


def assert_matches(output, pattern):
    assert output.error is None
    if "json" in pattern:
        jsonschema.validate(json.loads(output.text), pattern["json"])
    else:
        assert re.fullmatch(pattern["regex"], output.text) and "\ufffd" not in output.text


@pytest.mark.parametrize("variant", [*VARIANTS, *OTHERS])
def test_every_strategy_matches_and_scheduling_changes_no_token(shared, variant):
    own = params(variant) if variant in VARIANTS else SamplingParams(0, 14, decoding_strategy=variant)
    greedy = dataclasses.replace(own, structured_outputs=PATTERN, seed=1)
    requests = [greedy, dataclasses.replace(greedy, temperature=1.2, top_p=0.8, min_tokens=11)]
    llm = shared("fast-dllm-v2")
    expected = llm.generate([PROMPT] * 2, requests)
    for output in expected:
        assert_matches(output, PATTERN)
    assert len(expected[1].token_ids) >= 11
    ids = [llm.add_request(PROMPT, dataclasses.replace(each, speculative_steps=3)) for each in requests]
    llm.add_request(PROMPT, SamplingParams(0, 3))
    ended = [output for _ in range(3) for output in llm.step()[0] if output.is_finished]
    preempt(llm, ids[0])
    ended = {output.req_id: output for output in ended + drain(llm)}
    assert [ended[each].token_ids for each in ids] == [output.token_ids for output in expected]


@pytest.mark.slow
def test_a_strategy_that_rewrites_its_whole_canvas_matches(tmp_path):
    build_gemma(tmp_path)
    llm = Diffulex(tmp_path, device="cpu", dtype="float32", canvas_length=8, max_denoising_steps=4, num_pages=16)
    for output in llm.generate([PROMPT], SamplingParams(1, 20, n=3, seed=0, structured_outputs=PATTERN)):
        assert_matches(output, PATTERN)


@pytest.mark.slow
def test_random_patterns_in_one_batch_match_and_equal_their_solo_runs(shared):
    rng, llm = random.Random(0), shared("fast-dllm-v2")
    patterns = [{"regex": random_regex(rng)} for _ in range(12)] + [{"json": random_schema(rng, 1)} for _ in range(8)]
    variants = ["block", "multi_bd", "timestep", "edit", "dmax", "wino", "semi_ar-guided"]
    requests = [
        params(rng.choice(variants), rng.choice([0, 1]), 80 if "json" in each else 24, seed=0, structured_outputs=each)
        for each in patterns
    ]
    outputs = llm.generate([PROMPT] * len(requests), requests)
    for output, pattern in zip(outputs, patterns, strict=True):
        assert_matches(output, pattern)
    for index in (0, 5, 13):
        assert answer(llm.generate([PROMPT], requests[index])[0]) == answer(outputs[index])


def test_other_requests_in_the_batch_keep_their_tokens(shared):
    llm = shared("fast-dllm-v2")
    others = [params("block", 1, seed=3), params("semi_ar-guided"), params("block", logit_bias={5: 3})]
    constrained = [params(variant, structured_outputs=PATTERN) for variant in ("semi_ar-guided", "wino")]
    mixed = llm.generate([PROMPT] * 5, [constrained[0], *others, constrained[1]])
    assert [*map(answer, mixed[1:4])] == [*map(answer, llm.generate([PROMPT] * 3, others))]


def test_a_checked_draft_gives_the_autoregressive_answer(shared):
    asked = SamplingParams(0, 20, structured_outputs=PATTERN, decoding_strategy="autoregressive")
    drafted = dataclasses.replace(asked, decoding_strategy="self_speculation", decoding_options={"block_size": 4})
    plain, checked = shared("nemotron-diffusion").generate([PROMPT] * 2, [asked, drafted])
    assert checked.token_ids == plain.token_ids


def test_holes_together_are_the_answer(shared):
    asked = params("semi_ar", structured_outputs={"regex": r"\d\dé+"})
    [output] = shared("llada").generate([[17, None, None, None, 99, None, None, None, 3]], asked)
    assert re.fullmatch(r"\d\déé", output.text)
    with pytest.raises(UsageError, match="No answer of exactly 3 tokens"):
        shared("llada").generate([[17, None, None, None]], asked)


def test_an_answer_needs_only_room_for_its_tokens_and_says_whether_the_limit_ended_it(shared):
    def run(pattern, most):
        [output] = shared("sdar").generate([PROMPT], SamplingParams(0, most, structured_outputs=pattern))
        return output.text, output.finish_reason

    assert run({"choice": [" the many", "x.y"]}, 2) == (" the many", "stop")
    assert run({"choice": ["x.y"]}, 9) == ("x.y", "eos")
    assert run({"regex": "x{3,}"}, 3) == ("xxx", "length")
    with pytest.raises(UsageError, match="No answer of at most 2 tokens"):
        run({"choice": ["x.y"]}, 2)


def test_controls_and_a_constraint_compose(shared):
    llm = shared("sdar")
    x, y, z = llm.tokenizer.convert_tokens_to_ids([*"xyz"])

    def run(**controls):
        return llm.generate([PROMPT], SamplingParams(0, 6, structured_outputs={"regex": "xx|yy|z+"}, **controls))[
            0
        ].text

    assert run(allowed_token_ids=[y, 318]) == run(logit_bias={x: -100, z: -100}) == "yy"
    assert run(allowed_token_ids=[x, z]) == "z" * 6
    assert run(logit_bias={x: 100}, stop_token_ids=[y], ignore_eos=True) == "xx"
    with pytest.raises(UsageError, match="No answer of 3 to 6 tokens"):
        run(logit_bias={z: -float("inf")}, min_tokens=3)


def test_a_token_that_the_pattern_dictates_has_no_surprise(shared):
    asked = SamplingParams(1, 8, logprobs=2, seed=0, structured_outputs={"regex": "x[yz]"})
    [output] = shared("sdar").generate([PROMPT], asked)
    assert output.logprobs[0] == pytest.approx(0, abs=1e-5) and output.logprobs[1] < 0


@pytest.mark.parametrize("name", MOVING)
def test_a_strategy_that_moves_tokens_refuses_by_name(shared, name):
    with pytest.raises(UsageError, match=f"{name} moves tokens"):
        shared("llada22" if name == "indel" else "llada").generate(
            [PROMPT], SamplingParams(decoding_strategy=name, structured_outputs=PATTERN)
        )


@pytest.mark.parametrize("at", [0, -1])
def test_a_strategy_that_writes_its_own_tokens_fails_before_they_stream(shared, at):
    class Wilful(BlockDiffusion):
        def denoise(self, seq, block, prediction):
            seq.write(seq.masked(block.start, block.end)[at], 70)

    asked = SamplingParams(0, 40, decoding_strategy=Wilful, structured_outputs={"regex": "x+"})
    [output] = shared("sdar").generate([PROMPT], asked)
    assert "Wilful is at fault" in output.error and "no match of structured_outputs" in output.error
    assert output.text == ""


def test_a_job_carries_its_constraint_to_another_process():
    llm = load("sdar")
    job = pickle.loads(pickle.dumps(llm._intake(PROMPT, params("block", structured_outputs=PATTERN))))
    output = engine_of(llm).add(job)
    while not output.is_finished:
        engine_of(llm).step()
    assert_matches(output, PATTERN)


def test_a_tokenizer_that_drops_the_first_space_and_falls_back_on_bytes(shared):
    from transformers import PreTrainedTokenizerFast

    pieces = ["a", "▁a", "▁", "<0xC3>", "<0xA9>", "</s>"]
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    model = dataclasses.replace(shared("sdar").config.model, num_tokens=6, stop_ids=frozenset([5]), mask_token_id=None)
    asked = SamplingParams(structured_outputs={"regex": "a[ é]a?"})
    automaton = automaton_of(PreTrainedTokenizerFast(tokenizer_object=backend), model, asked, False)
    for ids in ([1, 1], [0, 1], [2, 0, 2], [2, 1, 2], [1, 3, 4, 0], [1, 3], [0, 0]):
        state = 1
        for token in ids:
            state = automaton.moves[automaton.classes[token], state]
        assert automaton.accepts[state] == bool(re.fullmatch("a[ é]a?", backend.decode(ids))), ids


@pytest.mark.parametrize(
    "given", [{}, {"grammar": "a"}, {"regex": "a", "choice": ["a"]}, {"choice": []}, {"choice": [1]}, {"json": "{"}]
)
def test_anything_but_one_pattern_is_refused(given):
    with pytest.raises(UsageError, match="structured_outputs"):
        SamplingParams(structured_outputs=given)
