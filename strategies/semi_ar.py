"""LLaDA's own sampler (arXiv:2502.09992): full attention, no cache, and a fixed quota for each step."""

import dataclasses
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from diffulex import Forward, Hook, Prediction, Sequence, Wants, option
from diffulex.samplers import best, guide, quota

from .templates import Block, Blocks, Canvas

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class SemiAR(Canvas):
    """The canvas is filled block by block from the left, the most confident positions first."""

    block_size: int = option(32, "Positions in a block.", low=1)
    steps_per_block: int | None = option(None, "Most steps for a block. By default its size.", low=1)
    cfg_scale: float = option(0.0, "Guidance against a masked prompt. It doubles the rows.", low=0, high=100)
    logits_eos_inf: bool = option(False, "Ban the tokenizer's EOS. Another end token, such as a turn's, still ends.")
    confidence_eos_eot_inf: bool = option(False, "Give end tokens no confidence, so that a block writes them last.")

    def block_end(self, seq: Sequence, start: int) -> int:
        origin = 0 if seq.holes else seq.prompt_len
        return min(start + self.block_size - (start - origin) % self.block_size, seq.limit)

    def branch_rows(self, seq: Sequence) -> int:
        return seq.limit if self.cfg_scale else 0

    def plan(self, seq: Sequence, state: Blocks) -> Forward:
        forward = super().plan(seq, state)
        if self.logits_eos_inf or self.confidence_eos_eot_inf:
            banned = seq.eos_token_id if self.logits_eos_inf else None
            forward.hook = Hook(self.weigh_ends, (banned, sorted(seq.model.stop_ids)))
        if not self.cfg_scale:
            return forward
        tokens = [seq.mask_id or 0] * seq.limit
        for position in seq.writable(0, seq.limit):
            tokens[position] = seq.tokens[position]
        unprompted = dataclasses.replace(forward, tokens=tokens, hook=None)
        return dataclasses.replace(forward, branches=[unprompted], hook=forward.hook or Hook(guide, (self.cfg_scale,)))

    def weigh_ends(self, logits: "Tensor", banned: int | None, ends: list[int]) -> "tuple[Tensor, Tensor]":
        """Also gives the probability that the end tokens leave to the others."""
        logits = guide(logits, self.cfg_scale) if self.cfg_scale else logits
        if banned is not None:
            logits[:, banned] = -math.inf
        probs = logits.softmax(1)
        for token in ends:
            probs[:, token] = 0
        return logits, probs.sum(1, keepdim=True)

    def wants(self, seq: Sequence) -> Wants:
        return Wants(distribution="untempered")

    def denoise(self, seq: Sequence, block: Block, prediction: Prediction) -> None:
        if self.confidence_eos_eot_inf:
            params = seq.params  # these change the probabilities after the hook has seen them
            is_altered = params.logit_bias or params.allowed_token_ids or params.min_tokens or params.structured_outputs
            for position, [rest] in prediction.values.items():
                is_end = prediction.token[position] in seq.model.stop_ids
                prediction.confidence[position] *= 0 if is_end else 1 if is_altered else 1 / (rest or 1)
        count = quota(len(seq.writable(block.start, block.end)), self.steps_per_block or self.block_size, block.steps)
        seq.accept(prediction, best(prediction, seq.masked(block.start, block.end), count), forced=True)
