"""Hydra, set up to search the folders that a config names and to read their files as we read a config."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf

from diffulex.loading.files import read_text

from .files import GROUPS, TOP_LEVEL, files_of, read_config
from .interpolation import marked
from .settings import blamed

# Hydra 1.3 warns without `version_base`, and later ones warn with it, and without `replace`.
IS_1_3 = hydra.__version__.startswith("1.3.")
_VERSION_BASE: dict[str, Any] = {"version_base": None} if IS_1_3 else {}
REPLACE: dict[str, Any] = {} if IS_1_3 else {"replace": True}


@contextmanager
def initialized() -> Iterator[ConfigLoader]:
    """Hydra with no search path but the one that a config brings."""
    Plugins.instance().register(FolderSource)
    around = GlobalHydra.instance().hydra  # a launcher's job runs inside a Hydra of its own
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize(None, job_name="diffulex", **_VERSION_BASE):
            yield GlobalHydra.instance().config_loader()
    finally:
        GlobalHydra.instance().hydra = around


def defaults_of(document: Mapping[str, Any]) -> list[Any]:
    """With `_self_`, which also lets a file stand twice in one composition."""
    listed = document.get("defaults", [])
    return listed if "_self_" in listed else [*listed, "_self_"]


class FolderSource(FileConfigSource):
    @staticmethod
    def scheme() -> str:
        return "diffulex"

    def load_config(self, config_path: str) -> ConfigResult:
        [path] = files_of(config_path, [Path(self.path)])
        (document, origins), header = read_config(path), self._get_header_dict(read_text(path))
        group, slash, _ = config_path.partition("/")
        if header["package"] is None and slash and group not in TOP_LEVEL:
            # Hydra would put the keys below the group's name, where nothing reads them.
            keys = document.keys() - {"defaults"}
            header["package"] = "_global_" if not keys or keys & set(TOP_LEVEL) else GROUPS.get(group)
        with blamed(origins):
            content: DictConfig = OmegaConf.create(marked(document) | {"defaults": defaults_of(document)})
        return ConfigResult(provider=self.provider, path=self.full_path(), config=content, header=header)
