"""Reading text and JSON files, with errors that name the file and the line."""

import json
from pathlib import Path
from typing import Any

from diffulex.contract.errors import UsageError
from diffulex.models.config_file import ConfigFile


def read_text(path: Path) -> str:
    """UTF-8, or the UTF-16 that Windows PowerShell writes."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}.") from None
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: not UTF-8 text.") from None


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    text = read_text(path)
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).{lfs_hint(text)}") from None
    if not isinstance(value, dict):
        raise UsageError(f"{path} must hold a JSON object.")
    return value


def read_config(path: Path, *, optional: bool = False) -> ConfigFile:
    return ConfigFile({} if optional and not path.exists() else read_json(path), str(path))


def lfs_hint(start_of_file: str) -> str:
    return (
        " It is a Git LFS pointer: run `git lfs pull`." if start_of_file.startswith("version https://git-lfs") else ""
    )
