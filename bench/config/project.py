"""A config file with the folders around it, as Hydra composes them, and the origin of every value."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.default_element import ResultDefault
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from diffulex.contract.errors import UsageError, unknown, warn
from diffulex.plugins import registry

from ..store import FORMAT
from . import search
from .files import read_mapping
from .interpolation import from_file
from .overrides import REMOVED
from .search import CONFIGS, GROUPS, SECTIONS, files_of, origins_in
from .settings import fault

_PRIMARY = "_diffulex_primary"
# Hydra's error has no field for the group. The second wording is 1.4's, for an override inside a file.
_UNLISTED = re.compile(r"(?:Could not override|No earlier Group Default for) '(.+)'(?:\. No match in| exists to)")
_IN_FILE = re.compile(r"In '?([^':]+)'?: (.*)", re.DOTALL)

Composed = tuple[DictConfig, dict[str, str]]
"""A config, and the origins of its dotted keys."""

# Hydra takes half a second, which a sweep would pay for each point. Our own files don't change, so these last.
_RECIPES: dict[str, Composed] = {}


class Project:
    def __init__(self, path: Path, config_dir: Path | None, searchpath: Any = None) -> None:
        """`searchpath` is the command line's `hydra.searchpath`, which replaces the file's."""
        self.path = path
        self.document, self.lines = read_mapping(path)
        self._config_dir, self._searchpath = config_dir, searchpath
        self._composed: dict[str, Composed] = {}
        self._options: dict[str, list[str]] = {}
        # Hydra replaces only a group that some defaults list has. These are the others that were asked for.
        self._unlisted: list[str] = []

    def options(self, group: str) -> list[str]:
        """Empty if it is no group."""
        name = group.partition("@")[0]
        if name not in self._options:
            with self._hydra() as loader:
                self._store([])
                self._options[name] = loader.get_group_options(name, config_name=_PRIMARY)
        return self._options[name]

    def is_group(self, key: str) -> bool:
        return key in GROUPS or ("." not in key.partition("@")[0] and bool(self.options(key)))

    def compose(self, groups: Mapping[str, Any], *, with_hydra: bool = False, partial: bool = False) -> Composed:
        """The file's defaults, then the file, then the groups. If `partial`, a group that is `???` may stay so."""
        self._check_shape()
        for group, choice in groups.items():
            for name in choice if isinstance(choice, list) else [choice]:
                if name is not REMOVED and not self._has(group, str(name)):
                    raise _unknown_option(group, name, self.options(group))
        if not (groups or with_hydra or self.document.get("defaults") or "hydra" in repr(self.document)):
            with self._faults():
                return OmegaConf.create(self._own()), origins_in(self.path, self.lines)
        is_recipe = self._folders() == [CONFIGS] and groups.keys() <= GROUPS.keys()
        cache, key = _RECIPES if is_recipe else self._composed, repr((self.path, groups))
        if key not in cache:
            try:
                cache[key] = self._by_hydra(groups, RunMode.RUN)
            except UsageError:
                if not partial:
                    raise
                return self._by_hydra(groups, RunMode.MULTIRUN)
        return copy.deepcopy(cache[key])

    def beside(self, path: Path) -> "Project":
        """Another config among the same folders."""
        return self if path == self.path else Project(path, self._config_dir, self._searchpath)

    def _has(self, group: str, name: str) -> bool:
        return bool(files_of(f"{group.partition('@')[0]}/{name}", self._folders())) or name in self.options(group)

    def _check_shape(self) -> None:
        def at(key: str, message: str) -> UsageError:
            return UsageError(f"{self.path}, line {self.lines.get(key, 1)}: {message}")

        if str(found := self.document.get("format", FORMAT)).strip().removesuffix(".0") != str(FORMAT):
            raise at("format", f"format is {found!r}, and this version of Diffulex reads {FORMAT}.")
        for key in (*SECTIONS, "hydra"):
            if not isinstance(self.document.get(key), dict | None):
                raise at(key, f"{key} must be a mapping.")
        if not isinstance(self.document.get("defaults", []), list):
            raise at("defaults", "defaults must be a list.")

    def _own(self) -> dict[str, Any]:
        rest = {key: value for key, value in self.document.items() if key not in ("format", "defaults", "hydra")}
        return from_file(rest | {section: self.document.get(section) or {} for section in SECTIONS})

    def _extra_search(self) -> list[str]:
        own = self.document.get("hydra")
        entries = self._searchpath or (own.get("searchpath") if isinstance(own, dict) else None) or []
        if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
            raise UsageError(f"hydra.searchpath must be a list of folders, not {entries!r}.")
        with self._faults():
            return list(map(str, OmegaConf.create(entries)))

    def _folders(self) -> list[Path]:
        extra = (entry.removeprefix("file://") for entry in self._extra_search() if not entry.startswith("pkg://"))
        folders = [*filter(None, [self._config_dir]), CONFIGS, self.path.parent, *map(Path, extra)]
        # --config-dir may be our own folder, or the file's, under another name.
        return list({folder.resolve(): folder for folder in folders}.values())

    def _store(self, defaults: Sequence[Any]) -> None:
        """Hydra gets the parsed file, so that it may be JSON or UTF-16 and lie anywhere."""
        packages = [entry for entry in self._extra_search() if entry.startswith("pkg://")]
        entries = [*map(search.search_entry, self._folders()), *packages]
        own: dict[str, Any] = {"hydra": {"searchpath": entries}}
        if defaults:
            own = self._own() | {"defaults": defaults, "hydra": (self.document.get("hydra") or {}) | own["hydra"]}
        ConfigStore.instance().store(_PRIMARY, own, **search.REPLACE)

    def _by_hydra(self, groups: Mapping[str, Any], mode: RunMode) -> Composed:
        picked = [file for group in groups for file in files_of(f"{group}/{groups[group]}", self._folders())[:1]]
        with self._hydra(picked) as loader:
            words, layers = self._defaults_list(loader, groups, mode)
            composed = loader.load_configuration(_PRIMARY, words, mode, from_shell=False)
        OmegaConf.set_struct(composed, False)
        origins: dict[str, str] = {}
        for layer in layers:
            origins |= self._origins(layer)
        # Hydra leaves a group at its place in the defaults list, below the file. The command line's is to win.
        for group in (group for group in groups if group in GROUPS):
            for layer in _below(f"{group}/{groups[group]}", layers):
                for file in files_of(str(layer.config_path), self._folders())[:1]:
                    (content := search.content_of(file)).pop("defaults", None)
                    if layer.package:
                        OmegaConf.update(composed, layer.package, content)
                    else:
                        composed.merge_with(content)
                    origins |= self._origins(layer)
        return composed, origins

    def _defaults_list(
        self, loader: ConfigLoader, groups: Mapping[str, Any], mode: RunMode
    ) -> tuple[list[str], list[ResultDefault]]:
        """The overrides that pick these groups, each with a `+` if it needs one, and the files that they make up."""
        listed, added = self.document.get("defaults", []), set[str]()
        while True:
            self._store([*({group: None} for group in self._unlisted), *listed, *["_self_"] * ("_self_" not in listed)])
            words = ["+" * (group in added) + _word(group, choice) for group, choice in groups.items()]
            try:
                return words, loader.compute_defaults_list(_PRIMARY, words, mode).defaults
            except HydraException as error:
                if (found := _UNLISTED.search(str(error))) is None or found[1] in (*added, *self._unlisted):
                    raise
                # Our groups go first in the list, where an experiment's `override /strategy` finds them.
                if found[1] in GROUPS:
                    self._unlisted.append(found[1])
                elif found[1] in groups:
                    added.add(found[1])
                else:
                    raise

    def _origins(self, layer: ResultDefault) -> dict[str, str]:
        if layer.config_path == _PRIMARY:
            return origins_in(self.path, self.lines)
        if not (files := files_of(str(layer.config_path), self._folders())):
            return {}  # Hydra's own, a plug-in's, or a package's
        if files[0].is_relative_to(CONFIGS) and (unused := [f for f in files[1:] if f != self.path]):
            warn(
                f"{unused[0]} is not read, since Diffulex has a {layer.config_path} too. --config-dir puts yours first."
            )
        return origins_in(files[0], read_mapping(files[0], may_be_empty=True)[1], layer.package or "")

    @contextmanager
    def _hydra(self, picked: Sequence[Path] = ()) -> Iterator[ConfigLoader]:
        with self._faults(picked), search.initialized():
            yield GlobalHydra.instance().config_loader()

    @contextmanager
    def _faults(self, picked: Sequence[Path] = ()) -> Iterator[None]:
        """Hydra's and OmegaConf's errors, with the user's file in place of Hydra's name for it.

        Hydra blames the primary config for what the files that the command line `picked` do to its groups.
        """
        try:
            yield
        except UsageError:
            raise
        except OmegaConfBaseException as error:
            raise fault(error, origins_in(self.path, self.lines)) from None
        except RecursionError:
            raise UsageError(f"{self.path}: one of its defaults has itself among its own defaults.") from None
        except (HydraException, ValueError) as error:
            name, message = found.groups() if (found := _IN_FILE.match(str(error))) else (_PRIMARY, str(error))
            meddling = [each for each in picked if _lists_a_group_of(each, message)]
            file = next(iter([*files_of(name, self._folders()), *reversed(meddling)]), self.path)
            origins = origins_in(file, read_mapping(file, may_be_empty=True)[1])
            if isinstance(cause := error.__cause__ or error.__context__, OmegaConfBaseException):
                raise fault(cause, origins, file) from None
            if isinstance(error, MissingConfigException) and error.options:
                group, _, option = str(error.missing_cfg_file).rpartition("/")
                message = str(_unknown_option(group, option, error.options))
            message = " ".join(message.partition("Config search path")[0].replace(_PRIMARY, str(self.path)).split())
            place = origins.get("defaults", file)
            raise UsageError(message if file.is_relative_to(CONFIGS) else f"{place}: {message}") from None


