"""The two scorers of the GSM8K tasks in this folder. Each is an lm-eval filter, and `judge` takes what either finds."""

import ast
import contextlib
import operator
import re
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

from ..derived import UNPARSED

Doc = Mapping[str, Any]

# A minus after a digit or a bracket is a subtraction. The lengths keep a runaway reply within what int() reads.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,100}(?:,\d{3}(?!\d)){0,30}(?:\.\d{1,100}|/\d{1,100})?|\.\d{1,100})")
_FRACTION = re.compile(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}")
_UNIT = re.compile(r"\\(?:text|mbox|mathrm)\{[^{}\d]*\}(?:\^\{?\d\}?)?")
_STYLE = re.compile(r"\\(?:text|textbf|mathbf|mathrm)\{([^{}]*)\}")
_DECORATION = re.compile(r"\{,\}|\\[,;:! %$]|\\left|\\right|\^\\circ|\^\{\\circ\}|[\s,$]")
_MARKED = tuple(
    re.compile(pattern, re.IGNORECASE | re.MULTILINE)
    for pattern in (
        r"####\s*(.+)",
        r"(?s)<answer>(.*?)</answer>",
        r"Final Answer:\s*(.+)",
        r"The final answer is\s*(.+)",
        r"^[ \t]*Answer:\s*(.+)",
    )
)
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_LONGEST_EXPRESSION = 200


def target(doc: Doc) -> str:
    """The gold number, from the original's field or from openai/gsm8k's solution."""
    gold = doc["answer"] if doc.get("ground_truth_answer") is None else doc["ground_truth_answer"]
    return str(gold).rpartition("####")[2].strip()


def last_box(responses: list[list[str]], docs: list[Doc]) -> list[str]:
    """What the last box holds. Without a box, the whole reply has to be the answer."""
    boxes = ((box_in(each[0], "boxed"), each[0]) for each in responses)
    return [text.strip() if box is None and value_of(text) is not None else box or UNPARSED for box, text in boxes]


def first_candidate(responses: list[list[str]], docs: list[Doc]) -> list[str]:
    return [(_candidates(each[0]) or [UNPARSED])[0] for each in responses]


def two_candidates(responses: list[list[str]], docs: list[Doc]) -> list[list[str] | str]:
    """Lenient: a reply that mentions the right number, and concludes another on its last line, passes."""
    return [_candidates(each[0])[:2] or UNPARSED for each in responses]


def judge(doc: Doc, results: list[list[str] | str]) -> dict[str, int]:
    answers, gold = [results[0]] if isinstance(results[0], str) else results[0], target(doc)
    return {"exact_match": int(any(is_equal(answer, gold) for answer in answers))}


def is_equal(answer: str, gold: str) -> bool:
    value = value_of(answer)
    return value == value_of(gold) if value is not None else _normalised(answer) == _normalised(gold)


def box_in(text: str, command: str) -> str | None:
    """None if there is none, or if the last one is never closed."""
    opened = [match.end() for match in re.finditer(rf"\\(?:{command})\{{", text)]
    depth = 1
    for index in range(opened[-1], len(text)) if opened else ():
        depth += {"{": 1, "}": -1}.get(text[index], 0)
        if not depth:
            return text[opened[-1] : index]
    return None


def _normalised(text: str) -> str:
    """In the manner of MATH. lm-eval's own function for that raises on replies such as "a/b"."""
    text = _STYLE.sub(r"\1", _UNIT.sub("", text).strip() or text)
    text = re.sub(r"^[^=]{0,2}=", "", _DECORATION.sub("", text))
    return re.sub(r"\\[dt]?frac(\d)(\d)", r"\\frac{\1}{\2}", text)


def value_of(text: str) -> Fraction | None:
    """The exact value of a number or of plain arithmetic. Nothing in the text is ever run."""
    if len(text) > _LONGEST_EXPRESSION:
        return None
    text = _FRACTION.sub(r"((\1)/(\2))", _normalised(text))
    for latex, sign in ((r"\times", "*"), (r"\cdot", "*"), (r"\div", "/"), ("{", "("), ("}", ")")):
        text = text.replace(latex, sign)
    if not re.fullmatch(r"[\d.+\-*/()]+", text, re.ASCII):
        return None
    text = re.sub(r"(?<![\d.])0+(?=\d)", "", text)  # Python refuses 007
    try:
        return _evaluated(ast.parse(text, mode="eval").body, text)
    except (SyntaxError, ValueError, ZeroDivisionError):
        return None


def _evaluated(node: ast.expr, source: str) -> Fraction:
    if isinstance(node, ast.Constant):
        return Fraction(source[node.col_offset : node.end_col_offset])
    if isinstance(node, ast.UnaryOp):
        return _evaluated(node.operand, source) * (-1 if isinstance(node.op, ast.USub) else 1)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_evaluated(node.left, source), _evaluated(node.right, source))
    raise ValueError("not arithmetic")


def _candidates(text: str) -> list[str]:
    """The different numbers that may be meant as the answer, the likeliest first."""
    numbers = (_last_number(span) for span in _spans(text))
    if found := list(dict.fromkeys(str(number) for number in numbers if number is not None)):
        return found
    said = re.findall(r"answer is:?\s*(.+)", text, re.IGNORECASE)
    return [said[-1].strip().rstrip(".")] if said else []


def _spans(text: str) -> Iterator[str]:
    yield from reversed([span for marker in _MARKED for span in marker.findall(text)][-3:])
    yield box_in(text, "boxed|fbox") or ""
    lines = [line for line in text.splitlines() if line.strip()]
    yield from reversed(lines[-5:])
    yield "\n".join(lines[-8:])


def _last_number(span: str) -> Fraction | None:
    span = re.sub(r"\\?\$", "", re.sub(r"\{,\}|,?\\[,!]", ",", _FRACTION.sub(r"\1/\2", span)))
    for number in reversed(_NUMBER.findall(span)):
        with contextlib.suppress(ZeroDivisionError):
            return Fraction(number.replace(",", ""))
    return None
