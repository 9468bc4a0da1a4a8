"""One point: a project's composed files, then the command line's values, with their references resolved."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from diffulex.contract.engine_options import EngineOptions
from diffulex.contract.errors import UsageError, nearest, warn
from diffulex.contract.options import options_of
from diffulex.plugins import registry

from .baselines import engine_settings
from .files import GROUPS, SECTIONS, TOP_LEVEL, file_of
from .interpolation import escaped, marked, refers_to, resolved
from .overrides import REMOVED
from .placement import Job, as_job, placement_of
from .project import Composed, Project
from .published import published_in, standing
from .settings import COMMAND_LINE, BenchConfig, EvalOptions, blamed, origin_of, strategy_options_in


def compose(project: Project, overrides: Mapping[str, Any], texts: Collection[str], job: Job) -> BenchConfig:
    """`texts` are the keys among the overrides whose values refer to nothing."""
    composed, origins = overridden(project, overrides, texts)
    point = _point(project, overrides, composed, origins, job)
    if composed.get("published") is None:
        return point
    score = published_in(OmegaConf.to_container(composed).get("published"), origins)  # type: ignore[union-attr]
    # The score belongs to the file that states it, whatever other files and the command line have made of that.
    holder = Project(file_of(origins["published.accuracy"]), project.config_dir, project.searchpath)
    return dataclasses.replace(point, published=standing(score, _point(holder, {}, *holder.compose({}), Job()), point))


def overridden(project: Project, overrides: Mapping[str, Any], texts: Collection[str] = ()) -> Composed:
    groups = project.groups_among(overrides)
    composed, origins = project.compose(groups)
    names = [*SECTIONS, *(str(key) for key in composed if key not in TOP_LEVEL)]
    for key, value in overrides.items():
        if key in groups or key == "hydra.searchpath":
            continue
        origins[key if key.startswith("hydra.") else ".".join(key.split(".")[:2])] = COMMAND_LINE
        parent, _, last = key.rpartition(".")
        with blamed(origins):
            if key.startswith("hydra.") and value is not REMOVED:
                OmegaConf.update(composed, key, value)
            elif key.partition(".")[0] not in (*names, "hydra") or key in TOP_LEVEL:
                raise UsageError(f"Unknown key {key!r}. {_advice(key, names)}", field=key)
            elif value is not REMOVED:
                OmegaConf.update(composed, key, marked(escaped(value, None if key in texts else names)), force_add=True)
            elif isinstance(holder := OmegaConf.select(composed, parent), DictConfig) and last in holder.keys():  # noqa: SIM118
                del holder[last]
            else:
                raise UsageError(f"Can't remove {key}, which is not set.")
    return composed, origins


def _point(
    project: Project, overrides: Mapping[str, Any], composed: DictConfig, origins: dict[str, str], job: Job
) -> BenchConfig:
    _check_top_level(composed, origins)
    written = {section: list(composed[section]) for section in SECTIONS}
    with blamed(origins), as_job(composed, job):
        _add_referred_defaults(composed, origins)
        engine, evaluation = ({str(key): resolved(composed[each][key]) for key in written[each]} for each in SECTIONS)
        where = placement_of(composed, origins, job)
    if engine.get("decoding_strategy") and strategy_options_in(engine):
        _drop_inapplicable(project, overrides, engine, origins)
    present = {*(f"engine.{key}" for key in engine), *(f"eval.{key}" for key in evaluation)}
    config = BenchConfig.of(engine, evaluation, {key: origins[key] for key in origins if key in present})
    return dataclasses.replace(config, placement=where)


def _check_top_level(composed: DictConfig, origins: Mapping[str, str]) -> None:
    """Beside the sections there may be variables of the user's own. One that nothing refers to is a mistake."""
    whole: Any = OmegaConf.to_container(composed)
    for group, choice in whole["hydra"]["runtime"]["choices"].items():
        if choice == "???":
            raise UsageError(f"The config leaves its {group} open. Give one as {group}=NAME.")
    for key in (str(key) for key in whole if key not in TOP_LEVEL and not refers_to(whole, str(key))):
        raise UsageError(f"{origin_of(key, origins)}: Unknown section {key!r}. {_advice(key, TOP_LEVEL)}")


def _add_referred_defaults(composed: DictConfig, origins: Mapping[str, str]) -> None:
    """Only those that a reference names: the engine's need the checkpoint, and `oc.select` asks what is unset."""
    named = set(re.findall(r"\$\{\s*(?:engine|eval|\.*)[.\[](\w+)", repr(composed)))
    declared = options_of(EvalOptions)
    for name in named & (declared.keys() - composed.eval.keys()):
        composed.eval[name] = declared[name].default
    if unset := named - declared.keys() - composed.engine.keys():
        known = {}
        for name in composed.engine:
            with contextlib.suppress(OmegaConfBaseException):  # it waits for a default, or is reported later
                known[name] = resolved(composed.engine[name])
        settings = engine_settings(known.pop("model_path"), known, origins) if known.get("model_path") else {}
        composed.engine.update(escaped({name: settings[name] for name in unset & settings.keys()}))


def _drop_inapplicable(
    project: Project, overrides: Mapping[str, Any], engine: dict[str, Any], origins: Mapping[str, str]
) -> None:
    """A file's options were written for its own strategy, and must not stand in the way of trying another."""
    name, key, groups = engine["decoding_strategy"], "engine.decoding_strategy", project.groups_among(overrides)
    # The config as it was before the command line picked the strategy, by itself or else through some other group.
    directly = overrides.keys() & {"strategy", key}
    others = {group: groups[group] for group in groups if key in overrides or (directly and group != "strategy")}
    before, its_origins = project.compose(others)
    inherited = OmegaConf.select(before, key, throw_on_resolution_failure=False)
    if not directly and (not groups or inherited == name):
        return
    stale = _options([*registry.strategy_names(), *filter(None, [inherited])]) - _options([name])
    dropped = [
        each for each in engine if each in stale and origins.get(f"engine.{each}") == its_origins.get(f"engine.{each}")
    ]
    if dropped:
        warn(f"The config's {', '.join(dropped)} is left out, since the strategy {name} has no such option.")
    for each in dropped:
        del engine[each]


def _advice(key: str, names: Collection[str]) -> str:
    engine = [*options_of(EngineOptions), "model_path", "decoding_strategy", *_options(registry.strategy_names())]
    settings = [*(f"engine.{each}" for each in engine), *(f"eval.{each}" for each in options_of(EvalOptions))]
    near = nearest(key, [*settings, *GROUPS, *names])
    return f"Did you mean {near!r}?" if near else "A group of your own needs --config-dir."


def _options(strategies: list[str]) -> set[str]:
    return {key for name in strategies for key in options_of(registry.find_strategy(name))}
