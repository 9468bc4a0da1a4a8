"""Sweeps over strategies, which don't all take the same options."""

import dataclasses
from collections.abc import Sequence

from diffulex import registry
from diffulex.options import options_of

from .settings import BenchConfig, effective_engine, strategy_options_in


def with_own_options(points: Sequence[BenchConfig]) -> list[BenchConfig]:
    """Each point without the options that were meant for the other strategies, and none twice.

    An option that no strategy of the sweep has stays where it is, to be refused.
    """
    named = {repr(point.engine.get("decoding_strategy") or [point.model]) for point in points}
    if len(named) == 1 or not any(strategy_options_in(point.engine) for point in points):
        return list(points)
    declared = [options_of(registry.find_strategy(_strategy(point))) for point in points]
    taken = {each for point, own in zip(points, declared, strict=True) for each in _given(point) if each[0] in own}
    kept: list[BenchConfig] = []
    for point, own in zip(points, declared, strict=True):
        lacking = {f"engine.{name}" for name, _ in _given(point) & taken if name not in own}
        trimmed = dataclasses.replace(
            point,
            engine={name: value for name, value in point.engine.items() if f"engine.{name}" not in lacking},
            origins={key: origin for key, origin in point.origins.items() if key not in lacking},
            swept={key: value for key, value in point.swept.items() if key not in lacking},
        )
        if trimmed.swept == point.swept or all(trimmed.swept != other.swept for other in kept):
            kept.append(trimmed)
    return kept


def _given(point: BenchConfig) -> set[tuple[str, str | None]]:
    """With the origins, since an option in one strategy's own file was meant for no other."""
    return {(name, point.origins.get(f"engine.{name}")) for name in strategy_options_in(point.engine)}


def _strategy(point: BenchConfig) -> str | type:
    if name := point.engine.get("decoding_strategy"):
        return name
    general = {name: value for name, value in point.engine.items() if name not in strategy_options_in(point.engine)}
    return effective_engine(point.model, general, point.origins).decoding_strategy
