"""Everything about a run that can be known, and refused, before any weight is read."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_eval.api.group import Group

from diffulex.config import Config, resolve_config
from diffulex.contract.errors import UsageError
from diffulex.contract.params import LOGIT_CONTROLS
from diffulex.loading import load_tokenizer
from diffulex.parallel.devices import check_devices

from ..config.interpolation import to_yaml
from ..config.notices import noted
from ..config.published import on_data
from ..config.settings import OUTPUT_OPTIONS, BenchConfig, EvalOptions, located
from ..store import FORMAT, Record
from ..tasks import Document, digest, load_documents
from ..tasks.headline import Headline, headline
from ..tasks.queries import DEFAULTS, Query, Translator, generation_settings
from ..tasks.scoring import plain
from ..tasks.voting import check_repeats
from . import provenance
from .scorers import scorers_of

BETWEEN_MESSAGES = "\0"
_PATHS = ("model_path", "tokenizer_path", "lora_path", "dataset_data_files", "include_path")
_UNSEEN_IN_PROMPTS = (
    *(*DEFAULTS, *OUTPUT_OPTIONS, *LOGIT_CONTROLS),
    *("repeats", "until", "max_nfe", "max_repetition_run", "mc_num", "think_end_token", "trace", "compare_exact"),
)


@dataclass(frozen=True)
class ScoringPlan:
    """What it takes to score stored replies, which is nothing of the model."""

    config: BenchConfig
    documents: list[Document]
    headlines: dict[str, Headline]

    @property
    def groups(self) -> dict[str, Group]:
        return {group.name: group for document in self.documents for group in document.groups}

    def repeats_of(self, document: Document) -> int:
        return _repeats(document, self.config.eval)

    def settings(self) -> dict[str, tuple[Any, str]]:
        """Each effective setting by its dotted key, with where it came from."""
        evaluation = {name: (value, "eval") for name, value in vars(self.config.eval).items()} | self._of_tasks()
        found = {}
        for section, values in (("engine", self._of_engine()), ("eval", evaluation)):
            for name, (value, source) in values.items():
                is_the_tasks = section == "eval" and name not in vars(self.config.eval)
                key = f"task.{name}" if is_the_tasks else f"{section}.{name}"
                origin = self.config.origins.get(key, "default" if source == "eval" else source)
                found[key] = (plain(absolute(name, value)), origin if source in ("given", "eval") else source)
        return found

    @functools.cached_property
    def record(self) -> Record:
        """Its part of run.json."""
        settings = self.settings()
        return {
            "data_hash": digest([document.content for document in self.documents]),
            "scorers": scorers_of(self.documents),
            "settings": {key: value for key, (value, _) in settings.items()},
            "origins": {key: origin for key, (_, origin) in settings.items()},
        }

    def resolved_config(self) -> str:
        """A config file that repeats this run from any folder, whatever later versions take as defaults."""
        engine = {"model_path": self.config.model, **self._engine_options()}
        sections = {"engine": engine, "eval": vars(self.config.eval) | {"resume": None}}
        document = {key: {name: absolute(name, value) for name, value in sections[key].items()} for key in sections}
        return to_yaml({"format": FORMAT, **plain(document)})

    def _engine_options(self) -> Record:
        return dict(self.config.engine)

    def _of_engine(self) -> dict[str, tuple[Any, str]]:
        return {}

    def _of_tasks(self) -> dict[str, tuple[Any, str]]:
        """What the tasks have a say in. Where they differ, the value is a mapping by task."""
        options, by_name = self.config.eval, dict[str, dict[str, tuple[Any, str]]]()
        for task in dict.fromkeys(document.task for document in self.documents):
            own = {
                "num_fewshot": (task.config.num_fewshot, "task" if options.num_fewshot is None else "eval"),
                "metric": (str(self.headlines[task.task_name]), "task" if options.metric is None else "eval"),
            }
            if task.OUTPUT_TYPE == "generate_until":
                own |= generation_settings(task.config.generation_kwargs or {}, options)
            for name, setting in own.items():
                by_name.setdefault(name, {})[task.task_name] = setting
        merged = {}
        for name, by_task in by_name.items():
            first, *others = by_task.values()
            same = all(other == first for other in others)
            merged[name] = first if same else ({task: value for task, (value, _) in by_task.items()}, "task")
        return merged


@dataclass(frozen=True)
class RunPlan(ScoringPlan):
    engine: Config
    queries: list[list[Query]]
    """For each document, one repeat after another."""
    warnings: list[str]

    @property
    def is_local(self) -> bool:
        """If not, a launcher's job will run it, and only that knows the device and the hardware."""
        return self.config.placement.launcher is None

    @functools.cached_property
    def record(self) -> Record:
        """The run's identity: run.json, and the second half of summary.json."""
        scoring = super().record
        once = (
            own[: len(own) // self.repeats_of(document)]
            for document, own in zip(self.documents, self.queries, strict=True)
        )
        return {
            "format": FORMAT,
            "model": provenance.model(self.engine),
            "seed": self.config.eval.seed,
            "prompt_hash": digest([digest(query.asked) for queries in once for query in queries]),
            "published": self.config.published and on_data(self.config.published, scoring["data_hash"]),
            "warnings": self.warnings,
            "resumes": 0,
            "working_folder": os.getcwd(),
            "versions": provenance.versions(),
            "hardware": provenance.hardware(self.engine) if self.is_local else {},
            **scoring,
        }

    def _engine_options(self) -> Record:
        options: Record = {}
        for name, (value, source) in self.engine.settings().items():
            if source != "machine" or (self.is_local and name != "device"):
                # A strategy's own kinds of value have no YAML, and stay as they were written or defaulted.
                if isinstance(value, str | int | float | None):
                    options[name] = value
                elif source == "given":
                    options[name] = self.config.engine[name]
        return options

    def _of_engine(self) -> dict[str, tuple[Any, str]]:
        return {"model_path": (self.config.model, "given"), **self.engine.settings()}


def plan_all(points: Sequence[BenchConfig], shown: set[str]) -> list[RunPlan]:
    """Points with the same prompts share their documents."""
    plans, loaded = [], dict[str, tuple[list[Document], list[str]]]()
    for point in points:
        options = point.eval
        with noted(shown) as warnings:
            try:
                local = point.placement.launcher is None
                engine = resolve_config(point.model, point.engine, local=local)
                if local and engine.options.ray_address is None:
                    check_devices(engine)
            except UsageError as error:
                raise located(error, point.origins) from None
            translator = Translator(engine, load_tokenizer(engine.model), options)
            prompting = {name: value for name, value in vars(options).items() if name not in _UNSEEN_IN_PROMPTS}
            key = digest([prompting, options.apply_chat_template and str(engine.model.tokenizer_location.folder)])
            if key not in loaded:
                with noted(set()) as of_tasks:  # the block around it shows them
                    loaded[key] = load_documents(options, translator.render), of_tasks
            documents, of_tasks = loaded[key]
            tasks = list(dict.fromkeys(document.task for document in documents))
            check_repeats(tasks, options)
            requests = [
                [each for each in doc.instances for _ in range(each.repeats or 1)] * _repeats(doc, options)
                for doc in documents
            ]
            flat = iter(translator.queries(instance for instances in requests for instance in instances))
            queries = [[next(flat) for _ in instances] for instances in requests]
        headlines = {task.task_name: headline(task, options.metric) for task in tasks}
        noticed = list(dict.fromkeys([*point.warnings, *warnings, *of_tasks]))
        plans.append(RunPlan(point, documents, headlines, engine, queries, noticed))
    return plans


def plan_scoring(point: BenchConfig) -> ScoringPlan:
    """No file of the model is read, so a chat's prompt holds just its messages, with `BETWEEN_MESSAGES`."""
    documents = load_documents(point.eval, lambda chat, **_: BETWEEN_MESSAGES.join(each["content"] for each in chat))
    tasks = dict.fromkeys(document.task for document in documents)
    return ScoringPlan(point, documents, {task.task_name: headline(task, point.eval.metric) for task in tasks})


def _repeats(document: Document, options: EvalOptions) -> int:
    return options.repeats if document.task.OUTPUT_TYPE == "generate_until" else 1


def absolute(name: str, value: Any) -> Any:
    if name in ("decoding_strategy", "model_name", "model_path") and ".py:" in str(value):
        file, _, cls = value.rpartition(":")
        return f"{Path(file).expanduser().resolve()}:{cls}"
    if name in _PATHS and value and value != "demo" and Path(value).expanduser().exists():
        # Not resolved: an adapter is recognised by the name of its folder, which may be a link.
        return os.path.abspath(Path(value).expanduser())
    return value
