"""Fast-dLLM (arXiv:2505.22618): threshold decoding of LLaDA and Dream, with an approximate cache.

The rules `hierarchical` and `credit` are dInfer's, and the second is described in arXiv:2510.06133.
"""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from diffulex import Forward, Hook, Need, Prediction, Sequence, Wants, option
from diffulex.samplers import above, best

from .templates import Block, Blocks, Canvas, StaleCache


@dataclass(frozen=True, kw_only=True)
class FastDLLMv1(StaleCache, Canvas):
    """A block's first step computes the whole canvas. Its later steps reuse the K/V before it, or all around it."""

    block_size: int = option(32, "Positions in a block.", low=1)
    accept_threshold: float = option(0.9, "Write the tokens whose confidence passes this.", low=0, high=1)
    cache: Literal["none", "prefix", "dual"] = option("dual", "Which K/V a block's later steps reuse.")
    rule: Literal["threshold", "factor", "hierarchical", "credit"] = option("threshold", "Which tokens a step writes.")
    factor: float = option(1.0, "Under factor, rank r must have a confidence of 1 - factor / (r + 1).", low=0)
    low_threshold: float = option(0.4, "Under hierarchical, what the best of a run of masks must pass.", low=0, high=1)
    credit_alpha: float = option(0.7, "Under credit, the weight of a token's credit in its logit.", low=0)
    credit_gamma: float = option(0.2, "Under credit, the power of the probability that a step credits.", low=0)
    credit_decay: float = option(0.8, "Under credit, the share of a credit that lasts a step.", low=0, high=1)

    def block_end(self, seq: Sequence, start: int) -> int:
        return min(start + self.block_size, seq.limit)

    def partial(self, seq: Sequence, block: Block) -> range | None:
        if self.cache == "none" or block.steps == 0:
            return None
        return range(block.start, block.end if self.cache == "dual" else seq.limit)

    def to_predict(self, seq: Sequence, block: Block) -> list[int]:
        if seq.model.alignment == "shift" and self.cache != "none" and block.steps == 0:
            return [block.start]  # the one position whose row the later steps don't compute
        return seq.masked(block.start, block.end)

    def wants(self, seq: Sequence) -> Wants:
        if seq.model.alignment == "shift":  # the authors keep each base model's way of sampling
            return Wants(distribution="filtered", top_p_first=True, filter_greedy=True)
        return Wants(distribution="untempered")

    def refresh(self, seq: Sequence, state: Blocks) -> Forward:
        forward, credits = super().refresh(seq, state), state.blocks[-1].notes.get("credits", {})
        if self.rule != "credit":
            return forward
        earned = [(row, *each) for row, at in enumerate(forward.predict) for each in credits.get(at, {}).items()]
        return dataclasses.replace(forward, hook=Hook(self.fuse, (earned,)))

    def fuse(self, logits: Tensor, earned: list[tuple[int, int, float]]) -> tuple[Tensor, Tensor]:
        """Raise each token's logit by its credit, and give the token that this step credits with its gain."""
        probability, favourite = logits.softmax(-1).max(-1, keepdim=True)
        gain = probability**self.credit_gamma
        credit = torch.zeros_like(logits).scatter_(1, favourite, gain)
        if earned:
            rows, tokens, values = torch.tensor(earned, device=logits.device).T
            credit[rows.long(), tokens.long()] += self.credit_decay * values
        return logits.add_(credit.log1p_(), alpha=self.credit_alpha), torch.cat([favourite.float(), gain], 1)

    def denoise(self, seq: Sequence, block: Block, prediction: Prediction) -> None:
        positions = self.to_predict(seq, block)
        for position, (favourite, gain) in prediction.values.items():
            credits = block.notes.setdefault("credits", {})
            credits[position] = {token: self.credit_decay * old for token, old in credits.get(position, {}).items()}
            credits[position][int(favourite)] = credits[position].get(int(favourite), 0) + gain
        seq.accept(prediction, self.passing(prediction, positions))
        seq.accept(prediction, best(prediction, positions), forced=True)

    def passing(self, prediction: Prediction, positions: list[int]) -> list[int]:
        """The positions that the rule accepts."""
        confidence = prediction.confidence
        if self.rule == "factor":
            ranked = best(prediction, positions, len(positions))
            # The last rank can't be the first to fail. That slip is in the authors' code, and behind their results.
            failing = (r for r in range(2, len(ranked)) if confidence[ranked[r - 1]] < 1 - self.factor / (r + 1))
            return ranked[: next(failing, len(ranked) + 1) - 1]
        if self.rule != "hierarchical":
            return above(prediction, positions, self.accept_threshold, inclusive=True)
        chosen = set(above(prediction, positions, self.accept_threshold))
        for _, neighbours in itertools.groupby(enumerate(positions), lambda each: each[1] - each[0]):
            run = [position for _, position in neighbours]
            if (top := max(confidence[position] for position in run)) > self.low_threshold:
                chosen.update(above(prediction, run, top, inclusive=True))
        return sorted(chosen)

    def needs(self) -> set[Need]:
        return {"full" if self.cache == "none" else "stale"}
