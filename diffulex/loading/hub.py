"""Finding a checkpoint's files, in a folder or on the Hugging Face Hub."""

import glob
import posixpath
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from diffulex.contract.errors import UsageError
from diffulex.models.inspected import Location

DEMO = Path(__file__).parents[1] / "demo"
_WEIGHTS = (".safetensors", ".bin")


def locate(name: str, what: str, patterns: Sequence[str], revision: str | None = None) -> Location:
    """Find `what` ("model", say). From the Hub, only files that match `patterns` are fetched."""
    if not name.strip():
        raise UsageError(f"The {what}'s Hub id or folder is empty.")
    path = DEMO if name == "demo" else Path(name).expanduser()
    if path.is_dir():
        if revision is not None:
            raise UsageError(f"revision applies to a Hub id, but the {what} {name} is a folder.", field="revision")
        return Location(name=name, folder=path.absolute(), stamp=_stamp(path))
    if path.exists():
        raise UsageError(f"The {what} {name} is a file. Give the folder that holds it.")
    if path == DEMO or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise UsageError(f"The {what} folder {path} doesn't exist.")
    at = "" if revision is None else f" at the revision {revision}"
    failure = f"The {what} {name} is not a folder, and can't be fetched from the Hub{at}"
    folder = _download(name, revision, patterns, failure, progress=False)
    return Location(name=name, folder=folder, revision=folder.name)


def fetch(location: Location, files: Sequence[str]) -> Path:
    """The folder, with those of `files` that the location has. A Hub id may have been located on another machine."""
    if location.revision is None or all((location.folder / file).exists() for file in files):
        return location.folder
    inside, failure = location.subfolder, f"The files of {location.name} can't be fetched"
    patterns = [glob.escape(posixpath.join(inside, file)) for file in files]
    repo = location.name.removesuffix(f"/{inside}")
    return _download(repo, location.revision, patterns, failure, progress=True) / inside


def locate_inside(location: Location, subfolder: str, file: str) -> Location | None:
    """A subfolder of a folder or a Hub repository, if there is one that holds this file."""
    folder, name = fetch(location, [f"{subfolder}/{file}"]) / subfolder, posixpath.join(location.name, subfolder)
    if not (folder / file).exists():
        return None
    if location.revision is None:
        return Location(name=name, folder=folder, stamp=_stamp(folder))
    return Location(name=name, folder=folder, revision=location.revision, subfolder=subfolder)


def short_name(name: str) -> str:
    """The last part of a Hub id or a folder, in lower case. A snapshot in the Hub's cache goes by its repository."""
    path = Path(name).expanduser().absolute()
    snapshot = re.search(r"/models--(?:[^/]+--)?([^/]+)/snapshots/[^/]+$", path.as_posix())
    return (snapshot[1] if snapshot else path.name).lower()


def _stamp(folder: Path) -> tuple[tuple[str, int, int, int], ...]:
    # Copying tools put the time of modification back, but can't set the time of the last change.
    stats = {path.name: path.stat() for path in sorted(folder.iterdir()) if path.suffix in _WEIGHTS and path.is_file()}
    return tuple((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items())


def _download(repo: str, revision: str | None, patterns: Sequence[str], failure: str, *, progress: bool) -> Path:
    from huggingface_hub import hf_hub_download, model_info, snapshot_download
    from tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    bar = None if progress else Silent
    try:
        try:
            return Path(snapshot_download(repo, revision=revision, allow_patterns=list(patterns), tqdm_class=bar))
        except OSError as error:
            if "/tree/" not in str(getattr(getattr(error.__cause__, "response", None), "url", "")):
                raise
        # Some mirrors of the Hub serve files and a model's card, but not the listing that a snapshot needs.
        names = [file.rfilename for file in model_info(repo, revision=revision).siblings or ()]
        wanted = [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]
        paths = [hf_hub_download(repo, name, revision=revision, tqdm_class=bar) for name in wanted or names[:1]]
        return Path(paths[0].removesuffix((wanted or names)[0]))
    except Exception as error:  # Which errors the Hub client lets through depends on its version and HTTP library.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise UsageError(f"{failure}: {reason}") from error