def _lists_a_group_of(file: Path, message: str) -> bool:
    entries = read_mapping(file, may_be_empty=True)[0].get("defaults")
    groups = {str(key).rpartition("/")[2] for entry in entries or () if isinstance(entry, dict) for key in entry}
    return not groups.isdisjoint(re.findall(r"\w+", message.partition("\n")[0]))


def _word(group: str, choice: Any) -> str:
    if choice is REMOVED:
        return f"~{group}"
    return f"{group}={[str(name) for name in choice] if isinstance(choice, list) else repr(str(choice))}"


def _below(config_path: str, layers: Sequence[ResultDefault]) -> Iterator[ResultDefault]:
    """A config and all of its defaults."""
    parents = {layer.config_path: layer.parent for layer in layers}
    for layer in layers:
        name = layer.config_path
        while name is not None and name != config_path:
            name = parents.get(name)
        if name is not None:
            yield layer


def _unknown_option(group: str, name: object, options: Sequence[str]) -> UsageError:
    if group == "hydra/launcher" and str(name).startswith("submitit") and "submitit_slurm" not in options:
        return UsageError(f'The launcher {name} needs `pip install ".[slurm]"`.')
    if group == "strategy" and registry.names_a_file(str(name)):
        return UsageError(f"A strategy in a file is given as engine.decoding_strategy={name}.")
    return unknown(group, name, options)
