"""Shows a request on a terminal while it is denoised."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.text import Text

from diffulex.console.terminal import printable
from diffulex.contract.outputs import Output
from diffulex.text.prompts import text_around

if TYPE_CHECKING:
    from diffulex.api import Diffulex

_STYLES = {"given": "dim", "settled": "", "draft": "cyan", "erased": "red strike", "mask": "dim"}


def watch(llm: "Diffulex") -> Output:
    """Run the engine's one request to its end."""
    console, view = Console(), View(llm.tokenizer.decode)
    with Live(console=console, transient=True, refresh_per_second=30) as live:
        while True:
            for output in llm.step()[0]:
                if output.is_finished:
                    return output
                if console.is_terminal:  # only the end shows, if it is too long
                    lines = view.render(output).wrap(console, console.width)[1 - console.height :]
                    live.update(Text("\n").join(lines), refresh=output.nfe == 1)


def cost(output: Output) -> str:
    forwards = f"{output.nfe} forwards"
    return forwards if output.steps == output.nfe else f"{output.steps} steps and {forwards}"


class View:
    """Settled text, then the draft in colour. A mask is a shade, or the token that was erased there, struck out."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        self._held: dict[int, int] = {}  # the last token that was seen at each offset

    def render(self, output: Output) -> Text:
        text, given = Text(), text_around(output.gapped_prompt or [], self._decode)
        for kind, run in itertools.groupby(self._cells(output, given), key=lambda cell: cell[0]):
            values = [value for _, value in run]
            shown = given[values[0]] if kind == "given" else "░" * len(values) if kind == "mask" else None
            text.append(printable(self._decode(values) if shown is None else shown), _STYLES[kind])
        return text.append(f"\nstep {output.steps}, forward {output.nfe}", "dim")

    def _cells(self, output: Output, given: Mapping[int, str]) -> Iterator[tuple[str, int]]:
        """Each position's kind and token. Given text comes with its key."""
        answer = [*output.token_ids, *output.draft_ids]
        for offset, token in enumerate(answer):
            if offset in given:
                yield "given", offset
            if token is not None:
                self._held[offset] = token
                yield "settled" if offset < len(output.token_ids) else "draft", token
            else:
                yield ("erased", self._held[offset]) if offset in self._held else ("mask", 0)
        if len(answer) in given:
            yield "given", len(answer)
