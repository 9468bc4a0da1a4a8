"""The folders in which Hydra looks for configs, and how it reads the files there."""

import builtins
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from diffulex import configs
from diffulex.contract.errors import UsageError
from diffulex.loading.files import read_text

from .files import read_mapping
from .interpolation import escaped, from_file
from .settings import fault

CONFIGS = Path(configs.__file__).parent
GROUPS = {"model": "engine", "strategy": "engine", "task": "eval"}
"""Our own groups, each with the section that it fills."""
SECTIONS = ("engine", "eval")
TOP_LEVEL = ("format", "defaults", "hydra", "published", *SECTIONS)

# Hydra 1.3 warns without `version_base`, and later ones warn with it, and without `replace`.
IS_1_3 = hydra.__version__.startswith("1.3.")
_VERSION_BASE: dict[str, Any] = {"version_base": None} if IS_1_3 else {}
REPLACE: dict[str, Any] = {} if IS_1_3 else {"replace": True}


@contextmanager
def initialized() -> Iterator[None]:
    """Hydra with no search path but the one that a config brings."""
    Plugins.instance().register(FolderSource)
    around = GlobalHydra.instance().hydra  # a launcher's job runs inside a Hydra of its own
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize(None, job_name="diffulex", **_VERSION_BASE):
            yield
    finally:
        GlobalHydra.instance().hydra = around


def names_in(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yaml"))


def search_entry(folder: Path) -> str:
    return escaped(f"{FolderSource.scheme()}://{folder}")


def files_of(config_path: str, folders: Sequence[Path]) -> list[Path]:
    """Those that have this name, such as `model/demo`. Hydra takes the first."""
    paths = (folder / f"{config_path.removesuffix('.yaml')}.yaml" for folder in folders)
    return [path for path in paths if path.is_file()]


def origins_in(path: Path, lines: dict[str, int], package: str = "") -> dict[str, str]:
    """Where each key stands, by the name that it has once the file is placed in its package."""
    name = path.relative_to(CONFIGS.parent) if path.is_relative_to(CONFIGS) else path
    origins = {f"{package}.{key}".lstrip("."): f"{name}, line {line}" for key, line in lines.items()}
    return origins | ({package: str(name)} if package else {})


def file_of(origin: str) -> Path:
    """The file that `origins_in` named."""
    path = Path(origin.rpartition(", line ")[0])
    is_ours = path.parts[0] == CONFIGS.name and (CONFIGS.parent / path).is_file()
    return CONFIGS.parent / path if is_ours else path


def content_of(path: Path) -> DictConfig:
    """A file among the defaults, read by OmegaConf's rules for YAML, as Hydra would."""
    document, lines = read_mapping(path, may_be_empty=True)
    text = read_text(path)
    try:
        content: Any = OmegaConf.create(text if document and not text.lstrip().startswith("{") else document)
    except OmegaConfBaseException as error:
        raise fault(error, origins_in(path, lines)) from None
    # Hydra 1.3's OmegaConf knows no escape for "???".
    return OmegaConf.create(from_file(OmegaConf.to_container(content))) if IS_1_3 else content


class FolderSource(ConfigSource):
    """Like Hydra's `file://`, but for files however they were saved, and with errors that give the line."""

    @staticmethod
    def scheme() -> str:
        return "diffulex"

    def load_config(self, config_path: str) -> ConfigResult:
        [path] = files_of(config_path, [Path(self.path)])
        content = content_of(path)
        try:
            header = self._get_header_dict(read_text(path))
        except ValueError as error:
            raise UsageError(f"{path}: {error}.") from None
        group, slash, _ = config_path.partition("/")
        if header["package"] is None and slash and group not in TOP_LEVEL:
            # Hydra would put the keys below the group's name, where nothing reads them.
            keys = content.keys() - {"defaults"}
            header["package"] = "_global_" if not keys or keys & set(TOP_LEVEL) else GROUPS.get(group)
        return ConfigResult(provider=self.provider, path=self.full_path(), config=content, header=header)

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return bool(files_of(config_path, [Path(self.path)]))

    def list(self, config_path: str, results_filter: ObjectType | None) -> builtins.list[str]:
        folder = Path(self.path, config_path)
        groups = [] if results_filter == ObjectType.CONFIG else [p.name for p in folder.iterdir() if p.is_dir()]
        return sorted({*groups, *([] if results_filter == ObjectType.GROUP else names_in(folder))})
