"""Sweeps over strategies, which don't all take the same options, nor all run the same models."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from diffulex.contract.errors import UnfitStrategyError, UsageError, warn
from diffulex.contract.options import options_of
from diffulex.plugins import registry

from .overrides import Globbed
from .settings import BenchConfig, effective_engine, located, strategy_options_in


class Unfit:
    """Leaves out the strategies that a glob matched and the model can't run. One that is named stays an error."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, None]] = {}

    @contextmanager
    def passed_over(self, overrides: Mapping[str, Any]) -> Iterator[Callable[[BenchConfig], BenchConfig]]:
        """Gives a check for the point. If that fails, the rest of the block is skipped."""
        name = overrides.get("engine.decoding_strategy", overrides.get("strategy"))

        def check(point: BenchConfig) -> BenchConfig:
            if isinstance(name, Globbed):
                effective_engine(point.model, own_options(point.model, point.engine, point.origins), point.origins)
            return point

        try:
            yield check
        except UnfitStrategyError as error:
            if not isinstance(name, Globbed):
                raise
            self._names.setdefault(error.why, {})[name] = None

    def reported(self, points: Sequence[BenchConfig]) -> list[BenchConfig]:
        messages = [
            f"The sweep leaves out {', '.join(names)}, which cannot run {why}." for why, names in self._names.items()
        ]
        if not points:
            raise UsageError(f"No strategy is left. {' '.join(messages)}")
        for message in messages:
            warn(message)
        return [dataclasses.replace(point, warnings=(*point.warnings, *messages)) for point in points]


def own_options(model: str, engine: Mapping[str, Any], origins: Mapping[str, str]) -> dict[str, Any]:
    """Without those that the strategy lacks."""
    lacking = set(strategy_options_in(engine)) - options_of(_strategy(model, engine, origins)).keys()
    return {name: value for name, value in engine.items() if name not in lacking}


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
