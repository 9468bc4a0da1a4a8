"""One document's outputs, scored by its task, as a line of samples.jsonl."""

import dataclasses
import json
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from diffulex.contract.outputs import Output

from ..store import FORMAT, Record
from . import Document, digest
from .derived import UNPARSED
from .execution import recorded_outcomes
from .headline import Headline
from .private import filters_of
from .queries import Query, for_lm_eval
from .voting import majority


class Answer(NamedTuple):
    query: Query
    output: Output
    response: Any


def plain(value: Any) -> Any:
    """As it would come back from a file, so that a resumed run aggregates the same values."""

    def convert(other: Any) -> Any:
        return other.tolist() if isinstance(other, np.generic | np.ndarray) else str(other)

    return json.loads(json.dumps(value, default=convert))


def score(document: Document, answers: Sequence[Answer], main: Headline, elapsed: float, repeats: int = 1) -> Record:
    """A document with a failed request has an `error` and no score."""
    first, task = answers[0], document.task
    error = next((answer.output.error for answer in answers if answer.output.error), None)
    verdict: Record = {"answer": None, "score": None, "metrics": {}, "unparsed": []}
    if error is None:
        try:
            size = len(answers) // repeats
            each = [_judge(document, answers[start : start + size], main) for start in range(0, len(answers), size)]
            verdict = each[0] if repeats == 1 else _together(each) | {"majority": majority(task, main, each)}
        except Exception as raised:  # the task's own code, on whatever the model wrote
            error = f"The task's scorer raised {type(raised).__name__}: {raised}"
    sample = {
        "format": FORMAT,
        "index": document.index,
        "task": task.task_name,
        "doc_id": first.query.instance.doc_id,
        "doc_hash": digest(document.content),
        "doc": document.content,
        "prompt": first.query.instance.args[0],
        "target": task.doc_to_target(document.content),
        "response": first.response if first.query.generates else None,
        **verdict,
        "error": error,
        "elapsed": elapsed,
        "requests": [_request(answer) for answer in answers],
    }
    return plain(sample)


def _judge(document: Document, answers: Sequence[Answer], main: Headline) -> Record:
    # Copies, since the points of a sweep share their documents.
    instances = []
    for each in document.instances:
        responses = [for_lm_eval(each, answer.response) for answer in answers if answer.query.instance is each]
        instances.append(dataclasses.replace(each, resps=responses, filtered_resps={}))
    verdict: Record = {"answer": None, "score": None, "metrics": {}, "unparsed": []}
    for ensemble in filters_of(document.task):
        ensemble.apply(instances)
        filtered = [instance.filtered_resps[ensemble.name] for instance in instances]
        with recorded_outcomes() as outcomes:
            metrics = plain(document.task.process_results(document.content, filtered))
        verdict["metrics"] |= {f"{name},{ensemble.name}": value for name, value in metrics.items()}
        if isinstance(filtered[0], str) and filtered[0].strip() in (UNPARSED, ""):
            verdict["unparsed"].append(ensemble.name)
        if ensemble.name == main.filter:
            verdict["answer"] = filtered[0] if answers[0].query.generates else _choice(answers, main)
            verdict |= {"outcomes": dict(outcomes)} if outcomes else {}
            value = main.among(metrics)
            verdict["score"] = float(value) if isinstance(value, int | float) and 0 <= value <= 1 else None
    return verdict


def _together(verdicts: Sequence[Record]) -> Record:
    """The first repeat's verdict, with the means of all repeats in place of its numbers."""

    def mean(values: list[Any]) -> Any:
        return fmean(values) if all(isinstance(value, int | float) for value in values) else values[0]

    scores = [each["score"] for each in verdicts]
    metrics = {key: mean([each["metrics"].get(key) for each in verdicts]) for key in verdicts[0]["metrics"]}
    return verdicts[0] | {"score": None if None in scores else fmean(scores), "metrics": metrics, "repeats": verdicts}


def _choice(answers: Sequence[Answer], main: Headline) -> int | None:
    """The likeliest choice, if that is what the metric goes by."""
    if main.metric != "acc" or len(answers) < 2:
        return None
    asked = [answer for answer in answers if answer.query.instance.args[0]] or answers
    return max(asked, key=lambda answer: answer.response[0]).query.instance.idx


def _request(answer: Answer) -> Record:
    query, output, response = answer
    if query.generates:
        own = {"response": response, "token_ids": output.token_ids, "finish_reason": output.finish_reason}
        own["filled"] = len(output.full_response)
        own["counters"] = output.counters
        own["divergences"] = output.divergences and [each._asdict() for each in output.divergences]
    else:
        logprob, is_greedy = response or (None, None)
        own = {"continuation": query.instance.args[-1], "loglikelihood": logprob, "is_greedy": is_greedy}
    return own | {
        "seed": query.params.seed,
        "prompt_tokens": output.prompt_tokens,
        "nfe": output.nfe,
        "steps": output.steps,
        "positions_computed": output.positions_computed,
        "preemptions": output.preemptions,
        "seconds": output.seconds,
    }
