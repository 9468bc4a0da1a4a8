"""All that a run's numbers depend on. Resuming, `compare` and `report` ask this file how two runs differ."""

import hashlib
import json
from collections.abc import Iterable
from enum import Enum, auto
from typing import Any

from ..config.settings import COMMAND_LINE, OUTPUT_OPTIONS, with_defaults
from ..store import Record

MODEL, STRATEGY, SEED, SCORER = "engine.model_path", "engine.decoding_strategy", "eval.seed", "task.scorer_hash"
OF_DATA = ("eval.dataset_data_files", "eval.dataset_columns", "eval.include_path")
_OF_FILES = (MODEL, "engine.tokenizer_path", "engine.lora_path")
_PERMISSIONS = ("eval.allow_faulty_data", "eval.confirm_run_unsafe_code")


class Part(Enum):
    """What a difference bears on."""

    GENERATING = auto()
    SCORING = auto()
    VERSIONS = auto()
    NOTHING = auto()
    """It is a name or a place, and a hash says whether that holds the same."""


def fingerprint(record: Record, others: Iterable[Record] = ()) -> Record:
    """From run.json or summary.json, by dotted key. The `others` show the options that were added after the run."""
    settings, model = dict(record["settings"]), dict(record["model"])
    for other in others:
        if other["settings"].get(STRATEGY) == settings.get(STRATEGY):
            added = (key for key in other["settings"] if key not in settings and not is_given(other, key))
            settings |= {key: other["settings"][key] for key in added}
    files = {"tokenizer": {}} | model.pop("files") if "files" in model else {}
    facts = {
        key: value for key, value in with_defaults(settings).items() if key.partition(".")[2] not in OUTPUT_OPTIONS
    }
    facts |= {f"model.{name}": value for name, value in model.items()}
    facts |= {f"model.{part}_files_hash": hashes for part, hashes in files.items()}
    facts |= {key: record[key] for key in ("data_hash", "prompt_hash")}
    if scorers := record.get("scorers"):
        facts[SCORER] = {f"{task}.{name}": value for task, own in scorers.items() for name, value in own.items()}
    return facts | {f"versions.{name}": version for name, version in record["versions"].items()}


def is_given(record: Record, key: str) -> bool:
    origin = record["origins"].get(key, "")
    return origin == COMMAND_LINE or ", line " in origin


def changes(a: Record, b: Record) -> dict[str, Part]:
    """The keys in which two fingerprints differ. A hash or a version that one run didn't store is no difference."""
    known = (key for key in a | b if key.startswith(("engine.", "eval.")) or (key in a and key in b))
    return {key: _part(key, a, b) for key in known if a.get(key, ()) != b.get(key, ())}


def _part(key: str, a: Record, b: Record) -> Part:
    values = [str(each.get(key)) for each in (a, b)]
    if key in (SCORER, "eval.metric"):
        return Part.SCORING
    if key.startswith("versions."):
        return Part.VERSIONS
    if key == "model.built_in_files_hash" and a.get("versions.diffulex") != b.get("versions.diffulex"):
        return Part.VERSIONS  # an upgrade, and not someone's edit
    if key == "prompt_hash":  # the seed draws the examples, which makes no other kind of prompt
        is_idle = a[SEED] != b[SEED] and a["eval.num_fewshot"]
    elif key in (MODEL, STRATEGY, "engine.model_name") and all(".py:" in value for value in values):
        is_idle = len({value.rpartition(":")[2] for value in values}) == 1
    elif key in _OF_FILES:
        is_idle = "model.model_files_hash" in a and "model.model_files_hash" in b
    else:
        is_idle = key in (*OF_DATA, *_PERMISSIONS) or (key.startswith("model.") and not key.endswith("_hash"))
    return Part.NOTHING if is_idle else Part.GENERATING


def in_words(keys: Iterable[str], then: Record, now: Record) -> str:
    settings, inputs = [], dict[str, str]()
    for key in keys:
        before, after = then.get(key), now.get(key)
        if not key.endswith("_hash"):
            settings.append(f"{key} was {before!r}, and is now {after!r}")
            continue
        name = key.rpartition(".")[2].removesuffix("_hash").removesuffix("_files")
        usual = {"data": "data", "prompt": "prompts", "scorer": "scorer", "weights": "model's files"}
        what = (usual | {"built_in": "built-in strategy's files"}).get(name, f"{name}'s files")
        inputs[what] = inputs.get(what, "")
        if isinstance(before, dict) and isinstance(after, dict):
            names = [name for name in before | after if before.get(name) != after.get(name)]
            inputs[what] = f" ({', '.join(names[:3])}{f' and {len(names) - 3} more' if names[3:] else ''})"
    # Another setting changes hashes too, which would only distract.
    return "; ".join(settings or (f"There is a change in the {what}{which}" for what, which in inputs.items()))


def printed(key: str, value: Any) -> Any:
    """A part's many hashes as one."""
    is_many = key.endswith("_hash") and isinstance(value, dict)
    return hashlib.sha256(json.dumps(value).encode()).hexdigest() if is_many else value
