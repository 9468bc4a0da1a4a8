"""`diffulex report`."""

import argparse
from pathlib import Path

from diffulex.bench.analysis.collect import find_runs, rows_of
from diffulex.bench.analysis.markup import FORMATS
from diffulex.bench.analysis.sweep import FIGURE_SUFFIXES, title_of
from diffulex.bench.analysis.table import as_sweep, find_baseline
from diffulex.console.terminal import printable
from diffulex.contract.errors import UsageError


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="diffulex report", description="Make a table of runs and sweeps, with means and deviations over seeds."
    )
    parser.add_argument("folders", metavar="FOLDER", type=Path, nargs="+", help="A run, a sweep, or a folder of them.")
    parser.add_argument("--format", choices=FORMATS, default="markdown", help="Default: markdown.")
    parser.add_argument(
        "--baseline",
        action="append",
        default=[],
        metavar="ROW",
        help="The row to compare the others with: a run's folder, or key=value. Repeat it to narrow the choice.",
    )
    parser.add_argument(
        "--figure",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="Also plot accuracy against speed, into a .pdf, .svg or .png file. It can be repeated.",
    )
    args, rest = parser.parse_known_intermixed_args(argv)
    if rest:
        parser.error(f"unrecognized arguments: {printable(' '.join(rest))}")
    figures = [path.expanduser() for path in args.figure]
    for path in figures:
        if path.suffix.lower() not in FIGURE_SUFFIXES:
            raise UsageError(f"--figure is {path}, and must end in one of {', '.join(FIGURE_SUFFIXES)}.")
        if not path.parent.is_dir():
            raise UsageError(f"--figure is {path}, and there is no folder {path.parent}.")
    beside = [path for word in args.baseline if (path := Path(word).expanduser()).exists()]
    runs = find_runs([*(folder.expanduser() for folder in args.folders), *beside])
    rows = rows_of(runs)
    print(FORMATS[args.format](rows, find_baseline(rows, args.baseline) if args.baseline else None), end="")
    if figures:
        from diffulex.bench.analysis.plot import draw

        if not (sweep := as_sweep(rows))["curves"]:
            raise UsageError("There is nothing to plot: no run has both an accuracy and generated tokens.")
        draw(sweep, title_of([run.summary for run in runs]), figures)
    return 0
