"""A config file with the folders around it, as Hydra composes them, and the origin of every value."""

import functools
import importlib.resources
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.default_element import ResultDefault
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from diffulex.contract.errors import UsageError, unknown, warn
from diffulex.plugins import registry

from ..store import FORMAT
from .files import CONFIGS, GROUPS, files_of, names_in, read_config
from .interpolation import escaped, marked, resolved
from .overrides import REMOVED
from .search import REPLACE, FolderSource, defaults_of, initialized
from .settings import blamed

_PRIMARY = "_diffulex_primary"

Composed = tuple[DictConfig, dict[str, str]]
"""A config, and the origins of its dotted keys."""

_Plan = tuple[DictConfig, list[ResultDefault]]
"""Hydra's own section, and the files that make up a config, in their order."""

# Hydra takes a fifth of a second, which a sweep would pay for each point. Our own files don't change, so these last.
_OUR_PLANS: dict[str, _Plan] = {}


class Project:
    def __init__(self, path: Path, config_dir: Path | None, searchpath: Any = None) -> None:
        """`searchpath` is the command line's `hydra.searchpath`, which replaces the file's."""
        self.path, self.config_dir, self.searchpath = path, config_dir, searchpath
        self.document, self.origins = read_config(path)
        self._plans: dict[str, _Plan] = {}
        if str(found := self.document.get("format", FORMAT)).strip().removesuffix(".0") != str(FORMAT):
            origin = self.origins["format"]
            raise UsageError(f"{origin}: format is {found!r}, and this version of Diffulex reads {FORMAT}.")

    @functools.cached_property
    def _folders(self) -> list[Path]:
        entries = self.searchpath or self.document.get("hydra", {}).get("searchpath") or []
        if not isinstance(entries, list):
            raise UsageError(f"hydra.searchpath must be a list of folders, not {entries!r}.")
        with blamed(self.origins):
            extra = [_folder(str(entry)) for entry in resolved(OmegaConf.create(entries))]
        folders = [*filter(None, [self.config_dir]), CONFIGS, self.path.parent, *extra]
        # --config-dir may be our own folder, or the file's, under another name.
        return list({folder.resolve(): folder for folder in folders}.values())

    def options(self, group: str) -> list[str]:
        return names_in(*(folder / group.partition("@")[0] for folder in self._folders))

    def groups_among(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in overrides.items() if key.startswith("hydra/") or self.options(key)}

    def compose(self, groups: Mapping[str, Any]) -> Composed:
        """The file's defaults, then the file, then the groups. A group that is `???` may still be open."""
        hydra, layers = self._plan(groups)
        composed, origins = OmegaConf.create({"hydra": hydra, "engine": {}, "eval": {}}), dict[str, str]()
        # Hydra's own merge knows no origins, and lets a file that stands twice count only in its first place.
        for layer in layers:
            if not (files := self._files_of(str(layer.config_path))):
                continue  # Hydra's own, or a plug-in's
            content, its_origins = read_config(files[0])
            content.pop("defaults", None)
            for name in reversed(layer.package.split(".")) if layer.package else ():
                content = {name: content}
                its_origins = {name: str(files[0])} | {f"{name}.{key}": its_origins[key] for key in its_origins}
            origins |= its_origins
            with blamed(origins):
                composed.merge_with({key: marked(content[key]) for key in content if key != "hydra"})
        return composed, origins

    def _files_of(self, name: str) -> list[Path]:
        files = [self.path] if name == _PRIMARY else files_of(name, self._folders)
        if (unused := [file for file in files[1:] if file != self.path]) and files[0].is_relative_to(CONFIGS):
            warn(f"{unused[0]} is not read, since Diffulex has a {name} too. --config-dir puts yours first.")
        return files

    def _plan(self, groups: Mapping[str, Any]) -> _Plan:
        folders = self._folders if groups or "defaults" in self.document else [CONFIGS]
        searchpath = [escaped(f"{FolderSource.scheme()}://{folder}") for folder in folders]
        primary = {
            # An empty entry for each of our groups gives an override something to replace, and clashes with no other.
            "defaults": [*({group: []} for group in GROUPS), *defaults_of(self.document)],
            "hydra": self.document.get("hydra", {}) | {"searchpath": searchpath},
        }
        plans = _OUR_PLANS if folders == [CONFIGS] and groups.keys() <= GROUPS.keys() else self._plans
        if (key := repr((primary, groups))) not in plans:
            plans[key] = self._by_hydra(primary, self._words(groups))
        return plans[key]

    def _words(self, groups: Mapping[str, Any]) -> list[str]:
        """In Hydra `group=` replaces an entry of a defaults list, below the file, and `+group=` adds one above it."""
        words, earlier, ours = [], dict[str, Any](), []
        for group, choice in groups.items():
            word = f"{group}={[str(name) for name in choice] if isinstance(choice, list) else repr(str(choice))}"
            if choice is REMOVED:
                words.append(f"~{group}")
            elif group == "strategy" and registry.names_a_file(str(choice)):
                raise UsageError(f"A strategy in a file is given as engine.decoding_strategy={choice}.")
            elif group in GROUPS:
                ours += [word, f"+{word}"]
            else:
                is_listed = group in list(self._plan(earlier)[0].runtime.choices)
                words.append(word if is_listed else f"+{word}")
                earlier[group] = choice
        return words + ours

    def _by_hydra(self, primary: dict[str, Any], words: list[str]) -> _Plan:
        try:
            with blamed(self.origins), initialized() as loader:
                ConfigStore.instance().store(_PRIMARY, primary, **REPLACE)
                composed = loader.load_configuration(_PRIMARY, words, RunMode.MULTIRUN, from_shell=False)
                return composed.hydra, loader.compute_defaults_list(_PRIMARY, words, RunMode.MULTIRUN).defaults
        except UsageError:
            raise
        except (HydraException, ValueError, RecursionError) as error:
            if isinstance(error, MissingConfigException) and error.options:
                group, _, option = str(error.missing_cfg_file).rpartition("/")
                raise unknown(group, option, error.options) from None
            message = str(error).partition("Config search path")[0].replace(_PRIMARY, str(self.path))
            raise UsageError(f"Can't compose {self.path}. {' '.join(message.split()) or error.__cause__}") from None


def _folder(entry: str) -> Path:
    scheme, _, name = entry.rpartition("://")
    return Path(str(importlib.resources.files(name.replace("/", "."))) if scheme == "pkg" else name)
