"""The last logit stage: a path through each constraint's automaton, and only its tokens left to the sampler.

A position keeps the tokens that lead from the path's state before it to the one after it. They are interchangeable, so
whichever are drawn, and whichever of those are written, a match can still be completed. A greedy request gets the best
path. A sampled one gets a path in proportion to the probability of all its texts, which with the draws among its tokens
is an exact sample from the step's distribution over valid texts.

Scores come in twos, [2, ...]: the logarithm of the best way's probability, and that of the sum over all ways.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffulex.engine.work import Chain
from diffulex.kernels.batch import upload
from diffulex.kernels.sampling import BEST, RESULTS
from diffulex.kernels.torch.sampler import gumbel
from diffulex.text.automaton import BANNED, ENDING, Automaton

_FLOOR = -1e4
"""Of a logit. A token that a hook has filtered out may be the only one that fits."""
_COLDEST = 1e-4


class _Tables(NamedTuple):
    """Several automata, a row for each. The padding is of the banned class and the dead state."""

    sizes: Tensor
    """The logarithm of each class's number of tokens."""
    sources: Tensor
    targets: Tensor
    edge_classes: Tensor
    edge_pairs: Tensor
    listed: Tensor
    """The tokens outside the largest class. That holds most of a vocabulary, and is treated as one."""
    classes: Tensor
    """Theirs, and then the largest."""


class Odds(NamedTuple):
    rows: slice
    logs: Tensor
    """[rows, 1]: the log-probability, among valid paths, of the step that the chosen one takes there."""

    def weigh(self, results: Tensor) -> None:
        """The sampler saw only that step's tokens. Make its probabilities those among all valid paths."""
        own, odds = results[self.rows], self.logs.exp()
        best = own[:, len(RESULTS) :].unflatten(1, (-1, len(BEST)))
        for name in ("confidence", "margin"):
            own[:, RESULTS.index(name), None].mul_(odds)
        for name, sign in (("entropy", -1), ("drawn_entropy", -1), ("drawn_logprob", 1)):
            own[:, RESULTS.index(name), None].add_(self.logs, alpha=sign)
        best[..., BEST.index("probability")].mul_(odds)
        best[..., BEST.index("logprob")].add_(self.logs)


class _Packed:
    """All chains' positions as in a packed sequence: each one's first, then each one's second, longest chain first."""

    def __init__(self, chains: Sequence[Chain], table: np.ndarray) -> None:
        self.chains = chains = sorted(chains, key=lambda chain: -len(chain.steps))
        lengths = np.array([len(chain.steps) for chain in chains])
        depth, owner = np.nonzero(np.arange(lengths[0])[:, None] < lengths)
        self.counts: list[int] = np.bincount(depth).tolist()
        """The chains that reach each depth."""
        steps = np.concatenate([chain.steps for chain in chains])
        self.rows, self.known = steps[(lengths.cumsum() - lengths)[owner] + depth].T
        self.offsets = np.array([chain.offset for chain in chains])[owner] + depth
        self.is_early = self.offsets < np.array([chain.least for chain in chains])[owner]
        self.settings = table[[chain.steps[-1, 0] for chain in chains]][owner]
        self.automata = tuple(sorted({chain.automaton for chain in chains}, key=lambda each: each.digest))
        self.kinds = np.array([self.automata.index(chain.automaton) for chain in chains])[owner]


def constrain(chunk: Tensor, start: int, chains: Sequence[Chain], table: np.ndarray) -> Odds:
    """In place. The first row of `chunk` is that prediction, and `table` has the settings of all."""
    packed, send = _Packed(chains, table), functools.partial(upload, device=chunk.device)
    tables = _tables(packed.automata, chunk.shape[1], chunk.device)
    predicted = np.flatnonzero(packed.rows >= 0)
    first, last = packed.rows[predicted].min(), packed.rows.max() + 1
    logits, places = chunk[first - start : last - start], np.full(last - first, -1)
    places[packed.rows[predicted] - first] = predicted
    # Rows of no chain may lie between, and are left as they are.
    is_other, place = send(places[:, None] < 0), send(places.clip(0))
    floor = send(np.where(places[:, None] < 0, -np.inf, _FLOOR).astype(np.float32))
    listed, classes = _each_of((tables.listed, tables.classes), send(packed.kinds[places]))
    few = logits.gather(1, listed).clamp_(min=floor)
    logits.scatter_(1, listed, -torch.inf)

    temperatures = table["temperature"][first:last, None]
    heat = send(np.where(temperatures > 0, temperatures.clip(_COLDEST), np.float32(1)))
    by_class = _reduce(_by_token(few, logits, heat), classes, tables.sizes.shape[1])
    offered, odds = _choose(by_class[:, send((packed.rows - first).clip(0))], packed, tables, send)

    bans = offered[place].log_().masked_fill_(is_other, 0).gather(1, classes)
    logits.clamp_(floor + bans[:, -1:], bans[:, -1:].where(bans[:, -1:] < 0, torch.inf))
    logits.scatter_(1, listed, few.add_(bans[:, :-1]))
    return Odds(slice(first - start, last - start), odds[place].clamp_(1e-30, 1).log_().masked_fill_(is_other, 0))


