"""Local files in place of a task's data set."""

import contextlib
import glob
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import yaml
from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns
from huggingface_hub import metadata_load

from diffulex.contract.errors import UsageError, warn
from diffulex.loading.files import read_json

from .fields import Fields
from .tables import SUFFIXES, Table, first_failing, read_table

Splits = dict[str, list[Path]]


class LocalData(NamedTuple):
    definition: dict[str, Any]
    """The task's, changed to read the tables."""
    tables: dict[str, Table]
    """The split "test", and "train" if the examples have a split of their own."""


def with_local_data(
    definition: Mapping[str, Any], location: str, columns: Mapping[str, str], *, own_config: bool = False
) -> LocalData:
    """With one file, examples come from it as well. With `own_config`, the folder must have a part for this task."""
    path = Path(location).expanduser()
    if not path.exists():
        raise UsageError(f"eval.dataset_data_files is {location}, which doesn't exist.")
    fewshot = dict(definition.get("fewshot_config") or {})
    scored = definition.get("test_split") or definition.get("validation_split") or "test"
    examples = fewshot.get("split") or definition.get("fewshot_split") or definition.get("training_split") or "train"
    splits = _splits(path, definition.get("dataset_name"), scored, own_config)
    files = {"test": splits.get(scored) or splits.get("test") or _only_split(splits, path, scored)}
    train = splits.get(examples) or splits.get("train")
    if examples != scored and train and train != files["test"]:
        files["train"] = train
    fields = Fields(definition, columns)
    tables = {
        split: read_table(paths if paths == [path] else _complete(paths), fields) for split, paths in files.items()
    }
    fewshot.pop("split", None)
    changed = {
        **definition,
        "custom_dataset": lambda **_: {split: table.dataset for split, table in tables.items()},
        "test_split": "test",
        "validation_split": None,
        "training_split": None,
        "fewshot_split": None if fewshot.get("samples") else "train" if "train" in tables else "test",
        "fewshot_config": fewshot,
    }
    if definition.get("process_docs"):
        changed["process_docs"] = _naming_the_row(definition["process_docs"], tables, definition["task"])
    return LocalData(changed, tables)


def _splits(path: Path, config: str | None, scored: str, own_config: bool) -> Splits:
    """The files of each split. `config` is the part of the Hub's data set that the task reads."""
    if not own_config and (splits := _unpacked(path, scored)):
        return splits
    configs = _configs(path)
    if config in configs:
        return _as_on_the_hub(path, configs[str(config)])
    if config and (path / config).is_dir():
        return _splits(path / config, None, scored, False)
    if own_config:
        raise UsageError(
            f"eval.dataset_data_files can stand in for the data of a group or a class only as a folder with a config "
            f"for each task, and {path} has none named {config!r}."
        )
    if len(configs) > 1 and config not in (None, "default"):
        raise UsageError(
            f"{path} has the configs {', '.join(configs)}, and the task reads {config}. Name one's folder."
        )
    default = (each for name, each in configs.items() if len(configs) == 1 or name == "default" or each.get("default"))
    return _as_on_the_hub(path, next(default, {}))


def _unpacked(path: Path, scored: str) -> Splits:
    """One file, files that are named as test.jsonl is, or what `save_to_disk` wrote. Empty for any other folder."""
    if path.is_file():
        return {scored: [path]}
    inside = [file for file in sorted(path.iterdir()) if file.is_file()]
    named = {file.stem: [file] for suffix in reversed(SUFFIXES) for file in inside if file.suffix.lower() == suffix}
    named = {file.parent.name: [file.parent] for file in path.glob("*/state.json")} | named
    if scored in named or "test" in named:
        return named
    if (path / "dataset_dict.json").is_file():
        return {split: [path / split] for split in read_json(path / "dataset_dict.json")["splits"]}
    return {scored: [path]} if (path / "state.json").is_file() else {}


def _configs(folder: Path) -> dict[str, dict[str, Any]]:
    """Those that the folder's README.md declares, by name."""
    if not (folder / "README.md").is_file():
        return {}
    try:
        declared = (metadata_load(folder / "README.md") or {}).get("configs") or []
        return {str(config["config_name"]): config for config in declared}
    except (yaml.YAMLError, ValueError, TypeError, KeyError) as error:
        cause = " ".join(str(error).split())
        raise UsageError(f"{folder / 'README.md'}: its list of configs can't be read ({cause}).") from None


def _as_on_the_hub(folder: Path, config: Mapping[str, Any]) -> Splits:
    """datasets finds the files. They are read here, so that they get the checks that any file gets."""
    base, declared = glob.escape(str(folder.absolute() / config.get("data_dir", ""))), config.get("data_files")
    splits: Splits = {}
    with contextlib.suppress(FileNotFoundError):  # the folder is empty
        for split, patterns in (sanitize_patterns(declared) if declared else get_data_patterns(base)).items():
            for pattern in patterns:
                with contextlib.suppress(FileNotFoundError):  # a download may leave out the splits that it doesn't need
                    found = resolve_pattern(pattern, base, [*SUFFIXES, ".arrow"])
                    splits[str(split)] = list(dict.fromkeys([*splits.get(split, ()), *map(Path, found)]))
    for split, files in splits.items() if not declared else ():
        # datasets would join other configs, versions and formats as it joins shards.
        kinds = {re.sub(r"\d{3,}(-\w{16})?", "", str(file)): file for file in files}
        if len(kinds) > 1:
            one, other, *_ = kinds.values()
            raise UsageError(f"Both {one} and {other} may be the {split} split. Name one of those folders or files.")
    return splits


def _only_split(splits: Splits, folder: Path, scored: str) -> list[Path]:
    """A table that is uploaded or saved without naming its split is called train."""
    if len(splits) != 1 or not any((folder / name).is_file() for name in ("README.md", "dataset_dict.json")):
        found = ", ".join(dict.fromkeys(files[0].name for files in splits.values()))
        raise UsageError(
            f"The folder {folder} has no {scored}.jsonl or other {scored} split. It has {found or 'no data'}."
        )
    ((name, files),) = splits.items()
    warn(f"{folder} has no {scored} split, so its only one, {name}, is scored.")
    return files


def _complete(files: list[Path]) -> list[Path]:
    """A download that broke off would be scored on a part of its questions."""
    if (shard := re.search(r"-\d+-of-(\d+)", files[0].name)) and len(files) < int(shard[1]):
        raise UsageError(f"{files[0]} is one of {int(shard[1])} shards, and only {len(files)} of them are there.")
    return files


def _naming_the_row(process: Callable[..., Any], tables: Mapping[str, Table], task: str) -> Callable[..., Any]:
    def process_docs(dataset: datasets.Dataset) -> Any:
        try:
            return process(dataset)
        except Exception as error:  # the task's own code, on the user's rows
            (table,) = (each for each in tables.values() if each.dataset is dataset)
            row = first_failing(lambda count: process(dataset.select(range(count))), len(dataset))
            raise table.blame(row, error, task) from error

    return process_docs
