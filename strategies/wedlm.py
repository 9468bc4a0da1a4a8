"""WeDLM (github.com/Tencent/WeDLM): a sliding window under causal attention, with its masks moved to the end."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from diffulex import Forward, Hook, Need, Prediction, Sequence, Strategy, Wants, option

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class Progress:
    stored: int = 0


@dataclass(frozen=True, kw_only=True)
class WeDLM(Strategy[Progress]):
    """A mask sees every token of the window, and a token sees no mask. So tokens before the first mask are final."""

    whole_blocks = False

    window_size: int = option(16, "Positions from the first mask on that a step predicts.", low=1, high=1024)
    entropy_threshold: float | None = option(
        0.4, "Write the masks whose entropy, with its penalty, is below this. None writes one a step.", low=0
    )
    position_penalty: float = option(0.02, "Added to a mask's entropy for each position after the first mask.", low=0)

    def extent(self, seq: Sequence) -> int:
        return seq.limit - 1 + self.window_size

    def start(self, seq: Sequence) -> Progress:
        seq.grow(seq.prompt_len + self.window_size)
        return Progress()

    def plan(self, seq: Sequence, state: Progress) -> Forward:
        start, end, params = state.stored, len(seq.tokens), seq.params
        masked = seq.masked(start, end)
        order = [*sorted({*range(start, end)}.difference(masked)), *masked]
        hook = None
        if params.temperature and (params.top_p or 1) < 1:
            hook = Hook(
                _filter_untempered, (params.top_k, params.top_p, seq.mask_id, seq.model.num_tokens), filters=True
            )
        return Forward(
            start,
            end,
            see=range(start + 1, end + 1),
            predict=range(end - len(masked), end),
            final=seq.first_masked,
            tokens=[seq.tokens[position] for position in order],
            wants=Wants(distribution="untempered", entropy=True),
            position_ids=order,
            predict_as=masked,
            hook=hook,
        )

    def apply(self, seq: Sequence, state: Progress, prediction: Prediction) -> None:
        state.stored = first = seq.first_masked
        entropy = {position: values[0] for position, values in prediction.values.items()} or prediction.entropy
        score = {at: entropy[at] + self.position_penalty * (at - first) for at in seq.masked(first, len(seq.tokens))}
        if self.entropy_threshold is not None:
            seq.accept(prediction, [position for position in score if score[position] < self.entropy_threshold])
        seq.accept(prediction, [min(score, key=score.__getitem__)], forced=True)
        if seq.first_masked < seq.limit:
            seq.grow(seq.first_masked + self.window_size)

    def preempt(self, seq: Sequence, state: Progress) -> None:
        state.stored = 0

    def needs(self) -> set[Need]:
        return {"causal", "positions"}


def _filter_untempered(
    logits: "Tensor", top_k: int | None, top_p: float, mask_id: int, num_tokens: int
) -> "tuple[Tensor, Tensor]":
    """The authors filter before they apply the temperature. Also gives the entropy from before the filters."""
    logits[:, mask_id] = logits[:, num_tokens:] = -math.inf
    ranked = logits.sort(descending=True).values
    probs = ranked.softmax(-1)
    top = ranked[:, : top_k or None].softmax(-1)
    kept = (top.cumsum(-1) - top < top_p).sum(-1, keepdim=True).clamp(min=1)
    return logits.masked_fill_(logits < ranked.gather(1, kept - 1), -math.inf), -probs.xlogy(probs).sum(-1, True)
