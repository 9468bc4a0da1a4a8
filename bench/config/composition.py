"""One point: a project's composed files, then the command line's values."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from diffulex.contract.engine_options import EngineOptions
from diffulex.contract.errors import UsageError, advice, nearest, unknown, warn
from diffulex.contract.options import options_of
from diffulex.plugins import registry

from . import placement, published
from .interpolation import hidden, refers_to
from .overrides import REMOVED
from .project import Composed, Project
from .references import References
from .search import GROUPS, SECTIONS, TOP_LEVEL, file_of
from .settings import COMMAND_LINE, BenchConfig, EvalOptions, fault, origin_of, strategy_options_in


def groups_among(project: Project, overrides: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in overrides.items() if project.is_group(key)}


def overridden(project: Project, overrides: Mapping[str, Any], *, with_hydra: bool, partial: bool = False) -> Composed:
    groups = groups_among(project, overrides)
    with_hydra = with_hydra or any(key.startswith("hydra.") or "${hydra" in str(v) for key, v in overrides.items())
    composed, origins = project.compose(groups, with_hydra=with_hydra, partial=partial)
    for key, value in overrides.items():
        if key not in groups and key != "hydra.searchpath":
            origins[key if key.startswith("hydra.") else ".".join(key.split(".")[:2])] = COMMAND_LINE
            try:
                _override(composed, key, value)
            except OmegaConfBaseException as error:
                raise fault(error, origins) from None
    return composed, origins


def compose(project: Project, overrides: Mapping[str, Any], job: placement.Job) -> BenchConfig:
    composed, origins = overridden(project, overrides, with_hydra=job.keeps_hydra)
    point = _point(project, overrides, composed, origins, job)
    if composed.get("published") is None:
        return point
    score = published.read(OmegaConf.to_container(composed).get("published"), origins)  # type: ignore[union-attr]
    # The score belongs to the file that states it, whatever other files and the command line have made of that.
    holder = project.beside(file_of(origins["published.accuracy"]))
    recipe = _point(holder, {}, *overridden(holder, {}, with_hydra=False), placement.Job(0, [], False, False, False))
    return dataclasses.replace(point, published=published.standing(score, recipe, point))


def _point(
    project: Project, overrides: Mapping[str, Any], composed: DictConfig, origins: dict[str, str], job: placement.Job
) -> BenchConfig:
    _check_top_level(composed, origins)
    with placement.as_job(composed, job):
        references = References(composed, origins)
        engine, evaluation = references.value("engine"), references.value("eval")
        where = placement.read(composed, origins, references, job)
    if engine.get("decoding_strategy") and strategy_options_in(engine):
        _drop_inapplicable(project, overrides, engine, origins)
    sections = {"engine": engine, "eval": evaluation}
    present = {f"{section}.{key}" for section in sections for key in sections[section]}
    config = BenchConfig.of(engine, evaluation, {key: origins[key] for key in origins if key in present})
    return dataclasses.replace(config, placement=where)


def _check_top_level(composed: DictConfig, origins: Mapping[str, str]) -> None:
    """Beside the sections there may be variables of the user's own. One that nothing refers to is a mistake."""
    for section in SECTIONS:
        if not isinstance(composed.get(section), DictConfig):
            raise UsageError(f"{origin_of(section, origins)}: {section} must be a mapping.")
    for key in (str(key) for key in composed if key not in TOP_LEVEL):
        if not refers_to(OmegaConf.to_container(composed), key):
            near = [each for each in _keys() if each.endswith(f".{key}")]
            hint = f"Did you mean {near[0]!r}?" if near else advice(key, TOP_LEVEL)
            raise UsageError(f"{origin_of(key, origins)}: Unknown section {key!r}. {hint}")


def _override(composed: DictConfig, key: str, value: Any) -> None:
    section, _, name = key.partition(".")
    variables = [str(each) for each in composed if each not in TOP_LEVEL]
    if section not in variables and (section not in (*SECTIONS, "hydra") or not name):
        known = [*_keys(), *GROUPS, *variables]
        if "." not in key and not nearest(key, known):
            raise UsageError(f"Unknown key {key!r}. A group of your own needs --config-dir.", field=key)
        raise unknown("key", key, known)
    if value is REMOVED and section == "hydra":
        raise UsageError(f"{key} can't be removed. Give it a value.")
    if value is REMOVED:
        parent, _, last = key.rpartition(".")
        if not isinstance(holder := OmegaConf.select(composed, parent), DictConfig) or last not in holder.keys():  # noqa: SIM118
            raise UsageError(f"Can't remove {key}, which is not set.")
        del holder[last]
    elif section == "hydra":
        OmegaConf.update(composed, key, value)
    else:
        OmegaConf.update(composed, key, hidden(value, variables), force_add=True)


def _keys() -> list[str]:
    engine = [*options_of(EngineOptions), "model_path", "decoding_strategy", *_options(registry.strategy_names())]
    return [*(f"engine.{each}" for each in engine), *(f"eval.{each}" for each in options_of(EvalOptions))]


def _drop_inapplicable(
    project: Project, overrides: Mapping[str, Any], engine: dict[str, Any], origins: Mapping[str, str]
) -> None:
    """A file's options were written for its own strategy, and must not stand in the way of trying another."""
    name, key, groups = engine["decoding_strategy"], "engine.decoding_strategy", groups_among(project, overrides)
    if not (groups or key in overrides):
        return
    # The config as it was before the command line picked the strategy, by itself or else through some other group.
    directly = overrides.keys() & {"strategy", key}
    others = {group: groups[group] for group in groups if key in overrides or (directly and group != "strategy")}
    before, its_origins = project.compose(others, partial=True)
    inherited = OmegaConf.select(before, key, throw_on_resolution_failure=False)
    if not directly and inherited == name:
        return
    stale = _options([*registry.strategy_names(), *filter(None, [inherited])]) - _options([name])
    dropped = [
        each for each in engine if each in stale and origins.get(f"engine.{each}") == its_origins.get(f"engine.{each}")
    ]
    if dropped:
        warn(f"The config's {', '.join(dropped)} is left out, since the strategy {name} has no such option.")
    for each in dropped:
        del engine[each]


def _options(strategies: list[str]) -> set[str]:
    return {key for name in strategies for key in options_of(registry.find_strategy(name))}
