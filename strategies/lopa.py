"""LoPA (arXiv:2512.16229): D2F that tries several next tokens at once, and goes on from the most promising."""

from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Literal

from diffulex import Drawn, Forward, Need, Prediction, Sequence, Strategy, option
from diffulex.samplers import above, best, wants_for


@dataclass
class Rounds:
    end: int  # of the blocks that are open
    finished: int  # the end of the leading blocks that have no mask
    cached: int = 0
    lookaheads: list[tuple[int, int, float]] = field(default_factory=list)  # position, token and score
    drawn: dict[int, Drawn] = field(default_factory=dict)  # what they were drawn from, for log-probabilities
    # Under full attention K/V depend on the round that stored them, and so does a shifted model's next prediction.
    stores: list[Forward] = field(default_factory=list)
    lost: int = 0
    first: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class LoPA(Strategy[Rounds]):
    """The plan is the text as it stands. Each branch is that text with one lookahead token written."""

    whole_blocks = False

    block_size: int = option(32, "Positions in a block.", low=1, high=1024)
    buffer_size: int = option(8, "Most blocks that are active or waiting to be stored.", low=1)
    add_block_threshold: float = option(0.1, "Open a block once this share of the last one is filled.", low=0, high=1)
    semi_complete_threshold: float = option(0.95, "Force a write once the block before is this full.", low=0, high=1)
    accept_threshold: float = option(0.9, "Write the tokens whose confidence passes this.", low=0, high=1)
    score: Literal["confidence", "margin", "entropy"] = option("entropy", "What ranks positions and rates branches.")
    branches: int = option(2, "Lookaheads in each round.", low=0, high=32)
    branch_fraction: float = option(1.0, "Rate a branch by this share of its masks, the worst.", low=0, high=1)
    branch_alpha: float = option(0.0, "The weight of the lookahead's own score in the rating.", low=0, high=1)
    attention: Literal["block", "full"] = option("full", "Whether computed rows see later blocks too.")

    def extent(self, seq: Sequence) -> int:
        return seq.limit + (seq.prompt_len - seq.limit) % self.block_size

    def branch_rows(self, seq: Sequence) -> int:
        blocks = self.buffer_size + 2  # a round without masks opens one past the buffer, and so can the next
        return self.branches * min(blocks * self.block_size, self.extent(seq) - seq.prompt_len)

    def start(self, seq: Sequence) -> Rounds:
        return Rounds(seq.prompt_len, seq.prompt_len)

    def plan(self, seq: Sequence, state: Rounds) -> Forward:
        if state.lost and state.stores:
            return state.stores[-state.lost]
        branches = [self.span(seq, state, {position: token}) for position, token, _ in state.lookaheads]
        return replace(self.span(seq, state, {}), branches=branches)

    def span(self, seq: Sequence, state: Rounds, ahead: dict[int, int]) -> Forward:
        """The forward of the text with these tokens written, and with the block that D2F would then open."""
        size, end, full = self.block_size, state.end, self.attention == "full"
        masks = [position for position in seq.masked(state.finished, end) if position not in ahead]
        has_slot = end - max(state.cached, seq.prompt_len) < self.buffer_size * size
        is_due = not masks or (has_slot and self._filled(masks, end) >= self.add_block_threshold)
        if is_due and end < seq.limit and not seq.has_eos() and seq.stop_ids.isdisjoint(ahead.values()):
            masks, end = [*masks, *range(end, end + size)], end + size
        start = state.finished if ahead and not full else state.cached * (full or not state.lost)
        tokens = [ahead.get(at, seq.tokens[at] if at < state.end else seq.mask_id or 0) for at in range(start, end)]
        ends = (max(seq.prompt_len, at + size - (at - seq.prompt_len) % size) for at in range(start, end))
        see, final = (end, 0) if full else (list(ends), 0 if ahead else state.finished)
        wants = wants_for(self.score, distribution="filtered", top_p_first=True, filter_greedy=True)
        return Forward(start, end, see, masks, final, tokens, wants=wants)

    def _filled(self, masks: list[int], end: int) -> float:  # the share of the block that ends here
        return (self.block_size - sum(end - self.block_size <= position < end for position in masks)) / self.block_size

    def _scores(self, prediction: Prediction) -> dict[int, float]:  # by position, and the higher the better
        return {at: -each if self.score == "entropy" else each for at, each in vars(prediction)[self.score].items()}

    def rating(self, prediction: Prediction, own: float) -> float:
        """Of a branch whose lookahead had the score `own`."""
        scores = sorted(self._scores(prediction).values()) or [1.0]
        worst = scores[: max(1, int(len(scores) * self.branch_fraction))]
        return self.branch_alpha * own + (1 - self.branch_alpha) * fmean(worst)

    def apply(self, seq: Sequence, state: Rounds, prediction: Prediction) -> None:
        if state.lost and state.stores:
            state.lost -= 1
            return
        anchor, options = self.plan(seq, state), [*prediction.branches, prediction]
        for each in (each for each in options if state.cached in each.token):
            for name, value in state.first.items():
                vars(each)[name][state.cached] = value
        ratings = list(map(self.rating, options, [*(score for *_, score in state.lookaheads), 1.0]))
        winner = ratings.index(max(ratings))
        forward, prediction = [*anchor.branches, anchor][winner], options[winner]
        seq.grow(forward.end)
        if forward is not anchor:
            position, token, _ = state.lookaheads[winner]
            seq.write(position, token, drawn=state.drawn.get(position))
            seq.keep(winner)
        if self.attention == "full" and state.cached < state.finished:
            state.stores.append(replace(forward, predict=(), branches=()))
            reads_back = seq.model.alignment == "shift" and state.finished in prediction.token
            reads_back &= seq.params.structured_outputs is None  # a token of this round may not fit those of the next
            names = {"token", "confidence", "drawn", self.score} if reads_back else ()
            state.first = {name: part[state.finished] for name in names if (part := vars(prediction)[name])}
        state.cached, state.end, state.lost, before = state.finished, forward.end, 0, seq.masked(0, forward.end)
        for start in range(state.finished, state.end, self.block_size):
            masked = seq.masked(start, start + self.block_size)
            confident = seq.accept(prediction, above(prediction, masked, self.accept_threshold))
            if not confident and self._filled(before, start) >= self.semi_complete_threshold:
                seq.accept(prediction, best(prediction, masked, 1, self.score), forced=True)
        state.finished = seq.first_masked - (seq.first_masked - seq.prompt_len) % self.block_size
        ahead, scores = best(prediction, seq.masked(0, state.end), self.branches, self.score), self._scores(prediction)
        state.lookaheads = [(position, prediction.token[position], scores[position]) for position in ahead]
        state.drawn = {position: prediction.drawn[position] for position in ahead if prediction.drawn}

    def preempt(self, seq: Sequence, state: Rounds) -> None:
        state.lost = len(state.stores) or 1

    def needs(self) -> set[Need]:
        return {"stale" if self.attention == "full" else "mask"}
