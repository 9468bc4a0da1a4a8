"""Layer stages and planes, beyond the golden cases of tests/strategies/."""

import dataclasses
from dataclasses import dataclass

import pytest
import torch

from diffulex import FoldedAttention, Forward, FreshRows, KeptKeys, SamplingParams, UsageError, Wants
from diffulex.check import CheckFailed, check_strategy
from diffulex.strategies.dllm_cache import DLLMCache, movement
from diffulex.strategies.semi_ar import SemiAR
from diffulex.strategies.sparse_dllm import SparseDLLM
from support import MASK, adapter, answer, case_params, decode_file, drain, engine_of, load, run_golden, run_preempted
from support.graphs import tape
from support.stock import run_stock, stock

pytestmark = pytest.mark.filterwarnings("ignore:.*not trained for")

PROMPT = [17, 250, 3, 99, 141, 58, 188, 7, 31]
METHODS = {
    "dllm_cache": {"block_size": 4, "prompt_refresh_every": 5, "refresh_every": 3},
    "sparse_dllm": {"block_size": 6},
    "d2_cache": {"mask_rows": 3},
    "klass": {"block_size": 6, "kl_threshold": 1.0, "accept_threshold": 0.5},
}


def params(strategy, options=None, max_tokens=12, **more):
    options = METHODS.get(strategy, {}) if options is None else options
    return SamplingParams(0, max_tokens, ignore_eos=True, decoding_strategy=strategy, decoding_options=options, **more)


def mixed(llm, preempted=False):
    """Two requests of each method, of unequal lengths, and an ordinary one among them."""
    names = [*METHODS, "fast_dllm_v1", *METHODS]
    prompts = [PROMPT[index % 4 :] for index in range(len(names))]
    each = [params(name, None, 12 - index % 3) for index, name in enumerate(names)]
    outputs = run_preempted(llm, prompts, each) if preempted else llm.generate(prompts, each)
    assert [output.error for output in outputs] == [None] * len(names)
    return [answer(output) for output in outputs]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="With a GPU, real graphs are tested instead.")
def test_recorded_triton_kernels_serve_other_steps_and_never_wait_for_the_host(monkeypatch):
    """The tape refuses any op that reads a value on the host, and replays no Python."""
    pytest.importorskip("triton")
    monkeypatch.setattr("diffulex.engine.run.runner.MAX_BLOCK_SIZE", 0)
    options = {"max_num_batched_tokens": 32, "max_num_reqs": 3, "max_model_len": 16, "page_size": 8, "num_pages": 16}
    each = [
        params("dllm_cache", {"refresh_ratio": 0.5}, 4, logprobs=0, max_nfe=3),
        params("sparse_dllm", {"block_size": 3}, 4, logprobs=0, max_nfe=3),
        params("d2_cache", {"mask_rows": 2}, 4, logprobs=0, max_nfe=3),
    ]
    llm, exact = load("llada", kernels="triton", **options), load("llada", **options)
    engine_of(llm).runner.capture(tape, at_once=False)
    ours, theirs = (it.generate([PROMPT[:3]] * 3, each) for it in (llm, exact))
    assert [output.error for output in ours] == [None] * 3
    for one, other in zip(ours, theirs, strict=True):
        assert one.draft_ids == other.draft_ids
        logprobs = ([it.logprob for it in output.samples + output.tail if it] for output in (one, other))
        assert next(logprobs) == pytest.approx(next(logprobs), abs=1e-3)


def test_planes_share_an_int8_pool_and_survive_swapping():
    alone = load("dream", max_num_reqs=1, kv_cache_dtype="int8")
    tight = load("dream", page_size=3, kv_cache_dtype="int8")
    assert mixed(tight, preempted=True) == mixed(alone) and tight.stats().preemptions and not tight.stats().pages_in_use
    tight.generate([PROMPT], params("semi_ar", {}, 1))
    assert engine_of(tight).runner._swapped == {}


def test_planes_in_bfloat16_survive_swapping():
    """One request at a time, since a neighbour would change the rounding."""
    llm = load("dream", dtype="bfloat16", max_num_reqs=1, enable_prefix_caching=False)
    assert mixed(llm, preempted=True) == mixed(llm)


