"""Hidden states and attention weights are transformers', however the request is scheduled."""

import dataclasses
import re

import pytest
import torch

from diffulex import Diffulex, SamplingParams, UsageError
from support import MASK, answer, engine_of, load, preempt
from support.gemma_oracle import build_gemma
from support.pairs import VARIANTS, params
from support.stock import run_stock, stock

pytestmark = pytest.mark.filterwarnings("ignore:.*not trained for")

PROMPT = [17, 250, 3, 99, 141, 58, 188, 7, 31, 200]
EVERYTHING = {"output_hidden_states": True, "output_attentions": True, "ignore_eos": True}


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


def assert_same_activations(ours, theirs):
    assert [(each.step, each.positions, each.input_ids) for each in ours.activations] == [
        (each.step, each.positions, each.input_ids) for each in theirs.activations
    ]
    for one, other in zip(ours.activations, theirs.activations, strict=True):
        assert_close((one.hidden_states, one.attentions), (other.hidden_states, other.attentions))


@pytest.mark.parametrize("kernels", [None, "torch"])
@pytest.mark.parametrize(
    ("name", "variant", "block"), [("sdar", "block", 4), ("fast-dllm-v2", "block", 4), ("dream", "semi_ar", None)]
)
def test_they_are_those_of_transformers(shared, name, variant, block, kernels):
    llm = shared(name, page_size=3, max_num_batched_tokens=7, kernels=kernels)
    its = params(variant, max_tokens=6, logprobs=0, **EVERYTHING)
    output = llm.generate([[5, 6, 7], PROMPT], its)[1]
    assert [step.step for step in output.activations] == list(range(1, output.steps + 1))
    assert output.activations[0].positions == list(range(12 if block else 16))
    for step in output.activations:
        written = [each.token if each.step < step.step else MASK for each in output.samples]
        assert step.input_ids == (PROMPT + written)[: len(step.input_ids)]
        theirs = run_stock(stock(name), step.input_ids, block, output_hidden_states=True, output_attentions=True)
        assert_close(step.hidden_states, {i: each[0, step.positions] for i, each in enumerate(theirs.hidden_states)})
        assert_close(step.attentions, {i: each[0][:, step.positions] for i, each in enumerate(theirs.attentions)})


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_warm_cache_a_batch_split_spans_speculation_and_preemption_change_nothing(shared, variant):
    its = params(variant, max_tokens=9, output_hidden_states=[1, -1], output_attentions=[-1], ignore_eos=True)
    [alone] = shared("fast-dllm-v2").generate([PROMPT], its)
    llm = shared("fast-dllm-v2", page_size=2, max_num_batched_tokens=6, speculative_steps=2)
    [plain] = llm.generate([PROMPT], params(variant, max_tokens=9, ignore_eos=True))
    llm.add_request(PROMPT[:3], its, stream=False)
    req_id, due = llm.add_request(PROMPT, its), {0, 1, 2, 4}
    while not llm.is_finished():
        for output in llm.step()[0]:
            if output.req_id == req_id and (ours := output).steps in due:
                due.remove(output.steps)
                preempt(llm, req_id)
    assert ours.preemptions and ours.token_ids == plain.token_ids
    assert_same_activations(ours, alone)


def test_the_others_share_its_launch_and_keep_their_answers():
    llm = load("sdar", enable_prefix_caching=False)
    [alone] = llm.generate([PROMPT], params("block"))
    watched, beside = llm.generate([[5, 6], PROMPT], [params("block", **EVERYTHING), params("block")])
    assert answer(beside) == answer(alone) and beside.activations is None
    assert llm.stats().steps == alone.nfe + max(watched.nfe, beside.nfe)


