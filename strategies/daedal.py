"""DAEDAL (github.com/Li-Jinsong/DAEDAL): an answer that starts short, and grows where the model asks for room."""

import math
from dataclasses import dataclass

from diffulex import Drawn, Forward, Need, Prediction, Sequence, Strategy, UsageError, Wants, option
from diffulex.samplers import above, best


@dataclass
class Stage:
    is_writing: bool = False
    """Until then the answer only grows at its end."""


@dataclass(frozen=True, kw_only=True)
class DAEDAL(Strategy[Stage]):
    """Nothing exists after the answer, and `max_tokens` is only its cap. An insertion moves all that follows it."""

    whole_blocks = False
    moves_tokens = True

    initial_length: int = option(64, "Masks that the answer starts with.", low=1)
    block_size: int = option(32, "Positions in a block.", low=1)
    accept_threshold: float = option(0.9, "Write the tokens whose confidence passes this.", low=0, high=1)
    insert_threshold: float = option(0.1, "A mask whose confidence is below this may become several.", low=0, high=1)
    expansion_size: int = option(8, "Masks that the answer grows by, or that one mask becomes.", low=1, high=1024)
    eos_window: int = option(32, "How many predicted EOS tokens the EOS confidence is the mean of.", low=2)
    eos_threshold: float = option(0.5, "At first the answer grows while the EOS confidence is below this.", low=0)
    insert_eos_threshold: float = option(0.9, "Masks are inserted only while the EOS confidence is below this.", low=0)

    def extent(self, seq: Sequence) -> int:
        if seq.eos_token_id is None:
            raise UsageError("The strategy daedal needs a tokenizer that has an EOS token.")
        if seq.params.min_tokens or (seq.params.logit_bias or {}).get(seq.eos_token_id) == -math.inf:
            raise UsageError("The strategy daedal writes the EOS itself, so it takes no min_tokens and no ban on it.")
        return seq.limit

    def start(self, seq: Sequence) -> Stage:
        seq.grow(min(seq.prompt_len + self.initial_length, seq.limit))
        return Stage()

    def plan(self, seq: Sequence, state: Stage) -> Forward:
        end = len(seq.tokens)
        return Forward(0, end, end, range(seq.prompt_len, end), wants=Wants(distribution="untempered", top_k=1))

    def apply(self, seq: Sequence, state: Stage, prediction: Prediction) -> None:
        end, eos = len(seq.tokens), seq.eos_token_id or 0
        ends = [probability for (token, probability), *_ in prediction.top_k.values() if token == eos]
        eos_confidence, has_room = sum(ends[-self.eos_window :]) / self.eos_window, end < seq.limit
        if state.is_writing:
            self.denoise(seq, prediction, may_insert=has_room and eos_confidence < self.insert_eos_threshold)
            if seq.is_filled(0, len(seq.tokens)) and eos not in seq.stop_ids:  # as under ignore_eos
                self.append(seq, eos, seq.limit)
        elif has_room and eos_confidence < self.eos_threshold:
            seq.grow(min(end + self.expansion_size, seq.limit))
        else:
            state.is_writing = True
            self.append(seq, eos, self.eos_window // 2)

    def denoise(self, seq: Sequence, prediction: Prediction, may_insert: bool) -> None:
        """Write in the first block that has a mask, and perhaps turn its least confident mask into several."""
        start = seq.first_masked - (seq.first_masked - seq.prompt_len) % self.block_size
        masked = seq.masked(start, start + self.block_size)
        passed = above(prediction, masked, self.accept_threshold)
        chosen = set(passed or best(prediction, masked))
        # Where each position's token comes from. None is a mask.
        sources = [None if at not in chosen and not seq.is_filled(at, at + 1) else at for at in range(len(seq.tokens))]
        weakest = min((at for at in masked if at not in chosen), key=prediction.confidence.__getitem__, default=None)
        if may_insert and weakest is not None and prediction.confidence[weakest] < self.insert_threshold:
            sources[weakest : weakest + 1] = [None] * self.expansion_size
            seq.count("insertions")
        tokens = {**dict(enumerate(seq.tokens)), **{at: prediction.token[at] for at in chosen}}
        drawn = {**(seq.samples or {}), **{at: prediction.drawn.get(at) for at in chosen}}
        seq.grow(min(len(sources), seq.limit))
        for position, source in enumerate(sources[masked[0] : seq.limit], masked[0]):
            if source is None:
                seq.erase(position)
            else:
                seq.write(position, tokens[source], forced=not passed, drawn=drawn.get(source))

    def append(self, seq: Sequence, token: int, count: int) -> None:
        """Add so many of the token at the answer's end, as far as they fit. They aren't drawn, but certain."""
        end = len(seq.tokens)
        seq.grow(min(end + count, seq.limit))
        for position in range(end, len(seq.tokens)):
            seq.write(position, token, forced=True, drawn=Drawn(token, 0.0, 0.0, [(token, 0.0)]))

    def preempt(self, seq: Sequence, state: Stage) -> None:
        """Every forward computes everything."""

    def needs(self) -> set[Need]:
        return {"full"}
