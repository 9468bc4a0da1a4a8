"""One run: answer what its folder still lacks, then sum it up."""

import dataclasses
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm.auto import tqdm

from diffulex import Diffulex, UsageError, trace
from diffulex.console.logs import failures_unlogged
from diffulex.profiler import Profiler

from .. import store
from ..adapter import DiffulexLM
from ..analysis import summary
from ..analysis.groups import group_accuracy, summarise_group
from ..analysis.repeats import verdicts
from ..config.notices import overheard
from ..store import RUN, SAMPLES, SUMMARY, TRACES, Record
from ..tasks.queries import Query
from ..tasks.scoring import Answer, plain, score
from .original import write_run_files
from .plan import RunPlan, ScoringPlan
from .rescoring import is_answered, rescore, stored_samples


def complete(plan: RunPlan, folder: Path, engine: Callable[[RunPlan], Diffulex], warnings: list[str]) -> Record:
    """Gives the summary. Samples that failed are tried again, and the model is loaded only if something is left.

    The caller holds the folder's lock.
    """
    rescore(plan, folder)
    earlier = stored_samples(plan, folder)
    samples = {index: sample for index, sample in earlier.items() if is_answered(sample)}
    record = store.read_record(folder / RUN)

    def keep(*messages: str) -> None:
        record["warnings"] = list(dict.fromkeys([*record["warnings"], *messages]))
        store.write_record(folder / RUN, record)

    if len(samples) < len(plan.documents):
        llm = engine(plan)
        record["resumes"] += bool(earlier)
        # What an older run didn't store is watched from here on.
        record["model"]["files"] = plan.record["model"]["files"] | record["model"].get("files", {})
        earlier_kernels = record.pop("kernels", {})
        if kernels := llm.stats().kernels:
            record["kernels"] = kernels
        if samples and kernels != earlier_kernels:
            warnings = [*warnings, "The earlier samples were answered with other kernels, which round differently."]
        (folder / SUMMARY).unlink(missing_ok=True)
        keep(*warnings)
        _tidy(plan, folder, samples)
        with overheard(keep):
            _answer(plan, folder, DiffulexLM(llm, **vars(plan.config.eval)), samples)
    return _conclude(plan, folder, samples)


def score_again(plan: ScoringPlan, folder: Path, *, always: bool) -> None:
    """As `complete` for a run that is finished, but it answers nothing. Any other run stays unfinished."""
    was_finished = (folder / SUMMARY).exists()
    rescore(plan, folder, always=always)
    if was_finished:
        _conclude(plan, folder, stored_samples(plan, folder))


def _conclude(plan: ScoringPlan, folder: Path, samples: dict[int, Record]) -> Record:
    _tidy(plan, folder, samples)
    result = _summarise(plan, [samples[index] for index in sorted(samples)], store.read_record(folder / RUN))
    store.write_record(folder / SUMMARY, result)
    if plan.config.eval.original_files:
        write_run_files(folder)
    return result


def _tidy(plan: ScoringPlan, folder: Path, samples: dict[int, Record]) -> None:
    """Leave the files with just these samples, in order, and with no torn line to append to."""
    store.write_lines(folder / SAMPLES, (samples[index] for index in sorted(samples)))
    if plan.config.eval.trace:
        traces = {each["index"]: each for each in store.read_lines(folder / TRACES, may_be_torn=True)}
        store.write_lines(folder / TRACES, (traces[index] for index in sorted(traces) if index in samples))


