"""Patterns and schemas become automata that agree with `re` and `jsonschema`."""

import datetime
import itertools
import json
import random
import re

import jsonschema
import pydantic
import pytest

from diffulex import UsageError
from diffulex.text import capped
from diffulex.text.automaton import START
from diffulex.text.patterns import compile_pattern, regex_of
from diffulex.text.regexes import without
from support.patterns import BYTES, compiled, random_match, random_regex, random_schema


def accepts(automaton, text):
    state = START
    for byte in text.encode():
        state = automaton.moves[automaton.classes[byte], state]
    return automaton.accepts[state]


@pytest.mark.slow
def test_random_regexes_match_what_re_matches():
    rng = random.Random(0)
    texts = ["".join(each) for count in range(4) for each in itertools.product('ab0K] "\n😀', repeat=count)]
    for regex in ["", "(ab)+", "a(b0)?", "^a$|^b", "a*?", r"a[^\s\S]|b", *(random_regex(rng) for _ in range(40))]:
        automaton = compiled(regex=regex)
        assert [text for text in texts if accepts(automaton, text) != bool(re.fullmatch(regex, text))] == [], regex
        assert all(re.fullmatch(regex, random_match(automaton, rng)) for _ in range(20)), regex


@pytest.mark.slow
def test_random_schemas_give_only_valid_values():
    rng = random.Random(0)
    for schema in [{"type": "array"}, {"required": ["a"], "additionalProperties": {"type": "null"}}] + [
        random_schema(rng) for _ in range(40)
    ]:
        automaton = compiled(json=schema)
        validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        for _ in range(20):
            validator.validate(json.loads(random_match(automaton, rng)))


@pytest.mark.parametrize(("low", "high"), [(0, 9), (-15, 230), (7, None), (None, -19), (101, 1099), (None, None)])
def test_an_integer_keeps_to_its_bounds_and_reaches_them(low, high):
    bounds = {key: value for key, value in {"minimum": low, "maximum": high}.items() if value is not None}
    regex = re.compile(regex_of({"json": {"type": "integer", **bounds}}))
    numbers = range(-1200, 1200)
    expected = [n for n in numbers if (low is None or low <= n) and (high is None or n <= high)]
    assert [n for n in numbers if regex.fullmatch(str(n))] == expected


def test_any_subset_of_optional_properties_may_be_written():
    for required in ([], ["b"], ["a", "c"]):
        regex = regex_of({"json": {"properties": dict.fromkeys("abc", {"type": "null"}), "required": required}})  # noqa: RUF024
        for names in (each for count in range(4) for each in itertools.combinations("abc", count)):
            assert bool(re.fullmatch(regex, json.dumps(dict.fromkeys(names)))) == ({*required} <= {*names})


def test_a_pydantic_model_with_references_parses_every_match():
    class Stay(pydantic.BaseModel):
        nights: int = pydantic.Field(ge=1, le=30)
        start: datetime.date
        booked: datetime.datetime | None = None

    class Trip(pydantic.BaseModel):
        stays: list[Stay] = pydantic.Field(min_length=1)
        pair: tuple[int, bool]

    automaton, rng = compiled(json=Trip.model_json_schema()), random.Random(0)
    assert all(Trip.model_validate_json(random_match(automaton, rng)).stays for _ in range(30))


def test_without_matches_all_texts_that_lack_the_tag():
    texts = ["".join(each) for count in range(7) for each in itertools.product("<a>", repeat=count)]
    assert [text for text in texts if re.fullmatch(without("<a>"), text)] == [t for t in texts if "<a>" not in t]


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ({"regex": "a("}, "not valid: missing"),
        ({"regex": "(?=a)a"}, "lookahead"),
        ({"regex": r"(a)\1"}, "backreference"),
        ({"regex": "a^b"}, "anchor"),
        ({"regex": r"[^\s\S]"}, "No text matches"),
        ({"regex": "a{9000}"}, "over 8192 states"),
        ({"json": {"type": "text"}}, r"not valid at \$.type"),
        ({"json": {"properties": {"next": {"$ref": "#"}}}}, "recursive at '#'"),
        ({"json": {"$ref": "#/$defs/a", "$defs": {"a": {"items": {"$ref": "#/$defs/a"}}}}}, "recursive"),
        ({"json": {"$ref": "other.json"}}, "names no schema inside it"),
        ({"json": {"type": "integer", "multipleOf": 2}}, "'multipleOf' is not supported"),
        ({"json": {"items": {"oneOf": [{}]}}}, "'oneOf' is not supported. Use anyOf"),
        ({"json": {"type": "number", "minimum": 0}}, "'minimum' is supported for an integer"),
        ({"json": {"pattern": "a", "maxLength": 1}}, "'maxLength' is not supported beside 'pattern'"),
        ({"json": {"format": "ipv6"}}, "format 'ipv6'"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "No text matches"),
    ],
)
def test_a_refusal_names_its_cause(pattern, cause):
    with pytest.raises(UsageError, match=cause):
        compiled(**pattern)


@pytest.mark.slow
def test_a_pattern_that_explodes_ends_only_its_own_process(monkeypatch):
    def compile_capped(regex):
        return capped.capped(compile_pattern, json.dumps({"regex": regex}), BYTES, [], [], [256])

    assert compile_capped("a+") == compiled(regex="a+")
    with pytest.raises(UsageError, match="nested too deeply"):
        compile_capped("(" * 999 + ")" * 999)
    monkeypatch.setattr(capped, "SECONDS", 1)
    with pytest.raises(UsageError, match="over 1 s of CPU time"):
        compile_capped("(a|b)*a(a|b){30}")
