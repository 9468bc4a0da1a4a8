"""`diffulex compare`."""

import argparse
import json
from pathlib import Path

from diffulex.bench.analysis.compare import compare, print_comparison
from diffulex.console.terminal import printable


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="diffulex compare", description="Say how two benchmark runs differ.")
    for name in ("RUN_A", "RUN_B"):
        parser.add_argument(name.lower(), metavar=name, type=Path, help="A run's folder.")
    parser.add_argument(
        "--flips", type=int, default=20, metavar="N", help="Most flipped questions to list. Default: 20."
    )
    parser.add_argument(
        "--json", action="store_true", help="Print everything as JSON, with both responses of each flip."
    )
    args, rest = parser.parse_known_args(argv)
    if rest:
        parser.error(f"unrecognized arguments: {printable(' '.join(rest))}")
    result = compare(args.run_a.expanduser(), args.run_b.expanduser())
    if args.json:
        print(json.dumps(result, indent=2))
    else:
        print_comparison(result, max(0, args.flips))
    return 0
