"""LLaDA2.1 (arXiv:2602.08676): fill masks as `block` does, and replace tokens that the model now doubts."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from diffulex import Forward, Hook, Prediction, Sequence, Wants, option
from diffulex.samplers import above, best

from .templates import Block, Blocks, Editing


@dataclass(frozen=True, kw_only=True)
class Edit(Editing):
    """A block ends when it has no mask and a step changes nothing, or after `max_post_edit_steps`."""

    accept_threshold: float = option(0.95, "Write the tokens whose confidence passes this.", low=0, high=1)
    edit_threshold: float = option(0.9, "Replace a token when another's confidence passes this.", low=0, high=1)
    max_post_edit_steps: int = option(16, "Most steps for a block after its last mask is filled.", low=0, high=1024)
    min_tokens_per_step: int = option(1, "Masks that a step fills at the least.", low=1)
    penalty_lambda: float = option(
        0.0, "Lower each position's logit for the token to its left by this.", low=0, high=100
    )

    def plan(self, seq: Sequence, state: Blocks) -> Forward:
        forward, start = super().plan(seq, state), state.blocks[-1].start
        if not self.penalty_lambda:
            return forward
        left = [seq.tokens[position - 1] for position in forward.predict if position > start]
        return dataclasses.replace(forward, hook=Hook(_penalise, (left, self.penalty_lambda)))

    def wants(self, seq: Sequence) -> Wants:
        return Wants(distribution="filtered")

    def revise(self, seq: Sequence, block: Block, prediction: Prediction) -> bool:
        masked = seq.masked(block.start, block.end)
        filled = sorted(prediction.token.keys() - masked)
        seq.accept(prediction, above(prediction, masked, self.accept_threshold))
        seq.accept(prediction, best(prediction, masked, self.min_tokens_per_step), forced=True)
        edits = seq.accept(prediction, above(prediction, filled, self.edit_threshold))
        block.notes["post_steps"] = post_steps = block.notes.get("post_steps", 0) + (not masked)
        return not (masked or edits) or post_steps >= self.max_post_edit_steps


def _penalise(logits: Tensor, left: list[int], penalty: float) -> Tensor:
    """A block's first position is spared, so these are the neighbours of the last rows."""
    tokens = torch.tensor(left, dtype=torch.int64).to(logits.device, non_blocking=logits.is_cuda)[:, None]
    logits[len(logits) - len(left) :].scatter_add_(1, tokens, logits.new_full(tokens.shape, -penalty))
    return logits
