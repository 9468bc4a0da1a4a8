"""JSON extraction: seeded notes, each with a schema of its own, and their scorer."""

import json
import re
from collections.abc import Mapping
from random import Random
from typing import Any

import jsonschema
from datasets import Dataset

from ..derived import UNPARSED

Doc = Mapping[str, Any]

_TEXT, _COUNT = {"type": "string"}, {"type": "integer"}
_NAMES = ("Ada", "Bruno", "Chen", "Dalia", "Emeka", "Freya", "Gustav", "Hana", "Imran", "Zoë")
_CITIES = ("Accra", "Bergen", "Cusco", "Dublin", "Hanoi", "Lyon", "Osaka", "Perth", "São Paulo", "Tallinn")
_GOODS = ("apples", "bread", "candles", "honey", "paper", "rice", "soap", "tea")
_PAYMENTS = ("cash", "card", "transfer")


def orders(seed: int, size: int, **_: Any) -> dict[str, Dataset]:
    """Each note tells six facts, and its schema asks for three to five of them."""
    rng, rows = Random(seed), []
    for _row in range(size):
        name, city, payment = map(rng.choice, (_NAMES, _CITIES, _PAYMENTS))
        goods, total, is_urgent = rng.sample(_GOODS, 2), rng.randint(5, 950), rng.random() < 0.5
        details = [f"It goes to {city}.", f"The total is {total} euros, paid by {payment}."]
        details.append("It is urgent." if is_urgent else "It is not urgent.")
        rng.shuffle(details)
        facts = {
            "customer": (name, _TEXT),
            "goods": (goods, {"type": "array", "items": _TEXT}),
            "city": (city, _TEXT),
            "total": (total, _COUNT),
            "payment": (payment, {"enum": _PAYMENTS}),
            "urgent": (is_urgent, {"type": "boolean"}),
        }
        asked = rng.sample(list(facts), rng.randint(3, 5))
        schema = {"type": "object", "properties": {key: facts[key][1] for key in asked}, "required": asked}
        record = json.dumps({key: facts[key][0] for key in asked}, ensure_ascii=False)
        text = " ".join([f"{name} orders {' and '.join(goods)}.", *details])
        rows.append({"text": text, "schema": json.dumps(schema), "record": record})
    return {"test": Dataset.from_list(rows)}


def first_object(responses: list[list[str]], docs: list[Doc]) -> list[str]:
    """The JSON that starts at the reply's first brace, so that a fence or a remark around it costs nothing."""
    return [_first_object(each[0]) for each in responses]


def _first_object(reply: str) -> str:
    try:
        return json.dumps(json.JSONDecoder().raw_decode(re.sub(r"\A[^{]*", "", reply))[0], ensure_ascii=False)
    except (ValueError, RecursionError):
        return UNPARSED


def judge(doc: Doc, results: list[str]) -> dict[str, int]:
    schema, record = (json.loads(it) if isinstance(it, str) else it for it in (doc["schema"], doc["record"]))
    found = None if results[0] == UNPARSED else json.loads(results[0])
    is_valid = found is not None and jsonschema.Draft202012Validator(schema).is_valid(found)
    return {"exact_match": int(is_valid and found == record), "valid": int(is_valid)}
