"""`Ops.sample` as its definition reads: rank, filter, softmax and draw."""

import functools

import numpy as np
import torch
from torch import Tensor

from diffulex.kernels.sampling import BEST, RESULTS, SETTINGS

_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 23, "mps": 1 << 21}
"""Logits taken at a time for anything beyond the argmax, which makes about ten float32 copies of them."""

Columns = dict[str, Tensor]


def sample(logits: Tensor, num_tokens: int, settings: Tensor, best: int) -> Tensor:
    table = settings.numpy(force=True).view(SETTINGS)[:, 0]
    out = logits.new_zeros(len(logits), len(RESULTS) + best * len(BEST), dtype=torch.float32)
    given = {
        name: column.view(torch.float32) if SETTINGS[name].kind == "f" else column
        for name, column in zip(SETTINGS.fields or (), settings.T.contiguous()[..., None], strict=True)
    }
    plain = _unshaped(table) & (table["scored"] < 0)
    for name in ("margin", "entropy", "drawn", "best", "probs"):
        plain &= table[name] == 0
    step = len(logits) if plain.all() else _ELEMENTS[logits.device.type] // logits.shape[1]
    for start in range(0, len(logits), step := max(1, step)):
        rows = slice(start, start + step)
        part = {name: column[rows] for name, column in given.items()}
        reduce = _argmax if plain[rows].all() else functools.partial(_in_full, table=table[rows])
        for name, values in reduce(logits[rows], num_tokens, part).items():
            first = len(RESULTS) if name == "best" else RESULTS.index(name)
            out[rows, first : first + values.shape[1]] = values
    return out


def draw_tokens(logits: Tensor, seed_low: Tensor, seed_high: Tensor, positions: Tensor) -> Tensor:
    """One draw from each row's softmax. The other arguments are [n, 1] int32, and the result is [n, 1]."""
    return gumbel(logits.shape[1], seed_low, seed_high, positions).add_(logits).argmax(-1, keepdim=True)


def gumbel(count: int, seed_low: Tensor, seed_high: Tensor, positions: Tensor) -> Tensor:
    """[n, count] noise, of which each value depends only on its row's arguments and on its column."""
    salt = _mix(positions + 1)
    low, high = _mix(seed_low ^ salt), _mix(seed_high + salt)
    bits = _mix((_spread_ids(count, positions.device) ^ low).mul_(0x2C1B3C6D).add_(high))
    uniform = bits.bitwise_and_(0x7FFFFF).float().add_(0.5).mul_(2.0**-23)
    return uniform.log_().neg_().log_().neg_()


def _unshaped(table: np.ndarray) -> np.ndarray:
    return (table["temperature"] == 0) & ~_filtered(table)


def _filtered(table: np.ndarray) -> np.ndarray:
    return (table["top_k"] > 0) | (table["top_p"] < 1)


def _candidates(scores: Tensor, num_tokens: int, banned: Tensor) -> Tensor:
    """Set the other ids' scores to -inf, in place."""
    scores[:, num_tokens:] = -torch.inf
    column = banned.clamp(0, scores.shape[1] - 1).long()
    return scores.scatter_(1, column, scores.gather(1, column).masked_fill_(column == banned, -torch.inf))


def _first_max(scores: Tensor) -> Tensor:
    # NumPy's argmax is vectorised, and about seven times as fast as PyTorch's.
    return (torch.from_numpy(scores.numpy().argmax(1)) if scores.is_cpu else scores.argmax(1))[:, None]


def _argmax(logits: Tensor, num_tokens: int, given: Columns) -> Columns:
    scores = _candidates(logits.float(), num_tokens, given["banned"])
    ids = _first_max(scores)
    return {"token": ids, "argmax": ids, "confidence": torch.softmax(scores, 1, out=scores).gather(1, ids)}


