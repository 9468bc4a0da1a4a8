"""LLaDA2.2 (github.com/inclusionAI/LLaDA2.X): as `edit`, and two special tokens delete a position or insert one."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from diffulex import Forward, Prediction, Sequence, UsageError, Wants, option
from diffulex.samplers import above, best, quota

from .templates import Block, Blocks, Editing

_MOST_STEPS = 1000


class Cell(NamedTuple):
    """What a position holds, and takes along when it moves."""

    token: int | None = None  # or else a mask
    drawn: Any = None
    forced: bool = False
    original: bool = False


@dataclass(frozen=True, kw_only=True)
class Indel(Editing):
    """Tokens move within their block, and those pushed past its end are lost. The masks it opens with are original."""

    moves_tokens = True

    steps_per_block: int = option(32, "Steps over which a block's original masks are spread.", low=1)
    accept_threshold: float = option(0.5, "Write the tokens whose confidence passes this.", low=0, high=1)
    edit_threshold: float = option(0.0, "Replace a token when another's confidence passes this.", low=0, high=1)
    max_post_edit_steps: int = option(16, "Most steps for a block after its last original mask.", low=0, high=1024)
    delete_token_id: int | None = option(None, "Removes its position. By default the checkpoint's.", low=0)
    split_token_id: int | None = option(None, "Puts a mask before its position. By default the checkpoint's.", low=0)

    def extent(self, seq: Sequence) -> int:
        if (highest := max(self.delete_token_id or 0, self.split_token_id or 0)) >= seq.model.num_tokens:
            raise UsageError(f"The edit token {highest} is beyond the tokenizer's {seq.model.num_tokens} ids.")
        return super().extent(seq)

    def is_looping(self, seq: Sequence, block: Block) -> bool:
        """Whether an earlier step began from these very tokens."""
        return tuple(seq.tokens[block.start :]) in block.notes.get("inputs", ())

    def plan(self, seq: Sequence, state: Blocks) -> Forward:
        listed = 16 if self.is_looping(seq, state.blocks[-1]) else 3  # three hold one that is no edit token
        wants = Wants(distribution="untempered", top_k=min(listed, seq.model.num_tokens))
        return replace(super().plan(seq, state), wants=wants)

    def revise(self, seq: Sequence, block: Block, prediction: Prediction) -> bool:
        notes, positions = block.notes, self.to_predict(seq, block)
        masked = seq.masked(block.start, block.end)
        original = notes.setdefault("original", set(masked))
        notes["post_steps"] = post_steps = 0 if original else notes.get("post_steps", 0) + 1

        fills = masked
        if block.steps < self.steps_per_block:
            count = quota(len(positions), self.steps_per_block, block.steps) + len(masked) - len(original)
            fills = max(above(prediction, masked, self.accept_threshold), best(prediction, masked, count), key=len)
        is_last = post_steps >= self.max_post_edit_steps and original.issubset(fills)
        is_last |= block.steps + 1 >= _MOST_STEPS
        changes = {at: (prediction.token[at], prediction.confidence[at]) for at in (masked if is_last else fills)}
        for position in sorted({*positions}.difference(masked)):
            token, confidence = prediction.top_k[position][0]  # edits are greedy at any temperature
            if token != seq.tokens[position] and confidence > self.edit_threshold:
                changes[position] = token, confidence

        written = {position: token for position, (token, _) in changes.items()}
        tried = notes.setdefault("tried", set())
        if is_last:
            edit_ids = self.delete_token_id, self.split_token_id
            for position in (at for at in changes if written[at] in edit_ids):
                written[position] = next(token for token, _ in prediction.top_k[position] if token not in edit_ids)
        elif changes and self.is_looping(seq, block):
            position = min(sorted(changes), key=lambda at: changes[at][1])
            new = (token for token, p in prediction.top_k[position] if p > 0 and (position, token) not in tried)
            written[position] = next(new, written[position])
        tried.update(written.items())
        notes.setdefault("inputs", set()).add(tuple(seq.tokens[block.start :]))
        return not self.rebuild(seq, block, prediction, written) or is_last

    def rebuild(self, seq: Sequence, block: Block, prediction: Prediction, written: dict[int, int]) -> bool:
        """Lay the block out with these tokens written and its edit tokens carried out. Says whether it changed."""
        positions, original, samples = self.to_predict(seq, block), block.notes["original"], seq.samples or {}
        cells: list[Cell] = []
        for at in positions:
            held = Cell(seq.tokens[at], samples.get(at)) if seq.is_filled(at, at + 1) else Cell(original=at in original)
            if at not in written:
                cells.append(held)
            elif written[at] == self.split_token_id:
                cells += [Cell(), held]
            elif written[at] != self.delete_token_id:
                forced = prediction.confidence[at] <= self.accept_threshold
                cells.append(Cell(written[at], prediction.drawn.get(at), forced))
        laid_out = dict(zip(positions, cells + [Cell()] * len(positions), strict=False))
        block.notes["original"] = {at for at, cell in laid_out.items() if cell.original}
        changed = [
            seq.erase(at) if cell.token is None else seq.write(at, cell.token, forced=cell.forced, drawn=cell.drawn)
            for at, cell in laid_out.items()
        ]
        return any(changed)
