"""`diffulex bench` from its composed configs on: one run, a sweep, or a dry run."""

import dataclasses
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path

from diffulex import Diffulex, UsageError
from diffulex.config import Config
from diffulex.console.mishaps import cause_of
from diffulex.console.terminal import printable

from .. import store
from ..analysis import printing, sweep
from ..config import load_points
from ..config.notices import noted
from ..config.settings import BenchConfig, Placement
from ..store import Record
from . import folders, launch
from .execute import complete
from .plan import RunPlan, plan_all


class _Engines:
    """One engine at a time, which keeps its weights from point to point where it can."""

    def __init__(self, shown: set[str], warnings: list[str]) -> None:
        self._llm: Diffulex | None = None
        self._shown, self._warnings = shown, warnings

    def __call__(self, plan: RunPlan) -> Diffulex:
        with noted(self._shown) as warnings:
            if self._llm is not None:
                self._llm.reconfigure(model=plan.config.model, **plan.config.engine)
            else:
                self._llm = Diffulex(plan.config.model, **plan.config.engine)
        self._warnings += warnings
        return self._llm

    def close(self) -> None:
        if self._llm is not None:
            self._llm.exit()
            self._llm = None


def run(points: Sequence[BenchConfig], dry_run: bool = False) -> int:
    """Gives the exit status: 1 if a sample failed or the run was cut short. Every point is checked first."""
    shown: set[str] = set()
    options, launcher = points[0].eval, points[0].placement.launcher
    root = Path(options.resume).expanduser() if options.resume else None
    saves = options.save_results or root is not None
    if launcher is not None and not saves:
        raise UsageError("A launcher's jobs hand in their results as files, so eval.save_results can't be false.")
    try:
        with ExitStack() as stack:
            plans, on_resuming = plan_all(points, shown), list[str]()
            if root is not None:
                if root.is_dir() and not dry_run:
                    stack.enter_context(store.locked(root))
                with noted(shown) as on_resuming:
                    each_folder = folders.reopen(plans, root)
            if dry_run:
                for plan in plans:
                    first = plan.queries[0][0]
                    printing.print_plan(plan.config.swept, plan.settings(), first.instance.args[0], first.prompt_ids)
                if root is None and (folder := points[0].placement.folder) is not None:
                    print(f"The results would go to {printable(folder)}.")
                return 0
            if root is None:
                scratch = None if saves else stack.enter_context(tempfile.TemporaryDirectory())
                root, each_folder = stack.enter_context(folders.create(plans, scratch))
            launch.remember(root, launcher)
            if launcher is None:
                summaries = _complete_all(plans, each_folder, shown, on_resuming)
            else:
                if each_folder == [root]:
                    stack.close()  # the one job takes this very lock
                summaries = launch.complete_all(launcher, root, each_folder, _complete_alone)
            if len(plans) > 1:
                printing.print_sweep(sweep.conclude(root, summaries))
            else:
                printing.print_run(summaries[0])
    except KeyboardInterrupt:
        if saves and root is not None:
            print(f"\nInterrupted. To go on: {printing.resume_command(root)}", file=sys.stderr)
        raise
    except Exception as error:
        cause = printable(error) if isinstance(error, launch.LaunchError) else cause_of(error)
        if not saves or root is None or cause is None:
            raise
        print(f"error: {cause} What has finished is kept. To go on: {printing.resume_command(root)}", file=sys.stderr)
        return 1
    if saves:
        print(f"Results: {printable(root)}")
    if errors := sum(summary["errors"] for summary in summaries):
        cause = printable(next(summary["first_error"] for summary in summaries if summary["errors"]))
        total = sum(len(plan.documents) for plan in plans)
        print(f"error: {errors} of {total} samples failed, and are left out of the accuracy. {cause}", file=sys.stderr)
        if saves:
            print(f"To try them again: {printing.resume_command(root)}", file=sys.stderr)
    return 1 if errors else 0


def _complete_alone(folder: Path) -> None:
    """A launcher's job. It resumes its folder, so it goes on where it stopped if the cluster starts it again."""
    [point] = load_points(None, flags={"eval.resume": str(folder)})
    plans = plan_all([dataclasses.replace(point, placement=Placement())], shown := set[str]())
    with store.locked(folder):
        with noted(shown) as on_resuming:
            folders.reopen(plans, folder)
        _complete_all(plans, [folder], shown, on_resuming)


def _complete_all(
    plans: Sequence[RunPlan], each_folder: Sequence[Path], shown: set[str], on_resuming: Sequence[str]
) -> list[Record]:
    """The summary of each run, in the order of the plans."""
    summaries: dict[int, Record] = {}
    warnings: list[str] = []
    sweeps = len(plans) > 1
    with closing(_Engines(shown, warnings)) as engines:
        for index in _by_weights(plans):
            if sweeps:
                print(
                    f"[{len(summaries) + 1}/{len(plans)}] {printing.label(plans[index].config.swept)}", file=sys.stderr
                )
            warnings[:] = on_resuming
            # A sweep's point can also be resumed by itself, under its own lock.
            with store.locked(each_folder[index]) if sweeps else nullcontext():
                folders.adopt(plans[index], each_folder[index])
                summaries[index] = complete(plans[index], each_folder[index], engines, warnings)
    return [summaries[index] for index in range(len(plans))]


def _by_weights(plans: Sequence[RunPlan]) -> list[int]:
    """An order in which the points that share a base, and then an adapter, follow one another."""

    def first(shares: Callable[[Config], bool]) -> int:
        return next(index for index, other in enumerate(plans) if shares(other.engine))

    keys = [(first(plan.engine.shares_base_with), first(plan.engine.shares_weights_with)) for plan in plans]
    return sorted(range(len(plans)), key=keys.__getitem__)
