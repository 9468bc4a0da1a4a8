"""Scores a run's stored replies again, with the task as it is now."""

import sys
from pathlib import Path

from diffulex import SamplingParams, UsageError
from diffulex.console.terminal import printable
from diffulex.contract.outputs import Output

from .. import store
from ..analysis.fingerprint import SCORER, Part, changes, fingerprint, in_words
from ..analysis.repeats import verdicts
from ..store import CONFIG, RUN, SAMPLES, SUMMARY, Record
from ..tasks import Document
from ..tasks.queries import Query
from ..tasks.scoring import Answer, score
from .plan import BETWEEN_MESSAGES, ScoringPlan


def stored_samples(plan: ScoringPlan, folder: Path) -> dict[int, Record]:
    samples = {sample["index"]: sample for sample in store.read_lines(folder / SAMPLES, may_be_torn=True)}
    if strays := [index for index in samples if index not in range(len(plan.documents))]:
        raise UsageError(f"{folder / SAMPLES} has a sample {strays[0]}, and the run has {len(plan.documents)}.")
    for index, sample in samples.items():
        if sample["error"] is None and len(verdicts(sample)) != plan.repeats_of(plan.documents[index]):
            raise UsageError(f"Sample {index} of {folder / SAMPLES} is damaged: it lacks a repeat, or has a spare one.")
    return samples


def is_answered(sample: Record) -> bool:
    """Whether the model did its part. The scorer may still have failed."""
    failed = (
        each.get("finish_reason") == "error" or each.get("loglikelihood", 0) is None for each in sample["requests"]
    )
    return not any(failed)


def rescore(plan: ScoringPlan, folder: Path, *, always: bool = False) -> None:
    """Brings the samples and run.json up to the plan's scorer and paths. If that changes them, the summary goes."""
    record = store.read_record(folder / RUN)
    latest = {key: record[key] | plan.record[key] for key in ("settings", "origins")}
    latest |= {key: plan.record[key] for key in ("data_hash", "scorers")}
    then, now = fingerprint(record, [latest]), fingerprint(record | latest)
    found = changes(then, now)
    # What the model wrote stays right under other gold answers, since each stored prompt is checked below.
    scoring = [key for key in found if found[key] is Part.SCORING or key == "data_hash"]
    moved = [key for key in found if found[key] is Part.NOTHING]
    if always and (others := [key for key in found if key not in (*scoring, *moved)]):
        raise UsageError(f"Can't score {folder} again, since it would answer otherwise. {in_words(others, then, now)}.")
    samples = stored_samples(plan, folder)  # only now, or another setting would pass for damage
    answered = [sample for sample in samples.values() if is_answered(sample)]
    is_stale = SCORER not in then or plan.record.get("versions", record["versions"]) != record["versions"]
    if not (always or scoring or moved or is_stale or any(sample["error"] for sample in answered)):
        return
    if always and len(samples) != len(plan.documents):
        raise UsageError(f"{folder / SAMPLES} holds {len(samples)} samples, and the task gives {len(plan.documents)}.")
    samples |= {sample["index"]: _scored(plan, sample, folder) for sample in answered}
    # Until the last write the record names no scorer, so a kill in between only means scoring once more.
    (folder / SUMMARY).unlink(missing_ok=True)
    store.write_record(folder / RUN, record | {"scorers": {}})
    store.write_lines(folder / SAMPLES, samples.values())
    if settings := [key for key in (*scoring, *moved) if key in latest["settings"]]:
        store.write_whole(folder / CONFIG, plan.resolved_config())
    for name in ("settings", "origins"):
        latest[name] = record[name] | {key: latest[name][key] for key in settings}
    if published := record.get("published"):
        published["changed"] = list(dict.fromkeys([*published["changed"], *scoring]))
    store.write_record(folder / RUN, record | latest)
    if scoring and answered:
        cause = in_words(scoring, then, now)
        print(printable(f"{cause}, so the {len(answered)} stored samples were scored again."), file=sys.stderr)


def _scored(plan: ScoringPlan, sample: Record, folder: Path) -> Record:
    document = plan.documents[sample["index"]]
    repeats, requests = plan.repeats_of(document), sample["requests"]
    instances = [each for each in document.instances for _ in range(each.repeats or 1)] * repeats
    choices = [None if each.request_type == "generate_until" else each.args[-1] for each in instances]
    if choices != [each.get("continuation") for each in requests] or not _asks(plan, document, sample["prompt"]):
        raise UsageError(
            f"Sample {document.index} of {folder / SAMPLES} answers another prompt than the task now gives."
        )
    replies = (
        each["response"] if "response" in each else (each["loglikelihood"], each["is_greedy"]) for each in requests
    )
    answers = [
        Answer(Query(instance, [], SamplingParams()), Output(0, 0), reply)
        for instance, reply in zip(instances, replies, strict=True)
    ]
    anew = score(document, answers, plan.headlines[document.task.task_name], sample["elapsed"], repeats)
    return anew | {key: sample[key] for key in ("prompt", "requests")}


def _asks(plan: ScoringPlan, document: Document, stored: str) -> bool:
    prompt: str = document.instances[0].args[0]
    if plan.config.eval.apply_chat_template:
        return all(message.strip() in stored for message in prompt.split(BETWEEN_MESSAGES))
    return prompt == stored
