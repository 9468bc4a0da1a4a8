"""Finds, before a run, the documents that would be scored wrongly whatever the model wrote."""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.task import ConfigurableTask

from diffulex.contract.errors import UsageError, warn

from ...config.settings import EvalOptions
from ..gold import Fault, unmatchable_targets
from ..headline import headline
from .tables import Table

Doc = Mapping[str, Any]


def vet_rows(task: ConfigurableTask, tables: Mapping[str, Table], options: EvalOptions) -> None:
    """Before prompts are built, for local data."""
    if not tables:
        return
    for name in (task.config.doc_to_text, task.config.doc_to_target, task.config.doc_to_choice):
        # lm-eval would take the name for a template, and use that one word for every document.
        if isinstance(name, str) and name.isidentifier() and name not in task.features and _is_strict(options):
            raise tables["test"].lacking(0, repr(name), task.task_name)
    for split, docs in _splits(task, tables).items():
        _report(list(_gaps(task, docs)), task, tables[split], options)


def vet_targets(
    task: ConfigurableTask, instances: list[Instance], tables: Mapping[str, Table], options: EvalOptions
) -> None:
    """`instances` has the first of each document that will run."""
    # A task's own scorer can be slow or call a judge, and its authors have tried it on their data.
    if not tables and task.config.process_results is not None:
        return
    faults: list[Fault] = []
    if task.OUTPUT_TYPE == "multiple_choice":
        faults += _wrong_labels(task, [instance.doc for instance in instances])
    elif task.OUTPUT_TYPE == "generate_until":
        faults += unmatchable_targets(task, instances, headline(task, options.metric))
    _report(faults, task, tables.get("test"), options)


@contextlib.contextmanager
def naming_the_row(task: ConfigurableTask, tables: Mapping[str, Table]) -> Iterator[None]:
    """If the block raises, looks for a local row on which the task's templates do."""
    try:
        yield
    except UsageError:
        raise
    except Exception:
        for split, docs in _splits(task, tables).items():
            for index, doc in enumerate(docs):
                try:
                    _render(task, doc)
                except Exception as error:
                    raise tables[split].blame(tables[split].row_of(doc, index), error, task.task_name) from error
        raise


def _splits(task: ConfigurableTask, tables: Mapping[str, Table]) -> dict[str, list[Doc]]:
    splits = {"test": list(task.eval_docs)} if tables else {}
    if "train" in tables and task.config.num_fewshot and task.fewshot_cfg.split == "train":
        splits["train"] = list(task.fewshot_docs())
    return splits


def _is_strict(options: EvalOptions) -> bool:
    """A run that has begun is completed on the data that it began with."""
    return not (options.allow_faulty_data or options.resume)


def _report(faults: list[Fault], task: ConfigurableTask, table: Table | None, options: EvalOptions) -> None:
    if not faults:
        return
    index, doc, message, is_certain = max(faults, key=lambda fault: fault.is_certain)
    place = table.places[table.row_of(doc, index)] if table else f"Document {index} of {task.task_name}"
    text = f"{place}: {message}" + (f" In all, {len(faults)} documents can't be scored." if len(faults) > 1 else "")
    if table and is_certain and _is_strict(options):
        raise UsageError(f"{text} To run all the same, set eval.allow_faulty_data=true.")
    warn(text)


def _gaps(task: ConfigurableTask, docs: list[Doc]) -> Iterator[Fault]:
    """Missing values that a template would print as "None" or "nan", and questions that are empty."""
    for index, doc in enumerate(docs):
        for name in (name for name, value in doc.items() if _is_null(value)):
            if _is_missed(task, doc, name):
                yield Fault(index, doc, f"the task needs the field {name!r}, which is missing or null.")
                break
        else:
            blank = [name for name, value in doc.items() if isinstance(value, str) and not value.strip()]
            if blank and (empty := _empty_question(task, doc, blank)):
                yield Fault(index, doc, f"the task needs the field {empty!r}, which is empty.")


def _is_null(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_null, value))
    return value is None or (isinstance(value, float) and math.isnan(value))


def _render(task: ConfigurableTask, doc: Doc) -> list[Any]:
    choices = task.doc_to_choice(doc) if task.config.doc_to_choice is not None else []
    return [task.doc_to_text(doc), task.doc_to_target(doc), choices]


def _texts(task: ConfigurableTask, doc: Doc) -> str | None:
    """All that the task makes of a document, or None if it raises."""
    with contextlib.suppress(Exception):
        return str(_render(task, doc))
    return None


def _is_missed(task: ConfigurableTask, doc: Doc, name: str) -> bool:
    """A task may well allow for a null, so this goes by what it does with one."""
    value = doc[name]
    emptied = ["" if _is_null(each) else each for each in value] if isinstance(value, list) else ""
    texts = _texts(task, doc), _texts(task, {**doc, name: emptied})
    if texts[0] is None or texts[1] is None:
        return texts[1] is not None
    with_null, without = (len(re.findall("None|nan", text or "")) for text in texts)
    return with_null > without


def _empty_question(task: ConfigurableTask, doc: Doc, blank: list[str]) -> str | None:
    """A blank field of the prompt, if no other field adds to it."""
    with contextlib.suppress(Exception):
        text = task.doc_to_text(doc)
        others = {name: type(value)() for name, value in doc.items() if name not in blank}
        if task.doc_to_text({**doc, **others}) == text:
            return next((name for name in blank if task.doc_to_text({**doc, name: "?"}) != text), None)
    return None


def _wrong_labels(task: ConfigurableTask, docs: list[Doc]) -> Iterator[Fault]:
    for index, doc in enumerate(docs):
        gold = task.doc_to_text(doc) if task.multiple_input else task.doc_to_target(doc)
        choices = task.doc_to_choice(doc)
        if not isinstance(choices, list):
            yield Fault(index, doc, f"its choices {choices!r} are no list.")
        elif any(each not in [*choices, *range(len(choices))] for each in (gold if isinstance(gold, list) else [gold])):
            yield Fault(index, doc, f"the answer {gold!r} is neither one of its choices nor the number of one.")
