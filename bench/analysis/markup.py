"""A report's rows as Markdown, CSV or LaTeX. Whatever a user named stays text in each."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from diffulex.console.terminal import printable

from ..store import Record, csv_text
from .collect import STRATEGY, Row
from .printing import shown
from .table import cells, overall, tasks_of

# A figure's heading, its factor and its digits. Any other is a share, such as pass@4.
_FIGURES = {
    "accuracy": ("accuracy (%)", 100, 1),
    "word_perplexity": ("perplexity/word", 1, 2),
    "bits_per_byte": ("bits/byte", 1, 3),
    "tpf": ("tokens/forward", 1, 2),
    "tokens_per_second": ("tokens/s", 1, 1),
    "positions_per_token": ("positions/token", 1, 1),
}
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    # At the start of a row, these would be arguments of the line break before it.
    "[": "{[}",
    "*": "{*}",
}
_BEYOND_PDFLATEX = re.compile(r"[^ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ]+")


class _Column(NamedTuple):
    task: str | None
    heading: str
    texts: list[str]


def markdown(rows: Sequence[Row], baseline: Row | None) -> str:
    columns, several = _columns(rows, baseline), len(tasks_of(rows)) > 1
    lines = []
    for task, heading, texts in columns:
        named = task is not None and (several or heading == _FIGURES["accuracy"][0])
        own = [_MARKDOWN.sub(r"\\\g<0>", text) for text in (f"{shown(task)} {heading}" if named else heading, *texts)]
        width = max(3, *map(len, own))
        own = [text.ljust(width) if task is None else text.rjust(width) for text in own]
        lines.append([own[0], "-" * (width - 1) + ("-" if task is None else ":"), *own[1:]])
    return "".join(f"| {' | '.join(line)} |\n" for line in zip(*lines, strict=True))


def latex(rows: Sequence[Row], baseline: Row | None) -> str:
    columns = _columns(rows, baseline)
    spans, rules = [""] * sum(column.task is None for column in columns), []
    for task in tasks_of(rows):
        if own := [number for number, column in enumerate(columns, 1) if column.task == task]:
            spans.append(rf"\multicolumn{{{len(own)}}}{{c}}{{{_latex(shown(task))}}}")
            rules.append(rf"\cmidrule(lr){{{own[0]}-{own[-1]}}}")
    heading, *body = (
        " & ".join(map(_latex, line)) + r" \\"
        for line in zip(*([column.heading, *column.texts] for column in columns), strict=True)
    )
    alignment = "".join("l" if column.task is None else "r" for column in columns)
    top = [r"% Needs \usepackage{booktabs}", rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
    head = [" & ".join(spans) + r" \\", " ".join(rules), heading, r"\midrule"]
    # booktabs' rules take an argument in parentheses or brackets, which a row's text must not become.
    body = [f"{{}}{line}" if line.startswith("(") else line for line in body]
    return "\n".join([*top, *head, *body, r"\bottomrule", r"\end{tabular}", ""])


def csv(rows: Sequence[Row], baseline: Row | None) -> str:
    several, lines = len(tasks_of(rows)) > 1, []
    for row in rows:
        own = cells(row, baseline)
        by_task = {f"{task}/{name}" if several else name: value for task in own for name, value in own[task].items()}
        lines.append({"task": ",".join(own)} | (overall(row) if several else {}) | by_task)
    keys = list(dict.fromkeys(key for row in rows for key in row.facts))
    names = list(dict.fromkeys(["task", "seeds", "accuracy", "accuracy_sd", *(key for line in lines for key in line)]))
    body = (
        [*(_csv_value(row.facts.get(key, "")) for key in keys), *map(line.get, names)]
        for row, line in zip(rows, lines, strict=True)
    )
    return printable(csv_text([[*keys, *names], *body]))


FORMATS: dict[str, Callable[[Sequence[Row], Row | None], str]] = {"markdown": markdown, "csv": csv, "latex": latex}


def _csv_value(value: Any) -> Any:
    return value if type(value) in (str, int, float) else shown(value)


def _latex(text: str) -> str:
    def by_engine(found: re.Match[str]) -> str:
        codes = "".join(f"[U+{ord(char):04X}]" for char in found[0])
        return rf"\ifdefined\Umathchar{{}}{found[0]}\else{{}}{codes}\fi{{}}"

    escaped = re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))
    return _BEYOND_PDFLATEX.sub(by_engine, escaped)


def _columns(rows: Sequence[Row], baseline: Row | None) -> list[_Column]:
    table = [cells(row, baseline) for row in rows]
    columns = [
        _Column(
            None,
            "strategy" if key == STRATEGY else shown(key.rpartition(".")[2]),
            [shown(row.name.get(key, "-")) for row in rows],
        )
        for key in dict.fromkeys(key for row in rows for key in row.name)
    ]
    counts = [[str(own[task]["seeds"]) for task in tasks_of(rows) if task in own] for own in table]
    columns.append(_Column(None, "seeds", ["/".join(each) if len(set(each)) > 1 else each[0] for each in counts]))
    for task in tasks_of(rows):
        own = [each.get(task, {}) for each in table]
        shares = [name for each in own for name in each if "@" in name and not name.endswith("_sd")]
        found = {}
        for name in dict.fromkeys(["accuracy", *shares, *_FIGURES]):
            heading, factor, digits = _FIGURES.get(name, (f"{name} (%)", 100, 1))
            parts = ([cell.get(name), cell.get(f"{name}_sd")] for cell in own)
            found[heading] = [" ± ".join(f"{factor * v:.{digits}f}" for v in each if v is not None) for each in parts]
        if baseline is not None:
            for heading, texts in zip(
                ("speed-up", "difference (95%)", "p"), zip(*map(_against, own), strict=True), strict=True
            ):
                found[heading] = list(texts)
        columns += [_Column(task, name, [text or "-" for text in texts]) for name, texts in found.items() if any(texts)]
    return columns


def _against(cell: Record) -> tuple[str, str, str]:
    speedup = "" if cell.get("speedup") is None else f"{cell['speedup']:.2f}\N{MULTIPLICATION SIGN}"
    if "mcnemar_p" not in cell:
        return speedup, "", ""
    mean, low, high = (100 * cell[name] for name in ("accuracy_difference", "difference_low", "difference_high"))
    p = cell["mcnemar_p"]
    return speedup, f"{mean:+.1f} ({low:+.1f} to {high:+.1f})", "< 0.001" if p < 0.001 else f"{p:.3f}"
