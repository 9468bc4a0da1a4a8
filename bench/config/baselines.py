"""Sweeps over strategies, which don't all take the same options, nor all run the same models."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from diffulex.contract.errors import UsageError
from diffulex.contract.options import options_of
from diffulex.plugins import registry

from .settings import BenchConfig, effective_engine, located, strategy_options_in


def engine_settings(model: str, engine: Mapping[str, Any], origins: Mapping[str, str]) -> dict[str, Any]:
    """Every setting as the checkpoint makes it, whatever options of other strategies there are among these."""
    lacking = set(strategy_options_in(engine)) - options_of(_strategy(model, engine, origins)).keys()
    config = effective_engine(model, {name: engine[name] for name in engine if name not in lacking}, origins)
    return {name: value for name, (value, _) in config.settings().items()}


def with_own_options(points: Sequence[BenchConfig]) -> list[BenchConfig]:
    """Each point without the options that were meant for the other strategies, and none twice.

    An option that no strategy of the sweep has stays where it is, to be refused.
    """
    named = {repr(point.engine.get("decoding_strategy") or [point.model]) for point in points}
    if len(named) == 1 or not any(strategy_options_in(point.engine) for point in points):
        return list(points)
    declared = [options_of(_strategy(point.model, point.engine, point.origins)) for point in points]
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


def _strategy(model: str, engine: Mapping[str, Any], origins: Mapping[str, str]) -> type:
    general = {name: value for name, value in engine.items() if name not in strategy_options_in(engine)}
    name = engine.get("decoding_strategy") or effective_engine(model, general, origins).decoding_strategy
    try:
        return registry.find_strategy(name)
    except UsageError as error:
        raise located(error, origins) from None
