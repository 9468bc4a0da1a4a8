"""Prophet (github.com/pixeli99/Prophet): as `semi_ar`, but it fills everything once the answer is clear."""

import math
from collections import abc
from dataclasses import dataclass
from statistics import fmean

from diffulex import Prediction, Sequence, UsageError, Wants, option
from diffulex.samplers import best, quota

from .templates import Block, Blocks, Canvas


@dataclass(frozen=True, kw_only=True)
class Prophet(Canvas):
    """A cue, such as " The answer is", may be written in first. Offsets count from the prompt's end."""

    fills_holes = False

    block_size: int = option(32, "Positions in a block.", low=1)
    steps_per_block: int | None = option(None, "Steps for a block. By default its size.", low=1, high=1024)
    cue: str | None = option(None, "Text to write before the first step, in place of cue_ids.", from_clients=True)
    cue_ids: abc.Sequence[int] = option((), "Tokens to write before the first step.")
    cue_start: int = option(0, "The offset of the cue.", low=0)
    answer_start: int | None = option(None, "The offset of the tokens that are watched. None never exits.", low=0)
    answer_length: int = option(5, "How many tokens are watched.", low=1)
    gap_thresholds: abc.Sequence[float] = option(
        (7.5, 5.0, 2.5), "For each third of the run: exit once the best logit leads the second by this on average."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.gap_thresholds) != 3:
            raise UsageError("gap_thresholds must be three numbers, one for each third.", field="gap_thresholds")

    def block_end(self, seq: Sequence, start: int) -> int:
        return min(start + self.block_size, seq.limit)

    def start(self, seq: Sequence) -> Blocks:
        state = super().start(seq)
        ids = self.cue_ids if self.cue is None else seq.tokenizer.encode(self.cue, add_special_tokens=False).ids
        for position, token in zip(range(seq.prompt_len + self.cue_start, seq.limit), ids, strict=False):
            seq.write(position, token, forced=True)
        return state

    def watched(self, seq: Sequence) -> range:
        """The positions whose gaps decide the exit."""
        start = seq.limit if self.answer_start is None else seq.prompt_len + self.answer_start
        return range(start, min(start + self.answer_length, seq.limit))

    def to_predict(self, seq: Sequence, block: Block) -> list[int]:
        watched = self.watched(seq)
        return sorted({*seq.masked(block.start, seq.limit if watched else block.end), *watched})

    def wants(self, seq: Sequence) -> Wants:
        return Wants(distribution="untempered", top_k=2)

    def denoise(self, seq: Sequence, block: Block, prediction: Prediction) -> None:
        steps, masked = self.steps_per_block or self.block_size, seq.masked(block.start, block.end)
        step = (block.start - seq.prompt_len) // self.block_size * steps + block.steps + 1
        progress = step / (steps * math.ceil((seq.limit - seq.prompt_len) / self.block_size))
        pairs = [[probability for _, probability in prediction.top_k[position]] for position in self.watched(seq)]
        gaps = [math.log(first / second) if second else math.inf for first, second in pairs]
        seq.count("exit_step")
        if gaps and fmean(gaps) >= self.gap_thresholds[(progress >= 0.33) + (progress >= 0.67)]:
            seq.count("tokens_at_exit", seq.accept(prediction, seq.masked(0, seq.limit)))
        else:
            count = quota(block.notes.setdefault("masks", len(masked)), steps, block.steps)
            seq.accept(prediction, best(prediction, masked, count), forced=True)

    def is_finished(self, seq: Sequence, block: Block) -> bool:
        """A block takes all its steps, even where the cue leaves it fewer masks."""
        return block.steps >= (self.steps_per_block or self.block_size)
