"""From a recipe or a file, and overrides, to the runs that they ask for."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import OmegaConf

from diffulex.contract.errors import UsageError, nearest, unknown
from diffulex.plugins import registry

from ..store import CONFIG
from .baselines import Unfit, with_own_options
from .composition import compose, overridden
from .notices import noted
from .overrides import REMOVED, expand, key_of, values_of
from .placement import Job, launcher_option
from .project import Project
from .saved import matched, saved_launcher, saved_points
from .search import CONFIGS, files_of, names_in
from .settings import COMMAND_LINE, OUTPUT_OPTIONS, BenchConfig

DEFAULT_RECIPE = "demo"


def load_points(
    config: str | None,
    overrides: Sequence[str] = (),
    multirun: bool = False,
    flags: Mapping[str, Any] | None = None,
    *,
    config_dir: str | None = None,
    config_name: str | None = None,
    keep_hydra: bool = False,
) -> list[BenchConfig]:
    """One config for each point of a sweep, or just one. `flags` are overrides that have been parsed already."""
    words, flags = list(overrides), dict(flags or {})
    folder = None if config_dir is None else Path(config_dir).expanduser()
    if folder is not None and not folder.is_dir():
        raise UsageError(f"--config-dir is {folder}, which is not a folder.")
    resumed = _typed("eval.resume", words) or flags.get("eval.resume")
    root = Path(resumed).expanduser() if isinstance(resumed, str) else None
    saved = saved_points(root) if root and config is None and config_name is None else {}
    paths = list(saved) or [_find(config, config_name, folder)]
    projects = [Project(path, folder, _typed("hydra.searchpath", words)) for path in paths]
    is_ours = "format" in projects[0].document or config is None
    if root and is_ours and "hydra/launcher" not in map(key_of, words) and (launcher := saved_launcher(root)):
        words.append(f"hydra/launcher={launcher_option(launcher)}")
    shown: set[str] = set()
    if is_ours and not saved:
        with noted(shown):
            multirun, words = _with_files_sweep(projects[0], words, multirun)

    def options(key: str) -> Sequence[str]:
        return registry.strategy_names() if key == "engine.decoding_strategy" else projects[0].options(key)

    asked = [(flags | values, swept) for values, swept in expand(words, multirun, options)]
    if root and saved:
        asked = matched(root, list(saved.values()), asked)
    launches = multirun or "hydra/launcher" in map(key_of, words)
    points: list[BenchConfig] = []
    unfit = Unfit()
    for number, (values, swept) in enumerate(asked):
        if clash := next((key for key in swept if key.removeprefix("eval.") in OUTPUT_OPTIONS), None):
            raise UsageError(f"{clash} can't be swept: a sweep has one folder.")
        job = Job(len(points), _task_words(words, swept), multirun, launches, keep_hydra)
        project = projects[number if saved else 0]
        with unfit.passed_over(values) as check:
            with noted(shown) as warnings:
                point = check(compose(project, values, job) if is_ours else _translate(project, values))
            points.append(dataclasses.replace(point, swept=swept, warnings=(*point.warnings, *warnings)))
    points = with_own_options(unfit.reported(points))
    if any(point.placement.launcher != points[0].placement.launcher for point in points):
        raise UsageError("The points differ in hydra.launcher, and a sweep has one launcher.")
    return points


def _typed(key: str, words: Sequence[str]) -> Any:
    """The value of a key that is needed before anything is composed."""
    found = [values_of(word, False)[0] for word in words if key_of(word) == key]
    return found[-1] if found and found[-1] is not REMOVED else None


def _with_files_sweep(project: Project, words: list[str], multirun: bool) -> tuple[bool, list[str]]:
    """A file may ask for a sweep by itself, with `hydra.mode` and `hydra.sweeper.params`."""
    ours = [word for word in words if not key_of(word).startswith(("engine.", "eval."))]
    axes = {key_of(word): values_of(word, True, project.options) for word in ours}
    # As in Hydra, a group that is swept itself has no say in this.
    fixed = {key: values[0] for key, values in axes.items() if len(values) == 1}
    fixed = {key: value for key, value in fixed.items() if key.startswith("hydra") or project.is_group(key)}
    composed, _ = overridden(project, fixed, with_hydra=False, partial=True)
    if "hydra" not in composed or not (multirun or composed.hydra.mode == RunMode.MULTIRUN):
        return multirun, words
    sweeper: Any = OmegaConf.to_container(composed.hydra.sweeper)
    return True, [*(f"{key}={values}" for key, values in (sweeper.get("params") or {}).items()), *words]


def _task_words(words: Sequence[str], swept: Mapping[str, Any]) -> list[str]:
    """The words that would run this point alone."""
    last = {key_of(word): word for word in words if not key_of(word).startswith("hydra")}
    return [f"{word.partition('=')[0]}={swept[key]}" if key in swept else word for key, word in last.items()]


def _find(config: str | None, config_name: str | None, folder: Path | None) -> Path:
    folders = [*filter(None, [folder]), CONFIGS]
    if config is not None and config_name is not None:
        raise UsageError("Give --config or --config-name, not both.")
    if config is None:
        name = config_name or ("config" if files_of("config", folders) else DEFAULT_RECIPE)
        if found := files_of(name, folders):
            return found[0]
        hint = "" if folder else " A config of your own needs --config-dir."
        raise UsageError(f"{unknown('config', name, [name for each in folders for name in names_in(each)])}{hint}")
    path = Path(config).expanduser()
    if path.is_file():
        return path
    if config in (names := [name for each in folders for name in names_in(each)]):
        return files_of(config, folders)[0]
    if (path / CONFIG).is_file():
        return path / CONFIG
    if path.is_dir():
        raise UsageError(f"{path} is not a run's folder: it has no config.yaml.")
    if path.suffix or len(path.parts) > 1:
        nearby = [str(each) for each in path.parent.glob("*") if each.suffix == path.suffix]
        if nearest(config, nearby):
            raise unknown("path", config, nearby)
        raise UsageError(f"{path} doesn't exist.")
    raise unknown("recipe", config, names)


def _translate(project: Project, overrides: Mapping[str, Any]) -> BenchConfig:
    from diffulex.compat.configs import translate

    path = project.path
    if "defaults" in project.document or any(value is REMOVED for value in overrides.values()):
        raise UsageError(f"{path} has no `format: 1`, so it is read as the original's, without defaults or ~key.")
    origins = {key: f"{path}, line {line}" for key, line in project.lines.items()}
    return translate(project.document, overrides, origins | dict.fromkeys(overrides, COMMAND_LINE))
