"""What the `hydra:` section says: where the results go, and which launcher runs the points."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, read_write

from diffulex.contract.errors import UsageError, warn

from .interpolation import each_string, escaped, refers_to, resolved
from .overrides import key_of
from .search import IS_1_3, REPLACE
from .settings import COMMAND_LINE, Placement

SWEEP_DIR = "${hydra.sweep.dir}"
"""In a launcher's settings, this text stands for the sweep's folder, which is made later and may be moved."""


@dataclass(frozen=True)
class Job:
    """What Hydra's settings may know of a point."""

    number: int = 0
    words: Sequence[str] = ()
    multirun: bool = False
    launches: bool = False
    """A launcher in a file is for sweeps only, as in Hydra."""


@contextmanager
def as_job(composed: DictConfig, job: Job) -> Iterator[None]:
    """Until the block ends, `${hydra:...}` resolves as it does in a Hydra job."""
    before = HydraConfig.instance().cfg
    hydra = composed.hydra
    hydra.job.num, hydra.overrides.task, hydra.runtime.cwd = job.number, escaped(job.words), escaped(os.getcwd())
    if IS_1_3:  # later versions work it out from the overrides when it is asked for
        how = hydra.job.config.override_dirname
        kept = sorted(word for word in job.words if key_of(word) not in how.exclude_keys)
        hydra.job.override_dirname = escaped(how.item_sep.join(kept).replace("=", how.kv_sep))
    HydraConfig.instance().set_config(composed)
    try:
        yield
    finally:
        HydraConfig.instance().cfg = before


def placement_of(composed: DictConfig, origins: Mapping[str, str], job: Job) -> Placement:
    hydra = composed.hydra
    if not hydra.sweeper._target_.endswith(".BasicSweeper"):
        raise UsageError("Only Hydra's basic sweeper is supported, since every point is checked before the first runs.")
    for key in ("job.chdir", "job.env_set", "callbacks"):
        if OmegaConf.select(hydra, key):
            warn(f"hydra.{key} has no effect in `diffulex bench`.")
    written: Any = OmegaConf.to_container(hydra, enum_to_str=True)
    key, other = ("hydra.sweep.dir", "hydra.run.dir")[:: 1 if job.multirun else -1]
    if key not in origins and origins.get(other) == COMMAND_LINE:
        warn(f"{other} has no effect {'with' if job.multirun else 'without'} -m. Use {key}.")
    is_named = key in origins and not _yields(composed, origins, key)
    folder = str(resolved(OmegaConf.select(composed, key, throw_on_missing=True))) if is_named else None
    subfolder = str(resolved(hydra.sweep.subdir)) if job.multirun and "hydra.sweep.subdir" in origins else None
    launcher = None
    if job.launches and not hydra.launcher._target_.endswith(".BasicLauncher"):
        with read_write(hydra):
            hydra.sweep.dir = escaped(SWEEP_DIR)
        launcher = resolved(hydra.launcher)
    return Placement(folder, key, subfolder, launcher, written)


def _yields(composed: DictConfig, origins: Mapping[str, str], key: str) -> bool:
    """A folder in a file gives way to an eval.output_dir on the command line, unless it is built on that."""
    holder = OmegaConf.to_container(OmegaConf.select(composed, key.removesuffix(".dir")))
    return origins[key] != COMMAND_LINE == origins.get("eval.output_dir") and not refers_to(holder, "eval.output_dir")


def launcher_option(settings: Mapping[str, Any], sweep_dir: str | None = None) -> str:
    """Makes these settings an option of Hydra's group `hydra/launcher`, and gives its name."""
    folder = SWEEP_DIR if sweep_dir is None else escaped(sweep_dir)
    node = each_string(settings, lambda text: folder.join(map(escaped, text.split(SWEEP_DIR))))
    ConfigStore.instance().store("stored", node, group="hydra/launcher", **REPLACE)
    return "stored"
