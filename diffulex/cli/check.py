"""`diffulex check`"""

import argparse
import logging
import sys

from diffulex import registry
from diffulex.cli import flags
from diffulex.options import options_of
from diffulex.terminal import printable


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="diffulex check",
        description="Test a strategy against the engine's invariants. Its options follow its name, as flags.",
        allow_abbrev=False,
    )
    parser.add_argument("strategy", help="A registered name, or FILE.py:CLASS.")
    if argv and not argv[0].startswith("-"):
        flags.add_flags(parser, "its options", options_of(registry.find_strategy(argv[0])).values(), "option.")
    args = flags.parse(parser, argv)

    from diffulex.check import CheckFailed, check_strategy

    logging.getLogger("diffulex").addHandler(logging.NullHandler())  # the failure is reported below, in context
    try:
        passed = check_strategy(args.strategy, **flags.given(args, "option."))
    except CheckFailed as failure:
        print(printable(f"{args.strategy} FAILED. {failure}"), file=sys.stderr)
        return 1
    print(*(f"ok  {trial}" for trial in passed), f"{printable(args.strategy)} holds every invariant.", sep="\n")
    return 0
