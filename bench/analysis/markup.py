"""A report's rows as Markdown, CSV or LaTeX. Whatever a user named stays text in each."""

import itertools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from diffulex.console.terminal import printable

from ..store import Record, csv_text
from .collect import Row
from .figures import Measure, View
from .printing import shown
from .table import AGAINST, cells, overall, tasks_of, usual_figures

_MINUS, _TIMES, _NONE = "\N{MINUS SIGN}", "\N{MULTIPLICATION SIGN}", "\N{EN DASH}"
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
    _TIMES: r"$\times$",
    _MINUS: "$-$",
    _NONE: r"\textendash{}",
    # At the start of a row, these would be arguments of the line break before it.
    "[": "{[}",
    "*": "{*}",
}
_GREEK = "alpha beta gamma delta epsilon eta theta kappa lambda mu rho sigma tau phi omega"  # usual for options
_LATEX |= {char: rf"$\{name}$" for char, name in zip("αβγδεηθκλμρστφω", _GREEK.split(), strict=True)}
_BEYOND_PDFLATEX = re.compile(r"[^ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ]+")


class _Column(NamedTuple):
    task: str | None
    key: str
    heading: str
    texts: list[str]
    best: Collection[int] = ()
    """The rows to set in bold."""

    def escaped(self, escape: Callable[[str], str], bold: str) -> list[str]:
        return [bold % escape(text) if row in self.best else escape(text) for row, text in enumerate(self.texts)]


def markdown(rows: Sequence[Row], baseline: Row | None, view: View) -> str:
    lines = []
    for column in _columns(rows, baseline, view):
        task, heading = column.task, column.heading
        if task is not None and (len(tasks_of(rows)) > 1 or column.key == "accuracy"):
            heading = f"{shown(view.label(task))} {heading}"
        own = [_markdown(heading), *column.escaped(_markdown, "**%s**")]
        width = max(3, *map(len, own))
        own = [text.ljust(width) if task is None else text.rjust(width) for text in own]
        lines.append([own[0], "-" * (width - 1) + ("-" if task is None else ":"), *own[1:]])
    return "".join(f"| {' | '.join(line)} |\n" for line in zip(*lines, strict=True))


def latex(rows: Sequence[Row], baseline: Row | None, view: View) -> str:
    columns = _columns(rows, baseline, view)
    spans, rules = [""] * sum(column.task is None for column in columns), []
    for task in tasks_of(rows):
        if own := [number for number, column in enumerate(columns, 1) if column.task == task]:
            spans.append(rf"\multicolumn{{{len(own)}}}{{c}}{{{_latex(shown(view.label(task)))}}}")
            rules.append(rf"\cmidrule(lr){{{own[0]}-{own[-1]}}}")
    texts = ([_latex(column.heading), *column.escaped(_latex, r"\textbf{\boldmath %s}")] for column in columns)
    # booktabs' rules take an argument in parentheses or brackets, which a row's text must not become.
    heading, *body = ("{}" * line[0].startswith("(") + " & ".join(line) + r" \\" for line in zip(*texts, strict=True))
    alignment = "".join("l" if column.task is None else "r" for column in columns)
    top = [r"% Needs \usepackage{booktabs}", rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
    head = [" & ".join(spans) + r" \\", " ".join(rules), heading, r"\midrule"]
    return "\n".join([*top, *head, *body, r"\bottomrule", r"\end{tabular}", ""])


def csv(rows: Sequence[Row], baseline: Row | None, view: View) -> str:
    keys = list(dict.fromkeys(key for row in rows for key in row.facts))
    chosen = [name for name in view.columns if name not in keys]
    chosen = chosen or ["seeds", *usual_figures(rows, counters=True), *AGAINST, "paired", "gained", "lost"]
    wanted = [part for name in chosen for part in AGAINST.get(name, (name, f"{name}_sd"))]
    several, lines = len(tasks_of(rows)) > 1, []
    for row in rows:
        own = cells(row, baseline)
        parts = ({"": overall(row)} if several else {}) | {f"{task}/" if several else "": own[task] for task in own}
        figures = {start + name: cell[name] for start, cell in parts.items() for name in wanted if name in cell}
        lines.append({"task": ",".join(map(view.label, own))} | figures)
    keys = _settings(rows, view) if view.columns else keys
    names = list(dict.fromkeys(key for line in lines for key in line))
    body = (
        [*(_csv_value(row.facts.get(key, ""), view) for key in keys), *map(line.get, names)]
        for row, line in zip(rows, lines, strict=True)
    )
    return printable(csv_text([[*keys, *names], *body]))


FORMATS = {"markdown": markdown, "csv": csv, "latex": latex}


def _csv_value(value: Any, view: View) -> Any:
    return view.labels.get(shown(value), value if type(value) in (str, int, float) else shown(value))


def _markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", text)


def _latex(text: str) -> str:
    def by_engine(found: re.Match[str]) -> str:
        codes = "".join(f"[U+{ord(char):04X}]" for char in found[0])
        return rf"\ifdefined\Umathchar{{}}{found[0]}\else{{}}{codes}\fi{{}}"

    escaped = re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))
    return _BEYOND_PDFLATEX.sub(by_engine, escaped)


