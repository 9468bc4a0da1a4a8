"""The fused sampler. One program takes a whole row, in as many passes as its settings need: one if it is greedy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from diffulex.kernels.sampling import BEST, DISTRIBUTIONS, RESULTS, Settings

_TILES = (8192, 4096, 1024)
_KEY_BITS = {torch.float32: 32, torch.float16: 20, torch.bfloat16: 16}
"""The leading bits of a float32 that can tell two logits apart, in whole digits of four."""


def _places(names: tuple[str, ...], wanted: str) -> list[tl.constexpr]:
    return [tl.constexpr(names.index(name)) for name in wanted.split()]


_TEMPERATURE, _TOP_P, _TOP_K, _TOP_P_FIRST = _places(Settings._fields, "temperature top_p top_k top_p_first")
_SEED_LOW, _SEED_HIGH, _POSITION, _BANNED = _places(Settings._fields, "seed_low seed_high position banned")
_DISTRIBUTION, _SCORED, _DRAWN, _BEST = _places(Settings._fields, "distribution scored drawn best")
_WANTS_MARGIN, _WANTS_ENTROPY, _WANTS_PROBS = _places(Settings._fields, "margin entropy probs")
_TOKEN, _CONFIDENCE, _ARGMAX, _MARGIN, _ENTROPY = _places(RESULTS, "token confidence argmax margin entropy")
_LOGPROB, _DRAWN_LOGPROB, _DRAWN_ENTROPY = _places(RESULTS, "logprob drawn_logprob drawn_entropy")
_UNTEMPERED, _FILTERED = _places(DISTRIBUTIONS, "untempered filtered")
_SETTINGS, _RESULTS, _PER_BEST = map(tl.constexpr, (len(Settings._fields), len(RESULTS), len(BEST)))
_LOWEST_KEY = tl.constexpr(-0x7F800001)
"""That of -inf."""


@triton.jit
def _load(row: tl.tensor, banned: tl.tensor, ids: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    x = tl.load(row + ids, ids < TOKENS, 0.0).to(tl.float32)
    return tl.where((ids < TOKENS) & (ids != banned), x, float("-inf"))


@triton.jit
def _key_of(x: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _logit_of(key: tl.tensor) -> tl.tensor:
    key = tl.maximum(key, _LOWEST_KEY)
    return (key ^ ((key >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _weight(x: tl.tensor, top: tl.tensor, scale: tl.tensor, floor: tl.tensor) -> tl.tensor:
    return tl.where(x < floor, 0.0, tl.exp((x - top) * scale))


@triton.jit
def _peak(
    row: tl.tensor, banned: tl.tensor, scale: tl.tensor, TOKENS: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The highest logit, its id, and what the row weighs."""
    best = tl.full([], float("-inf"), tl.float32)
    best_id = tl.full([], 0, tl.int32)
    total = tl.full([], 0, tl.float32)
    for first in range(0, TOKENS, TILE):
        ids = first + tl.arange(0, TILE)
        x = _load(row, banned, ids, TOKENS)
        top = tl.max(x, 0)
        if top > best:
            best_id = tl.min(tl.where(x == top, ids, TOKENS - 1), 0)
            total *= tl.exp((best - top) * scale)
            best = top
        # A NaN, or inf - inf, lands in the sum and stays there.
        total += tl.sum(tl.exp((x - tl.where(best == float("-inf"), 0.0, best)) * scale), 0)
    return best, best_id, tl.where(total > 0, total, float("nan"))


