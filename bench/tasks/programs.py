"""Finds the program in a chat model's reply, as Dream's scripts do for HumanEval.

It takes the longest run of lines that parses, and keeps its imports and the definitions that the function needs. Where
that script takes the first `python` fence, this takes the first stretch of the reply in which the function returns
something. It also keeps a helper that only the tests call, and reads past line 100.
"""

import ast
import contextlib
import re
import symtable
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

Doc = Mapping[str, Any]

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def humaneval_programs(responses: list[list[str]], docs: list[Doc]) -> list[list[str]]:
    """A reply may hold the function's body, or all of it anew. The prompt before it supplies imports and helpers."""
    return [
        [_program(doc["prompt"], reply, {doc["entry_point"]}, doc["test"]) for reply in replies]
        for replies, doc in zip(responses, docs, strict=True)
    ]


def mbpp_programs(responses: list[list[str]], docs: list[Doc]) -> list[list[str]]:
    tests = ("\n".join(doc["test_list"]) for doc in docs)
    return [
        [_program("", reply, _globals(own), own) for reply in replies]
        for replies, own in zip(responses, tests, strict=True)
    ]


def _program(prompt: str, reply: str, entries: set[str], tests: str) -> str:
    """From the first stretch between fences in which one of `entries` returns something.

    If there is none, it is the likeliest stretch as it stands, so that running it gives the cause.
    """
    stretches = [f"{prompt}\n{each}" for each in re.split(r"```\w*", reply) if each.strip()] or [prompt]
    # The warnings are of escapes in the model's strings. Some faults show only once a function's names are bound.
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(SyntaxError, RecursionError):
        for statements in map(_longest_valid, stretches):
            if any(_names(each) & entries and _returns(each) for each in statements):
                return _needed(statements, entries | _globals(tests))
    return next((each for each in stretches if re.search(r"^(def | +\S)", each[len(prompt) :], re.M)), stretches[0])


def _longest_valid(text: str) -> list[ast.stmt]:
    return max(_valid_runs(text.replace("\r\n", "\n").split("\n")), key=lambda run: run[0], default=(0, []))[1]


def _valid_runs(lines: list[str]) -> Iterator[tuple[int, list[ast.stmt]]]:
    """Each run of lines that parses, with the number of them that aren't blank."""
    start, end = 0, len(lines)
    while start < len(lines):
        try:
            statements = ast.parse("\n".join(lines[start:end])).body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            end = min(end, start + (getattr(error, "lineno", None) or end)) - 1
        else:
            yield sum(bool(line.strip()) for line in lines[start:end]), statements
            start, end = max(end, start + 1), len(lines)


def _needed(statements: list[ast.stmt], wanted: set[str]) -> str:
    """The imports, and the definitions that the wanted names lead to. Examples and the model's own tests go."""
    kept = [each for each in statements if isinstance(each, ast.Import | ast.ImportFrom) or _names(each) & wanted]
    used = _globals(program := "\n".join(map(ast.unparse, kept)))
    return program if used <= wanted else _needed(statements, wanted | used)


def _names(statement: ast.stmt) -> set[str]:
    """Those that it defines."""
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    targets = [statement.target] if isinstance(statement, ast.AnnAssign) else targets
    return {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}


def _returns(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Return | ast.Yield | ast.YieldFrom | ast.Lambda) for node in ast.walk(statement))


def _globals(source: str) -> set[str]:
    """The global names that it reads."""
    scopes = [symtable.symtable(source, "program", "exec")]
    for scope in scopes:
        scopes += scope.get_children()
    symbols = (symbol for scope in scopes for symbol in scope.get_symbols())
    return {symbol.get_name() for symbol in symbols if symbol.is_global() and symbol.is_referenced()}
