"""`diffulex serve`"""

import argparse
import contextlib
import os
import signal

from diffulex.cli import flags
from diffulex.contract.errors import UsageError
from diffulex.contract.options import options_of
from diffulex.server.options import ServerOptions


def main(argv: list[str], as_module: bool = False) -> int:
    # The imports take seconds. Until the server handles the signal itself, there is nothing to drain.
    previous = signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    try:
        return _serve(argv, as_module)
    finally:
        signal.signal(signal.SIGTERM, previous)


def _serve(argv: list[str], as_module: bool) -> int:
    from diffulex.api import Diffulex
    from diffulex.compat.server_flags import PREFIX, add_original_flags, with_original_flags
    from diffulex.profiler import Profiler, ProfilerOptions
    from diffulex.server.defaults import of_config
    from diffulex.server.process import serve

    parser = argparse.ArgumentParser(
        prog="diffulex serve", description="Start an OpenAI-compatible server, with a playground.", allow_abbrev=False
    )
    parser.add_argument("checkpoint", nargs="?", metavar="MODEL", help="The same as --model.")
    parser.add_argument(
        "--sampling-from-config",
        action="store_true",
        help="Where a request is silent, use the sampling settings and chat_template_kwargs of --config.",
    )
    parser.add_argument(
        "--lora-modules",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=PATH",
        help="Adapters to load, each a Hub id or a folder. A request picks one by sending its name as `model`.",
    )
    flags.add_flags(parser, "server", options_of(ServerOptions).values(), "server.")
    flags.add_flags(parser, "profiler", options_of(ProfilerOptions).values(), "profiler.")
    parser.add_argument("--enable-auto-tool-choice", action="store_true", help="Always on. vLLM's commands have it.")
    add_original_flags(parser)
    args, model, options = flags.parse_with_engine(parser, argv, default_model="")
    server = ServerOptions(**{"api_key": os.environ.get("DIFFULEX_API_KEY"), **flags.given(args, "server.")})
    profiling = ProfilerOptions(**flags.given(args, "profiler."))
    if args.checkpoint and args.model:
        raise UsageError(f"Two models are named: {args.checkpoint} and {args.model}.")
    if not (model := args.checkpoint or model):
        raise UsageError("Name a model, as in `diffulex serve demo`, or a recipe with --config.")
    theirs, has_config = flags.given(args, PREFIX), args.config is not None
    if args.sampling_from_config and not has_config:
        raise UsageError("--sampling-from-config needs --config.")
    adapters = _adapters(args.lora_modules, server.served_model_name or model)

    def load() -> Diffulex:
        with contextlib.ExitStack() as on_error:
            llm = on_error.enter_context(
                Diffulex(model, **with_original_flags(model, options, theirs, has_config, as_module))
            )
            for name, source in adapters.items():
                llm.load_adapter(name, source)
            on_error.pop_all()
        return llm

    return serve(
        load,
        server,
        Profiler(profiling) if profiling.torch_profiler_dir else None,
        of_config(args.recipe) if args.sampling_from_config else None,
    )


def _adapters(words: list[str], model_name: str) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for word in words:
        name, _, source = word.partition("=")
        if not name.strip() or not source.strip():
            raise UsageError(f"--lora-modules takes NAME=PATH, not {word!r}.")
        if name == model_name or name in adapters:
            raise UsageError(f"--lora-modules gives the name {name!r}, which the model or another adapter has.")
        adapters[name] = source
    return adapters
