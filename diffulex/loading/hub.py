"""Finding a checkpoint's files, in a folder or on the Hugging Face Hub."""

import contextlib
import glob
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from tqdm import tqdm

from diffulex.contract.errors import UsageError, warn
from diffulex.models.inspected import Location

DEMO = Path(__file__).parents[1] / "demo"
_HUB_ID = re.compile(r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(?P<inside>(/\w[\w.-]*)*)")
_SMALL = ("*.json", "*.txt", "*.model", "*.codes")
"""The kinds of file that configs and tokenizers are, besides templates."""
_WEIGHTS = (".safetensors", ".bin")


def locate(name: str, what: str, revision: str | None = None) -> Location:
    """Find `what` ("model", say). From the Hub this fetches the configs and the tokenizer, but no weights."""
    if not name.strip():
        raise UsageError(f"The {what}'s Hub id or folder is empty.")
    path = DEMO if name == "demo" else Path(name).expanduser()
    if path.is_dir():
        if revision is not None:
            raise UsageError(f"revision applies to a Hub id, but the {what} {name} is a folder.", field="revision")
        return Location(name=name, folder=path.absolute(), stamp=_stamp(path))
    if path.exists():
        raise UsageError(f"The {what} {name} is a file. Give the folder that holds it.")
    parts = _HUB_ID.fullmatch(name)
    if path == DEMO or not parts or (parts["inside"] and Path(path.parts[0]).is_dir()):
        raise UsageError(f"The {what} folder {path} doesn't exist.")
    at, inside = "" if revision is None else f" at the revision {revision}", parts["inside"][1:]
    failure = f"The {what} {name} is not a folder, and can't be fetched from the Hub{at}"
    wanted = [posixpath.join(inside, pattern) for pattern in (*_SMALL, "*.jinja")]
    # An index would pass for weights that are at hand, and a subfolder may hold any amount of something else.
    unwanted = ["*.index.json", *(posixpath.join(inside, "*", pattern) for pattern in _SMALL)]
    folder = _download(parts["repo"], revision, failure, True, allow_patterns=wanted, ignore_patterns=unwanted)
    return Location(name=name, folder=folder / inside, revision=folder.name, subfolder=inside)


def fetch(location: Location, files: Sequence[str], *, optional: bool = False) -> Path:
    """The folder, with those of `files` that the location has. A Hub id may have been located on another machine."""
    if location.revision is None or all((location.folder / file).exists() for file in files):
        return location.folder
    inside, failure = location.subfolder, f"The files of {location.name} can't be fetched"
    patterns = [glob.escape(posixpath.join(inside, file)) for file in files]
    repo = location.name.removesuffix(f"/{inside}")
    return _download(repo, location.revision, failure, optional, allow_patterns=patterns) / inside


def short_name(name: str) -> str:
    """The last part of a Hub id or a folder, in lower case. A snapshot in the Hub's cache goes by its repository."""
    path = Path(name).expanduser().absolute()
    snapshot = re.search(r"/models--(?:[^/]+--)?([^/]+)/snapshots/[^/]+$", path.as_posix())
    return (snapshot[1] if snapshot else path.name).lower()


def _stamp(folder: Path) -> tuple[tuple[str, int, int, int], ...]:
    # Copying tools put the time of modification back, but can't set the time of the last change.
    stats = {path.name: path.stat() for path in sorted(folder.iterdir()) if path.suffix in _WEIGHTS and path.is_file()}
    return tuple((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items())


class _Silent(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def _download(repo: str, revision: str | None, failure: str, optional: bool, **patterns: Any) -> Path:
    """Without the Hub, `optional` files may be missing: transformers leaves in the cache only those that it read."""
    download = huggingface_hub.snapshot_download
    try:
        return Path(download(repo, revision=revision, tqdm_class=_Silent if optional else None, **patterns))
    except Exception as error:  # Which errors the Hub client lets through depends on its version and HTTP library.
        reason = " ".join(str(error).split()) or type(error).__name__
        if optional and isinstance(error, FileNotFoundError):
            with contextlib.suppress(FileNotFoundError):
                folder = Path(download(repo, revision=revision, allow_patterns=[], local_files_only=True))
                if not huggingface_hub.is_offline_mode():
                    warn(f"Some files of {repo} can't be fetched, so only those in the cache are read: {reason}")
                return folder
        raise UsageError(f"{failure}: {reason}") from error
