"""AdaBlock (github.com/lgxi24/AdaBlock-dLLM): Fast-dLLM with blocks that end at a likely delimiter."""

from dataclasses import dataclass

from diffulex import Prediction, Sequence, Wants, option
from diffulex.samplers import above, best

from .fast_dllm_v1 import FastDLLMv1
from .templates import Block


@dataclass(frozen=True, kw_only=True)
class AdaBlock(FastDLLMv1):
    """A block's first step looks a quarter of the answer ahead, and then chooses where the block ends."""

    delimiter_ids: tuple[int, ...] = option((198,), "The tokens that may end a block. 198 is LLaDA's newline.", low=0)
    delimiter_threshold: float = option(0.3, "The confidence that a delimiter must reach.", low=0, high=1)

    def window(self, seq: Sequence, block: Block) -> list[int]:
        """The masks among which a delimiter is looked for."""
        return seq.masked(block.start, block.start + len(seq.writable(0, seq.limit)) // 4)

    def to_predict(self, seq: Sequence, block: Block) -> list[int]:
        own = super().to_predict(seq, block)
        return own if "ended" in block.notes else sorted({*own, *self.window(seq, block)})

    def wants(self, seq: Sequence) -> Wants:
        return Wants(distribution="untempered")

    def denoise(self, seq: Sequence, block: Block, prediction: Prediction) -> None:
        if "ended" not in block.notes:
            delimiters = [at for at in self.window(seq, block) if prediction.token[at] in self.delimiter_ids]
            for position in above(prediction, best(prediction, delimiters), self.delimiter_threshold, inclusive=True):
                block.end = position + 1
            block.notes["ended"] = True
        super().denoise(seq, block, prediction)
