"""Draws over real vocabularies, on flat and peaked logits. `draws.json` holds those of release 0.1.0."""

import itertools
from types import SimpleNamespace

import numpy as np
import torch

from diffulex import Wants
from diffulex.kernels.sampling import Draw
from diffulex.samplers.alignment import NoShiftSampler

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


def predictions(head, dtype, rows=3, seed=0):
    """The tokens and the confidences, in one list each."""
    (vocab_size, num_tokens), rng = VOCABULARIES[dtype], np.random.RandomState(seed)
    draws, logits = [], []
    for spread, (temperature, top_p, top_k, first) in itertools.product(SPREADS, SETTINGS):
        wants = Wants(distribution="filtered", top_p_first=first, filter_greedy=True)
        logits.append(torch.from_numpy(spread * rng.standard_normal((rows, vocab_size))).to(getattr(torch, dtype)))
        banned = int(logits[-1][0].argmax())
        draws.append(Draw(range(70, 70 + rows), wants, temperature, top_p, top_k, int(rng.randint(2**62)), banned))
    sampler = NoShiftSampler(SimpleNamespace(vocab_size=vocab_size, num_tokens=num_tokens))
    got = sampler.predict(head, torch.cat(logits), draws)
    return [[value for one in got for value in getattr(one, part).values()] for part in ("token", "confidence")]