def test_the_rows_that_a_layer_chooses_keep_their_own_adapters():
    llm, names = load("llada"), [None, "llada-ffout", "llada-d2f"]
    for name in names[1:]:
        llm.load_adapter(name, adapter(name))
    together = llm.generate([PROMPT] * 3, [params("dllm_cache", adapter=name) for name in names])
    for name, output in zip(names, together, strict=True):
        own = load("llada", lora_path=name and adapter(name))
        assert answer(output) == answer(own.generate([PROMPT], params("dllm_cache"))[0])


def test_planes_count_towards_a_request_that_can_never_fit():
    llm = load("dream", page_size=4, num_pages=6)
    assert llm.generate([PROMPT], params("semi_ar", {}))[0].finish_reason == "length"
    with pytest.raises(UsageError, match=r"can never fit.*with their planes"):
        llm.add_request(PROMPT, params("dllm_cache"))


def test_an_aborted_or_outdated_request_leaves_nothing_on_the_host():
    llm = load("llada")
    engine, ids = engine_of(llm), [llm.add_request(PROMPT, params("dllm_cache")) for _ in range(3)]
    llm.step()
    for req_id in ids[1:]:
        engine.scheduler.preempt(engine.requests[req_id])
    llm.abort_request(ids[1])
    llm.reset_prefix_cache()
    assert sorted(output.finish_reason for output in drain(llm)) == ["aborted", "length", "length"]
    assert engine.runner._swapped == {} and llm.stats().pages_in_use == 0


@pytest.mark.parametrize("is_out", [False, True])
def test_a_swap_that_was_interrupted_is_not_made_again(is_out):
    llm = load("llada", page_size=4, num_pages=64)
    engine, ids = engine_of(llm), [llm.add_request(PROMPT, params("dllm_cache")) for _ in range(2)]
    launch, launched = engine.runner.launch, []

    def interrupted(work):
        launched.append([swap for swap in work.swaps if swap.slots is not None])
        ticket = launch(work)
        if len(launched) == 1:
            raise KeyboardInterrupt
        return ticket

    llm.step()
    engine.scheduler.preempt(engine.requests[ids[1]])
    engine.scheduler.waiting.discard(engine.requests[ids[1]])
    if not is_out:
        llm.step()
        engine.scheduler.add(engine.requests[ids[1]])
    engine.runner.launch = interrupted
    with pytest.raises(KeyboardInterrupt):
        llm.step()
    for req_id in ids:
        llm.abort_request(req_id)
    [output] = llm.generate([PROMPT], params("dllm_cache"))
    assert [swap.is_out for swaps in launched for swap in swaps] == [is_out] and engine.runner._swapped == {}
    assert answer(output) == answer(load("llada").generate([PROMPT], params("dllm_cache"))[0])


def test_a_swap_adds_no_work_and_skipped_layers_are_not_counted():
    case = decode_file("dllm_cache.llada")["cases"][0]
    [alone] = run_golden(load("llada", decoding_strategy="dllm_cache"), [case])
    tight = load("llada", decoding_strategy="dllm_cache", page_size=1)
    req_id = tight.add_request(case["prompt_ids"], case_params(case))
    while not (output := tight.step()[0][0]).is_finished:
        engine_of(tight).scheduler.preempt(engine_of(tight).requests[req_id])
    # Of three layers the last two compute 4 of the answer's 16 rows, except in steps 0, 7 and 14.
    assert (output.preemptions, output.positions_computed) == (15, alone.positions_computed)
    assert alone.positions_computed == 17 + 2 * 16 + 13 * (16 + 4 + 4) // 3


def stepped(strategy, model="dream"):
    """The predictions that a subclass of `semi_ar` gets in its first two steps, and what they were fed."""
    seen = []

    @dataclass(frozen=True, kw_only=True)
    class Noting(strategy):
        def apply(self, seq, state, prediction):
            seen.append((seq.tokens[:], prediction))
            super().apply(seq, state, prediction)

    assert load(model).generate([PROMPT], params(Noting, {}, 6, max_nfe=2))[0].error is None
    return seen


