"""Holds requests and plans to what the model offers, where that isn't everything: a torch module keeps no K/V."""

from array import array

from diffulex.contract.errors import StrategyError, UsageError
from diffulex.contract.facts import ModelFacts, Need
from diffulex.contract.sequence import Sequence
from diffulex.contract.strategy import Forward


def check_request(seq: Sequence, extent: int) -> None:
    model = seq.model
    if model.offers is None:
        return
    if extent > model.max_positions:  # it may have no embedding for more
        raise UsageError(f"The last block would end at {extent}, past the model's {model.max_positions}.")
    if seq.params.output_hidden_states or seq.params.output_attentions:
        raise UsageError("A torch module of your own gives no activations. Put hooks on the module instead.")


def reads_stale(forward: Forward, see: "array[int]") -> bool:
    """Whether it reads K/V that were computed from tokens which may have changed since."""
    start, end = forward.start, forward.end
    return forward.rows is not None or max(see[start:end]) > end or max(see[:start], default=0) > start


def check_plan(forward: Forward, see: "array[int]", model: ModelFacts) -> None:
    """`see` is that of every position, as last fed. The module computes all that the span reads again."""
    if model.offers is None:
        return
    end = forward.end
    needs: set[Need] = {"mask"}
    if not forward.hide and set(see[:end]) == {end}:
        needs = {"full"}
    elif not forward.hide and see[:end] == array("q", range(1, end + 1)):
        needs = {"causal"}
    asked: dict[Need, bool] = {
        "stale": reads_stale(forward, see) or forward.layers is not None or forward.wants.kl,
        "positions": forward.position_ids is not None,
        "soft": forward.embeds is not None,
    }
    if forward.wants.embedding or forward.anchor is not None:
        raise StrategyError("It wants an `anchor` or an expected embedding, which no torch module gives.")
    if lacking := model.lacks(needs | {need for need in asked if asked[need]}):
        raise StrategyError(f"Its plan needs {lacking}, which {model.name} lacks as a torch module.")
