"""The log-likelihood of a continuation, computed by strategies that write nothing."""

import math
import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

from diffulex import Forward, Hook, Prediction, SamplingParams, Sequence, Strategy, UsageError, Wants
from diffulex.config import Config
from diffulex.contract.errors import warn
from diffulex.samplers import guide
from diffulex.strategies.autoregressive import Autoregressive
from diffulex.strategies.templates import Canvas, MultiBlock

Masked = tuple[int, ...]


def likelihood_params(
    config: Config, continuation: list[int], draws: int, seed: int, closing: tuple[int, ...] = ()
) -> SamplingParams:
    """A request whose `result` is (log-likelihood, is_greedy), under the attention of the engine's strategy.

    `closing` is what the tokenizer ends a text with. Only full attention can see it.
    """
    layout = config.strategy()
    if layout.needs_shift and config.model.also_shifted:  # it keeps its text under causal attention
        layout = Autoregressive()
    if not isinstance(layout, Autoregressive | Canvas | MultiBlock):
        own, default = type(layout).__name__, config.model.default_strategy
        layout = config.strategy(default)
        if isinstance(layout, Autoregressive | Canvas | MultiBlock):
            warn(f"{own} is built on no template, so log-likelihoods use the attention of {default}.")
    options: dict[str, Any] = {"continuation": tuple(continuation)}
    if isinstance(layout, Autoregressive):
        scorer: type = CausalLikelihood
    elif isinstance(layout, Canvas | MultiBlock):
        scorer = MaskedLikelihood
        options |= {"draws": draws, "blocks": layout if isinstance(layout, MultiBlock) else None}
        if isinstance(layout, Canvas):
            options |= {"cfg_scale": getattr(layout, "cfg_scale", 0.0), "closing": closing}
    else:
        lacks = "mask token" if config.model.mask_token_id is None else "strategy that is built on a template"
        raise UsageError(f"{config.model.name} has no {lacks}, so it gives no log-likelihood. Use a generation task.")
    return SamplingParams(0, len(continuation), seed=seed, decoding_strategy=scorer, decoding_options=options)


@dataclass(frozen=True, kw_only=True)
class CausalLikelihood(Strategy[None]):
    """Exact, in one forward."""

    needs_mask = False
    needs_shift = True

    continuation: tuple[int, ...]

    def start(self, seq: Sequence) -> None:
        return None

    def plan(self, seq: Sequence, state: None) -> Forward:
        tokens, end = [*seq.tokens, *self.continuation[:-1]], seq.limit - 1
        predict, wants = range(seq.prompt_len, seq.limit), Wants(logprob_of=self.continuation)
        return Forward(0, end, range(1, end + 1), predict, seq.prompt_len, tokens, wants=wants)

    def apply(self, seq: Sequence, state: None, prediction: Prediction) -> None:
        seq.finish((math.fsum(prediction.logprob.values()), tuple(prediction.token.values()) == self.continuation))

    def preempt(self, seq: Sequence, state: None) -> None:
        pass


@dataclass
class Estimate:
    start: int
    """Where the block that is being scored starts. All before it is clean."""
    stored: int = 0
    weights: dict[Masked, float] = field(default_factory=dict)
    """The block's maskings that have yet to run."""
    unconfirmed: Masked = ()
    """What greedy decoding of the block would still have masked. Empty once it has gone astray."""
    total: float = 0.0
    is_greedy: bool = True


