"""Gives each planned run its folder: a new one, or the one that it resumes."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from diffulex.contract.errors import UsageError, warn

from .. import store
from ..analysis.printing import label
from ..config.settings import OUTPUT_OPTIONS, with_defaults
from ..store import CONFIG, FORMAT, RUN, SWEEP, Record
from .plan import RunPlan

_IDENTITY = {
    "weights_hash": "the model's files",
    "adapter_hash": "the adapter's files",
    "strategy_hash": "the strategy's file",
    "data_hash": "the data",
    "prompt_hash": "the prompts",
}
_RUN_KEYS = ("model", "settings", "versions", "hardware", "warnings", "resumes", "data_hash", "prompt_hash")


@contextmanager
def create(plans: Sequence[RunPlan], scratch: str | None = None) -> Iterator[tuple[Path, list[Path]]]:
    """The folder of a run or a sweep, locked until the block ends, and the folder of each of its runs.

    `scratch` takes the place of the folder that the settings name.
    """
    options, sweeps = plans[0].config.eval, len(plans) > 1
    placement = plans[0].config.placement
    key = "eval.output_dir" if placement.folder is None else placement.folder_key
    parent = Path(scratch or placement.folder or options.output_dir).expanduser()
    names = _point_names(plans) if sweeps else [""]
    records = [plan.record() for plan in plans]

    def fill(root: Path) -> None:
        for plan, record, name in zip(plans, records, names, strict=True):
            (root / name).mkdir(parents=True, exist_ok=True)
            store.write_whole(root / name / CONFIG, plan.resolved_config())
            store.write_record(root / name / RUN, record)
        if sweeps:
            points = [{"folder": name, "swept": dict(p.config.swept)} for p, name in zip(plans, names, strict=True)]
            store.write_record(root / SWEEP, {"format": FORMAT, "points": points})

    with ExitStack() as stack:
        try:
            if options.use_run_subdirectory and placement.folder is None:
                root = store.new_folder(parent, "sweep" if sweeps else "run", _file_name(options.dataset_name), fill)
                stack.enter_context(store.locked(root))
            else:
                (root := parent).mkdir(parents=True, exist_ok=True)
                stack.enter_context(store.locked(root))  # first, or two runs could both find the folder empty
                with _all_or_none(root, names, key):
                    fill(root)
        except OSError as error:
            raise UsageError(
                f"Can't write to {key} {parent}: {error.strerror}. "
                f"Nothing has run, so repeat the command once that is mended, or with another {key}."
            ) from None
        yield root, [root / name for name in names]


def _point_names(plans: Sequence[RunPlan]) -> list[str]:
    names: list[str] = []
    for index, plan in enumerate(plans):
        name = plan.config.placement.subfolder
        if name is None:
            name = f"{index:0{len(str(len(plans) - 1))}}_{_file_name(label(plan.config.swept))}"
        elif Path(name).is_absolute() or ".." in Path(name).parts or not Path(name).parts:
            raise UsageError(f"hydra.sweep.subdir is {name!r}, which is not a folder inside the sweep's.")
        elif Path(name) in map(Path, names):
            raise UsageError(f"hydra.sweep.subdir is {name!r} for two points. Add ${{hydra.job.num}} to it.")
        names.append(name)
    return names


@contextmanager
def _all_or_none(root: Path, points: Sequence[str], key: str) -> Iterator[None]:
    """Refuses a folder that holds a run. If the block fails, no half of a run is left to block the next try."""
    ours = [RUN, SWEEP, CONFIG, store.SAMPLES, store.TRACES, store.SUMMARY, *filter(None, points)]
    if taken := [name for name in ours if (root / name).exists()]:
        raise UsageError(f"{root} holds a {taken[0]} already. Choose another {key}, or use eval.resume.")
    try:
        yield
    except BaseException:
        for path in (root / name for name in ours):
            with suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        raise


def reopen(plans: Sequence[RunPlan], root: Path) -> list[Path]:
    """The folder of each run, if they were begun with these very settings, files and data. Nothing is written."""
    folders = [root]
    if (root / SWEEP).exists():
        folders = [root / point["folder"] for point in store.read_record(root / SWEEP, ["points"])["points"]]
    if len(folders) != len(plans):
        raise UsageError(f"Can't resume {root}: it holds {len(folders)} runs, and the command asks for {len(plans)}.")
    for plan, folder in zip(plans, folders, strict=True):
        then, now = store.read_record(folder / RUN, _RUN_KEYS), plan.record()
        # What the machine decides can't be compared where a launcher stands between it and this process.
        skipped = [] if then["hardware"] and plan.is_local else _of_machine(now)
        before = {key: value for key, value in then["settings"].items() if key not in skipped}
        if changes := _changed_settings(before, now["settings"], plan) or _changed_inputs(then, now):
            raise UsageError(f"Can't resume {folder}, since its answers would not be one run's. {'; '.join(changes)}.")
        for part in ("versions", "hardware") if then["hardware"] and plan.is_local else ():
            if differing := [name for name in then[part] if then[part][name] != now[part].get(name)]:
                warn(f"This run was begun with other {part} ({', '.join(differing)}). Its answers may mix the two.")
    return folders


def adopt(plan: RunPlan, folder: Path) -> None:
    """If the folder was made for a launcher's job and none has begun, it becomes this machine's."""
    then = store.read_record(folder / RUN)
    if not then["hardware"]:
        now = plan.record()
        then["settings"] |= {key: now["settings"][key] for key in _of_machine(now)}
        store.write_whole(folder / CONFIG, plan.resolved_config())
        store.write_record(folder / RUN, then | {part: now[part] for part in ("versions", "hardware")})


def _of_machine(record: Record) -> list[str]:
    return [key for key, origin in record["origins"].items() if origin == "machine"]


def _changed_settings(old: Record, new: Record, plan: RunPlan) -> list[str]:
    # A run from before an option existed ran as its default does.
    old = old | {key: value for key, value in with_defaults(old).items() if key in plan.config.origins}
    return [
        f"{key} was {old[key]!r}, and is now {new.get(key)!r}"
        for key in old
        if old[key] != new.get(key) and key.partition(".")[2] not in OUTPUT_OPTIONS
    ]


def _changed_inputs(then: Record, now: Record) -> list[str]:
    old, new = then | then["model"], now | now["model"]
    changed = {what: "" for key, what in _IDENTITY.items() if old.get(key) != new[key]}
    if "files" in old:  # version 0.1.0 didn't list them
        for part in old["files"] | new["files"]:
            before, after = old["files"].get(part, {}), new["files"].get(part, {})
            if names := [name for name in before | after if before.get(name) != after.get(name)]:
                more = f" and {len(names) - 3} more" if len(names) > 3 else ""
                changed[f"the {part}'s files"] = f" ({', '.join(names[:3])}{more})"
    return [f"There is a change in {what}{which}" for what, which in changed.items()]


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.=-]+", "_", text, flags=re.ASCII)[-100:]
