"""Multi-block diffusion (MultiBD): a window of blocks on the grid of a block-causal model."""

from dataclasses import dataclass

from diffulex import Sequence, option

from .templates import Blocks, Window


@dataclass(frozen=True, kw_only=True)
class MultiBD(Window):
    """The grid starts at position 0, so the first active block may hold the prompt's tail."""

    token_stability_threshold: float = option(
        0.0, "Any value above 0 opens a block only when the last one is full.", low=0, high=1
    )

    def may_open(self, seq: Sequence, state: Blocks) -> bool:
        stability = float(self.is_finished(seq, state.blocks[-1]))
        return stability >= self.token_stability_threshold and super().may_open(seq, state)

    def start(self, seq: Sequence) -> Blocks:
        state = super().start(seq)
        if seq.prompt_len % self.block_size:
            # The block with the prompt's tail is open from the outset, so the first step may open a second.
            self.open_block(seq, state)
            if seq.model.alignment == "shift":
                # On a shifted model that step writes nothing. Fold it into the next, which may open a third.
                self.open_block(seq, state)
        return state
