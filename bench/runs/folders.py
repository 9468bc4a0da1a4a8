"""Gives each planned run its folder: a new one, or the one that it resumes."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from diffulex.contract.errors import UsageError, warn

from .. import store
from ..analysis.fingerprint import Part, changes, fingerprint, in_words
from ..analysis.names import named
from ..analysis.printing import label
from ..store import CONFIG, FORMAT, RUN, SWEEP, Record
from .plan import RunPlan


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
    records = [plan.record for plan in plans]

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
    for index, (plan, swept) in enumerate(zip(plans, named([dict(p.config.swept) for p in plans]), strict=True)):
        name = plan.config.placement.subfolder
        if name is None:
            name = f"{index:0{len(str(len(plans) - 1))}}_{_file_name(label(swept))}"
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


def runs_in(root: Path) -> list[Path]:
    points = store.read_record(root / SWEEP)["points"] if (root / SWEEP).exists() else [{"folder": ""}]
    return [root / point["folder"] for point in points]


def reopen(plans: Sequence[RunPlan], root: Path) -> list[Path]:
    """The folder of each run, if its plan would generate what it holds. Nothing is written."""
    if len(folders := runs_in(root)) != len(plans):
        raise UsageError(f"Can't resume {root}: it holds {len(folders)} runs, and the command asks for {len(plans)}.")
    for plan, folder in zip(plans, folders, strict=True):
        record = store.read_record(folder / RUN)
        then, now = fingerprint(record, [plan.record]), fingerprint(plan.record)
        # What the machine decides can't be compared where a launcher stands between it and this process.
        is_here = record["hardware"] and plan.is_local
        found = {
            key: part for key, part in changes(then, now).items() if is_here or key not in _of_machine(plan.record)
        }
        if keys := [key for key in found if found[key] is Part.GENERATING]:
            raise UsageError(
                f"Can't resume {folder}, since its {RUN} describes another run. {in_words(keys, then, now)}."
            )
        others = {
            "versions": [key.partition(".")[2] for key in found if key.startswith("versions.")],
            "hardware": [
                name for name, value in record["hardware"].items() if value != plan.record["hardware"].get(name)
            ],
        }
        for what in (what for what in others if is_here and others[what]):
            warn(f"This run was begun with other {what} ({', '.join(others[what])}). Its answers may mix the two.")
    return folders


def adopt(plan: RunPlan, folder: Path) -> None:
    """If the folder was made for a launcher's job and none has begun, it becomes this machine's."""
    then, now = store.read_record(folder / RUN), plan.record
    if not then["hardware"]:
        then["settings"] |= {key: now["settings"][key] for key in _of_machine(now)}
        store.write_whole(folder / CONFIG, plan.resolved_config())
        store.write_record(folder / RUN, then | {part: now[part] for part in ("versions", "hardware")})


def _of_machine(record: Record) -> list[str]:
    return [key for key, origin in record["origins"].items() if origin == "machine"]


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.=-]+", "_", text, flags=re.ASCII)[-100:]
