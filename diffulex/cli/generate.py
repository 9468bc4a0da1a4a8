"""`diffulex generate`"""

import argparse
import dataclasses
import itertools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from diffulex.chat import ChatTemplate
from diffulex.cli import flags
from diffulex.errors import UsageError
from diffulex.options import options_of
from diffulex.outputs import Output
from diffulex.params import SamplingParams
from diffulex.prompts import encode_prompt, starting_with_bos
from diffulex.terminal import INERT, printable
from diffulex.trace import to_record, write_html

if TYPE_CHECKING:
    from diffulex.api import Diffulex

_DEFAULTS: dict[str, Any] = {"temperature": 0.0, "max_tokens": 256}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="diffulex generate",
        description="Answer a prompt. On a terminal, the text is shown as it is denoised.",
        allow_abbrev=False,
    )
    parser.add_argument("prompt", nargs="?", help="Read from standard input if left out.")
    parser.add_argument("--raw", action="store_true", help="Do not wrap the prompt in the model's chat template.")
    parser.add_argument("--stop", action="append", help="End the text before this string. May be repeated.")
    parser.add_argument("--trace", metavar="FILE.html", type=Path, help="Write a page that replays the decoding.")
    sampling = [
        dataclasses.replace(option, default=_DEFAULTS.get(name, option.default))
        for name, option in options_of(SamplingParams).items()
        if option.kind is not None and name not in ("n", "logprobs", "trace", "speculative_steps")
    ]
    flags.add_flags(parser, "sampling", sampling, "sampling.")
    args, model, options = flags.parse_with_engine(parser, argv, default_model="demo")
    params = SamplingParams(**_DEFAULTS | flags.given(args, "sampling."), stop=args.stop, trace=bool(args.trace))
    if args.trace and not args.trace.parent.is_dir():
        raise UsageError(f"Cannot write {args.trace}: there is no folder {args.trace.parent}.")
    text = _read_prompt(args.prompt)

    from diffulex.api import Diffulex

    with Diffulex(model, **options) as llm:
        llm.add_request(_encode(llm, text, args), params)
        output = _watch(llm)
    print(printable(output.text, keep=INERT))  # a program may be reading, so no more is changed than must be
    tokens = len(output.token_ids)
    speed = f"{tokens / max(1, output.nfe):.2f} per forward, {tokens / output.seconds:.0f} per second" if tokens else ""
    print(f"[{output.finish_reason}] {tokens} tokens in {output.nfe} forwards: {speed}".rstrip(": "), file=sys.stderr)
    if args.trace:
        write_html(to_record(output, llm.tokenizer, text), args.trace)
    return 1 if output.error else 0


def _read_prompt(given: str | None) -> str:
    if given is None and sys.stdin.isatty():
        raise UsageError("Give a prompt, as an argument or on standard input.")
    text = sys.stdin.read().removeprefix("\ufeff").rstrip("\r\n") if given is None else given
    if not text:
        raise UsageError("The prompt is empty.")
    return text


def _encode(llm: "Diffulex", text: str, args: argparse.Namespace) -> list[int]:
    """A recipe's template variables and BOS are part of the prompt format that its model was trained on."""
    if llm.tokenizer.chat_template and not args.raw:
        variables = args.recipe and args.recipe.chat_template_kwargs
        ids = ChatTemplate(llm.tokenizer).encode([{"role": "user", "content": text}], variables=variables)
    else:
        ids = encode_prompt(llm.tokenizer, text, llm.config.model.vocab_size)
    return starting_with_bos(llm.tokenizer, ids) if args.recipe and args.recipe.add_bos_token else ids


def _watch(llm: "Diffulex") -> Output:
    console = Console()
    with Live(console=console, transient=True, refresh_per_second=30) as live:
        while True:
            for output in llm.step()[0]:
                if output.is_finished:
                    return output
                if console.is_terminal:
                    live.update(_render(output, llm.tokenizer, console), refresh=output.nfe == 1)


def _render(output: Output, tokenizer: Any, console: Console) -> Text:
    """Settled text, then the draft in colour with a shade for each mask. Only the end shows if it is too long."""
    text = Text(printable(output.text))
    for masked, run in itertools.groupby(output.draft_ids, key=lambda token: token is None):
        ids = list(run)
        text.append("░" * len(ids) if masked else printable(tokenizer.decode(ids)), style="dim" if masked else "cyan")
    return Text("\n").join(text.wrap(console, console.width)[1 - console.height :])
