"""From a recipe or a file, and overrides, to the runs that they ask for."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from diffulex.errors import UsageError, nearest, unknown

from ..store import CONFIG, SWEEP, read_record
from .baselines import with_own_options
from .composition import CONFIGS, compose, names_in
from .files import read_mapping
from .notices import noted
from .overrides import REMOVED, expand
from .settings import COMMAND_LINE, OUTPUT_OPTIONS, BenchConfig

DEFAULT_RECIPE = "demo"


def load_points(
    config: str | None, overrides: Sequence[str] = (), multirun: bool = False, flags: Mapping[str, Any] | None = None
) -> list[BenchConfig]:
    """One config for each point of a sweep, or just one. `flags` are overrides that have been parsed already."""
    asked = [({**(flags or {}), **values}, swept) for values, swept in expand(overrides, multirun)]
    bases, resumed = [config or DEFAULT_RECIPE] * len(asked), asked[0][0].get("eval.resume")
    if isinstance(resumed, str) and config is None:
        saved = _saved_points(Path(resumed).expanduser())
        if len(asked) not in (1, len(saved)):
            raise UsageError(f"Can't resume {resumed}: it holds {len(saved)} runs, and the command has {len(asked)}.")
        bases = list(saved)
        asked = [(values, swept) for (values, _), swept in zip(itertools.cycle(asked), saved.values())]
    points = []
    shown: set[str] = set()
    for base, (values, swept) in zip(bases, asked, strict=True):
        if clash := next((key for key in swept if key.removeprefix("eval.") in OUTPUT_OPTIONS), None):
            raise UsageError(f"{clash} can't be swept: a sweep has one folder.")
        with noted(shown) as warnings:
            point = _load(_find(base), values)
        points.append(dataclasses.replace(point, swept=swept, warnings=(*point.warnings, *warnings)))
    return with_own_options(points)


def _saved_points(root: Path) -> dict[str, dict[str, Any]]:
    """The config files in a run's or a sweep's folder, each with what was swept to get it."""
    if (root / SWEEP).is_file():
        return {str(root / p["folder"] / CONFIG): p["swept"] for p in read_record(root / SWEEP, ["points"])["points"]}
    if not (root / CONFIG).is_file():
        inside = sorted(root.glob(f"[!.]*/{CONFIG}"))
        hint = f" Did you mean {inside[-1].parent}?" if inside else ""
        raise UsageError(f"eval.resume is {root}, which is not the folder of a run or a sweep.{hint}")
    return {str(root / CONFIG): {}}


def _find(config: str) -> Path:
    path = Path(config).expanduser()
    if path.is_file():
        return path
    if config in names_in(CONFIGS):
        return CONFIGS / f"{config}.yaml"
    if (path / CONFIG).is_file():
        return path / CONFIG
    if path.is_dir():
        raise UsageError(f"{path} is not a run's folder: it has no config.yaml.")
    if path.suffix or len(path.parts) > 1:
        nearby = [str(each) for each in path.parent.glob("*") if each.suffix == path.suffix]
        if nearest(config, nearby):
            raise unknown("path", config, nearby)
        raise UsageError(f"{path} doesn't exist.")
    raise unknown("recipe", config, names_in(CONFIGS))


def _load(path: Path, overrides: Mapping[str, Any]) -> BenchConfig:
    document, lines = read_mapping(path)
    if "format" in document:
        return compose(path, document, lines, overrides)
    from diffulex.compat.configs import translate

    if "defaults" in document or any(value is REMOVED for value in overrides.values()):
        raise UsageError(f"{path} has no `format: 1`, so it is read as the original's, without defaults or ~key.")
    origins = {key: f"{path}, line {line}" for key, line in lines.items()} | dict.fromkeys(overrides, COMMAND_LINE)
    return translate(document, overrides, origins)
