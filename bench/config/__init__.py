"""From a recipe or a file, and overrides, to the runs that they ask for."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import OmegaConf

from diffulex.contract.errors import UnfitStrategyError, UsageError, unknown, warn
from diffulex.plugins import registry

from ..store import CONFIG
from .baselines import engine_settings, with_own_options
from .composition import compose, overridden
from .files import CONFIGS, files_of, names_in
from .notices import noted
from .overrides import REMOVED, Globbed, expand, key_of, values_of
from .placement import Job, launcher_option
from .project import Project
from .saved import matched, saved_launcher, saved_points
from .settings import OUTPUT_OPTIONS, BenchConfig

DEFAULT_RECIPE = "demo"


def load_points(
    config: str | None,
    overrides: Sequence[str] = (),
    multirun: bool = False,
    flags: Mapping[str, Any] | None = None,
    *,
    config_dir: str | None = None,
    config_name: str | None = None,
    translate: Callable[[Project, Mapping[str, Any]], BenchConfig] | None = None,
) -> list[BenchConfig]:
    """One config for each point of a sweep, or just one. `flags` are overrides that have been parsed already.

    A `config` file without `format:` is another program's, and goes to `translate` with a point's overrides.
    """
    setup_globals()  # Hydra's resolvers
    words, flags = list(overrides), dict(flags or {})
    folder = None if config_dir is None else Path(config_dir).expanduser()
    if folder is not None and not folder.is_dir():
        raise UsageError(f"--config-dir is {folder}, which is not a folder.")
    resumed = _typed("eval.resume", words) or flags.get("eval.resume")
    root = Path(resumed).expanduser() if isinstance(resumed, str) else None
    saved = saved_points(root) if root and config is None and config_name is None else {}
    paths = list(saved) or [_find(config, config_name, folder)]
    projects = [Project(path, folder, _typed("hydra.searchpath", words)) for path in paths]
    translate = None if "format" in projects[0].document or config is None else translate
    is_ours = translate is None
    if root and is_ours and "hydra/launcher" not in map(key_of, words) and (launcher := saved_launcher(root)):
        words.append(f"hydra/launcher={launcher_option(launcher)}")
    shown: set[str] = set()
    if is_ours and not saved:
        with noted(shown):
            multirun, words = _with_files_sweep(projects[0], words, multirun)

    def options(key: str) -> Sequence[str]:
        return registry.strategy_names() if key == "engine.decoding_strategy" else projects[0].options(key)

    asked = expand(words, multirun, options)
    if root and saved:
        asked = matched(root, list(saved.values()), asked)
    launches = multirun or "hydra/launcher" in map(key_of, words)
    points: list[BenchConfig] = []
    unfit: dict[str, dict[str, None]] = {}  # strategies that a glob matched and the model can't run, by the reason
    for number, (typed, swept) in enumerate(asked):
        if clash := next((key for key in swept if key.removeprefix("eval.") in OUTPUT_OPTIONS), None):
            raise UsageError(f"{clash} can't be swept: a sweep has one folder.")
        job = Job(len(points), _task_words(words, swept), multirun, launches)
        project, values = projects[number if saved else 0], flags | typed
        texts = (flags.keys() - typed.keys()) | {"eval.resume"}  # its folder was opened before any setting was known
        strategy = values.get("engine.decoding_strategy", values.get("strategy"))
        try:
            with noted(shown) as warnings:
                point = translate(project, values) if translate else compose(project, values, texts, job)
                if isinstance(strategy, Globbed):
                    engine_settings(point.model, point.engine, point.origins)
            points.append(dataclasses.replace(point, swept=swept, warnings=(*point.warnings, *warnings)))
        except UnfitStrategyError as error:
            if not isinstance(strategy, Globbed):
                raise
            unfit.setdefault(error.why, {})[strategy] = None
    return _as_one_sweep(points, unfit)


def _as_one_sweep(points: list[BenchConfig], unfit: Mapping[str, Iterable[str]]) -> list[BenchConfig]:
    messages = [f"The sweep leaves out {', '.join(names)}, which cannot run {why}." for why, names in unfit.items()]
    if not points:
        raise UsageError(f"No strategy is left. {' '.join(messages)}")
    if any(point.placement.launcher != points[0].placement.launcher for point in points):
        raise UsageError("The points differ in hydra.launcher, and a sweep has one launcher.")
    for message in messages:
        warn(message)
    return with_own_options([dataclasses.replace(point, warnings=(*point.warnings, *messages)) for point in points])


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
    fixed = project.groups_among(fixed) | {key: value for key, value in fixed.items() if key.startswith("hydra.")}
    composed, _ = overridden(project, fixed)
    if not (multirun or composed.hydra.mode == RunMode.MULTIRUN):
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
    names = names_in(*folders)
    if config is None:
        name = config_name or ("config" if "config" in names else DEFAULT_RECIPE)
        if not (found := files_of(name, folders)):
            raise unknown("config", name, names)
        return found[0]
    path = Path(config).expanduser()
    for file in (path, *(files_of(config, folders) if config in names else ()), path / CONFIG):
        if file.is_file():
            return file
    if path.is_dir():
        raise UsageError(f"{path} is not a run's folder: it has no config.yaml.")
    raise (
        UsageError(f"{path} doesn't exist.") if path.suffix or len(path.parts) > 1 else unknown("recipe", config, names)
    )
