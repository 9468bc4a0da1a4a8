"""Whether a task's scorer can match a document's target, found by giving it that target as the reply."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from lm_eval.api.instance import Instance
from lm_eval.api.task import ConfigurableTask

from .headline import Headline
from .private import filters_of

_WAYS_TO_ANSWER = (
    "{}",
    "#### {}",
    "The answer is {}.",
    "The answer is ({}).",
    "\\boxed{{{}}}",
    "${}$",
    "Answer: {}",
    "Final Answer: The final answer is ${}$. I hope it is correct.",
)
_MATCHING_METRICS = ("exact_match", "acc", "em")
_DECIMAL_COMMA = re.compile(r"-?\d+,(?:\d{1,2}|\d{4,})")


class Fault(NamedTuple):
    doc_id: int
    doc: Mapping[str, Any]
    message: str
    is_certain: bool = True


def unmatchable_targets(task: ConfigurableTask, instances: list[Instance], main: Headline) -> Iterator[Fault]:
    if main.metric not in _MATCHING_METRICS or task.config.unsafe_code or not instances:
        return
    scorer = _Scorer(task, str(main.metric), main.filter)
    answers = [_answer(task, instance.doc) for instance in instances]
    # pandas and Arrow store 4 as 4.0 in a column that has one fraction or one gap.
    were_floats = all(re.fullmatch(r"-?\d+\.(?:0|\d*[1-9])", answer) for answer in answers)
    is_built_in = task.config.process_results is None
    unmatched, faults = [], []
    for index, (instance, answer) in enumerate(zip(instances, answers, strict=True)):
        fault, final = None, answer.rpartition("####")[2].strip()
        if not final:
            # A scorer of the task's own may do without targets.
            fault = "is empty" if is_built_in or any(answers) else None
        elif not scorer.accepts(instance, answer.rstrip(), final):
            trimmed = {name: value.strip() if isinstance(value, str) else value for name, value in instance.doc.items()}
            if trimmed != instance.doc and scorer.accepts(dataclasses.replace(instance, doc=trimmed), answer, final):
                fault = "matches no reply, because of the white space around it"
            else:
                message = _message(answer, "matches no reply, not even itself")
                unmatched.append(Fault(index, instance.doc, message, is_certain=is_built_in))
        elif were_floats and final.endswith(".0") and not scorer.accepts(instance, final[:-2]):
            fault = f"was saved as a float, and the reply {final[:-2]} doesn't match it. Save the column as text"
        elif _DECIMAL_COMMA.fullmatch(final) and scorer.drops_comma(instance, final):
            fault = f"counts as {final.replace(',', '')}. If that is a decimal comma, write a point"
        if fault:
            faults.append(Fault(index, instance.doc, _message(answer, fault)))
    # Otherwise the task wants its answers in a way that isn't tried here, and the failures say nothing.
    if 2 * len(unmatched) <= len(instances) or (is_built_in and scorer.passes_a_number(instances[0])):
        faults += unmatched
    yield from sorted(faults, key=lambda fault: fault.doc_id)


def _answer(task: ConfigurableTask, doc: Mapping[str, Any]) -> str:
    target = task.doc_to_target(doc)
    if isinstance(target, int) and task.config.doc_to_choice is not None:
        target = task.doc_to_choice(doc)[target]
    return str(target[0] if task.multiple_target and isinstance(target, list) and target else target)


def _message(answer: str, fault: str) -> str:
    shown = answer if len(answer) <= 40 else "..." + answer[-37:]
    return f"the target {shown!r} {fault}."


class _Scorer:
    def __init__(self, task: ConfigurableTask, metric: str, filter: str) -> None:
        self._task, self._metric, self._ways = task, metric, list(_WAYS_TO_ANSWER)
        self._filter = next(each for each in filters_of(task) if each.name == filter)

    def accepts(self, instance: Instance, *answers: str) -> bool:
        for way in self._ways:
            for answer in dict.fromkeys(answers):
                with contextlib.suppress(Exception):  # a scorer that raises matches nothing
                    found = self._filtered(instance, way.format(answer))
                    if self._task.process_results(instance.doc, [found])[self._metric] > 0:
                        # What worked once comes first, since a comparison of formulas can take a second.
                        self._ways.sort(key=lambda other: other != way)
                        return True
        return False

    def drops_comma(self, instance: Instance, number: str) -> bool:
        return self.accepts(instance, number.replace(",", "")) and not self.accepts(instance, number.replace(",", "."))

    def passes_a_number(self, instance: Instance) -> bool:
        """Whether the filter understands one of the ways to answer."""
        with contextlib.suppress(Exception):
            return any(self._filtered(instance, way.format(7)) == "7" for way in self._ways)
        return False

    def _filtered(self, instance: Instance, reply: str) -> Any:
        copy = dataclasses.replace(instance, resps=[reply] * (instance.repeats or 1), filtered_resps={})
        self._filter.apply([copy])
        return copy.filtered_resps[self._filter.name]
