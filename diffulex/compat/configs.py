"""The original Diffulex's benchmark files, which have no `format:`."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from diffulex.bench.config.overrides import REMOVED
from diffulex.bench.config.project import Project
from diffulex.bench.config.settings import COMMAND_LINE, BenchConfig, EvalOptions, located
from diffulex.compat import names
from diffulex.compat.options import ORIGINAL_DEFAULT, Translation, flattened, report_ignored
from diffulex.contract.errors import UsageError, unknown, warn
from diffulex.contract.options import options_of
from diffulex.profiler import ProfilerOptions

_SECTIONS = ("engine", "eval")
_EVAL_IGNORED = ("dataset_split", "use_tqdm")
_EVAL_KEYS = (*options_of(EvalOptions), *_EVAL_IGNORED)
_EVAL_DEFAULTS = {"dataset_name": "gsm8k_diffulex", "prefer_task_settings": True}

TASKS = (
    *("gsm8k_diffulex", "gsm8k_sdar", "gsm8k_lightning_json_sdar_lightning"),
    *("gsm8k_llada2", "gsm8k_diffulex_dmax_chat", "gsm8k_diffusion_gemma"),
)
TASK_SETTINGS = {"max_tokens": 8192, "temperature": 0}
"""What each of these tasks sets."""


def translate(project: Project, overrides: Mapping[str, Any]) -> BenchConfig:
    """`overrides` go by dotted keys."""
    if "defaults" in project.document or any(value is REMOVED for value in overrides.values()):
        raise UsageError(f"{project.path} has no `format: 1`. It is read as the original's, without defaults or ~key.")
    places = _places(project.origins, overrides)
    try:
        written, typed = _sections(project.document), _overridden(overrides)
        places |= {f"{section}.{key}": COMMAND_LINE for section in _SECTIONS for key in typed[section]}
        engine = written["engine"] | typed["engine"]
        if not isinstance(model := engine.pop("model_path", None), str) or not model:
            raise UsageError("Name a model with --model-path, or with engine.model_path in the file after --config.")
        profiling = {key: engine.pop(key) for key in options_of(ProfilerOptions) if key in engine}
        profiler = ProfilerOptions(**profiling)
        if engine.get("pre_merge_lora") is None:
            engine["pre_merge_lora"], places["engine.pre_merge_lora"] = True, ORIGINAL_DEFAULT
        translation = Translation(model, engine, engine.keys() - typed["engine"].keys(), _EVAL_KEYS)
        asked = written["eval"] | typed["eval"]
        evaluation = {"original_files": True, **eval_options(asked)}
    except UsageError as error:
        raise located(error, places) from None
    report_ignored([*translation.ignored, *(key for key in _EVAL_IGNORED if key in asked)])

    sources = {f"engine.{ours}": f"engine.{theirs}" for ours, theirs in translation.sources.items()}
    sources |= {key: key for key in ("engine.model_path", *(f"eval.{name}" for name in evaluation))}
    ours = {key: places.get(source, ORIGINAL_DEFAULT) for key, source in sources.items()}
    config = BenchConfig.of({"model_path": model, **translation.options}, evaluation, ours)
    _warn_of_task_settings(config.eval)
    return dataclasses.replace(config, profiler=profiler if profiler.torch_profiler_dir else None)


def _section_of(key: str) -> str:
    return "eval" if key in _EVAL_KEYS else "engine"


def _one_name(key: str) -> str:
    return "model_path" if key == "model" else names.OPTION_ALIASES.get(key, key)


def _engine(values: Mapping[str, Any]) -> dict[str, Any]:
    return {_one_name(key): value for key, value in flattened(values).items()}


def _sections(document: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Keys may also stand outside the two sections, as in a flat file."""
    sections: dict[str, dict[str, Any]] = {"engine": {}, "eval": {}}
    for key, value in document.items():
        if key in _SECTIONS:
            if not isinstance(value, Mapping | None):
                raise UsageError(f"{key} must be a mapping, not {value!r}.", field=key)
            sections[key] |= value or {}
        elif isinstance(value, Mapping) and key not in (*names.ALL, *_EVAL_KEYS):
            raise unknown("section", key, _SECTIONS)
        else:
            sections[_section_of(key)][key] = value
    return sections | {"engine": _engine(sections["engine"])}


def _overridden(overrides: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    sections: dict[str, dict[str, Any]] = {"engine": {}, "eval": {}}
    last = dict(_engine_args(overrides.get("engine.engine_arg", ())))
    for dotted, value in {**overrides, **last}.items():
        section, _, key = dotted.partition(".")
        if section not in _SECTIONS or not key:
            raise UsageError(f"The original's config files take engine.NAME and eval.NAME, not {dotted!r}.")
        if key.startswith("decoding_thresholds."):
            sections[section] |= flattened({"decoding_thresholds": {key.partition(".")[2]: value}})
        elif key != "engine_arg":
            sections[section][key] = value
    return sections | {"engine": _engine(sections["engine"])}


def _engine_args(words: list[str]) -> Iterator[tuple[str, Any]]:
    for word in words:
        key, equals, text = word.partition("=")
        try:
            if not equals:
                raise yaml.YAMLError
            yield f"engine.{key.strip().replace('-', '_')}", yaml.safe_load(text)
        except yaml.YAMLError:
            raise UsageError(f"--engine-arg takes KEY=VALUE with a YAML value, not {word!r}.") from None


def _places(origins: Mapping[str, str], overrides: Mapping[str, Any]) -> dict[str, str]:
    """Where each option was written, by its section and its one name."""
    places = {}
    # The deepest first, since a flat threshold wins over a nested one.
    for dotted in sorted(origins.keys() - {*overrides, *_SECTIONS}, key=lambda key: -key.count(".")):
        first, *rest = dotted.split(".")
        key = _one_name(rest[-1] if rest else first)
        places[f"{first if first in _SECTIONS else _section_of(key)}.{key}"] = origins[dotted]
    return places


def eval_options(asked: Mapping[str, Any]) -> dict[str, Any]:
    if stray := [key for key in asked if key not in _EVAL_KEYS]:
        raise unknown("eval option", stray[0], _EVAL_KEYS)
    given = {key: asked[key] for key in asked if key not in _EVAL_IGNORED and asked[key] not in (None, "")}
    # There, false leaves the prompt to the tokenizer, which may add a BOS. Here it would forbid one.
    if not options_of(EvalOptions)["add_bos_token"].parse(given.get("add_bos_token")):
        given.pop("add_bos_token", None)
    return _EVAL_DEFAULTS | given


def _warn_of_task_settings(options: EvalOptions) -> None:
    if options.prefer_task_settings and not set(options.task_names).isdisjoint(TASKS):
        for name, value in TASK_SETTINGS.items():
            if (asked := vars(options)[name]) not in (None, value):
                warn(
                    f"{name} is {value}, not {asked}: as in the original, the task's own value wins. "
                    "To turn that around, set eval.prefer_task_settings=false."
                )