def _in_full(logits: Tensor, num_tokens: int, given: Columns, table: np.ndarray) -> Columns:
    """Whatever any of these rows asks for. A step that a row didn't ask for leaves its values as they are."""
    columns = {}
    if (table["scored"] >= 0).any():
        scored = given["scored"].clamp(0, logits.shape[1] - 1).long()
        logprob = logits.float().log_softmax(-1).gather(1, scored)
        columns["logprob"] = logprob.where(scored == given["scored"], torch.nan)
    scores = _candidates(logits.to(torch.float32, copy=True), num_tokens, given["banned"])
    token = columns["argmax"] = _first_max(scores)
    sampled = given["temperature"] > 0
    untempered = scores - scores.gather(1, token)
    tempered = filtered = untempered / given["temperature"].where(sampled, 1)
    if _filtered(table).any():
        most = np.where(table["top_k"] > 0, table["top_k"], num_tokens)[_filtered(table)].max()
        filtered = tempered.masked_fill(scores < _floor(scores, tempered, given, int(most)), -torch.inf)
    if table["temperature"].any():
        drawn = draw_tokens(filtered, given["seed_low"], given["seed_high"], given["position"])
        token = drawn.clamp_(max=num_tokens - 1).where(sampled, token)
    read = untempered.where(given["distribution"] == 0, tempered.where(given["distribution"] == 1, filtered))
    probs = read.softmax(-1)
    columns |= {"token": token, "confidence": probs.gather(1, token)}
    if table["margin"].any():
        columns["margin"] = -probs.topk(2).values.diff()
    if table["entropy"].any():
        columns["entropy"] = _entropy(probs)
    logprobs = tempered
    if table["drawn"].any():
        logprobs = tempered.log_softmax(-1)
        columns |= {"drawn_logprob": logprobs.gather(1, token), "drawn_entropy": _entropy(tempered.softmax(-1))}
    if count := int(table["best"].max()):
        ids = _best_ids(scores[:, :num_tokens], count)
        columns["best"] = torch.stack([ids.float(), probs.gather(1, ids), logprobs.gather(1, ids)], -1).flatten(1)
    if table["probs"].any():
        logits.copy_(probs)
    return columns


def _floor(scores: Tensor, tempered: Tensor, given: Columns, most: int) -> Tensor:
    """The lowest score that each row's filters keep. No row keeps more than `most`, ties aside."""
    ranked, ids = scores.topk(min(most, scores.shape[1]))
    top_k, top_p = given["top_k"], given["top_p"]
    kept = (torch.arange(ranked.shape[1], device=scores.device) < top_k) | (top_k == 0)
    weights = tempered.gather(1, ids).exp_().mul_(kept)
    # softmax's own sum is rough enough, with AVX2, to move the boundary by a token.
    probs = weights / _sum(tempered.exp()).where((given["top_p_first"] > 0) | (top_k == 0), _sum(weights))
    kept &= (probs.cumsum(-1).sub_(probs) <= top_p) | (top_p >= 1)
    last = (kept.sum(-1, keepdim=True) - 1).clamp_(min=0)
    return ranked.gather(1, last).where((top_k > 0) | (top_p < 1), -torch.inf)


def _sum(values: Tensor) -> Tensor:
    """In one order, where `sum` would share a lone row among the threads."""
    return values.cumsum(-1)[:, -1:]


def _entropy(probs: Tensor) -> Tensor:
    return _sum(torch.special.entr(probs))


def _best_ids(scores: Tensor, count: int) -> Tensor:
    """Like topk, but ties go to the lowest id, which topk leaves open."""
    bits = (scores + 0.0).view(torch.int32)  # adding zero turns -0.0 into 0.0
    ordered = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).long()  # integers in the order of the floats
    return (ordered << 32).sub_(torch.arange(scores.shape[1], device=scores.device)).topk(count).indices


@functools.lru_cache(maxsize=4)
def _spread_ids(count: int, device: torch.device) -> Tensor:
    return _mix(torch.arange(1, count + 1, dtype=torch.int32, device=device))


def _mix(x: Tensor) -> Tensor:
    """A 32-bit avalanche hash, in place. The masks make the shifts logical."""
    x ^= (x >> 16) & 0xFFFF
    x *= 0x21F0AAAD
    x ^= (x >> 15) & 0x1FFFF
    x *= 0x735A2D97
    x ^= (x >> 15) & 0x1FFFF
    return x
