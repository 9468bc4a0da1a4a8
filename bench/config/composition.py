"""Our own config files, composed by Hydra, with the origin of every value."""

import copy
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from diffulex import configs, registry
from diffulex.engine_options import EngineOptions
from diffulex.errors import UsageError, unknown, warn
from diffulex.options import options_of

from ..store import FORMAT
from .files import read_mapping
from .interpolation import escaped, from_file, hidden, revealed
from .overrides import REMOVED
from .settings import COMMAND_LINE, BenchConfig, EvalOptions

CONFIGS = Path(configs.__file__).parent
GROUPS = ("model", "strategy", "task")
_SECTIONS = ("engine", "eval")
_PRIMARY = "_diffulex_primary"
# Hydra 1.3 warns without `version_base`, and later ones warn with it, and without `replace`.
_IS_1_3 = hydra.__version__.startswith("1.3.")
_VERSION_BASE: dict[str, Any] = {"version_base": None} if _IS_1_3 else {}
_REPLACE: dict[str, Any] = {} if _IS_1_3 else {"replace": True}


def names_in(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yaml"))


def compose(path: Path, document: dict[str, Any], lines: dict[str, int], overrides: Mapping[str, Any]) -> BenchConfig:
    """The file's defaults, then the file, then groups that the command line picks, then its values."""
    _check_shape(path, document, lines)
    groups = {key: overrides[key] for key in overrides if key in GROUPS}
    for group, name in groups.items():
        if name not in names_in(CONFIGS / group):
            raise unknown(group, name, names_in(CONFIGS / group))
    try:
        if path.parent == CONFIGS:
            composed, origins = copy.deepcopy(_recipe(path, tuple(groups.items())))
        else:
            composed, origins = _with_defaults(path, document, lines, groups)
        inherited = OmegaConf.select(composed, "engine.decoding_strategy")
        for group, name in groups.items():
            chosen, its_lines = read_mapping(CONFIGS / group / f"{name}.yaml")
            composed.merge_with(chosen)
            origins |= _origins(CONFIGS / group / f"{name}.yaml", its_lines)
        for key, value in overrides.items():
            if key not in groups:
                _override(composed, key, value)
                origins[".".join(key.split(".")[:2])] = COMMAND_LINE
        values: Any = revealed(OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
    except (HydraException, OmegaConfBaseException) as error:
        raise UsageError(f"{path}: {str(error).strip().splitlines()[0]}") from None
    engine, evaluation = values["engine"], values["eval"]
    if engine.get("decoding_strategy") and overrides.keys() & {"strategy", "engine.decoding_strategy"}:
        _drop_inapplicable(engine, origins, inherited)
    present = {f"{section}.{key}" for section in _SECTIONS for key in values[section]}
    return BenchConfig.of(engine, evaluation, {key: origins[key] for key in origins if key in present})


def _check_shape(path: Path, document: dict[str, Any], lines: dict[str, int]) -> None:
    def fault(key: object, message: object) -> UsageError:
        return UsageError(f"{path}, line {lines.get(str(key), 1)}: {message}")

    if str(document["format"]).strip().removesuffix(".0") != str(FORMAT):
        raise fault("format", f"format is {document['format']!r}, and this version of Diffulex reads {FORMAT}.")
    for key, value in document.items():
        if key not in (valid := ("format", "defaults", *_SECTIONS)):
            raise fault(key, unknown("section", key, valid))
        if key in _SECTIONS and not isinstance(value, dict | None):
            raise fault(key, f"{key} must be a mapping.")
    if not isinstance(document.get("defaults", []), list):
        raise fault("defaults", "defaults must be a list.")


@functools.cache
def _recipe(path: Path, groups: tuple[tuple[str, str], ...]) -> tuple[DictConfig, dict[str, str]]:
    """Hydra takes half a second, which a sweep would pay for each point."""
    return _with_defaults(path, *read_mapping(path), dict(groups))


def _with_defaults(
    path: Path, document: dict[str, Any], lines: dict[str, int], groups: Mapping[str, Any]
) -> tuple[DictConfig, dict[str, str]]:
    own = {section: from_file(document.get(section) or {}) for section in _SECTIONS}
    if not (defaults := document.get("defaults")):
        return OmegaConf.create(own), _origins(path, lines)
    # Hydra gets the parsed file, so that it may be JSON or UTF-16 and lie anywhere.
    own |= {"defaults": defaults if "_self_" in defaults else [*defaults, "_self_"]}
    beside = escaped(f"file://{path.parent.absolute()}")
    ConfigStore.instance().store(_PRIMARY, own | {"hydra": {"searchpath": [beside]}}, **_REPLACE)
    with hydra.initialize_config_dir(str(CONFIGS), **_VERSION_BASE):
        listed = {name.partition("/")[0] for name in _defaults_list([])} if groups else set()
        choices = [f"{group}={name}" for group, name in groups.items() if group in listed]
        composed, origins = hydra.compose(_PRIMARY, choices), dict[str, str]()
        for name in _defaults_list(choices):
            if name == _PRIMARY:
                origins |= _origins(path, lines)
            else:
                file = f"{name.removesuffix('.yaml')}.yaml"
                source = CONFIGS / file if (CONFIGS / file).exists() else path.parent / file
                origins |= _origins(source, read_mapping(source)[1])
    if _IS_1_3:  # its OmegaConf knows no escape for "???", in the files that Hydra read itself
        composed = OmegaConf.create(from_file(OmegaConf.to_container(composed)))
    OmegaConf.set_struct(composed, False)
    if stray := composed.keys() - {"format", *_SECTIONS}:
        raise UsageError(f"{path}: one of its defaults sets {min(map(str, stray))}, outside engine and eval.")
    return composed, origins


def _defaults_list(choices: list[str]) -> Iterator[str]:
    defaults = GlobalHydra.instance().config_loader().compute_defaults_list(_PRIMARY, choices, RunMode.RUN).defaults
    return (each.config_path for each in defaults if not each.config_path.startswith("hydra/"))


def _origins(path: Path, lines: dict[str, int]) -> dict[str, str]:
    name = path.relative_to(CONFIGS.parent) if path.is_relative_to(CONFIGS) else path
    return {key: f"{name}, line {line}" for key, line in lines.items()}


def _override(composed: DictConfig, key: str, value: Any) -> None:
    section, _, name = key.partition(".")
    if section not in _SECTIONS or not name:
        engine = [*options_of(EngineOptions), "model_path", "decoding_strategy"]
        engine += _strategy_options(registry.strategy_names())
        valid = [*(f"engine.{each}" for each in engine), *(f"eval.{each}" for each in options_of(EvalOptions))]
        raise unknown("key", key, [*valid, *GROUPS])
    if value is not REMOVED:
        OmegaConf.update(composed, key, hidden(value), force_add=True)
    elif name in composed[section]:
        del composed[section][name]
    else:
        raise UsageError(f"Can't remove {key}, which is not set.")


def _drop_inapplicable(engine: dict[str, Any], origins: Mapping[str, str], inherited: str | None) -> None:
    """A file's options were written for its own strategy, and must not stand in the way of trying another."""
    name, others = engine["decoding_strategy"], [*registry.strategy_names(), *([inherited] if inherited else [])]
    stale = _strategy_options(others) - _strategy_options([name])
    if dropped := [key for key in engine if key in stale and origins[f"engine.{key}"] != COMMAND_LINE]:
        warn(f"The config's {', '.join(dropped)} is left out, since the strategy {name} has no such option.")
    for key in dropped:
        del engine[key]


def _strategy_options(names: list[str]) -> set[str]:
    return {key for name in names for key in options_of(registry.find_strategy(name))}