@pytest.mark.parametrize("strategy", ["self_speculation", "seeded_block", "autoregressive"])
def test_a_rebuild_adds_no_rows_however_late_the_strategy_calls_them_final(strategy):
    its = SamplingParams(0, 24, ignore_eos=True, output_hidden_states=[-1], decoding_strategy=strategy)
    prompts, options = [list(range(index, index + 9)) for index in range(6)], {"block_size": 4}
    its = dataclasses.replace(its, decoding_options={} if strategy == "autoregressive" else options)
    roomy, tight = (load("nemotron-diffusion", page_size=4, num_pages=n).generate(prompts, its) for n in (256, 14))
    assert sum(output.preemptions for output in tight)
    for ours, theirs in zip(tight, roomy, strict=True):
        assert_same_activations(ours, theirs)


def test_graphs_are_passed_by(shared):
    llm, its = load("sdar", max_num_batched_tokens=32, max_num_reqs=2), params("block", max_tokens=4, **EVERYTHING)
    engine_of(llm).runner.capture(lambda run: run)
    ours, _ = llm.generate([PROMPT, PROMPT], [its, params("block")])
    assert_same_activations(ours, shared("sdar").generate([PROMPT], its)[0])


@pytest.mark.parametrize("case", ["window", "hidden key", "int8"])
def test_the_weights_give_what_the_kernel_gave(case, tmp_path):
    """With the values in the pool, they must explain the attention's output."""
    its = SamplingParams(0, 8, max_nfe=2, output_attentions=[0], seed=0)
    if case == "window":
        build_gemma(tmp_path)
        llm = Diffulex(tmp_path, device="cpu", num_pages=4)
    elif case == "int8":
        llm = load("sdar", kv_cache_dtype="int8")
    else:
        llm = load("llada", decoding_strategy="wino", block_size=8)
    mixed = []
    llm.model.layers[0].attention.o_proj.register_forward_pre_hook(lambda _, given: mixed.append(given[0].clone()))
    step, pool = llm.generate([PROMPT * 2], its)[0].activations[-1], engine_of(llm).runner.pool
    weights = step.attentions[0]
    values = pool.layers[0][1, :, : weights.shape[2]].float()
    values = values * pool.scales[0][1, :, : weights.shape[2], None] if pool.scales else values
    explained = weights @ values.repeat_interleave(len(weights) // len(values), 0)
    assert_close(explained.transpose(0, 1).flatten(1), mixed[-1])
    assert case == "int8" or (weights == 0).all(0).any()


def test_a_probe_can_be_trained_on_them(shared):
    [output] = shared("sdar").generate([PROMPT], params("block", output_hidden_states=0))
    probe = torch.nn.Linear(64, 1)
    probe(output.activations[0].hidden_states[0]).sum().backward()
    assert probe.weight.grad.any() and output.activations[0].attentions == {}


def test_too_much_is_refused_with_its_size(shared):
    llm = shared("sdar")
    with pytest.raises(UsageError, match=r"could take 1916\.9 GiB over 4000 steps, and the limit is 2\.0 GiB"):
        llm.generate([PROMPT], params("semi_ar", max_tokens=4000, output_attentions=[0, 1]))
    with pytest.raises(UsageError, match="output_attentions holds 2, but this model's run from 0 to 1"):
        llm.generate([PROMPT], SamplingParams(output_attentions=[2]))
    # A window of blocks grows after the first step, and so outgrows the estimate.
    wide = {"buffer_size": 8, "add_block_threshold": 0, "accept_threshold": 1, "semi_complete_threshold": 1}
    its = params("multi_bd", max_tokens=32, options=wide, output_hidden_states=[0], ignore_eos=True)
    small, whole = llm.generate([PROMPT] * 2, [dataclasses.replace(its, max_activations_gib=1e-4), its])
    assert re.match(r"Its activations take 1\d\d\.\d KiB at step", small.error) and whole.error is None
    assert 0 < len(small.activations) < len(whole.activations) and llm.stats().pages_in_use == 0


def test_the_model_is_public_until_the_engine_exits():
    with load("sdar") as llm:
        calls = []
        llm.model.layers[1].register_forward_hook(lambda *_: calls.append(1))
        assert llm.generate([PROMPT], params("block"))[0].nfe == len(calls)
    with pytest.raises(UsageError, match="exited"):
        _ = llm.model
