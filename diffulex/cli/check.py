"""`diffulex check`"""

import argparse
import sys
from types import FunctionType

from diffulex.cli import flags
from diffulex.console.logs import failures_unlogged
from diffulex.console.terminal import printable
from diffulex.contract.errors import UsageError
from diffulex.contract.options import options_of
from diffulex.plugins import registry


def main(argv: list[str]) -> int:
    if any(word.partition("=")[0] == "--reference" for word in argv):
        return _family(argv)
    parser = argparse.ArgumentParser(
        prog="diffulex check",
        description="Test a strategy against the engine's invariants. Its options follow its name, as flags.",
        epilog="To test a model family in its place, see `diffulex check --reference x --help`.",
        allow_abbrev=False,
    )
    parser.add_argument("strategy", help="A registered name, or FILE.py:CLASS.")
    if argv and not argv[0].startswith("-"):
        flags.add_flags(parser, "its options", options_of(registry.find_strategy(argv[0])).values(), "option.")
    args = flags.parse(parser, argv)

    from diffulex.check import CheckFailed, check_strategy

    try:
        with failures_unlogged():
            passed = check_strategy(args.strategy, **flags.given(args, "option."))
    except CheckFailed as failure:
        print(printable(f"{args.strategy} FAILED. {failure}"), file=sys.stderr)
        return 1
    print(*(f"ok  {trial}" for trial in passed), f"{printable(args.strategy)} holds every invariant.", sep="\n")
    return 0


def _family(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="diffulex check",
        description="Compare a model family with a reference module, and name the first layer that differs.",
        allow_abbrev=False,
    )
    meaning = "A function of yours that takes the model's Hub id or folder, and gives the reference module."
    parser.add_argument("--reference", required=True, metavar="FILE.py:FUNCTION", help=meaning)
    args, model, options = flags.parse_with_engine(parser, argv, default_model="demo")

    from torch import nn

    from diffulex.check import CheckFailed, check_family

    if not registry.names_a_file(args.reference):
        raise UsageError(f"--reference must be FILE.py:FUNCTION, not {args.reference!r}.")
    load = registry.from_file(args.reference, FunctionType, "function")
    if not isinstance(reference := load(model) if callable(load) else load, nn.Module):
        raise UsageError(f"{args.reference} must give a torch module, not {type(reference).__name__}.")
    try:
        passed = check_family(model, reference, **options)
    except CheckFailed as failure:
        print(printable(f"{model} FAILED. {failure}"), file=sys.stderr)
        return 1
    print(*(f"ok  {part}" for part in passed), f"{printable(model)} gives the reference's logits.", sep="\n")
    return 0
