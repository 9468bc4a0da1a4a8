"""The points of a folder that is to be resumed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diffulex.contract.errors import UsageError

from ..store import CONFIG, LAUNCHER, SWEEP, config_in, read_record
from .overrides import Asked, Globbed

_STRATEGY_KEYS = ("strategy", "engine.decoding_strategy")


def saved_points(root: Path) -> dict[Path, dict[str, Any]]:
    """The config files in a run's or a sweep's folder, each with what was swept to get it."""
    if (root / SWEEP).is_file():
        return {config_in(root / p["folder"]): p["swept"] for p in read_record(root / SWEEP)["points"]}
    if not (root / CONFIG).is_file():
        inside = sorted(root.glob(f"[!.]*/{CONFIG}"))
        hint = f" Did you mean {inside[-1].parent}?" if inside else ""
        raise UsageError(f"eval.resume is {root}, which is not the folder of a run or a sweep.{hint}")
    return {config_in(root): {}}


def saved_launcher(root: Path) -> dict[str, Any] | None:
    return read_record(root / LAUNCHER)["launcher"] if (root / LAUNCHER).is_file() else None


def matched(root: Path, saved: Sequence[dict[str, Any]], asked: Sequence[Asked]) -> list[Asked]:
    """For each saved point, the overrides that the command has for it."""
    if len(asked) in (1, len(saved)):
        return [(asked[index % len(asked)][0], swept) for index, swept in enumerate(saved)]
    # The command that began the sweep spans more than ran: a baseline's repeats, and strategies that were left out.
    found = [[values for values, swept in asked if own.items() <= swept.items()] for own in saved]
    extra = [swept for values, swept in asked if not any(values in each for each in found)]
    ran = {value for own in saved for key, value in own.items() if key in _STRATEGY_KEYS}
    left_out = (any(type(each) is Globbed and each not in ran for each in swept.values()) for swept in extra)
    if not (all(saved) and all(found) and all(left_out)):
        raise UsageError(f"Can't resume {root}: it holds {len(saved)} runs, and the command has {len(asked)}.")
    return [(each[0], swept) for each, swept in zip(found, saved, strict=True)]
