"""A strategy that makes any model give the reply that a test needs."""

from dataclasses import dataclass

from diffulex import option
from diffulex.strategies.block import BlockDiffusion


@dataclass(frozen=True, kw_only=True)
class Reciting(BlockDiffusion):
    says: tuple[int, ...] = option((), "The reply, which the EOS follows.")

    def denoise(self, seq, block, prediction):
        for position in seq.masked(block.start, block.end):
            offset = position - seq.prompt_len
            seq.write(position, self.says[offset] if offset < len(self.says) else min(seq.stop_ids))
