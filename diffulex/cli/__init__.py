"""The `diffulex` command."""

import argparse
import importlib
import logging
import sys
import warnings
from collections.abc import Callable
from importlib import metadata
from typing import Any

from diffulex.errors import DiffulexWarning, UsageError
from diffulex.mishaps import cause_of
from diffulex.terminal import printable

# Each is a module of this package with a `main(argv)`, imported only when it is run.
COMMANDS = {
    "bench": "Run a benchmark, or a sweep of them.",
    "generate": "Answer a prompt.",
    "serve": "Start an OpenAI-compatible server.",
    "compare": "Say how two benchmark runs differ.",
    "report": "Make a table and figures of runs and sweeps, for a paper.",
    "check": "Test a strategy against the engine's invariants, or a model family against a reference.",
    "speed": "Time the engine against transformers and the hardware's floor.",
    "doctor": "Check that this machine, and its GPU, run the engine rightly.",
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="diffulex", description="Block decoding for diffusion language models.")
    parser.add_argument("--version", action="version", version=metadata.version("diffulex"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(argv[:1]).command
    return run_command(lambda: importlib.import_module(f"diffulex.cli.{name}").main(argv[1:]))


def run_command(command: Callable[[], int]) -> int:
    """Run a command so that a mistake (exit status 2), a mishap (1) and a warning are each a short message."""
    logging.getLogger("diffulex").addFilter(_made_printable)
    with warnings.catch_warnings():
        show_other = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *rest: Any, **named: Any) -> None:
            if issubclass(category, DiffulexWarning):
                print(f"warning: {printable(message)}", file=sys.stderr)
            else:
                show_other(printable(message), category, *rest, **named)

        warnings.showwarning = show
        try:
            return command()
        except UsageError as error:
            print(f"error: {printable(error)}", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            return 130
        except Exception as error:
            if (cause := cause_of(error)) is None:
                raise
            print(f"error: {cause}", file=sys.stderr)
            return 1


def _made_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True
