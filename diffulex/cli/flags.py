"""Command-line flags, made from option declarations."""

import argparse
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from diffulex.console.terminal import printable
from diffulex.contract.engine_options import EngineOptions
from diffulex.contract.errors import UsageError, unknown
from diffulex.contract.options import Option, options_of
from diffulex.plugins import registry

_ENGINE = "engine."


def add_flags(parser: argparse.ArgumentParser, title: str, options: Iterable[Option], prefix: str) -> None:
    """One flag for each option. Values stay strings until the option's own class reads them."""
    group = parser.add_argument_group(title)
    for declared in options:
        shown = declared.default not in (None, dataclasses.MISSING)
        text = declared.help + (f" Default: {declared.default}." if shown else "")
        how: dict[str, Any] = {"metavar": "|".join(map(str, declared.choices)) or "VALUE"}
        if declared.kind is bool:
            how = {"action": argparse.BooleanOptionalAction}
        flag = "--" + declared.name.replace("_", "-")
        group.add_argument(
            flag, dest=prefix + declared.name, default=argparse.SUPPRESS, help=text.replace("%", "%%"), **how
        )


def given(args: argparse.Namespace, prefix: str) -> dict[str, Any]:
    """The flags of one `add_flags` call that were on the command line, by option name."""
    return {key.removeprefix(prefix): value for key, value in vars(args).items() if key.startswith(prefix)}


def add_engine_flags(parser: argparse.ArgumentParser, argv: list[str], strategy: str | None = None) -> None:
    """Flags for the engine, the registered strategies, and the strategy that `argv` (or else `strategy`) names."""
    chooser = argparse.ArgumentParser(prog=parser.prog, add_help=False, allow_abbrev=False)
    chooser.add_argument("--decoding-strategy", default=strategy)
    chosen = chooser.parse_known_args(argv)[0].decoding_strategy
    declared: dict[str, Option] = {}
    for name in [*([chosen] if chosen else []), *registry.strategy_names()]:
        for option in options_of(registry.find_strategy(name)).values():
            # Defaults differ between strategies and checkpoints, so the help shows none.
            declared.setdefault(option.name, dataclasses.replace(option, default=None))
    names = ", ".join(registry.strategy_names())
    choice = Option("decoding_strategy", str, None, True, (), f"One of {names}; or FILE.py:CLASS.")
    add_flags(parser, "engine", options_of(EngineOptions).values(), _ENGINE)
    add_flags(parser, "strategy (each takes only its own options)", [choice, *declared.values()], _ENGINE)


def engine_options(args: argparse.Namespace) -> Mapping[str, Any]:
    """The keyword arguments for `Diffulex` that the flags of `add_engine_flags` gave."""
    return given(args, _ENGINE)


def parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """Like `parse_args`, but a mistyped flag gets a suggestion."""
    args, rest = parser.parse_known_args(argv)
    if flags := [word.partition("=")[0] for word in rest if word.startswith("--")]:
        raise unknown("flag", flags[0], parser._option_string_actions)
    if rest:
        parser.error(f"unrecognized arguments: {printable(' '.join(rest))}")
    return args


def parse_with_engine(
    parser: argparse.ArgumentParser, argv: list[str], default_model: str | None = None
) -> tuple[argparse.Namespace, str, dict[str, Any]]:
    """Add --model, --config and the engine's flags, and parse. Gives the arguments, the model and its options.

    The arguments' `recipe` is the `eval:` section of --config, or None.
    """
    config_flag = argparse.ArgumentParser(prog=parser.prog, add_help=False, allow_abbrev=False)
    for each in (config_flag, parser):
        each.add_argument("--config", help="Take the engine's settings from this recipe or file. Flags win over it.")
    parser.add_argument("--model", help="A Hub id, a folder, or demo.")
    parser.set_defaults(recipe=None)
    model, options = default_model, {}
    if (config := config_flag.parse_known_args(argv)[0].config) is not None:
        from diffulex.bench.config import load_points
        from diffulex.compat.configs import translate

        recipe, *others = load_points(config, translate=translate)
        if others:
            raise UsageError(f"{config} holds a sweep, which only `diffulex bench` can run.")
        model, options = recipe.model, dict(recipe.engine)
        parser.set_defaults(recipe=recipe.eval)
    strategy = options.get("decoding_strategy")
    add_engine_flags(parser, argv, strategy)
    args = parse(parser, argv)
    flagged = engine_options(args)
    if flagged.get("decoding_strategy", strategy) != strategy:  # the file's strategy options go with its strategy
        options = {name: value for name, value in options.items() if name in options_of(EngineOptions)}
    if (model := args.model or model) is None:
        raise UsageError("Name a model with --model, or a recipe with --config.")
    return args, model, {**options, **flagged}
