"""From a request's `structured_outputs` to its automaton. This runs under `capped`."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from diffulex.contract.errors import UsageError
from diffulex.text import automaton
from diffulex.text.automaton import Automaton, Spellings
from diffulex.text.regexes import NOTHING, either, plain


def regex_of(pattern: Mapping[str, Any]) -> str:
    """In Python's syntax."""
    if "choice" in pattern:
        return either([*map(re.escape, pattern["choice"])])
    if "json" in pattern:
        from diffulex.text.schemas import Json

        return Json(pattern["json"]).regex()
    return pattern["regex"]


def compile_pattern(
    pattern: str, spellings: Spellings, special: Collection[int], banned: Collection[int], ends: Collection[int]
) -> Automaton:
    """`pattern` is `structured_outputs` as JSON. A special token is text only if the pattern spells it out."""
    regex, later = regex_of(json.loads(pattern)), list(spellings.later)
    unnamed = [token for token in special if re.escape((later[token] or b"").decode(errors="replace")) not in regex]
    for token in (*unnamed, *banned):
        later[token] = None
    if (regex := plain(regex)) == NOTHING:
        raise UsageError("No text matches the pattern.")
    return automaton.build(regex, spellings._replace(later=later), ends)
