"""Predictions against plain PyTorch and transformers' logits warpers."""

import math
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import TopKLogitsWarper, TopPLogitsWarper

from diffulex import Prediction, Wants
from diffulex.kernels import select_ops
from diffulex.samplers import above, alignment, best, quota, sampler
from diffulex.samplers.drawing import draw_tokens, filter_logits
from diffulex.sampling import Draw

VOCAB, TOKENS, CPU = 50, 47, torch.device("cpu")
EMBEDDING = torch.randn(VOCAB, 6, generator=torch.Generator().manual_seed(0))
EVERYTHING = {"argmax": True, "margin": True, "entropy": True, "top_k": 3, "embedding": True}


def logits_of(rows, seed=1):
    return 3 * torch.randn(rows, VOCAB, generator=torch.Generator().manual_seed(seed))


def predict(logits, draws, seen=None):
    def head(hidden):
        if seen is not None:
            seen.append(len(hidden))
        return hidden.clone()

    runner = SimpleNamespace(
        upload=lambda tensor: tensor,
        argmax_confidence=select_ops(CPU, None).argmax_confidence,
        logits=head,
        expected_embedding=lambda probs: probs @ EMBEDDING,
    )
    return alignment.NoShiftSampler(SimpleNamespace(vocab_size=VOCAB, num_tokens=TOKENS)).predict(runner, logits, draws)


@pytest.mark.parametrize("distribution", ["untempered", "tempered", "filtered"])
def test_every_part_of_a_prediction(distribution):
    logits, positions = logits_of(5), range(10, 15)
    wants = Wants(distribution=distribution, logprob_of=[4, 3, 2, 1, 49], **EVERYTHING)
    [got] = predict(logits, [Draw(positions, wants, 0.7, top_p=0.95, top_k=8, seed=3, banned=2)])
    allowed = logits.index_fill(1, torch.tensor([2, 47, 48, 49]), -math.inf)
    filtered = TopPLogitsWarper(0.95)(None, TopKLogitsWarper(8)(None, allowed / 0.7))
    probs = {"untempered": allowed, "tempered": allowed / 0.7, "filtered": filtered}[distribution].softmax(-1)
    for row, position in enumerate(positions):
        top = probs[row].topk(3).values.tolist()
        assert filtered[row, got.token[position]] > -math.inf
        assert got.confidence[position] == pytest.approx(probs[row, got.token[position]].item(), abs=1e-5)
        assert got.argmax[position] == allowed[row].argmax()
        assert got.margin[position] == pytest.approx(top[0] - top[1], abs=1e-5)
        entropy = torch.distributions.Categorical(probs[row]).entropy().item()
        assert got.entropy[position] == pytest.approx(entropy, abs=1e-4)
        assert [token for token, _ in got.top_k[position]] == allowed[row].topk(3).indices.tolist()
        assert [p for _, p in got.top_k[position]] == pytest.approx(top, abs=1e-5)
        logprob = logits[row].log_softmax(-1)[wants.logprob_of[row]].item()
        assert got.logprob[position] == pytest.approx(logprob, abs=1e-5)
    torch.testing.assert_close(got.embedding, probs @ EMBEDDING)


@pytest.mark.parametrize("top_p_first", [False, True])
@pytest.mark.parametrize(("top_k", "top_p"), [(1, 1), (5, 1), (50, 0.5), (4, 0.8), (50, 0)])
def test_filters_match_transformers(top_k, top_p, top_p_first):
    logits = expected = logits_of(64)
    for warper in [TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)][:: -1 if top_p_first else 1]:
        expected = warper(None, expected)
    got = filter_logits(logits, torch.full((64,), top_k), torch.full((64,), float(top_p)), top_k, top_p_first)
    assert torch.equal(got, expected)


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_softmax_and_are_independent(varying):
    count, probs = 40_000, torch.tensor([0.5, 0.25, 0.15, 0.09, 0.01, 0.0])
    fixed, counting = torch.full((count,), 2**40 + 12345), torch.arange(count)
    seeds, positions = (counting, fixed % 100) if varying == "seed" else (fixed, counting)
    tokens = draw_tokens(probs.log().expand(count, -1), seeds, positions)
    pairs = torch.bincount(tokens[::2] * 6 + tokens[1::2], minlength=36)
    expected = torch.outer(probs, probs).flatten() * count / 2
    assert pairs[expected == 0].sum() == 0
    assert ((pairs - expected) ** 2 / expected)[expected > 0].sum() < 51.2  # chi-squared, 24 degrees, p = 0.001


def test_the_tail_of_a_large_vocabulary_is_drawn_at_its_rate():
    logits = torch.zeros(400, 20_000).index_fill_(1, torch.tensor([0]), math.log(19_999))
    tokens = draw_tokens(logits, torch.full((400,), 7), torch.arange(400))
    assert 160 < (tokens > 0).sum() < 240 and len(set(tokens.tolist())) > 150


