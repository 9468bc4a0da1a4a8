"""Extracts a JSON record from GSM8K questions, with and without a schema, and prints how many are valid.

python examples/extract_records.py HuggingFaceTB/SmolLM2-135M-Instruct gsm8k/test.jsonl
"""

import argparse
import json
from pathlib import Path

import jsonschema

from diffulex import Diffulex, SamplingParams

SCHEMA = {
    "type": "object",
    "properties": {
        "who": {"type": "string", "maxLength": 24},
        "numbers": {"type": "array", "items": {"type": "number"}, "maxItems": 4},
        "about_money": {"type": "boolean"},
    },
    "required": ["who", "numbers", "about_money"],
}
PROMPT = """Problem: Tom buys 3 pens for $2 each. How much does he pay?
Record: {"who": "Tom", "numbers": [3, 2], "about_money": true}

Problem: Maria walks 12 miles in 4 hours. How far does she walk in 5 hours?
Record: {"who": "Maria", "numbers": [12, 4, 5], "about_money": false}

Problem: %s
Record:
"""


def is_valid(text: str) -> bool:
    """What follows the first JSON value is overlooked, since a model without a schema may well go on."""
    try:
        jsonschema.validate(json.JSONDecoder().raw_decode(text[text.index("{") :])[0], SCHEMA)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("questions", type=Path, help="A JSON Lines file with the field question.")
parser.add_argument("--limit", type=int, default=50)
parser.add_argument("--options", type=json.loads, default={}, help="The engine's and the strategy's, as JSON.")
args = parser.parse_args()

lines = args.questions.read_text(encoding="utf-8").splitlines()[: args.limit]
prompts = [PROMPT % json.loads(line)["question"] for line in lines]
with Diffulex(args.model, **args.options) as llm:
    for name, pattern in (("Without the schema", None), ("With it", {"json": SCHEMA})):
        llm.reset_prefix_cache()
        outputs = llm.generate(prompts, SamplingParams(0, 40, structured_outputs=pattern))
        valid, forwards = sum(is_valid(each.text) for each in outputs), sum(each.nfe for each in outputs)
        print(f"{name}: {valid} of {len(outputs)} valid, {forwards} forwards, {outputs.seconds:.1f} s")
        print(f"  {outputs[0].text!r}")
