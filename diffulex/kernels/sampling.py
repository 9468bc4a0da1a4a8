"""The records that `Ops.sample` reads and writes."""

from typing import NamedTuple, get_args

import numpy as np

from diffulex.contract.strategy import Wants

DISTRIBUTIONS = get_args(Wants.__annotations__["distribution"])


class Settings(NamedTuple):
    """How `Ops.sample` treats one row. The kernels read it as 32-bit words, in this order."""

    temperature: float = 0.0
    """0 is greedy, and leaves the probabilities as they are at 1."""
    top_p: float = 1.0
    top_k: int = 0
    """0 is off. Both filters keep the tokens that tie with the last one kept, and top-p the one that crosses p."""
    top_p_first: bool = False
    distribution: int = 0
    """Where probabilities are read, as an index into `DISTRIBUTIONS`."""
    banned: int = -1
    seed_low: int = 0
    seed_high: int = 0
    """The seed's two halves, of 31 bits each."""
    margin: bool = False
    entropy: bool = False
    drawn: bool = False
    """Give `drawn_logprob`, `drawn_entropy` and the best tokens' log-probabilities, all tempered but unfiltered."""
    best: int = 0
    """How many of the best tokens to list."""
    probs: bool = False
    """Replace the row's logits by its probabilities."""
    position: int = 0
    scored: int = -1
    """The token whose `logprob` is wanted, on the raw logits: nothing is banned or cut off."""


SETTINGS = np.dtype([(name, "f4" if kind is float else "i4") for name, kind in Settings.__annotations__.items()])

RESULTS = ("token", "confidence", "argmax", "margin", "entropy", "logprob", "drawn_logprob", "drawn_entropy")
"""The columns that `Ops.sample` gives. The `BEST` columns follow, once for each of the best tokens."""
BEST = ("id", "probability", "logprob")
