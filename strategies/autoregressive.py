"""Plain causal decoding, one token for each forward: the baseline of every paper."""

from dataclasses import dataclass

from diffulex import Forward, Need, Prediction, Sequence, Strategy


@dataclass
class Progress:
    stored: int = 0


@dataclass(frozen=True, kw_only=True)
class Autoregressive(Strategy[Progress]):
    """Each position sees itself and those before it. The model needs no mask."""

    needs_mask = False
    needs_shift = True

    def start(self, seq: Sequence) -> Progress:
        return Progress()

    def plan(self, seq: Sequence, state: Progress) -> Forward:
        end = len(seq.tokens)
        return Forward(state.stored, end, see=range(state.stored + 1, end + 1), predict=[end], final=end)

    def apply(self, seq: Sequence, state: Progress, prediction: Prediction) -> None:
        state.stored = position = len(seq.tokens)
        seq.grow(position + 1)
        seq.accept(prediction, [position])

    def preempt(self, seq: Sequence, state: Progress) -> None:
        state.stored = 0

    def needs(self) -> set[Need]:
        return {"causal"}
