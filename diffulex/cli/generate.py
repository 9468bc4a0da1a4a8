"""`diffulex generate`"""

import argparse
import dataclasses
import itertools
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from diffulex.cli import flags
from diffulex.cli.live import cost, watch
from diffulex.console.terminal import INERT, printable
from diffulex.contract.errors import UsageError, warn
from diffulex.contract.options import options_of
from diffulex.contract.outputs import Output
from diffulex.contract.params import LOGIT_CONTROLS, PYTHON_ONLY, SamplingParams
from diffulex.text.chat import ChatTemplate
from diffulex.text.prompts import encode_gapped, encode_prompt, encode_text, with_bos
from diffulex.trace import to_record, write_html

if TYPE_CHECKING:
    from diffulex.api import Diffulex

_DEFAULTS: dict[str, Any] = {"temperature": 0.0, "max_tokens": 256}
_SUFFIX_GAP = 32
_GAP = re.compile(r"<gap(?::([^<>]*))?>")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="diffulex generate",
        description="Answer a prompt. On a terminal, the text is shown as it is denoised.",
        allow_abbrev=False,
    )
    parser.add_argument("prompt", nargs="?", help="Read from standard input if left out.")
    parser.add_argument("--raw", action="store_true", help="Do not wrap the prompt in the model's chat template.")
    infilling = parser.add_mutually_exclusive_group()
    infilling.add_argument(
        "--gaps",
        action="store_true",
        help="Read <gap> as one token to fill and <gap:8> as eight, and print the whole text. Implies --raw.",
    )
    infilling.add_argument(
        "--suffix",
        metavar="TEXT",
        help=f"Text that follows the answer, which is then --max-tokens long, by default {_SUFFIX_GAP}. Implies --raw.",
    )
    parser.add_argument("--stop", action="append", help="End the text before this string. May be repeated.")
    parser.add_argument("--trace", metavar="FILE.html", type=Path, help="Write a page that replays the decoding.")
    sampling = [
        dataclasses.replace(option, default=_DEFAULTS.get(name, option.default))
        for name, option in options_of(SamplingParams).items()
        # --speculative-steps is among the engine's flags, and so wins over a recipe's value.
        if (option.kind is not None or name in LOGIT_CONTROLS)
        and name not in (*PYTHON_ONLY, "n", "logprobs", "adapter", "suffix", "speculative_steps")
    ]
    flags.add_flags(parser, "sampling", sampling, "sampling.")
    args, model, options = flags.parse_with_engine(parser, argv, default_model="demo")
    given = flags.given(args, "sampling.")
    if args.gaps and (args.stop or "max_tokens" in given):
        raise UsageError("With --gaps every gap is filled to its own length, so leave out --max-tokens and --stop.")
    if args.suffix is not None:
        given = {"max_tokens": _SUFFIX_GAP, "suffix": args.suffix} | given
    params = SamplingParams(**_DEFAULTS | given, stop=args.stop, trace=bool(args.trace))
    if args.trace and not args.trace.parent.is_dir():
        raise UsageError(f"Cannot write {args.trace}: there is no folder {args.trace.parent}.")
    text = _read_prompt(args.prompt)
    parts = _split_gaps(text) if args.gaps else None
    if not args.gaps and _GAP.search(text):
        warn("The prompt's <gap> is plain text. To have it filled, pass --gaps.")

    from diffulex.api import Diffulex

    with Diffulex(model, **options) as llm:
        llm.add_request(_encode(llm, parts or text, args), params)
        output = watch(llm)
        answer = _filled(llm, parts, output) if parts else output.text
    print(printable(answer, keep=INERT))  # a program may be reading, so no more is changed than must be
    tokens = len(output.token_ids)
    speed = f"{tokens / max(1, output.nfe):.2f} per forward, {tokens / output.seconds:.0f} per second" if tokens else ""
    print(f"[{output.finish_reason}] {tokens} tokens in {cost(output)}: {speed}".rstrip(": "), file=sys.stderr)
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


def _encode(llm: "Diffulex", text: str | list[str | int], args: argparse.Namespace) -> list[Any]:
    """A recipe's template variables and BOS are part of the prompt format that its model was trained on."""
    ids: list[Any]
    if not isinstance(text, str):
        ids = _encode_gaps(llm, text)
    elif llm.tokenizer.chat_template and not args.raw and args.suffix is None:
        variables = args.recipe and args.recipe.chat_template_kwargs
        ids = ChatTemplate(llm.tokenizer).encode([{"role": "user", "content": text}], variables=variables)
    else:
        ids = encode_prompt(llm.tokenizer, text, llm.config.model.vocab_size)
    if args.recipe is None:
        return ids
    return with_bos(llm.tokenizer, ids, if_missing=bool(args.recipe.add_bos_token), extra=args.recipe.extra_bos_token)


def _split_gaps(text: str) -> list[str | int]:
    """The text between the gaps, and the length of each."""
    parts: list[str | int] = []
    for index, part in enumerate(_GAP.split(text)):
        if index % 2 and part is not None and not re.fullmatch("[1-9][0-9]{0,8}", part):
            raise UsageError(f"<gap:{part}> must give a number of tokens, such as <gap:8>.")
        parts.append(int(part or 1) if index % 2 else part)
    if len(parts) == 1:
        raise UsageError("The prompt has no gap. Write <gap> for one token, or <gap:8> for eight.")
    if any(str(part).endswith(" ") for part in parts[:-1]):
        warn("A word's token usually holds the space before it, so write 'of<gap>' and not 'of <gap>'.")
    return parts


def _encode_gaps(llm: "Diffulex", parts: list[str | int]) -> list[int | None]:
    holes, most = sum(part for part in parts if isinstance(part, int)), llm.config.max_model_len
    if holes > most:
        raise UsageError(f"The gaps have {holes} tokens, over max_model_len {most}.")
    prompt = [each for part in parts for each in ([part] if isinstance(part, str) else [None] * part)]
    return encode_gapped(llm.tokenizer, prompt, llm.config.model.vocab_size)


def _filled(llm: "Diffulex", parts: list[str | int], output: Output) -> str:
    """The text as it was typed, with each gap filled. A request that ended early leaves masks."""
    mask, decode = llm.config.model.mask_token_id, llm.tokenizer.backend_tokenizer.decode
    answer = (mask if token is None else token for token in [*output.token_ids, *output.draft_ids])
    text, ids = "", list[Any]()
    for part in parts:
        if isinstance(part, str):
            text, ids = text + part, ids + encode_text(llm.tokenizer, part, add_special_tokens=False)
        else:  # decoded after what precedes it, on which a token's leading space can depend
            known = len(decode(ids, skip_special_tokens=False))
            ids += itertools.islice(answer, part)
            text += decode(ids, skip_special_tokens=False)[known:]
    return text
