"""Whether a task's scorer accepts a document's gold answer, found by giving it that answer as the reply."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from lm_eval.api.instance import Instance
from lm_eval.api.task import ConfigurableTask

from diffulex.contract.errors import UsageError, warn

from ..config.settings import EvalOptions
from .execution import FENCE, passes
from .headline import Headline, headline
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
_SOLUTION_FIELDS = ("canonical_solution", "solution", "code")
_SOLUTIONS_TRIED = 16  # each takes a process, and a broken scorer shows on a few


class Fault(NamedTuple):
    doc_id: int
    doc: Mapping[str, Any]
    message: str
    is_certain: bool = True


def unmatchable_targets(task: ConfigurableTask, instances: list[Instance], main: Headline) -> Iterator[Fault]:
    if main.metric not in _MATCHING_METRICS or task.config.unsafe_code or not instances:
        return
    scorer = _Scorer(task, main)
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


def vet_solutions(task: ConfigurableTask, instances: list[Instance], options: EvalOptions) -> None:
    """For a code task. Running a rejected solution directly tells a broken scorer from a faulty row."""
    main = headline(task, options.metric)
    if not (task.config.unsafe_code and task.OUTPUT_TYPE == "generate_until" and main.metric):
        return
    scorer, lost, failing = _Scorer(task, main, ["{}"]), list[Instance](), list[Instance]()
    known = ((instance, solution) for instance in instances if (solution := _solution(task, instance.doc)))
    tried = list(itertools.islice(known, _SOLUTIONS_TRIED))
    for instance, (code, program, tests) in tried:
        if _opens_a_fence(instance):
            replies = [f"{code}\n{FENCE}"]
        else:
            replies = [code, f"{FENCE}python\n{program}\n{FENCE}", f"[ANSWER]\n{code}\n"]
        if not scorer.accepts(instance, *replies):
            (lost if passes(f"{program}\n{tests}") else failing).append(instance)
    share = f"of the first {len(tried)} reference solutions"
    if failing:
        warn(f"In {task.task_name}, {len(failing)} {share} fail their own tests, as in document {failing[0].doc_id}.")
    if lost:
        text = f"The scorer of {task.task_name} rejects {len(lost)} {share}, although they pass their tests."
        # Otherwise the task may want its code in a form that isn't tried here.
        form_is_known = _opens_a_fence(lost[0]) or lost[0].args[0] == lost[0].doc.get("prompt")
        if form_is_known and 2 * len(lost) > len(tried) and not (options.allow_faulty_data or options.resume):
            raise UsageError(f"{text} Mend its filter, or to run all the same set eval.allow_faulty_data=true.")
        warn(text)


def _solution(task: ConfigurableTask, doc: Mapping[str, Any]) -> tuple[str, str, str] | None:
    """What a right reply holds, the program that this makes, and its tests."""
    field = next((name for name in _SOLUTION_FIELDS if isinstance(doc.get(name), str) and doc[name].strip()), None)
    if field is None:
        return None
    if doc.keys() >= {"code", "input", "output"}:  # CRUXEval shows the code, and asks for an assertion about it
        assertion = f"assert f({doc['input']}) == {doc['output']}"
        return assertion, f"{doc['code']}\n{assertion}", ""
    before = doc.get("prompt") or "" if field == "canonical_solution" else ""
    return doc[field], before + doc[field] + (doc.get("suffix") or ""), _answer(task, doc)


def _opens_a_fence(instance: Instance) -> bool:
    return instance.args[0].count(FENCE) % 2 == 1


def _answer(task: ConfigurableTask, doc: Mapping[str, Any]) -> str:
    target = task.doc_to_target(doc)
    if isinstance(target, int) and task.config.doc_to_choice is not None:
        target = task.doc_to_choice(doc)[target]
    return str(target[0] if task.multiple_target and isinstance(target, list) and target else target)


def _message(answer: str, fault: str) -> str:
    shown = answer if len(answer) <= 40 else "..." + answer[-37:]
    return f"the target {shown!r} {fault}."


class _Scorer:
    def __init__(self, task: ConfigurableTask, main: Headline, ways: Sequence[str] = _WAYS_TO_ANSWER) -> None:
        self._task, self._main, self._ways = task, main, list(ways)
        self._filter = next(each for each in filters_of(task) if each.name == main.filter)

    def accepts(self, instance: Instance, *answers: str) -> bool:
        for way in self._ways:
            for answer in dict.fromkeys(answers):
                with contextlib.suppress(Exception):  # a scorer that raises matches nothing
                    found = self._filtered(instance, way.format(answer))
                    if self._main.among(self._task.process_results(instance.doc, [found])) > 0:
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
