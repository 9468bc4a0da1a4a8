"""KLASS (arXiv:2511.05664): write the tokens that are confident and whose distribution has stopped changing."""

from dataclasses import dataclass
from typing import Literal

from diffulex import Prediction, Sequence, Wants, option
from diffulex.samplers import above, best

from .templates import Block, Layerwise


@dataclass(frozen=True, kw_only=True)
class KLASS(Layerwise):
    """Every step computes the whole canvas. A position's drift is the KL divergence from the step before."""

    planes = ("outputs",)

    block_size: int = option(64, "Positions in a block. For Dream the authors' is the whole answer.", low=1)
    accept_threshold: float = option(0.9, "A token is ready only if its confidence passes this.", low=0, high=1)
    kl_threshold: float = option(0.01, "A token is ready only if its latest drifts are below this.", low=0)
    kl_history: int = option(2, "How many drifts that must hold for.", low=1)
    unmask: Literal["all", "confidence", "kl"] = option(
        "all", "Write all tokens that are ready, the most confident one, or the one that drifted least."
    )

    def to_predict(self, seq: Sequence, block: Block) -> list[int]:
        """The next block too, whose first step compares with this one's last."""
        return seq.masked(block.start, block.end + self.block_size)

    def wants(self, seq: Sequence) -> Wants:
        return self.wants_as_published(seq, kl=True)

    def denoise(self, seq: Sequence, block: Block, prediction: Prediction) -> None:
        masked, drift = seq.masked(block.start, block.end), prediction.kl
        last = block.notes.get("calm", {})
        calm = block.notes["calm"] = {at: last.get(at, 0) + 1 for at in masked if drift[at] < self.kl_threshold}
        stable = [position for position in calm if calm[position] >= self.kl_history]
        ready = above(prediction, stable, self.accept_threshold, inclusive=seq.model.alignment == "shift")
        if not ready:
            seq.accept(prediction, best(prediction, masked), forced=True)
            seq.count("forced_steps")
        elif self.unmask == "kl":
            seq.accept(prediction, [min(ready, key=drift.__getitem__)])
        else:
            seq.accept(prediction, ready if self.unmask == "all" else best(prediction, ready))