def test_the_fold_and_the_drift_are_those_of_transformers():
    @dataclass(frozen=True, kw_only=True)
    class Asking(SemiAR):
        planes = ("outputs",)

        def plan(self, seq, state):
            stage = FoldedAttention(function=lambda values, spread: spread)
            return dataclasses.replace(super().plan(seq, state), layers=stage, wants=Wants(kl=True))

    (first, opening), (second, prediction) = stepped(Asking)
    before, after = (run_stock(stock("dream"), ids, None, output_attentions=True) for ids in (first, second))
    product = torch.linalg.multi_dot([each[0].mean(0) for each in reversed(after.attentions)])
    assert prediction.folded == pytest.approx(product.sum(0).tolist(), abs=1e-4)
    p, q = (it.logits[0].index_fill(1, torch.tensor([MASK]), -1e9).softmax(1) for it in (after, before))
    assert prediction.kl == pytest.approx(
        {at: float((p * ((p + 1e-12) / (q + 1e-12)).log())[at - 1].sum()) for at in prediction.kl}, abs=1e-3
    )
    assert set(opening.kl.values()) == {torch.inf}


def test_keys_that_tie_are_kept_from_the_left():
    @dataclass(frozen=True, kw_only=True)
    class Flat(SparseDLLM):
        def plan(self, seq, state):
            plan = super().plan(seq, state)
            stage = plan.layers and dataclasses.replace(plan.layers, function=torch.zeros_like, arguments=())
            return dataclasses.replace(plan, layers=stage)

    pools = []
    for strategy, options in ((Flat, {"block_size": 4}), ("semi_ar", {"block_size": 4})):
        (llm := load("llada")).generate([PROMPT], params(strategy, options, max_nfe=2))
        pools.append(engine_of(llm).runner.pool.layers[1][:, :, :8])
    torch.testing.assert_close(*pools)


def raising(*_):
    raise KeyError("mine")


FAULTS = {
    "raises": (FoldedAttention(function=raising), "KeyError"),
    "shape": (FoldedAttention(function=lambda values, _: values[0]), "must give a tensor of the shape"),
    "no plane": (FreshRows(always=range(9)), "needs the plane 'deltas'"),
    "outside": (KeptKeys(queries=range(2), among=[0, 99], count=1, function=abs), "`layers.among` runs from 0 to 99"),
    "too many": (KeptKeys(queries=range(2), among=[0], count=2, function=abs), "`layers.count`"),
    "not a stage": (raising, "must be a FreshRows"),
}


@pytest.mark.parametrize(("stage", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_stage_fails_its_own_request_alone(shared, stage, cause):
    @dataclass(frozen=True, kw_only=True)
    class Faulty(SemiAR):
        def plan(self, seq, state):
            return Forward(0, seq.limit, seq.limit, [seq.first_masked], layers=stage)

    llm = shared("llada")
    faulty, healthy = llm.generate([PROMPT] * 2, [params(Faulty, {}), params("d2_cache")])
    assert "Faulty is at fault" in faulty.error and cause in faulty.error
    assert answer(healthy) == answer(llm.generate([PROMPT], params("d2_cache"))[0])


def prying(new, stored):
    return movement(new, stored).roll(1, 0)


@dataclass(frozen=True, kw_only=True)
class Prying(DLLMCache):
    def plan(self, seq, state):
        plan = super().plan(seq, state)
        return dataclasses.replace(plan, layers=dataclasses.replace(plan.layers, function=prying))


@dataclass(frozen=True, kw_only=True)
class Forgetful(DLLMCache):
    """After a loss it computes the K/V again, but takes the deltas for granted."""

    def plan(self, seq, state):
        plan = super().plan(seq, state)
        is_rebuild = not state.cached and state.blocks[1].steps
        return dataclasses.replace(plan, layers=FreshRows(always=range(0))) if is_rebuild else plan


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "cause"), [(Prying, "in one batch"), (Forgetful, "a change to the model.*deltas")]
)
def test_the_checker_catches_a_stage_that_reads_another_request_and_a_plane_that_is_not_rebuilt(strategy, cause):
    with pytest.raises(CheckFailed, match=cause):
        check_strategy(strategy, block_size=4)
