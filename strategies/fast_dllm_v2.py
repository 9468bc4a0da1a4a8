"""Fast-dLLM v2 (arXiv:2509.26328): block diffusion on a shifted model, one sub-block at a time."""

from dataclasses import dataclass

from diffulex import Forward, Need, Prediction, Sequence, UsageError, Wants, option
from diffulex.samplers import above, best

from .templates import Block, Blocks, MultiBlock, StaleCache


@dataclass(frozen=True, kw_only=True)
class FastDLLMv2(StaleCache, MultiBlock):
    """A block's first token is not denoised: it is the seed, the argmax of the forward that stores the block before."""

    needs_shift = True

    sub_block_size: int = option(8, "Positions in a sub-block. It must divide block_size.", low=1)
    accept_threshold: float = option(0.9, "Write the tokens whose confidence passes this.", low=0, high=1)
    use_block_cache: bool = option(False, "Between refreshes, recompute the sub-block only. This is approximate.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.block_size % self.sub_block_size:
            raise UsageError(
                f"sub_block_size {self.sub_block_size} must divide block_size {self.block_size}.",
                field="sub_block_size",
            )

    def sub_block(self, seq: Sequence) -> range:
        """The leftmost one with a mask."""
        start = seq.first_masked - seq.first_masked % self.sub_block_size
        return range(start, start + self.sub_block_size)

    def partial(self, seq: Sequence, block: Block) -> range | None:
        span = self.sub_block(seq)
        seeded = block.start >= seq.prompt_len
        refreshed = block.steps > seeded
        return span if self.use_block_cache and refreshed and seq.first_masked > span.start else None

    def to_predict(self, seq: Sequence, block: Block) -> list[int]:
        if seq.first_masked == block.start:
            return [block.start]
        return seq.masked(block.start, self.sub_block(seq).stop)

    def wants(self, seq: Sequence) -> Wants:
        return Wants(distribution="filtered")

    def plan(self, seq: Sequence, state: Blocks) -> Forward:
        forward, seed = super().plan(seq, state), state.blocks[-1].start
        if seq.first_masked > seed:
            return forward
        assert not isinstance(forward.see, int)
        see = forward.see[: seed - forward.start]
        return Forward(forward.start, seed, see, [seed], final=seed, wants=Wants(temperature=0))

    def denoise(self, seq: Sequence, block: Block, prediction: Prediction) -> None:
        positions = self.to_predict(seq, block)
        seq.accept(prediction, above(prediction, positions, self.accept_threshold))
        seq.accept(prediction, best(prediction, positions), forced=True)

    def needs(self) -> set[Need]:
        return {"stale" if self.use_block_cache else "mask"}
