"""`diffulex bench`."""

import argparse
from pathlib import Path
from typing import Any

from diffulex.bench.analysis.explain import explain
from diffulex.bench.config import load_points
from diffulex.bench.config.settings import EvalOptions
from diffulex.bench.config.show import show
from diffulex.cli import flags
from diffulex.compat.bench_flags import add_original_flags
from diffulex.compat.configs import translate
from diffulex.console.terminal import printable
from diffulex.contract.errors import UsageError, unknown
from diffulex.contract.options import options_of


def main(argv: list[str]) -> int:
    parser = _parser(argv)
    args, words = parser.parse_known_args(argv)
    if mistyped := [word.partition("=")[0] for word in words if word.startswith("-")]:
        raise unknown("flag", mistyped[0], parser._option_string_actions)
    if args.explain is not None:
        print(printable(explain(args.explain.expanduser(), args.sample or 0)))
        return 0
    if args.sample is not None:
        raise UsageError("--sample goes with --explain RUN_FOLDER.")
    if args.cfg is None and (args.package is not None or args.resolve):
        raise UsageError("--package and --resolve go with --cfg job.")
    flagged = {key: _value(key, value) for key, value in vars(args).items() if key.startswith(("engine.", "eval."))}
    if args.rescore is not None:
        from diffulex.bench.runs.session import rescore

        if args.dry_run or args.multirun or args.config or args.config_name or args.cfg:
            raise UsageError("--rescore takes a run's own config, and only eval options beside it.")
        return rescore(args.rescore.expanduser(), words, flagged)
    where = {"config_dir": args.config_dir, "config_name": args.config_name}
    points = load_points(args.config, words, args.multirun, flagged, **where, translate=translate)
    if args.cfg is not None:
        print(printable(show(points, args.cfg, args.package)), end="")
        return 0
    from diffulex.bench.runs.session import run  # only now, so that a mistake in the config doesn't wait for lm-eval

    return run(points, dry_run=args.dry_run)


def _value(key: str, given: Any) -> Any:
    """An eval option that holds a mapping or a list takes JSON, as lm-eval's and vLLM's flags do."""
    declared = options_of(EvalOptions).get(key.removeprefix("eval."))
    return declared.parse(given) if declared and declared.members else given


def _parser(argv: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="diffulex bench",
        usage="%(prog)s [--config RECIPE_OR_FILE] [-m] [--dry-run] [key=value ...]",
        description="Run lm-eval tasks, by default the bundled model's. A key is a Hydra group (model, strategy, task, "
        "hydra/launcher or your own), or engine.NAME or eval.NAME for any option below: engine.block_size=8 is "
        "--block-size 8.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="RECIPE_OR_FILE", help="A recipe's name, a config file or a run's folder.")
    parser.add_argument(
        "--config-dir", "-cd", "--config-path", "-cp", metavar="FOLDER", help="Your own configs and groups."
    )
    parser.add_argument(
        "--config-name", "-cn", metavar="NAME", help="A config in that folder, or a recipe. Default: config."
    )
    parser.add_argument("--cfg", "-c", choices=("job", "hydra", "all"), help="Print the composed config, and end.")
    parser.add_argument("--package", "-p", metavar="KEY", help="With --cfg, print only this part.")
    parser.add_argument("--resolve", action="store_true", help="Accepted as in Hydra. --cfg job always resolves.")
    parser.add_argument("-m", "--multirun", action="store_true", help="Sweep over every key=a,b,c.")
    parser.add_argument("--dry-run", action="store_true", help="Print each setting, its origin and the first prompt.")
    parser.add_argument("--rescore", metavar="FOLDER", type=Path, help="Score a finished run again, without its model.")
    parser.add_argument("--explain", metavar="RUN_FOLDER", type=Path, help="Write a traced sample's page, and end.")
    parser.add_argument("--sample", metavar="N", type=int, help="The sample to explain. Default: 0.")
    model: dict[str, Any] = {"dest": "engine.model_path", "default": argparse.SUPPRESS, "metavar": "MODEL"}
    parser.add_argument("--model-path", "--model", help="A Hub id, a folder, or demo.", **model)
    flags.add_engine_flags(parser, argv)
    flags.add_flags(parser, "eval", options_of(EvalOptions).values(), "eval.")
    add_original_flags(parser)
    return parser
