"""Random patterns and schemas, and a compiler that spares tests a process for each."""

import json

import numpy as np
import pytest

from diffulex.text import constraints
from diffulex.text.automaton import START, Spellings
from diffulex.text.patterns import compile_pattern

ATOMS = [
    "a",
    "b",
    " ",
    "é",
    "日",
    "😀",
    r"\d",
    r"\w",
    r"\S",
    ".",
    "[^a]",
    "[a-f0]",
    r"[\]&-]",
    "(?i:k)",
    '"',
    r"\\",
    r"\n",
]
BYTES = Spellings(*[[*(bytes([byte]) for byte in range(256)), None]] * 2)


def compiled(**pattern):
    return compile_pattern(json.dumps(pattern), BYTES, [], [], [256])


def random_match(automaton, rng):
    """Each step picks a next state first, so a closing quote is as likely as all letters. Most head for a match."""
    state, text, distance = START, b"", np.where(automaton.accepts, 0, np.inf)
    sources, ends = automaton.pairs
    while np.isinf(distance[START]) or (distance[ends] + 1 < distance[sources]).any():
        np.minimum.at(distance, sources, distance[ends] + 1)
    while True:
        targets = automaton.moves[automaton.classes[:256], state]
        if automaton.accepts[state] and (not targets.any() or rng.random() < 0.4):
            return text.decode()
        open_states = np.unique(targets[targets > 0])
        if rng.random() < 0.5 + len(text) / 400:
            open_states = open_states[distance[open_states] == distance[open_states].min()]
        state = rng.choice(open_states.tolist())
        text += bytes([rng.choice(np.flatnonzero(targets == state).tolist())])


@pytest.fixture(scope="module")
def in_process():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constraints, "capped", lambda function, *arguments: function(*arguments))
        yield


def random_regex(rng, depth=3, atoms=ATOMS):
    if not depth:
        return rng.choice(atoms)
    left, right = (random_regex(rng, rng.randrange(depth), atoms) for _ in range(2))
    count = rng.choice(["*", "+", "?", "{2}", "{,2}", "{1,3}?"])
    return rng.choice([left + right, f"(?:{left}|{right})", f"({left}){count}{right}"])


def random_schema(rng, depth=2):
    low = rng.randint(-120, 120)
    leaves = [
        {"type": "string", "minLength": rng.randint(0, 2), "maxLength": rng.randint(2, 4)},
        {"type": "string", "pattern": f"^{random_regex(rng, 2)}$"},
        {"type": "string", "format": rng.choice(["date", "uuid", "email"])},
        {"type": "integer", "minimum": low, "exclusiveMaximum": low + rng.randint(1, 1200)},
        {"type": "integer", rng.choice(["maximum", "exclusiveMinimum"]): low},
        {"type": rng.sample(["number", "boolean", "null", "string"], 2), "title": "Ignored"},
        {"type": ["string", "object"], "enum": ['a"\\b', "é\n", 3, {"k": [1.5, None]}]},
    ]
    if not depth:
        return rng.choice(leaves)
    inner = [random_schema(rng, rng.randrange(depth)) for _ in range(3)]
    named = dict(zip(["a", 'b"', "é."], inner, strict=True))
    return rng.choice(
        [
            {"type": "object", "properties": named, "required": rng.sample([*named], rng.randint(0, 2))},
            {"type": "object", "additionalProperties": inner[0]},
            {"type": "array", "items": inner[0], "minItems": rng.randint(0, 2), "maxItems": rng.randint(2, 3)},
            {"type": "array", "prefixItems": inner[:2], "items": False},
            {"anyOf": inner},
        ]
    )