def test_a_draw_depends_on_neither_its_batch_nor_the_chunks(monkeypatch):
    draws = [
        Draw(range(7), Wants()),
        Draw([3, 9], Wants(entropy=True), 0.8, seed=1),
        Draw(range(20), Wants(), 1.2, top_k=5, seed=2),
        Draw([5], Wants(logprob_of=[3]), banned=1),
        Draw(range(9), Wants(), 0.5, top_k=30, top_p=0.7, seed=3),
        Draw(range(4), Wants(), banned=5),
    ]
    logits = logits_of(43)
    parts = logits.split([len(draw.positions) for draw in draws])
    alone = [predict(part, [draw])[0] for part, draw in zip(parts, draws, strict=True)]
    monkeypatch.setitem(sampler._CHUNK_ELEMENTS, "cpu", 6 * VOCAB)
    seen = []
    for got, expected in zip(predict(logits, draws, seen), alone, strict=True):
        assert got.token == expected.token and got.confidence == pytest.approx(expected.confidence)
        assert got.logprob == pytest.approx(expected.logprob) and got.entropy == pytest.approx(expected.entropy)
    assert max(seen) <= 6 and sum(seen) == 43
    assert [len(got.logprob) for got in alone] == [0, 0, 0, 1, 0, 0]


def test_one_copy_to_the_host(monkeypatch):
    copies = []
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: copies.append(tensor) or tensor)
    predict(logits_of(6), [Draw(range(3), Wants()), Draw(range(3), Wants(**EVERYTHING), 1.0)])
    assert len(copies) == 1


def test_ties_go_to_the_lowest_id():
    logits = torch.zeros(1, VOCAB).index_fill_(1, torch.tensor([30, 8, 21]), 2.0)
    [got] = predict(logits, [Draw([0], Wants(top_k=5))])
    assert got.token[0] == 8 and [token for token, _ in got.top_k[0]] == [8, 21, 30, 0, 1]


@pytest.mark.parametrize("temperature", [1e-300, 1e300])
def test_extreme_temperatures_stay_finite(temperature):
    [got] = predict(logits_of(4), [Draw(range(4), Wants(), temperature, banned=3)])
    assert all(0 < confidence <= 1 for confidence in got.confidence.values())


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("settings", [{}, {"temperature": 1.0}, {"temperature": 1.0, "top_k": 2, "top_p": 0.5}])
def test_a_bad_logit_gives_its_row_a_nan_confidence(bad, settings):
    logits = logits_of(2)
    logits[1, 5] = bad
    [got] = predict(logits, [Draw(range(2), Wants(distribution="filtered"), **settings)])
    assert [math.isnan(value) for value in got.confidence.values()] == [False, True]


def test_rules():
    prediction = Prediction(
        confidence={4: 0.5, 5: 0.9, 6: 0.9, 7: 0.2},
        margin={4: 0.4, 5: 0.1, 6: 0.8, 7: 0.4},
        entropy={4: 2.0, 5: 1.0, 6: 3.0, 7: 1.0},
    )
    positions = [7, 6, 5, 4]
    assert above(prediction, positions, 0.5) == [6, 5]
    assert above(prediction, positions, 0.5, inclusive=True) == [6, 5, 4]
    ranked = {score: best(prediction, positions, 3, score) for score in ("confidence", "margin", "entropy", "position")}
    assert ranked == {"confidence": [5, 6, 4], "margin": [6, 4, 7], "entropy": [5, 7, 4], "position": [4, 5, 6]}
    assert [quota(8, 3, step) for step in range(3)] == [3, 3, 2]


class LiveBytes(TorchDispatchMode):
    """The most that the results of ops have held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        outputs = op(*args, **(kwargs or {}))
        self.live.update(leaf.untyped_storage() for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return outputs


def test_the_costliest_sampling_over_a_large_vocabulary_takes_no_more_memory_for_more_rows():
    vocab = 150_000
    head = torch.randn(4, vocab)
    runner = SimpleNamespace(
        upload=lambda tensor: tensor,
        argmax_confidence=select_ops(CPU).argmax_confidence,
        logits=lambda x: x @ head,
        expected_embedding=lambda probs: probs[:, :4] + 0,
    )
    sampler = alignment.NoShiftSampler(SimpleNamespace(vocab_size=vocab, num_tokens=vocab))
    for rows in (55, 165):
        with LiveBytes() as memory:
            sampler.worst_case(runner, torch.randn(rows, 4))
        chunk = 4 * sampler._CHUNK_ELEMENTS["cpu"]
        assert chunk < memory.peak < 2 * chunk