def _columns(rows: Sequence[Row], baseline: Row | None, view: View) -> list[_Column]:
    table, keys = [cells(row, baseline) for row in rows], _settings(rows, view)
    chosen = [name for name in view.columns if name not in keys]
    chosen = chosen or ["seeds", *usual_figures(rows, counters=False), *AGAINST]
    found: dict[tuple[str | None, str], list[str]] = {
        (None, key): [_setting(row.facts[key], view) if key in row.facts else "" for row in rows] for key in keys
    }
    if "seeds" in chosen:
        counts = [[str(own[task]["seeds"]) for task in tasks_of(rows) if task in own] for own in table]
        found[None, "seeds"] = ["/".join(each) if len(set(each)) > 1 else each[0] for each in counts]
    for task, name in itertools.product(tasks_of(rows), (name for name in chosen if name != "seeds")):
        found[task, name] = [_figure(own.get(task, {}), name, view.measure(name)) for own in table]
    return [
        _Column(of, key, printable(measure.heading), [text or _NONE for text in texts], _best(texts, measure))
        for (of, key), texts in found.items()
        if any(texts) and (measure := view.measure(key))
    ]


def _settings(rows: Sequence[Row], view: View) -> list[str]:
    """Those among the chosen columns, or else those that tell the rows apart."""
    chosen = [key for key in view.columns if any(key in row.facts for row in rows)]
    return chosen or list(dict.fromkeys(key for row in rows for key in row.name))


def _setting(value: Any, view: View) -> str:
    text = shown(value)
    return view.labels.get(text, text.replace("-", _MINUS) if type(value) in (int, float) else text)


def _figure(cell: Record, name: str, measure: Measure) -> str:
    values = [cell[part] for part in AGAINST.get(name, (name, f"{name}_sd")) if cell.get(part) is not None]
    if not values:
        return ""
    if name == "p":
        return "< 0.001" if values[0] < 0.001 else f"{values[0]:.3f}"
    if name == "difference":
        text = "{:+z.1f} ({:+.1f} to {:+.1f})".format(*(100 * value for value in values))
    else:
        text = " ± ".join(f"{measure.factor * value:z.{measure.digits}f}" for value in values)
    return text.replace("-", _MINUS) + _TIMES * (name == "speedup")


def _best(texts: Sequence[str], measure: Measure) -> list[int]:
    """By the means as they are printed, so that equal numbers look alike. If all are equal, none is best."""
    if measure.best is None:
        return []
    means = {row: float(text.split()[0].replace(_MINUS, "-").rstrip(_TIMES)) for row, text in enumerate(texts) if text}
    return [row for row in means if means[row] == measure.best(means.values())] if len({*means.values()}) > 1 else []
