"""The fused sampler, in two launches.

The first gives each slice of a row to a program, which sums it up and draws from it. The second joins a row's slices,
and goes over the row again only for a filter, a second distribution or a list of the best. The slices don't depend on
the number of rows, so neither do the results.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from diffulex.kernels.gpu.tiles import SamplerTile
from diffulex.kernels.sampling import BEST, DISTRIBUTIONS, RESULTS, Settings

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
_PEAK, _PEAK_ID, _WEIGHT, _MOMENT, _WINNER, _RAW_PEAK, _RAW_WEIGHT, _PER_SLICE = map(tl.constexpr, range(8))
"""What the first launch leaves of a slice. Weights and moments are relative to its own peak."""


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
def _below(x: tl.tensor, top: tl.tensor) -> tl.tensor:
    """x - top, where a slice without candidates stays at -inf. A NaN, or inf - inf, goes on to spoil the sums."""
    return x - tl.where(top == float("-inf"), 0.0, top)


@triton.jit
def _first(scores: tl.tensor, top: tl.tensor, ids: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    return tl.min(tl.where(scores == top, tl.minimum(ids, TOKENS - 1), TOKENS - 1), 0)


@triton.jit
def _temperature(settings: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """It, and what the logits are multiplied by."""
    temperature = tl.load(settings + _TEMPERATURE).to(tl.float32, bitcast=True)
    return temperature, tl.div_rn(1.0, tl.where(temperature > 0, temperature, 1.0))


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
def _noisy(logits: tl.tensor, ids: tl.tensor, settings: tl.tensor) -> tl.tensor:
    """The tempered logits plus Gumbel noise. The highest is the draw."""
    salt = _mix(tl.load(settings + _POSITION) + 1)
    low = _mix(tl.load(settings + _SEED_LOW).to(tl.uint32) ^ salt)
    high = _mix(tl.load(settings + _SEED_HIGH).to(tl.uint32) + salt)
    bits = _mix((_mix(ids + 1) ^ low) * 0x2C1B3C6D + high) & 0x7FFFFF
    return tl.div_rn(logits, _temperature(settings)[0]) - tl.log(-tl.log((bits.to(tl.float32) + 0.5) * 2.0**-23))


@triton.jit(do_not_specialize_on_alignment=["settings_ptr"])
def _scan(
    logits_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    slices_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    at, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    row, settings = logits_ptr + at * WIDTH, settings_ptr + at * _SETTINGS
    out = slices_ptr + (at * tl.num_programs(1) + tl.program_id(1)) * _PER_SLICE
    temperature, scale = _temperature(settings)
    x = _load(row, tl.load(settings + _BANNED), ids, TOKENS)
    top = tl.max(x, 0)
    tl.store(out + _PEAK, top)
    tl.store(out + _PEAK_ID, _first(x, top, ids, TOKENS).to(tl.float32))
    x = _below(x, top)
    weights = tl.exp(x * scale)
    tl.store(out + _WEIGHT, tl.sum(weights, 0))
    if (tl.load(settings + _WANTS_ENTROPY) | tl.load(settings + _DRAWN)) != 0:
        tl.store(out + _MOMENT, tl.sum(weights * tl.where(weights > 0, x * scale, 0.0), 0))
    if temperature > 0:
        scores = _noisy(x, ids, settings)
        tl.store(out + _WINNER, _first(scores, tl.max(scores, 0), ids, TOKENS).to(tl.float32))
    if tl.load(settings + _SCORED) >= 0:
        raw = _load(row, -1, ids, WIDTH)
        raw_top = tl.max(raw, 0)
        tl.store(out + _RAW_PEAK, raw_top)
        tl.store(out + _RAW_WEIGHT, tl.sum(tl.exp(_below(raw, raw_top)), 0))


@triton.jit
def _draw(
    row: tl.tensor,
    banned: tl.tensor,
    settings: tl.tensor,
    winners: tl.tensor,
    in_play: tl.tensor,
    top: tl.tensor,
    floor: tl.tensor,
    TOKENS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The best of the slices' winners. They knew no filter, so a slice that leads with one below `floor` draws anew."""
    x = _load(row, banned, winners, TOKENS)
    scores, places = (
        tl.where(in_play, _noisy(x - top, winners, settings), float("-inf")),
        tl.arange(0, winners.shape[0]),
    )
    is_out = in_play & (x < floor)
    leader = tl.max(tl.where(is_out & (scores == tl.max(scores, 0)), places, -1), 0)
    while leader >= 0:
        ids = leader * TILE + tl.arange(0, TILE)
        logits = _load(row, banned, ids, TOKENS)
        again = tl.where(logits < floor, float("-inf"), _noisy(logits - top, ids, settings))
        best = tl.max(again, 0)
        scores = tl.where(places == leader, best, scores)
        winners = tl.where(places == leader, _first(again, best, ids, TOKENS), winners)
        is_out &= places != leader
        leader = tl.max(tl.where(is_out & (scores == tl.max(scores, 0)), places, -1), 0)
    return _first(scores, tl.max(scores, 0), winners, TOKENS)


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
    slices_ptr: tl.tensor,
    out_ptr: tl.tensor,
    most: tl.tensor,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    KEY_BITS: tl.constexpr,
    LANES: tl.constexpr,
    TILE: tl.constexpr,
    NARROW: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64)
    row, settings = logits_ptr + at * WIDTH, settings_ptr + at * _SETTINGS
    out = out_ptr + at * (_RESULTS + most * _PER_BEST)
    banned, scored = tl.load(settings + _BANNED), tl.load(settings + _SCORED)
    count: tl.constexpr = (WIDTH + TILE - 1) // TILE
    slices, exist = slices_ptr + (at * count + tl.arange(0, LANES)) * _PER_SLICE, tl.arange(0, LANES) < count
    if scored >= 0:
        raw_peaks = tl.load(slices + _RAW_PEAK, exist, float("-inf"))
        raw_top = tl.max(raw_peaks, 0)
        raw_total = tl.sum(tl.load(slices + _RAW_WEIGHT, exist, 0.0) * tl.exp(raw_peaks - raw_top), 0)
        raw = tl.load(row + scored, scored < WIDTH, float("nan")).to(tl.float32)
        tl.store(out + _LOGPROB, raw - raw_top - tl.log(raw_total))

    temperature, scale = _temperature(settings)
    peaks, own_weights = tl.load(slices + _PEAK, exist, float("-inf")), tl.load(slices + _WEIGHT, exist, 0.0)
    top = tl.max(peaks, 0)
    token = _first(peaks, top, tl.load(slices + _PEAK_ID, exist, 0.0).to(tl.int32), TOKENS)
    tl.store(out + _ARGMAX, token.to(tl.float32))
    drops = (peaks - top) * scale
    whole = tl.sum(own_weights * tl.exp(drops), 0)
    top = tl.where(whole > 0, top, float("nan"))
    moments = tl.load(slices + _MOMENT, exist, 0.0) + own_weights * drops  # unwritten if no entropy is asked for
    whole_entropy = tl.log(whole) - tl.sum(tl.where(tl.exp(drops) > 0, tl.exp(drops) * moments, 0.0), 0) / whole

    top_k, top_p = tl.load(settings + _TOP_K), tl.load(settings + _TOP_P).to(tl.float32, bitcast=True)
    key = tl.full([], _LOWEST_KEY, tl.int32)
    if top_k > 0:
        key = _boundary(row, banned, top, scale, top_k - 1, True, KEY_BITS, TOKENS, NARROW)
    if top_p < 1:
        shared = whole
        if (top_k > 0) & (tl.load(settings + _TOP_P_FIRST) == 0):
            # Top-p then shares out the weight of exactly k tokens, however many tie with the last.
            above, _entropy, higher = _sums(row, banned, top, scale, _logit_of(key + 1), TOKENS, TILE)
            shared = above + (top_k - higher) * tl.exp((_logit_of(key) - top) * scale)
        key = tl.maximum(key, _boundary(row, banned, top, scale, top_p * shared, False, KEY_BITS, TOKENS, NARROW))
    floor, logit = _logit_of(key), top
    if temperature > 0:
        winners = tl.load(slices + _WINNER, exist, 0.0).to(tl.int32)
        token = _draw(row, banned, settings, winners, exist & (peaks >= floor), top, floor, TOKENS, TILE)
        logit = tl.load(row + token).to(tl.float32)
    tl.store(out + _TOKEN, token.to(tl.float32))

    distribution = tl.load(settings + _DISTRIBUTION)
    read_scale = tl.where(distribution == _UNTEMPERED, 1.0, scale)
    read_floor = tl.where(distribution == _FILTERED, floor, float("-inf"))
    total, entropy = whole, whole_entropy
    if (read_scale != scale) | (read_floor > float("-inf")):
        total, entropy, _count = _sums(row, banned, top, read_scale, read_floor, TOKENS, TILE)
    tl.store(out + _ENTROPY, entropy)
    tl.store(out + _CONFIDENCE, _weight(logit, top, read_scale, read_floor) / total)
    if tl.load(settings + _DRAWN) != 0:
        tl.store(out + _DRAWN_LOGPROB, (logit - top) * scale - tl.log(whole))
        tl.store(out + _DRAWN_ENTROPY, whole_entropy)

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


def sample(logits: Tensor, num_tokens: int, settings: Tensor, best: int, tile: SamplerTile | None = None) -> Tensor:
    (count, width), tile = logits.shape, tile or SamplerTile()
    out = logits.new_empty(count, len(RESULTS) + best * len(BEST), dtype=torch.float32)
    size, narrow = (min(triton.next_power_of_2(width), each) for each in (tile.logits, tile.searched))
    grid, tokens = (count, triton.cdiv(width, size)), min(num_tokens, width)
    if count:
        slices = out.new_empty(*grid, _PER_SLICE.value)
        _scan[grid](logits, settings, slices, width, tokens, size, num_warps=tile.scan_warps, enable_fp_fusion=True)
        sizes = width, tokens, _KEY_BITS[logits.dtype], triton.next_power_of_2(grid[1]), size, narrow
        _sample[(count,)](logits, settings, slices, out, best, *sizes, num_warps=tile.warps, enable_fp_fusion=True)
    return out
