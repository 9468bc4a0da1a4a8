"""Checks a plan's layer stage, whose tables the device follows blindly."""

from collections import abc

from diffulex.contract.errors import StrategyError
from diffulex.contract.layers import FoldedAttention, FreshRows, KeptKeys, LayerStage, Plane
from diffulex.contract.sequence import Sequence
from diffulex.contract.strategy import Forward
from diffulex.engine.schedule.values import expect, listed, within


def check_stages(forward: Forward, seq: Sequence, planes: abc.Container[Plane], final: int) -> None:
    stage = forward.layers
    for plane, is_needed in (("outputs", forward.wants.kl), ("deltas", isinstance(stage, FreshRows))):
        if is_needed and plane not in planes:
            raise StrategyError(f"Its plan needs the plane {plane!r}, which its `planes` don't list.")
    if forward.wants.kl and len({*forward.listed}) < len(forward.listed):
        raise StrategyError("It wants `kl`, and predicts a position twice.")
    if stage is None:
        return
    expect("layers", stage, LayerStage, "a FreshRows, a KeptKeys or a FoldedAttention")
    if forward.branches or forward.final > final or seq.model.routing_block > 1:
        raise StrategyError("Its `layers` rule out `branches`, new `final` rows and a model that routes by block.")
    if not isinstance(stage, FreshRows) or stage.among:
        expect("layers.function", stage.function, abc.Callable, "a function")
        expect("layers.arguments", stage.arguments, tuple, "a tuple")
        hash((stage.function, stage.arguments))
    if isinstance(stage, FoldedAttention):
        return
    if forward.rows is not None:
        raise StrategyError(f"It has both `rows` and a {type(stage).__name__}.")
    first = max(forward.start, final)
    if isinstance(stage, KeptKeys):
        expect("layers.queries", stage.queries, range, "a range")
        within("layers.queries", stage.queries or [-1], first, forward.end)
        within("layers.among", listed("layers.among", stage.among), 0, forward.end)
        if final:
            raise StrategyError(f"It keeps some keys only, but those below {final} are final and can't move.")
    else:
        for name, positions in (("layers.always", stage.always), ("layers.among", stage.among)):
            expect(name, positions, range, "a range")
            within(name, positions, first, forward.end)
        if not set(stage.always).isdisjoint(stage.among):
            raise StrategyError("Its `layers.always` and `layers.among` overlap.")
    within("layers.count", [stage.count], 0, len({*stage.among}) + 1)