@triton.jit
def _sums(
    row: tl.tensor,
    banned: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    floor: tl.tensor,
    TOKENS: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weight, the entropy and the number of the logits from `floor` up."""
    totals, moments, counts = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.int32)
    for first in range(0, TOKENS, TILE):
        x = _load(row, banned, first + tl.arange(0, TILE), TOKENS)
        weights = _weight(x, top, scale, floor)
        totals += weights
        moments += weights * tl.where(weights > 0, (x - top) * scale, 0.0)
        counts += (x >= floor).to(tl.int32)
    total = tl.sum(totals, 0)
    return total, tl.log(total) - tl.sum(moments, 0) / total, tl.sum(counts, 0)


@triton.jit
def _boundary(
    row: tl.tensor,
    banned: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    limit: tl.tensor,
    COUNTING: tl.constexpr,
    KEY_BITS: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The key of the highest logit that outweighs `limit` together with those above it. Counting, each weighs 1.

    A pass weighs what lies above sixteen pivots, and so finds the key's next four bits.
    """
    found = tl.full([], -(2**31), tl.int32)
    for digit in range(KEY_BITS // 4):
        shift = 28 - 4 * digit
        pivots = _logit_of(found + (tl.arange(0, 16) << shift))[:, None]
        sums = tl.zeros([16, TILE], tl.float32)
        for first in tl.range(0, TOKENS, TILE, loop_unroll_factor=2):  # to keep several loads in flight
            x = _load(row, banned, first + tl.arange(0, TILE)[None, :], TOKENS)
            sums += tl.where(x >= pivots, 1.0 if COUNTING else tl.exp((x - top) * scale), 0.0)
        found += tl.maximum(tl.sum((tl.sum(sums, 1) > limit).to(tl.int32), 0) - 1, 0) << shift
    # A negative float's trailing zeros are ones in its key.
    return tl.maximum(tl.where(found < 0, found | (2 ** (32 - KEY_BITS) - 1), found), _LOWEST_KEY)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def _draw(
    row: tl.tensor,
    banned: tl.tensor,
    settings: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    TOKENS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    salt = _mix(tl.load(settings + _POSITION) + 1)
    low = _mix(tl.load(settings + _SEED_LOW).to(tl.uint32) ^ salt)
    high = _mix(tl.load(settings + _SEED_HIGH).to(tl.uint32) + salt)
    best, best_ids = tl.full([TILE], float("-inf"), tl.float32), tl.zeros([TILE], tl.int32)
    for first in range(0, TOKENS, TILE):
        ids = first + tl.arange(0, TILE)
        x = _load(row, banned, ids, TOKENS)
        bits = _mix((_mix(ids + 1) ^ low) * 0x2C1B3C6D + high) & 0x7FFFFF
        scores = tl.div_rn(x - top, temperature) - tl.log(-tl.log((bits.to(tl.float32) + 0.5) * 2.0**-23))
        better = (x >= floor) & (scores > best)
        best, best_ids = tl.where(better, scores, best), tl.where(better, ids, best_ids)
    return tl.min(tl.where(best == tl.max(best, 0), best_ids, TOKENS - 1), 0)


@triton.jit
def _next_best(
    row: tl.tensor, banned: tl.tensor, below: tl.tensor, count: tl.tensor, TOKENS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The `count` highest ranks below this one, in the first of 32 places and in no order.

    A rank holds a logit's key above its id, counted down so that ties go to the lowest.
    """
    places = tl.arange(0, 32)
    held = tl.where(places < count, places.to(tl.int64) + (1 - 2**63), 2**63 - 1)
    worst = tl.min(held, 0)
    for first in range(0, TOKENS, TILE):
        ids = first + tl.arange(0, TILE)
        ranks = (_key_of(_load(row, banned, ids, TOKENS)).to(tl.int64) << 32) + (0x7FFFFFFF - ids)
        rank = tl.max(tl.where(ranks < below, ranks, worst), 0)
        while rank > worst:
            held = tl.where(held == worst, rank, held)
            worst = tl.min(held, 0)
            rank = tl.max(tl.where(ranks < rank, ranks, worst), 0)
    return held


@triton.jit(do_not_specialize=["most"], do_not_specialize_on_alignment=["settings_ptr"])
def _sample(
    logits_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    out_ptr: tl.tensor,
    most: tl.tensor,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    KEY_BITS: tl.constexpr,
    WIDE: tl.constexpr,
    TILE: tl.constexpr,
    NARROW: tl.constexpr,
) -> None:
    """The more that a pass holds in registers for each logit, the smaller its tile."""
    at = tl.program_id(0).to(tl.int64)
    row, settings = logits_ptr + at * WIDTH, settings_ptr + at * _SETTINGS
    out = out_ptr + at * (_RESULTS + most * _PER_BEST)
    banned, scored = tl.load(settings + _BANNED), tl.load(settings + _SCORED)
    if scored >= 0:
        raw_top, _, raw_total = _peak(row, -1, 1.0, WIDTH, WIDE)
        raw = tl.load(row + scored, scored < WIDTH, float("nan")).to(tl.float32)
        tl.store(out + _LOGPROB, raw - raw_top - tl.log(raw_total))

    temperature = tl.load(settings + _TEMPERATURE).to(tl.float32, bitcast=True)
    scale = tl.div_rn(1.0, tl.where(temperature > 0, temperature, 1.0))
    top, token, whole = _peak(row, banned, scale, TOKENS, WIDE)
    tl.store(out + _ARGMAX, token.to(tl.float32))
    top = tl.where(whole > 0, top, float("nan"))

    top_k, top_p = tl.load(settings + _TOP_K), tl.load(settings + _TOP_P).to(tl.float32, bitcast=True)
    key = tl.full([], _LOWEST_KEY, tl.int32)
    if top_k > 0:
        key = _boundary(row, banned, top, scale, top_k - 1, True, KEY_BITS, TOKENS, NARROW)
    if top_p < 1:
        shared = whole
        if (top_k > 0) & (tl.load(settings + _TOP_P_FIRST) == 0):
            # Top-p then shares out the weight of exactly k tokens, however many tie with the last.
            above, _entropy, count = _sums(row, banned, top, scale, _logit_of(key + 1), TOKENS, TILE)
            shared = above + (top_k - count) * tl.exp((_logit_of(key) - top) * scale)
        key = tl.maximum(key, _boundary(row, banned, top, scale, top_p * shared, False, KEY_BITS, TOKENS, NARROW))
    floor, logit = _logit_of(key), top
    if temperature > 0:
        token = _draw(row, banned, settings, top, temperature, floor, TOKENS, TILE)
        logit = tl.load(row + token).to(tl.float32)
    tl.store(out + _TOKEN, token.to(tl.float32))

    distribution = tl.load(settings + _DISTRIBUTION)
    read_scale = tl.where(distribution == _UNTEMPERED, 1.0, scale)
    read_floor = tl.where(distribution == _FILTERED, floor, float("-inf"))
    reshaped, total = (read_scale != scale) | (read_floor > float("-inf")), whole
    if reshaped | (tl.load(settings + _WANTS_ENTROPY) != 0):
        read_total, entropy, _count = _sums(row, banned, top, read_scale, read_floor, TOKENS, TILE)
        total = tl.where(reshaped, read_total, whole)  # so that asking for the entropy moves no confidence
        tl.store(out + _ENTROPY, entropy)
    tl.store(out + _CONFIDENCE, _weight(logit, top, read_scale, read_floor) / total)
    if tl.load(settings + _DRAWN) != 0:
        tl.store(out + _DRAWN_LOGPROB, (logit - top) * scale - tl.log(whole))
        tl.store(out + _DRAWN_ENTROPY, _sums(row, banned, top, scale, float("-inf"), TOKENS, TILE)[1])

    listed = tl.minimum(tl.load(settings + _BEST), most)
    needed = tl.maximum(listed, 2 * tl.load(settings + _WANTS_MARGIN))
    below, done = tl.full([], 2**63 - 1, tl.int64), tl.full([], 0, tl.int32)
    while done < needed:
        ranks = _next_best(row, banned, below, needed - done, TOKENS, TILE)
        live = tl.arange(0, 32) < needed - done
        places = done + tl.sum((live[None, :] & (ranks[None, :] > ranks[:, None])).to(tl.int32), 1)
        x = _logit_of((ranks >> 32).to(tl.int32))
        weights = _weight(x, top, read_scale, read_floor)
        if done == 0:
            tl.store(out + _MARGIN, (1 - tl.sum(tl.where(live & (places == 1), weights, 0.0), 0)) / total)
        best, live = out + _RESULTS + places * _PER_BEST, live & (places < listed)
        tl.store(best, tl.minimum(0x7FFFFFFF - ranks.to(tl.int32), TOKENS - 1).to(tl.float32), live)
        tl.store(best + 1, weights / total, live)
        tl.store(best + 2, (x - top) * scale - tl.log(whole), live)
        below, done = tl.min(ranks, 0), done + 32

    if tl.load(settings + _WANTS_PROBS) != 0:
        tl.debug_barrier()  # Every thread must have read what it needs of the row.
        for first in range(0, WIDTH, TILE):
            ids = first + tl.arange(0, TILE)
            probs = _weight(_load(row, banned, ids, TOKENS), top, read_scale, read_floor) / total
            tl.debug_barrier()  # In a small tile, several threads read each logit.
            tl.store(row + ids, probs.to(row.dtype.element_ty), ids < WIDTH)


def sample(logits: Tensor, num_tokens: int, settings: Tensor, best: int) -> Tensor:
    count, width = logits.shape
    out = logits.new_empty(count, len(RESULTS) + best * len(BEST), dtype=torch.float32)
    tiles = (min(triton.next_power_of_2(width), tile) for tile in _TILES)
    sizes = width, min(num_tokens, width), _KEY_BITS[logits.dtype], *tiles
    if count:
        _sample[(count,)](logits, settings, out, best, *sizes, num_warps=16, enable_fp_fusion=True)
    return out
