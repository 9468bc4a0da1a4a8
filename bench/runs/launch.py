"""Hands a sweep's unfinished points to one of Hydra's launcher plug-ins, such as the one for Slurm."""

import functools
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig

from .. import store
from ..config import search
from ..config.interpolation import escaped
from ..config.placement import launcher_option
from ..store import FORMAT, LAUNCHER, SUMMARY, Record

_JOBS = "_diffulex_jobs"


class LaunchError(RuntimeError):
    """A job could not be started, or didn't finish."""


def remember(root: Path, launcher: Mapping[str, Any] | None) -> None:
    """So that `eval.resume` by itself goes on where the sweep last ran, and not on a cluster's login node."""
    if launcher is None:
        (root / LAUNCHER).unlink(missing_ok=True)
    else:
        store.write_record(root / LAUNCHER, {"format": FORMAT, "launcher": launcher})


def complete_all(
    launcher: Mapping[str, Any], root: Path, folders: Sequence[Path], complete: Callable[[Path], None]
) -> list[Record]:
    """The summary of each folder, once a job has called `complete` on every one that is unfinished."""
    todo = [f for f in folders if not (f / SUMMARY).exists() or store.read_record(f / SUMMARY)["errors"]]
    if todo:
        name = launcher["_target_"].rpartition(".")[2]
        print(f"Sending {len(todo)} of {len(folders)} runs to the {name}, and waiting for them.", file=sys.stderr)
        job = functools.partial(_job, complete, [folder.absolute() for folder in todo])
        try:
            causes = _launch(launcher, root.absolute(), job, len(todo))
        except Exception as error:  # each plug-in has errors of its own
            raise LaunchError(f"The {name} failed, and other jobs may still be running. {error}") from None
        if failed := [(folder, cause) for folder, cause in zip(todo, causes, strict=True) if cause is not None]:
            raise LaunchError(f"{len(failed)} of {len(todo)} jobs failed. The first is {failed[0][0]}: {failed[0][1]}")
    return [store.read_record(folder / SUMMARY) for folder in folders]


def _launch(launcher: Mapping[str, Any], root: Path, job: Callable[[DictConfig], Any], count: int) -> list[Any]:
    # The points are composed and stored already, so all that Hydra sweeps over is their number.
    settings = {"sweep": {"dir": escaped(str(root / ".hydra")), "subdir": "."}, "output_subdir": None}
    ConfigStore.instance().store(_JOBS, {"point": 0, "hydra": settings}, **search.REPLACE)
    words = [f"hydra/launcher={launcher_option(launcher, str(root))}", f"point=range({count})", "hydra.mode=MULTIRUN"]
    words += ["hydra/job_logging=none", "hydra/hydra_logging=none"]
    with search.initialized():
        hydra = GlobalHydra.instance().hydra
        assert hydra is not None
        batches = hydra.multirun(_JOBS, job, words, with_log_configuration=False)
    return [returned.return_value for batch in batches for returned in batch]


def _job(complete: Callable[[Path], None], folders: Sequence[Path], config: DictConfig) -> str | None:
    """Gives the cause of a failure. An exception would end the wait for the other jobs."""
    try:
        complete(folders[config.point])
    except Exception as error:
        traceback.print_exc()  # into the job's log
        return str(error) or type(error).__name__
    return None
