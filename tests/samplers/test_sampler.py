"""From a step's hidden states to predictions. tests/kernels/test_sampling.py checks the values, on every kernel."""

import math
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import support.draws
from diffulex import Prediction, Wants
from diffulex.engine.run.head import CHUNK_ELEMENTS, Head
from diffulex.engine.run.pool_size import COSTLIEST
from diffulex.engine.work import Work
from diffulex.kernels import select_ops
from diffulex.kernels.sampling import BEST, RESULTS, SETTINGS
from diffulex.samplers import above, best, quota
from diffulex.samplers.sampler import Draw

VOCAB, TOKENS, CPU = 50, 47, torch.device("cpu")
EMBEDDING = torch.randn(VOCAB, 6, generator=torch.Generator().manual_seed(0))
EVERYTHING = {"argmax": True, "margin": True, "entropy": True, "top_k": 3, "embedding": True}


def logits_of(rows, seed=1):
    return 3 * torch.randn(rows, VOCAB, generator=torch.Generator().manual_seed(seed))


def predict(logits, draws, seen=None, num_tokens=TOKENS):
    def head(hidden):
        if seen is not None:
            seen.append(len(hidden))
        return hidden.clone()

    how = {"logits": head, "expected": lambda probs: probs @ EMBEDDING, "sizes": (logits.shape[1], 6)}
    return support.draws.predict(select_ops(CPU), logits, draws, num_tokens, **how)


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_softmax_and_are_independent(varying):
    count, probs = 40_000, torch.tensor([0.5, 0.25, 0.15, 0.09, 0.01, 0.0])
    if varying == "seed":
        draws = [Draw([21], Wants(), 1.0, seed=seed) for seed in range(count)]
    else:
        draws = [Draw(range(count), Wants(), 1.0, seed=2**40 + 12345)]
    predictions = predict(probs.log().expand(count, -1), draws)
    tokens = torch.tensor([token for prediction in predictions for token in prediction.token.values()])
    pairs = torch.bincount(tokens[::2] * 6 + tokens[1::2], minlength=36)
    expected = torch.outer(probs, probs).flatten() * count / 2
    assert pairs[expected == 0].sum() == 0
    assert ((pairs - expected) ** 2 / expected)[expected > 0].sum() < 51.2  # chi-squared, 24 degrees, p = 0.001


def test_the_tail_of_a_large_vocabulary_is_drawn_at_its_rate():
    logits = torch.zeros(400, 20_000).index_fill_(1, torch.tensor([0]), math.log(19_999))
    [got] = predict(logits, [Draw(range(400), Wants(), 1.0, seed=7)], num_tokens=20_000)
    tokens = torch.tensor(list(got.token.values()))
    assert 160 < (tokens > 0).sum() < 240 and len(set(tokens.tolist())) > 150


def test_a_draw_depends_on_neither_its_batch_nor_the_chunks(monkeypatch):
    draws = [
        Draw(range(7), Wants()),
        Draw([3, 9], Wants(entropy=True, embedding=True), 0.8, seed=1),
        Draw(range(20), Wants(), 1.2, top_k=5, seed=2),
        Draw([5], Wants(logprob_of=[3]), banned=1),
        Draw(range(9), Wants(embedding=True), 0.5, top_k=30, top_p=0.7, seed=3),
        Draw(range(4), Wants(), banned=5),
    ]
    logits = logits_of(43)
    parts = logits.split([len(draw.positions) for draw in draws])
    alone = [predict(part, [draw])[0] for part, draw in zip(parts, draws, strict=True)]
    monkeypatch.setitem(CHUNK_ELEMENTS, "cpu", 6 * VOCAB)
    seen = []
    for got, expected in zip(predict(logits, draws, seen), alone, strict=True):
        assert got.token == expected.token and got.confidence == pytest.approx(expected.confidence)
        assert got.logprob == pytest.approx(expected.logprob) and got.entropy == pytest.approx(expected.entropy)
        torch.testing.assert_close(got.embedding, expected.embedding)
    assert max(seen) <= 6 and sum(seen) == 43
    assert [len(got.logprob) for got in alone] == [0, 0, 0, 1, 0, 0]


class Calls(TorchDispatchMode):
    """The ops that would each be a launch or a copy on a GPU."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops += [] if op.is_view else [op]
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("mixed", [False, True])
def test_launches_and_copies_do_not_grow_with_the_batch(mixed):
    def calls(requests):
        draws = [
            Draw(range(3), Wants() if mixed and n % 2 else Wants(**EVERYTHING), n / 10, 0.9, n, n, logprobs=n % 3)
            for n in range(requests)
        ]
        ops = SimpleNamespace(
            sample=lambda logits, _, settings, best: logits.new_zeros(len(logits), len(RESULTS) + best * len(BEST))
        )
        hidden = logits_of(3 * requests)
        with Calls() as counted:
            support.draws.predict(ops, hidden, draws, TOKENS)
        return counted.ops

    assert calls(3) == calls(64) and len(calls(64)) <= 8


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


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [None, "torch"])
def test_the_costliest_sampling_over_a_large_vocabulary_takes_no_more_memory_for_more_rows(kernels):
    vocab = 150_000
    head = torch.randn(4, vocab)
    ops, model = select_ops(CPU, kernels), SimpleNamespace(vocab_size=vocab, num_tokens=vocab, hidden_size=4)
    sampling = Head(ops, model, lambda x, _: x @ head, lambda probs: probs[:, :4] + 0)
    for rows in (55, 165):
        with LiveBytes() as memory:
            sampling.run(torch.randn(rows, 4), Work(None, np.array([COSTLIEST] * rows, SETTINGS)))
        chunk = 4 * CHUNK_ELEMENTS["cpu"]
        copies = select_ops(CPU, kernels).name == "torch"
        assert 0.98 * chunk < memory.peak < (2 if copies else 1) * chunk