def _answer(plan: RunPlan, folder: Path, lm: DiffulexLM, samples: dict[int, Record]) -> None:
    progress = tqdm(total=len(plan.documents), initial=len(samples), unit="doc", leave=False, **_progress_style())
    with progress, failures_unlogged():
        # Apart, so that the time of log-likelihoods doesn't count against tokens per second.
        for generates in (True, False):
            todo = [i for i, each in enumerate(plan.queries) if i not in samples and each[0].generates == generates]
            if not todo:
                continue
            _warm_up(lm.llm, plan.queries[todo[0]][0])
            lm.seconds = max((s["elapsed"] for s in samples.values() if summary.generates(s) == generates), default=0.0)
            with _profiled(plan) as after_step:
                for index, answers in _documents_as_they_end(plan, todo, lm, after_step):
                    document, first = plan.documents[index], answers[0]
                    if plan.config.eval.trace and generates:  # first, so that no sample is without its trace
                        traced = trace.to_record(first.output, lm.llm.tokenizer, first.query.instance.args[0])
                        store.append_line(folder / TRACES, {"index": index, **traced})
                    main = plan.headlines[document.task.task_name]
                    samples[index] = score(document, answers, main, lm.seconds, plan.repeats_of(document))
                    store.append_line(folder / SAMPLES, samples[index])
                    progress.update()


def _documents_as_they_end(
    plan: RunPlan, todo: list[int], lm: DiffulexLM, after_step: Callable[[], None]
) -> Iterator[tuple[int, list[Answer]]]:
    owner = {query: index for index in todo for query in plan.queries[index]}
    answers: dict[Query, Answer] = {}
    for query, output in lm.stream(list(owner), after_step):
        answers[query] = Answer(query, output, lm.translator.response(query, output))
        if all(each in answers for each in plan.queries[owner[query]]):
            yield owner[query], [answers.pop(each) for each in plan.queries[owner[query]]]


def _warm_up(llm: Diffulex, query: Query) -> None:
    """Kernels compile on first use, which the first point of a sweep should not pay for alone."""
    # The prompt's last token, so that no question finds its start in the prefix cache.
    prompts = [query.prompt_ids[-1:]] * llm.config.options.data_parallel_size
    with suppress(UsageError):  # the question itself is refused next, by name
        llm.generate(prompts, dataclasses.replace(query.params, max_nfe=2), use_tqdm=False)


@contextmanager
def _profiled(plan: RunPlan) -> Iterator[Callable[[], None]]:
    """Gives what to call after each step."""
    if plan.config.profiler is None:
        yield lambda: None
        return
    profiler = Profiler(plan.config.profiler)
    profiler.start()
    try:
        yield profiler.step
    finally:
        profiler.stop()


def _progress_style() -> dict[str, float]:
    return {"mininterval": 0.1} if sys.stderr.isatty() else {"mininterval": 30, "delay": 30}  # a log file stays short


def _summarise(plan: ScoringPlan, samples: list[Record], record: Record) -> Record:
    tasks = {}
    for task in dict.fromkeys(document.task for document in plan.documents):
        own, main = [sample for sample in samples if sample["task"] == task.task_name], plan.headlines[task.task_name]
        replies = [verdict for sample in own for verdict in verdicts(sample)]
        tasks[task.task_name] = summary.quality(own) | {
            "metric": str(main),
            "unparsed": sum(main.filter in reply["unparsed"] for reply in replies),
            "metrics": plain(summary.metrics(replies, task.aggregation())),
            "unparsed_by_filter": dict(Counter(name for reply in replies for name in reply["unparsed"])),
        }
        if outcomes := sum((Counter(reply.get("outcomes")) for reply in replies), Counter[str]()):
            tasks[task.task_name]["outcomes"] = dict(outcomes.most_common())
    asked = plan.config.eval.metric is not None
    groups = {
        name: summarise_group(group, tasks, samples, plan.headlines, asked) for name, group in plan.groups.items()
    }
    return {
        "format": record["format"],
        **summary.quality(samples),
        **group_accuracy(groups, plan.config.eval.task_names),
        "unparsed": sum(each["unparsed"] for each in tasks.values()),
        **summary.speed(samples),
        "first_error": next((f"Sample {s['index']}: {s['error']}" for s in samples if s["error"]), None),
        "tasks": tasks,
        "groups": groups,
        **record,
    }
