"""Draws over real vocabularies, on flat and peaked logits. `draws.json` holds those of release 0.1.0."""

import itertools
from types import SimpleNamespace

import numpy as np
import torch

from diffulex import Wants
from diffulex.engine.run.head import Head
from diffulex.engine.run.ticket import Ticket
from diffulex.engine.work import Work
from diffulex.samplers.alignment import NoShiftSampler
from diffulex.samplers.sampler import Draw

VOCABULARIES = {"float32": (49152, 49152), "bfloat16": (151936, 151669), "float16": (50304, 50257)}
SPREADS = (0.3, 4.0)
SETTINGS = [  # temperature, top-p, top-k, and whether top-p comes first
    (0.0, 0.9, None, True),
    (1.0, None, None, False),
    (1.0, 0.95, None, False),
    (0.6, 0.3, None, False),
    (1.3, None, 50, False),
    (0.8, 0.7, 2000, False),
    (0.8, 0.7, 2000, True),
]


def predict(ops, hidden, draws, num_tokens=None, *, logits=torch.clone, expected=torch.clone, sizes=None):
    """From the host's table to its predictions. By default the hidden states are the logits, and the expected embedding
    is the probabilities. `sizes` are those of the vocabulary and of an embedding."""
    vocab_size, hidden_size = sizes or (hidden.shape[1],) * 2
    model = SimpleNamespace(vocab_size=vocab_size, num_tokens=num_tokens or vocab_size, hidden_size=hidden_size)
    sampler, head = NoShiftSampler(model.num_tokens), Head(ops, model, lambda rows, _: logits(rows), expected)
    results = Ticket(head.run(hidden, Work(None, sampler.table(draws)))).wait()
    return sampler.predictions(draws, results.rows, None if results.embeddings is None else results.embeddings.cpu())


def predictions(ops, device, dtype, rows=3, seed=0):
    """The tokens and the confidences, in one list each."""
    (vocab_size, num_tokens), rng = VOCABULARIES[dtype], np.random.RandomState(seed)
    draws, logits = [], []
    for spread, (temperature, top_p, top_k, first) in itertools.product(SPREADS, SETTINGS):
        wants = Wants(distribution="filtered", top_p_first=first, filter_greedy=True)
        logits.append(torch.from_numpy(spread * rng.standard_normal((rows, vocab_size))).to(getattr(torch, dtype)))
        banned = int(logits[-1][0].argmax())
        draws.append(Draw(range(70, 70 + rows), wants, temperature, top_p, top_k, int(rng.randint(2**62)), banned))
    got = predict(ops, torch.cat(logits).to(device), draws, num_tokens)
    return [[value for one in got for value in getattr(one, part).values()] for part in ("token", "confidence")]
