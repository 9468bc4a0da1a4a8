"""Nemotron-Labs-Diffusion's linear self-speculation (github.com/NVlabs/Nemotron-Labs-Diffusion).

The model drafts a block by denoising, and then checks it causally. Only what the causal forward chose is written, so
the text is distributed as under `autoregressive`. An adapter is on for the drafts alone.
"""

from dataclasses import dataclass, field

from diffulex import Forward, Need, Prediction, Sequence, Strategy, Wants, option
from diffulex.samplers import above, best


@dataclass
class Round:
    stored: int = 0
    draft: dict[int, int] = field(default_factory=dict)
    """By position, the tokens that are proposed to follow the text. They never enter the sequence."""


@dataclass(frozen=True, kw_only=True)
class SelfSpeculation(Strategy[Round]):
    """A round's block is the newest token, whose K/V are not stored yet, and the draft."""

    needs_shift = True
    drafts_with_adapter = True
    whole_blocks = False

    block_size: int = option(32, "Positions in a round: the newest token and the draft.", low=1, high=1024)
    draft_threshold: float = option(
        0.0, "A draft step takes the tokens whose confidence reaches this. At 0 one step drafts all.", low=0, high=1
    )

    def extent(self, seq: Sequence) -> int:
        return max(seq.limit, seq.limit - 2 + self.block_size)

    def start(self, seq: Sequence) -> Round:
        return Round()

    def undrafted(self, seq: Sequence, state: Round) -> list[int]:
        """The positions of the block that have no proposal yet."""
        return [at for at in range(len(seq.tokens), state.stored + self.block_size) if at not in state.draft]

    def plan(self, seq: Sequence, state: Round) -> Forward:
        known = len(seq.tokens)
        if known == seq.prompt_len:
            return Forward(0, known, range(1, known + 1), [known], final=known, adapter=False)
        start, end = known - 1, known - 1 + self.block_size
        if state.stored < start:  # after a preemption
            return Forward(0, start, range(1, known), final=start, adapter=False)
        tokens = [seq.tokens[start], *(state.draft.get(at, seq.mask_id or 0) for at in range(known, end))]
        if masked := self.undrafted(seq, state):
            wants = Wants(distribution="untempered")
            return Forward(start, end, end, masked, tokens=tokens, wants=wants, alignment=seq.model.alignment)
        checked = range(known, end + 1)
        return Forward(start, end, checked, checked, tokens=tokens, wants=Wants(verifies=True), adapter=False)

    def apply(self, seq: Sequence, state: Round, prediction: Prediction) -> None:
        known = len(seq.tokens)
        if state.stored == known - 1 >= seq.prompt_len and (masked := self.undrafted(seq, state)):
            chosen = above(prediction, masked, self.draft_threshold, inclusive=True) or best(prediction, masked)
            state.draft |= {position: prediction.token[position] for position in chosen}
            return
        if prediction.token:
            last = known
            while last + 1 < seq.limit and prediction.token[last] == state.draft.get(last):
                last += 1
            seq.grow(last + 1)
            seq.accept(prediction, range(known, last + 1))
            state.draft = {}
        state.stored = len(seq.tokens) - 1

    def preempt(self, seq: Sequence, state: Round) -> None:
        state.stored = 0

    def needs(self) -> set[Need]:
        return {"mask"}
