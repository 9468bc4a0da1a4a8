"""`--cfg`: the composed config, as a file that `--config` takes back."""

from collections.abc import Sequence
from typing import Any

import yaml

from diffulex.contract.errors import unknown

from ..store import FORMAT
from .interpolation import to_yaml
from .settings import BenchConfig


def show(points: Sequence[BenchConfig], part: str, package: str | None) -> str:
    """One YAML document for each point. `part` is job, hydra or all."""
    return "---\n".join(_document(point, part, package) for point in points)


def _document(point: BenchConfig, part: str, package: str | None) -> str:
    job = {"format": FORMAT, "engine": {"model_path": point.model, **point.engine}, "eval": vars(point.eval)}
    hydra = {key: value for key, value in (point.placement.written or {}).items() if not key.endswith("help")}
    shown: Any = ({} if part == "hydra" else yaml.safe_load(to_yaml(job))) | ({} if part == "job" else {"hydra": hydra})
    for name in package.split(".") if package not in (None, "_global_") else ():
        if not isinstance(shown, dict) or name not in shown:
            raise unknown("package", name, shown if isinstance(shown, dict) else ())
        shown = shown[name]
    return to_yaml(shown, escape=False).removesuffix("...\n")
