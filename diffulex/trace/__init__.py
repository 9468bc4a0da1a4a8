"""Traces as stored records, and as pages that replay them."""

import itertools
import json
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from diffulex.contract.errors import UsageError
from diffulex.contract.outputs import Output
from diffulex.contract.sequence import Write
from diffulex.text.prompts import Prompt, text_around

__all__ = ["to_record", "write_html"]

FORMAT = 1


def to_record(output: Output, tokenizer: Any, prompt: Prompt) -> dict[str, Any]:
    """An output's trace as JSON-ready data, which can be read without the tokenizer."""
    if output.trace is None:
        raise UsageError("This output has no trace. Ask for one with SamplingParams(trace=True).")
    ids = {token for write in output.trace for token in (write.token, write.runner_up) if token is not None}
    return {
        "format": FORMAT,
        "prompt": prompt if isinstance(prompt, str) else _as_text(prompt, tokenizer),
        "given": {str(at): text for at, text in text_around(output.gapped_prompt or [], tokenizer.decode).items()},
        "text": output.text,
        "visible_tokens": len(output.token_ids),
        "finish_reason": output.finish_reason,
        "nfe": output.nfe,
        "steps": output.steps,
        "holes": (output.gapped_prompt or []).count(None),
        "pieces": {str(token): tokenizer.decode([token]) for token in sorted(ids)},
        "joined": _joined(output.trace, tokenizer),
        "writes": [write._asdict() for write in output.trace],
        "counters": output.counters,
        "divergences": output.divergences and [each._asdict() for each in output.divergences],
    }


def write_html(record: Mapping[str, Any], path: str | Path) -> None:
    """Write one self-contained page that shows the decoding order and replays it."""
    if record.get("format") != FORMAT:
        raise UsageError(f"This trace has the format {record.get('format')!r}, and this release reads {FORMAT}.")
    # The first release wrote none of these keys. It had neither speculation nor holes.
    record = {"steps": record.get("nfe"), "holes": 0, "given": {}, "joined": [], "counters": {}, **record}
    # With no "<" in the data, no text can end the script element that holds it.
    data = json.dumps(record).replace("<", "\\u003c")
    page = resources.files(__name__).joinpath("page.html").read_text(encoding="utf-8")
    try:
        Path(path).write_text(page.replace("__RECORD__", data), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None


def _as_text(prompt: Prompt, tokenizer: Any) -> str:
    pieces: list[str] = []
    for kind, run in itertools.groupby(prompt, key=type):
        parts: list[Any] = list(run)
        pieces += parts if kind is str else ["░"] * len(parts) if parts[0] is None else [tokenizer.decode(parts)]
    return "".join(pieces)


def _joined(trace: list[Write], tokenizer: Any) -> list[dict[str, Any]]:
    """The runs of final tokens that each hold some bytes of a character, and only together have a text."""
    last, groups = {write.offset: write for write in trace}, list[dict[str, Any]]()
    run: list[Write] = []
    for _, write in sorted(last.items()):
        if write.how == "erased" or "\ufffd" not in tokenizer.decode([write.token]):
            continue
        run = [*run, write] if run and run[-1].offset == write.offset - 1 else [write]
        if not (text := tokenizer.decode([each.token for each in run])).endswith("\ufffd"):
            groups.append({"start": run[0].offset, "end": write.offset + 1, "text": text})
            run = []
    return groups
