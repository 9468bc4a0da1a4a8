"""The `diffulex` command."""

import argparse
import importlib
import sys
from importlib import metadata

from diffulex.console.mishaps import run_command
from diffulex.parallel.environment import OWN_PROCESS, defaults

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
    with defaults(OWN_PROCESS):
        return run_command(lambda: importlib.import_module(f"diffulex.cli.{name}").main(argv[1:]))
