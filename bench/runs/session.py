"""`diffulex bench` from its composed configs on: one run, a sweep, or a dry run."""

import dataclasses
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, chdir, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from diffulex import Diffulex, UsageError
from diffulex.config import Config
from diffulex.console.mishaps import cause_of
from diffulex.console.terminal import printable

from .. import store
from ..analysis import printing, sweep
from ..analysis.compare import read_summary
from ..analysis.figures import View
from ..config import load_points
from ..config.notices import noted
from ..config.settings import COMMAND_LINE, BenchConfig, EvalOptions, Placement
from ..store import RUN, SWEEP, Record
from . import folders, launch
from .execute import complete, score_again
from .plan import RunPlan, absolute, plan_all, plan_scoring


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
        # A sweep's last point may start hours after its fingerprint was taken, and an engine reads its files anew.
        if _inputs(self._llm.config) != _inputs(plan.engine):
            raise UsageError(
                "The model's or the strategy's files have changed since this command began. "
                "What has finished is kept, so undo the change and go on with eval.resume."
            )
        return self._llm

    def close(self) -> None:
        if self._llm is not None:
            self._llm.exit()
            self._llm = None


def _inputs(config: Config) -> list[object]:
    return [config.model.location, config.model.adapter, config.model.code, type(config.strategy())]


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
            if root is not None:
                root, points = stack.enter_context(_where_it_began(root, points))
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
                for plan, own in zip(plans, each_folder, strict=True) if options.resume else ():
                    with store.locked(own):
                        score_again(plan, own, always=False)
                summaries = launch.complete_all(launcher, root, each_folder, _complete_alone)
            _print_results(root, summaries)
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
    return _status(summaries, root if saves else None)


def rescore(root: Path, overrides: Sequence[str], flags: Mapping[str, Any]) -> int:
    """Scores a finished run or sweep again, with nothing of its model."""
    each_folder, shown = folders.runs_in(root), set[str]()
    for folder in each_folder:
        read_summary(folder)
    with store.locked(root):
        for folder in each_folder:
            [point] = load_points(None, overrides, flags={**flags, "eval.resume": str(folder)})
            if typed := [
                key for key in point.origins if key.startswith("engine.") and point.origins[key] == COMMAND_LINE
            ]:
                raise UsageError(f"--rescore runs no model, so {typed[0]} has no effect.")
            own_lock = nullcontext() if folder == root else store.locked(folder)
            with own_lock, _where_it_began(folder, [point]) as (own, [point]), noted(shown):
                score_again(plan_scoring(point), own, always=True)
        _print_results(root, summaries := [read_summary(folder) for folder in each_folder])
    print(f"Results: {printable(root)}")
    return _status(summaries, root)


def _print_results(root: Path, summaries: Sequence[Record]) -> None:
    if not (root / SWEEP).exists():
        printing.print_run(summaries[0])
        return
    if (record := sweep.conclude(root, summaries))["curves"]:
        from ..analysis.plot import draw  # only a sweep waits for matplotlib

        paths = [root / f"sweep{suffix}" for suffix in sweep.FIGURE_SUFFIXES]
        draw(record, sweep.title_of(summaries, View()), paths, View())
    printing.print_sweep(record)


def _status(summaries: Sequence[Record], root: Path | None) -> int:
    if errors := sum(summary["errors"] for summary in summaries):
        cause = printable(next(summary["first_error"] for summary in summaries if summary["errors"]))
        total = errors + sum(summary["samples"] for summary in summaries)
        print(f"error: {errors} of {total} samples failed, and are left out of the accuracy. {cause}", file=sys.stderr)
        if root is not None:
            print(f"To try them again: {printing.resume_command(root)}", file=sys.stderr)
    return 1 if errors else 0


@contextmanager
def _where_it_began(root: Path, points: Sequence[BenchConfig]) -> Iterator[tuple[Path, Sequence[BenchConfig]]]:
    """A task, an adapter or a strategy may hold relative paths. Those of the command are relative to here."""
    file = folders.runs_in(root)[0] / RUN
    began = Path(store.read_record(file).get("working_folder", "."))
    if not os.access(began, os.X_OK) or began.samefile("."):
        yield root, points
        return

    def anchored(options: Mapping[str, Any]) -> dict[str, Any]:
        return {name: absolute(name, value) for name, value in options.items()}

    root = root.absolute()
    points = [
        dataclasses.replace(
            point,
            model=absolute("model_path", point.model),
            engine=anchored(point.engine),
            eval=EvalOptions(**anchored(vars(point.eval))),
        )
        for point in points
    ]
    with chdir(began):
        yield root, points


def _complete_alone(folder: Path) -> None:
    """A launcher's job. It resumes its folder, so it goes on where it stopped if the cluster starts it again."""
    [point] = load_points(None, flags={"eval.resume": str(folder)})
    with _where_it_began(folder, [dataclasses.replace(point, placement=Placement())]) as (_, points):
        plans = plan_all(points, shown := set[str]())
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
