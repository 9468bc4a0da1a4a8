"""A config file, read as people save it, with the line of each key."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from diffulex import configs
from diffulex.contract.errors import UsageError
from diffulex.loading.files import read_text

CONFIGS = Path(configs.__file__).parent
GROUPS = {"model": "engine", "strategy": "engine", "task": "eval"}
"""Our own groups, each with the section that it fills."""
SECTIONS = ("engine", "eval")
TOP_LEVEL = ("format", "defaults", "hydra", "published", *SECTIONS)
_SHAPES = {"engine": dict, "eval": dict, "hydra": dict, "defaults": list}


class _Loader(yaml.SafeLoader):
    """A date stays text, since OmegaConf holds none."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_config(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The mapping in a YAML or JSON file, and the origin of each dotted key."""
    text, name = read_text(path), path.relative_to(CONFIGS.parent) if path.is_relative_to(CONFIGS) else path
    if is_json := text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not
    try:
        node, document = yaml.compose(text, _Loader), yaml.load(text, _Loader) or {}
    except yaml.YAMLError as error:
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise UsageError(f"{path}{line}: not valid YAML or JSON ({getattr(error, 'problem', error)}).") from None
    if is_json:
        with contextlib.suppress(json.JSONDecodeError):  # then it is YAML in braces
            document = json.loads(text)  # YAML would leave an escaped emoji as two halves
    if not isinstance(document, dict):
        raise UsageError(f"{path}, line 1: expected a mapping with the sections engine and eval.")
    origins = {key: f"{name}, line {line}" for key, line in _key_lines(node, "", path)}
    for key in _SHAPES.keys() & document.keys():
        if document[key] is None:
            document[key] = _SHAPES[key]()
        if not isinstance(document[key], _SHAPES[key]):
            raise UsageError(f"{origins.get(key, path)}: {key} must be a {'list' if key == 'defaults' else 'mapping'}.")
    return document, origins


def _key_lines(node: yaml.Node | None, prefix: str, path: Path) -> Iterator[tuple[str, int]]:
    if not isinstance(node, yaml.MappingNode) or prefix.count(".") > 2:  # an alias can nest a mapping in itself
        return
    seen: dict[str, int] = {}
    for key, value in node.value:
        name, line = f"{prefix}{key.value}", key.start_mark.line + 1
        if name in seen:
            raise UsageError(f"{path}, line {line}: {name} is set on line {seen[name]} already.")
        seen[name] = line
        yield name, line
        yield from _key_lines(value, f"{name}.", path)


def file_of(origin: str) -> Path:
    path = Path(origin.rpartition(", line ")[0])
    is_ours = path.parts[0] == CONFIGS.name and (CONFIGS.parent / path).is_file()
    return CONFIGS.parent / path if is_ours else path


def names_in(*folders: Path) -> list[str]:
    return sorted({path.stem for folder in folders for path in folder.glob("*.yaml")})


def files_of(name: str, folders: Sequence[Path]) -> list[Path]:
    """Those that have this name, such as `model/demo`. Hydra takes the first."""
    paths = (folder / f"{name.removesuffix('.yaml')}.yaml" for folder in folders)
    return [path for path in paths if path.is_file()]
