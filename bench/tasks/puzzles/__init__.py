"""Countdown and 4x4 Sudoku: seeded puzzles with the fields of d1's files, and their scorers."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from random import Random
from typing import Any

from datasets import Dataset

from ..derived import UNPARSED
from ..gsm8k import box_in, value_of

Doc = Mapping[str, Any]

_TAGGED = re.compile(r"<answer>(.*?)(?:</answer>|$)", re.DOTALL)
_GRID_IN_REPLY = (
    re.compile(r"<answer>.*?```([\d\s]+)```", re.DOTALL),
    _TAGGED,
    re.compile(r"</answer>(.*)", re.DOTALL),
    re.compile(r"\b(\d{16})\b"),
)
_BLANKS = 8


def countdowns(seed: int, size: int, **_: Any) -> dict[str, Dataset]:
    """Three numbers and a target, each from 1 to 100."""
    rng, rows = Random(seed), dict[tuple[int, ...], Doc]()
    while len(rows) < size:
        numbers = [rng.randint(1, 100) for _ in range(3)]
        solution = rng.choice(["({} {} {}) {} {}", "{} {} ({} {} {})"]).format(
            numbers[0], rng.choice("+-*/"), numbers[1], rng.choice("+-*/"), numbers[2]
        )
        if (target := value_of(solution)) is not None and target in range(1, 101):
            rng.shuffle(numbers)
            row = {"input": ",".join(map(str, numbers)), "output": str(target), "solution": solution}
            rows[int(target), *sorted(numbers)] = row
    return {"test": Dataset.from_list(list(rows.values()))}


def expression(responses: list[list[str]], docs: list[Doc]) -> list[str]:
    return [_expression(each[0]) for each in responses]


def _expression(reply: str) -> str:
    tagged = _TAGGED.search(reply)
    text = box_in(reply, "boxed|fbox") or (tagged[1] if tagged else reply)
    text = re.sub(r"\\times|\\cdot", "*", text).replace(r"\div", "/")
    equation = re.search(r"([\d+\-*/() ]+)=[\d. ]+", text)
    text = (equation[1] if equation else text).strip()
    return text if re.fullmatch(r"[\d+\-*/()\s]+", text) and not re.search(r"\d\s+\d", text) else UNPARSED


def judge_countdown(doc: Doc, results: list[str]) -> dict[str, int]:
    used, given = (sorted(re.findall(r"\d+", str(text))) for text in (results[0], doc["input"]))
    return {"exact_match": int(used == given and value_of(results[0]) == int(doc["output"]))}


def sudokus(seed: int, size: int, **_: Any) -> dict[str, Dataset]:
    """Each has eight blanks and one solution."""
    rng, rows = Random(seed), dict[str, str]()
    while len(rows) < size:
        solution, blanks = rng.choice(_grids()), rng.sample(range(16), _BLANKS)
        puzzle = "".join("0" if cell in blanks else digit for cell, digit in enumerate(solution))
        if list(_solutions(puzzle)) == [solution]:
            rows[puzzle] = solution
    return {"test": Dataset.from_dict({"Puzzle": list(rows), "Solution": list(rows.values())})}


@functools.cache
def _grids() -> list[str]:
    """All 288."""

    def are_distinct(parts: Iterator[Any]) -> bool:
        return all(len(set(part)) == 4 for part in parts)

    rows = map("".join, itertools.permutations("1234"))
    halves = [(a, b) for a, b in itertools.product(rows, repeat=2) if len(set(a[:2] + b[:2])) == 4]
    grids = (top + bottom for top, bottom in itertools.product(halves, repeat=2))
    return ["".join(grid) for grid in grids if are_distinct(zip(*grid, strict=True))]


def _solutions(puzzle: str) -> Iterator[str]:
    return filter(re.compile(puzzle.replace("0", ".")).fullmatch, _grids())


def grid(responses: list[list[str]], docs: list[Doc]) -> list[str]:
    """The first 16 characters of the answer, without white space."""
    found = ((pattern.search(each[0]) for pattern in _GRID_IN_REPLY) for each in responses)
    texts = (("".join(match[1].split()) for match in matches if match) for matches in found)
    return [next(filter(None, each), UNPARSED)[:16] for each in texts]


def judge_sudoku(doc: Doc, results: list[str]) -> dict[str, float]:
    puzzle, solution, answer = str(doc["Puzzle"]).zfill(16), str(doc["Solution"]), results[0].ljust(16)
    right = [answer[cell] == solution[cell] for cell, digit in enumerate(puzzle) if digit == "0"]
    return {"cell_accuracy": sum(right) / max(len(right), 1), "solved": int(answer in _solutions(puzzle))}