@dataclass(frozen=True, kw_only=True)
class MaskedLikelihood(Strategy[Estimate]):
    """The diffusion lower bound: the log-likelihood, averaged over the orders in which a block can be filled.

    Each block is scored with those before it clean. Its positions past the continuation stay masked.
    """

    patience = sys.maxsize  # it fills nothing, and ends when its maskings run out

    continuation: tuple[int, ...]
    draws: int
    blocks: MultiBlock | None
    """Whose grid and attention to use. None is full attention, with the whole text as one block."""
    cfg_scale: float = 0.0
    """Guidance, under full attention: the logits are set against those of the same text with its prompt masked."""
    closing: tuple[int, ...] = ()
    """Under full attention, what follows the continuation. It is never masked or scored."""

    def branch_rows(self, seq: Sequence) -> int:
        return self.extent(seq) if self.cfg_scale else 0

    def start(self, seq: Sequence) -> Estimate:
        state = Estimate(self.blocks.origin(seq) if self.blocks else 0)
        self._begin_block(seq, state)
        return state

    def plan(self, seq: Sequence, state: Estimate) -> Forward:
        masked, end = self._next(state), self._block_end(seq, state.start)
        clean = [*seq.tokens, *self.continuation, *self.closing]
        tokens = (clean + [seq.mask_id or 0] * (end - len(clean)))[:end]
        for position in masked:
            tokens[position] = seq.mask_id or 0
        see = self.blocks.prompt_see(self.blocks.origin(seq)) if self.blocks else []
        while len(see) < end:
            block_end = self._block_end(seq, len(see))
            see += [block_end] * (block_end - len(see))
        wants, first = Wants(logprob_of=[clean[position] for position in masked]), state.stored
        forward = Forward(first, end, see[first:], masked, state.start, tokens[first:], wants=wants)
        if not self.cfg_scale:
            return forward
        unprompted = replace(forward, tokens=[seq.mask_id or 0] * seq.prompt_len + tokens[seq.prompt_len :])
        return replace(forward, branches=[unprompted], hook=Hook(guide, (self.cfg_scale,)))

    def apply(self, seq: Sequence, state: Estimate, prediction: Prediction) -> None:
        masked, state.stored = self._next(state), state.start
        state.total += state.weights.pop(masked, 0.0) * math.fsum(prediction.logprob.values())
        if state.unconfirmed:
            surest = max(masked, key=prediction.confidence.__getitem__)
            state.is_greedy = prediction.token[surest] == self.continuation[surest - seq.prompt_len]
            state.unconfirmed = tuple(position for position in masked if position != surest and state.is_greedy)
        if not (state.unconfirmed or state.weights):
            state.start = self._block_end(seq, state.start)
            if state.start < seq.limit:
                self._begin_block(seq, state)
            else:
                seq.finish((state.total, state.is_greedy))

    def preempt(self, seq: Sequence, state: Estimate) -> None:
        state.stored = 0

    def extent(self, seq: Sequence) -> int:
        return self.blocks.extent(seq) if self.blocks else seq.limit + len(self.closing)

    def _block_end(self, seq: Sequence, start: int) -> int:
        return self.blocks.block_end(seq, start) if self.blocks else self.extent(seq)

    def _begin_block(self, seq: Sequence, state: Estimate) -> None:
        scored = tuple(range(max(state.start, seq.prompt_len), min(self._block_end(seq, state.start), seq.limit)))
        state.weights = maskings(scored, self.draws, seq.rng)
        state.unconfirmed = scored if state.is_greedy else ()

    def _next(self, state: Estimate) -> Masked:
        return state.unconfirmed or next(iter(state.weights))


def maskings(positions: Masked, draws: int, rng: Random) -> dict[Masked, float]:
    """Subsets to mask, with weights under which their summed log-probabilities estimate the bound without bias.

    All subsets if there are at most `draws`. Otherwise their sizes are spread evenly from a random start, as in LLaDA.
    """
    length = len(positions)
    if 2**length - 1 <= draws:
        subsets = (tuple(p for i, p in enumerate(positions) if bits >> i & 1) for bits in range(1, 2**length))
        return {subset: 1 / (len(subset) * math.comb(length, len(subset))) for subset in subsets}
    first = rng.randrange(length)
    sizes = ((first + draw * length // draws) % length + 1 for draw in range(draws))
    drawn = Counter(tuple(sorted(rng.sample(positions, size))) for size in sizes)
    return {subset: count * length / (len(subset) * draws) for subset, count in drawn.items()}
