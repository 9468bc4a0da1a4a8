"""Each sampler kernel against float64, transformers' logits warpers and the release's tokens."""

import dataclasses
import json
import math
from pathlib import Path

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from diffulex import Wants
from diffulex.kernels.sampling import Settings
from diffulex.kernels.selfcheck import Comparison
from diffulex.samplers.sampler import Draw
from support import draws

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for inf - inf in the interpreter

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
EVERYTHING = {"argmax": True, "margin": True, "entropy": True, "top_k": 3, "embedding": True}
PROBS = Wants(distribution="filtered", embedding=True)


def logits_of(rows, width=50):
    return 3 * torch.randn(rows, width, generator=torch.Generator().manual_seed(1))


@pytest.fixture
def predict(ops, device):
    return lambda logits, *asked, num_tokens=None: draws.predict(ops, logits.to(device), asked, num_tokens)


@pytest.mark.parametrize("distribution", ["untempered", "tempered", "filtered"])
def test_every_part_of_a_prediction(predict, distribution):
    logits, positions = logits_of(3), range(10, 13)
    wants = Wants(distribution=distribution, logprob_of=[4, 2, 49], **EVERYTHING)
    draw = Draw(positions, wants, 0.7, top_p=0.95, top_k=8, seed=3, banned=2, logprobs=5)
    [got] = predict(logits, draw, num_tokens=47)
    allowed = logits.double().index_fill(1, torch.tensor([2, 47, 48, 49]), -math.inf)
    filtered = TopPLogitsWarper(0.95)(None, TopKLogitsWarper(8)(None, allowed / 0.7))
    probs = {"untempered": allowed, "tempered": allowed / 0.7, "filtered": filtered}[distribution].softmax(-1)
    for row, position in enumerate(positions):
        top, token = probs[row].topk(3).values.tolist(), got.token[position]
        assert filtered[row, token] > -math.inf
        assert got.confidence[position] == pytest.approx(probs[row, token].item(), abs=1e-5)
        assert got.argmax[position] == allowed[row].argmax()
        assert got.margin[position] == pytest.approx(top[0] - top[1], abs=1e-5)
        assert got.entropy[position] == pytest.approx(torch.special.entr(probs[row]).sum().item(), abs=1e-5)
        assert [token for token, _ in got.top_k[position]] == allowed[row].topk(3).indices.tolist()
        assert [p for _, p in got.top_k[position]] == pytest.approx(top, abs=1e-5)
        logprob = logits[row].log_softmax(-1)[wants.logprob_of[row]].item()
        assert got.logprob[position] == pytest.approx(logprob, abs=1e-5)

        tempered, drawn = (allowed[row] / 0.7).log_softmax(-1), got.drawn[position]
        assert drawn.logprob == pytest.approx(tempered[token].item(), abs=1e-5)
        assert drawn.entropy == pytest.approx(torch.special.entr(tempered.exp()).sum().item(), abs=1e-5)
        assert [token for token, _ in drawn.best] == tempered.topk(5).indices.tolist()
        assert [value for _, value in drawn.best] == pytest.approx(tempered.topk(5).values.tolist(), abs=1e-5)
    torch.testing.assert_close(got.embedding, probs.float())


def test_a_greedy_token_is_scored_at_temperature_one_and_unfiltered(predict):
    logits = logits_of(1)
    [got] = predict(logits, Draw([0], Wants(distribution="filtered", filter_greedy=True), top_k=1, logprobs=0))
    assert got.confidence == {0: 1} and len(got.drawn[0].best) == 0
    assert got.drawn[0].logprob == pytest.approx(logits.log_softmax(-1).max().item(), abs=1e-5)


@pytest.mark.parametrize("top_p_first", [False, True])
@pytest.mark.parametrize(("top_k", "top_p"), [(1, 1), (5, 1), (50, 0.5), (4, 0.8), (50, 0)])
def test_filters_match_transformers(ops, predict, top_k, top_p, top_p_first):
    rows = 1 if ops.name == "triton" else 64  # The interpreter is slow.
    logits = expected = logits_of(rows) - 5
    for warper in [TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)][:: -1 if top_p_first else 1]:
        expected = warper(None, expected)
    [got] = predict(logits, Draw(range(rows), dataclasses.replace(PROBS, top_p_first=top_p_first), 1.0, top_p, top_k))
    assert torch.equal(got.embedding > 0, expected > -math.inf)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_filters_keep_what_ties_with_the_last_token(predict, dtype):
    logits = torch.tensor([0.0, 1, -0.0, -2, 0, -math.inf, -2], dtype=dtype).repeat(5, 1)
    # The 1 has 45% of all the weight, and 73% of the best two's.
    filters = [(None, 2), (0.5, None), (0.7, 2), (0.75, 2), (None, 5)]
    got = predict(logits, *(Draw([0], PROBS, 1.0, top_p, top_k) for top_p, top_k in filters))
    kept = [one.embedding[0].nonzero()[:, 0].tolist() for one in got]
    assert kept == [[0, 1, 2, 4], [0, 1, 2, 4], [1], [0, 1, 2, 4], [0, 1, 2, 3, 4, 6]]


