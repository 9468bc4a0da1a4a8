"""`diffulex report`."""

import argparse
from pathlib import Path

from diffulex.bench.analysis.collect import find_runs, rows_of
from diffulex.bench.analysis.markup import FORMATS
from diffulex.bench.analysis.sweep import FIGURE_SUFFIXES, title_of
from diffulex.bench.analysis.table import as_sweep, find_baseline, view_of
from diffulex.console.terminal import printable
from diffulex.contract.errors import UsageError

_LISTS = {
    "--columns": "The table's columns: figures, a strategy's counters, seeds and settings.",
    "--x": "A panel for each: a figure, a numeric setting, or step for checkpoints. Default: three measures of cost.",
    "--y": "A row of panels for each figure. Default: accuracy.",
}


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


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
        help="Also plot the rows, into a .pdf, .svg or .png file. It can be repeated.",
    )
    for flag, text in _LISTS.items():
        parser.add_argument(flag, action="extend", default=[], type=_words, metavar="NAME,...", help=text)
    parser.add_argument(
        "--label",
        action="append",
        default=[],
        metavar="NAME=TEXT",
        help="Another text for a strategy, a model, a task, a setting or a figure. It can be repeated.",
    )
    parser.add_argument("--title", help="The figure's title. An empty one leaves it out.")
    args, rest = parser.parse_known_intermixed_args(argv)
    if rest:
        parser.error(f"unrecognized arguments: {printable(' '.join(rest))}")
    figures = [path.expanduser() for path in args.figure]
    for path in figures:
        if path.suffix.lower() not in FIGURE_SUFFIXES:
            raise UsageError(f"--figure is {path}, and must end in one of {', '.join(FIGURE_SUFFIXES)}.")
        if not path.parent.is_dir():
            raise UsageError(f"--figure is {path}, and there is no folder {path.parent}.")
    if not figures and (args.x or args.y or args.title is not None):
        raise UsageError("--x, --y and --title need --figure FILE.")
    beside = [path for word in args.baseline if (path := Path(word).expanduser()).exists()]
    runs = find_runs([*(folder.expanduser() for folder in args.folders), *beside])
    rows = rows_of(runs)
    baseline = find_baseline(rows, args.baseline) if args.baseline else None
    view = view_of(rows, baseline, args.columns, args.x, args.y, args.label)
    print(FORMATS[args.format](rows, baseline, view), end="")
    if figures:
        from diffulex.bench.analysis.plot import draw

        title = title_of([run.summary for run in runs], view) if args.title is None else args.title
        draw(as_sweep(rows, view), title, figures, view)
    return 0
