"""Nemotron-Labs-Diffusion's diffusion mode (github.com/NVlabs/Nemotron-Labs-Diffusion): blocks after a causal text."""

from dataclasses import dataclass

from diffulex import Forward, Need, Prediction, Sequence, Strategy, Wants, option
from diffulex.samplers import above, best


@dataclass
class Progress:
    block: int
    """Where the open block starts. If none is open, that is the end of the text."""
    stored: int = 0


@dataclass(frozen=True, kw_only=True)
class SeededBlock(Strategy[Progress]):
    """A causal forward stores the text so far and gives a block's first token, the seed. The rest is denoised."""

    needs_shift = True
    whole_blocks = False

    block_size: int = option(32, "Positions in a block, its seed included.", low=1, high=1024)
    accept_threshold: float | None = option(
        0.9, "Write the tokens whose confidence reaches this. None writes one a step.", low=0, high=1
    )

    def extent(self, seq: Sequence) -> int:
        return seq.limit + (seq.prompt_len - seq.limit) % self.block_size

    def start(self, seq: Sequence) -> Progress:
        return Progress(seq.prompt_len)

    def plan(self, seq: Sequence, state: Progress) -> Forward:
        start, block, end = state.stored, state.block, len(seq.tokens)
        causal, wants = range(start + 1, block + 1), Wants(distribution="untempered")
        if block == end:
            return Forward(start, end, causal, [end], final=end, wants=wants)
        see = [*causal, *[end] * self.block_size]
        return Forward(start, end, see, seq.masked(block, end), final=block, wants=wants, alignment=seq.model.alignment)

    def apply(self, seq: Sequence, state: Progress, prediction: Prediction) -> None:
        state.stored, end = state.block, state.block + self.block_size
        if masked := seq.masked(state.block, end):
            if self.accept_threshold is not None:
                seq.accept(prediction, above(prediction, masked, self.accept_threshold, inclusive=True))
            seq.accept(prediction, best(prediction, masked), forced=True)
        else:
            seq.grow(end)
            seq.accept(prediction, [state.block])
        if seq.is_filled(state.block, end):
            state.block = end

    def preempt(self, seq: Sequence, state: Progress) -> None:
        state.stored = 0

    def needs(self) -> set[Need]:
        return {"mask"}