def test_the_best_tokens_come_in_order_and_ties_go_to_the_lowest_id(predict):
    logits = logits_of(2, 2500).round()
    many, all_there_are = predict(logits, Draw([0], Wants(top_k=40)), Draw([0], Wants()))
    assert [token for token, _ in many.top_k[0]] == logits[0].argsort(descending=True, stable=True)[:40].tolist()
    assert all_there_are.token[0] == logits[1].argmax()
    [few] = predict(torch.tensor([[1.0, 5, 1, 9]]), Draw([0], Wants(top_k=8), banned=1), num_tokens=3)
    assert few.top_k[0] == [(0, 0.5), (2, 0.5), (1, 0)]


@pytest.mark.parametrize("gap", [1, 6000], ids=["one tile", "many tiles"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_only_a_candidate_that_is_not_a_number_spoils_its_row(predict, gap, dtype):
    inf, nan, third = torch.inf, torch.nan, 1 / 3
    cases = [  # Four candidates and one id beyond the tokenizer, the banned one, and the answer.
        ([-inf, 2, 2, 2, 9], None, 1, third),
        ([7, 2, 2, 2, nan], 0, 1, third),
        ([-inf, -inf, -inf, -5, inf], 4, 3, 1),
        ([nan, 1, -inf, 1, 0], 0, 1, 0.5),
        ([9, 1, nan, 1, 0], None, None, nan),
        ([nan, nan, nan, nan, nan], None, None, nan),
        ([0, inf, 1, 1, 0], None, None, nan),
        ([-inf, -inf, -inf, -inf, 0], None, None, nan),
    ]
    logits = torch.full((len(cases), 5 * gap), -inf, dtype=dtype)
    logits[:, ::gap] = torch.tensor([case[0] for case in cases])
    asked = [Draw([0], Wants(), banned=None if case[1] is None else case[1] * gap) for case in cases]
    got = predict(logits, *asked, num_tokens=4 * gap)
    assert [one.token[0] for one in got[:4]] == [case[2] * gap for case in cases[:4]]
    assert all(0 <= one.token[0] < 4 * gap for one in got)
    assert [one.confidence[0] for one in got] == pytest.approx([case[3] for case in cases], nan_ok=True)


@pytest.mark.parametrize("bad", [math.nan, -math.nan, math.inf], ids=["nan", "-nan", "inf"])
@pytest.mark.parametrize("filters", [{}, {"top_k": 2, "top_p": 0.5}])
def test_a_bad_logit_gives_a_sampled_row_a_nan_confidence(predict, bad, filters):
    logits = logits_of(2)
    logits[1, 5] = bad
    [got] = predict(logits, Draw(range(2), Wants(distribution="filtered", **EVERYTHING), 1.0, **filters), num_tokens=9)
    assert [math.isnan(value) for value in got.confidence.values()] == [False, True]
    assert all(0 <= token < 9 for token in [got.token[1], got.argmax[1], *dict(got.top_k[1])])


@pytest.mark.parametrize("temperature", [1e-300, 1e300])
def test_extreme_temperatures_stay_finite(predict, temperature):
    [got] = predict(logits_of(1), Draw([0], Wants(entropy=True), temperature, top_p=0.9, banned=3))
    assert 0 < got.confidence[0] <= 1 and got.entropy[0] == pytest.approx(math.log(49) * (temperature > 1), abs=1e-5)


def test_a_row_depends_on_neither_the_batch_nor_the_threads_nor_the_extras(ops, predict):
    asked = [
        Draw([0], Wants()),
        Draw([1], Wants(distribution="untempered"), 0.8, seed=1),
        Draw([2], Wants(distribution="filtered"), 1.2, top_p=0.9, seed=2),
        Draw([3], Wants(distribution="filtered"), 0.5, top_k=30, top_p=0.7, seed=3),
    ]
    logits, threads = logits_of(len(asked), 300 if ops.name == "triton" else 70_000), torch.get_num_threads()
    richer = [dataclasses.replace(one, wants=dataclasses.replace(one.wants, **EVERYTHING), logprobs=2) for one in asked]
    try:
        torch.set_num_threads(3)
        alone = [predict(row[None], draw)[0] for row, draw in zip(logits, asked, strict=True)]
        torch.set_num_threads(1)
        together = predict(logits, *richer)
    finally:
        torch.set_num_threads(threads)
    assert [(one.token, one.confidence) for one in together] == [(one.token, one.confidence) for one in alone]


def test_no_rows(ops, device):
    settings = torch.zeros(0, len(Settings._fields), dtype=torch.int32, device=device)
    assert len(ops.sample(torch.zeros(0, 8, device=device), 8, settings, 0)) == 0


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_c_agrees_with_its_twin_on_odd_sizes(c_ops, dtype):
    for sizes in [(5, 5), (256, 256), (257, 255), (1031, 769)]:
        Comparison(c_ops, torch.device("cpu"), dtype).sample(*sizes)


@pytest.mark.slow
def test_triton_agrees_with_its_twin_over_several_tiles(triton_ops, device):
    Comparison(triton_ops, device, torch.bfloat16).sample(16500, 16400)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", draws.VOCABULARIES)
def test_a_seed_gives_the_tokens_of_the_release(ops, device, dtype):
    if ops.name == "triton" and device.type == "cpu":
        pytest.skip("The interpreter takes minutes over a real vocabulary.")
    released = json.loads((Path(__file__).parents[1] / "release/0.1.0/draws.json").read_text())[dtype]
    tokens, confidences = draws.predictions(ops, device, dtype)
    # Rounding may move top-p's boundary by a token, which weighs 1e-4 of a flat row's nucleus.
    assert tokens == released[0] and confidences == pytest.approx(released[1], rel=2e-4)
