"""Each class shows one thing that a step can do, and is no good sampler.

diffulex check examples/tour.py:Lookahead
"""

from dataclasses import dataclass, replace

from diffulex import Forward, Hook, Strategy, Wants, option
from diffulex.samplers import best
from diffulex.strategies.templates import Canvas, StaleCache


@dataclass(frozen=True)
class OneByOne(Canvas):
    """Full attention. Each step writes the token that the model is surest of."""

    def denoise(self, seq, block, prediction):
        seq.accept(prediction, best(prediction, seq.masked(block.start, block.end)))


@dataclass(frozen=True)
class Lookahead(Strategy):
    """Tries a position's two best tokens, and takes the one after which the model is surer of the next.

    A branch sees its own rows and the plan's K/V, and never another branch. Its K/V are dropped unless it is kept.
    """

    def start(self, seq):
        seq.grow(self.extent(seq))
        return {"stored": 0, "candidates": []}

    def extent(self, seq):
        return seq.limit + 1

    def branch_rows(self, seq):
        return 2

    def plan(self, seq, state):
        at, candidates = seq.first_masked, state["candidates"]

        def span(start, ahead):
            tokens = [*seq.tokens[start:at], *ahead, seq.mask_id]
            end = start + len(tokens)
            return Forward(start, end, range(start + 1, end + 1), [end - 1], tokens=tokens, wants=Wants(top_k=2))

        return replace(span(state["stored"], candidates[:1]), branches=[span(at, [each]) for each in candidates[1:]])

    def apply(self, seq, state, prediction):
        at = seq.first_masked
        if state["candidates"]:
            second = prediction.branches[0].confidence[at + 1] > prediction.confidence[at + 1]
            if second:
                seq.keep(0)
                prediction = prediction.branches[0]
            seq.write(at, state["candidates"][second])
            at += 1
        state.update(stored=at, candidates=[token for token, _ in prediction.top_k[at]])

    def preempt(self, seq, state):
        state["stored"] = 0


@dataclass(frozen=True)
class MasksOnly(StaleCache, OneByOne):
    """The other positions keep their K/V. The template rebuilds stale ones after a preemption."""

    def partial(self, seq, block):
        return seq.masked(block.start, block.end) if block.steps % 4 else None


@dataclass(frozen=True)
class Distant(OneByOne):
    """Position ids change only where RoPE takes a row to be."""

    distance: int = option(8, "Positions that seem to lie between the prompt and the answer.", low=0)

    def plan(self, seq, state):
        ids = [at + self.distance * (at >= seq.prompt_len) for at in range(seq.limit)]
        return replace(super().plan(seq, state), position_ids=ids)


@dataclass(frozen=True)
class NoSink(OneByOne):
    """No row of the answer sees position 0."""

    def plan(self, seq, state):
        return replace(super().plan(seq, state), hide=dict.fromkeys(range(max(1, seq.prompt_len), seq.limit), 0))


def ban(logits, ids):
    """A hook must depend only on its arguments.

    It gets the branches' rows after the plan's own, and may also return values for `prediction.values`.
    """
    logits[:, list(ids)] = -float("inf")
    return logits


@dataclass(frozen=True)
class Banning(OneByOne):
    banned: tuple[int, ...] = option((0,), "Ids that are never written.", low=0)

    def plan(self, seq, state):
        return replace(super().plan(seq, state), hook=Hook(ban, (self.banned,)))


@dataclass(frozen=True)
class SecondThoughts(OneByOne):
    """Takes back the token that it wrote with the least context. Writing a position again is no progress.

    Settled text may have been streamed, so `settled` must stay below whatever may be erased.
    """

    def settled(self, seq, state):
        return seq.prompt_len if state.active else seq.limit

    def denoise(self, seq, block, prediction):
        block.notes.setdefault("first", best(prediction, seq.masked(block.start, block.end)))
        super().denoise(seq, block, prediction)
        if seq.is_filled(block.start, block.end) and block.notes["first"]:
            seq.erase(block.notes["first"].pop())


@dataclass(frozen=True)
class FromTheEdges(Canvas):
    """In a prompt with holes, `seq.masked` skips the given tokens, and `seq.prompt_len` is the first hole."""

    def denoise(self, seq, block, prediction):
        masked = seq.masked(block.start, block.end)
        edges = [at for at in masked if at - 1 not in masked or at + 1 not in masked]
        seq.accept(prediction, best(prediction, edges))