def _by_token(few: Tensor, rest: Tensor, temperatures: Tensor) -> Tensor:
    """The scores of the listed tokens and then of all others together, up to a constant for each row."""
    top = rest.amax(1, keepdim=True).clamp_(min=_FLOOR)
    best = torch.cat([few, top], 1)
    scores = ((best - best.amax(1, keepdim=True)) / temperatures).repeat(2, 1, 1)
    scores[1, :, -1].add_((rest - top).div_(temperatures).exp_().sum(1).clamp_(min=1).log_())
    return scores


def _choose(by_class: Tensor, packed: _Packed, tables: _Tables, send: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
    """For each position, 1 for the classes that its step of the path takes, and that step's probability."""
    sizes, sources, targets, edge_classes, edge_pairs = _each_of(tables[:5], send(packed.kinds))
    # A mask without a prediction may become any token, and a filled position has only its own.
    scores = by_class.where(send(packed.rows[:, None] >= 0), torch.stack([torch.zeros_like(sizes), sizes]))
    known = send(packed.known[:, None])
    scores = scores.where(known < 0, (torch.arange(sizes.shape[1], device=sizes.device) == known).float().log_())
    scores[..., BANNED] = -torch.inf
    scores[..., ENDING].masked_fill_(send(packed.is_early), -torch.inf)
    scores = _reduce(scores.gather(2, edge_classes.expand(2, -1, -1)), edge_pairs, sources.shape[1])
    noise, settings = None, packed.settings
    if (is_sampled := settings["temperature"][:, None] > 0).any():
        words = (settings["seed_low"], settings["seed_high"], -2 - packed.offsets)  # unlike any position of a draw
        noise = send(is_sampled), gumbel(sources.shape[1], *send(np.stack(words).astype(np.int32)[..., None]))
    starts = send(np.array([[chain.state] for chain in packed.chains]))
    ends = send(_padded([chain.end for chain in packed.chains])).float().log_()
    taken, odds = _walk(scores, sources, targets, packed.counts, starts, ends, noise)
    offered = torch.zeros_like(sizes).scatter_add_(1, edge_classes, (edge_pairs == taken).float()).clamp_(max=1)
    offered[:, BANNED] = 0
    return offered, odds


def _reduce(scores: Tensor, groups: Tensor, count: int) -> Tensor:
    """From the scores of ways to those of the groups that they are in."""
    out = scores.new_full((2, len(groups), count), -torch.inf)
    out.scatter_reduce_(2, groups.expand(2, -1, -1), scores, "amax")
    shares = (scores[1] - out[1].clamp(min=-1e30).gather(1, groups)).exp_()
    out[1].add_(torch.zeros_like(out[1]).scatter_add_(1, groups, shares).log_())
    return out


def _walk(
    scores: Tensor,
    sources: Tensor,
    targets: Tensor,
    counts: list[int],
    starts: Tensor,
    ends: Tensor,
    noise: tuple[Tensor, Tensor] | None,
) -> tuple[Tensor, Tensor]:
    """Gives each position's pair of states, and its probability."""
    depths = [slice(end - count, end) for count, end in zip(counts, itertools.accumulate(counts), strict=True)]
    ahead, totals = ends.repeat(2, 1, 1), []
    for count, here in zip(reversed(counts), reversed(depths), strict=True):
        onward = scores[:, here].add_(ahead[:, :count].gather(2, targets[here].expand(2, -1, -1)))
        ahead[:, :count] = reduced = _reduce(onward, sources[here], ends.shape[1])
        totals.append(reduced[1])
    flows = (scores[1] - torch.cat(totals[::-1]).clamp_(min=-1e30).gather(1, sources)).exp_()
    ranks = scores[0] if noise is None else (scores[1] + noise[1]).where(noise[0], scores[0])
    state, visits, taken = starts, torch.zeros_like(ends).scatter_(1, starts, 1), []
    for count, here in zip(counts, depths, strict=True):
        taken.append(ranks[here].where(sources[here] == state[:count], -torch.inf).argmax(1, keepdim=True))
        state, flow = targets[here].gather(1, taken[-1]), flows[here].mul_(visits[:count].gather(1, sources[here]))
        visits = torch.zeros_like(ends[:count]).scatter_add_(1, targets[here], flow)
    pairs = torch.cat(taken)
    return pairs, flows.gather(1, pairs)


@functools.lru_cache(maxsize=4)
def _tables(automata: tuple[Automaton, ...], width: int, device: torch.device) -> _Tables:
    by_token = [np.pad(each.classes, (0, width - len(each.classes))).astype(np.int64) for each in automata]
    most = max(width - np.bincount(classes).max() for classes in by_token)

    def of(automaton: Automaton, classes: np.ndarray) -> list[np.ndarray]:
        sizes = np.bincount(classes, minlength=len(automaton.moves))
        listed = np.argsort(classes == sizes.argmax(), kind="stable")[:most]
        graph = [*automaton.pairs, *automaton.edges.astype(np.int64)]
        return [np.log(sizes.clip(1), dtype=np.float32), *graph, listed, np.append(classes[listed], sizes.argmax())]

    return _Tables(*(upload(_padded(part), device) for part in zip(*map(of, automata, by_token), strict=True)))


def _each_of(parts: Sequence[Tensor], kinds: Tensor) -> list[Tensor]:
    return [part.expand(len(kinds), -1) if len(part) == 1 else part[kinds] for part in parts]


def _padded(rows: Sequence[np.ndarray]) -> np.ndarray:
    width = max(map(len, rows))
    return np.stack([np.pad(row, (0, width - len(row))) for row in rows])
