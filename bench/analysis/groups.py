"""A group's scores, as lm-eval aggregates them from those of its tasks."""

from collections import Counter
from collections.abc import Mapping, Sequence

from lm_eval.api.group import Group
from lm_eval.api.metrics import mean
from lm_eval.config.group import AggMetricConfig

from ..store import Record
from ..tasks.headline import Headline
from ..tasks.scoring import plain
from .statistics import wilson_interval


def summarise_group(
    group: Group, tasks: Mapping[str, Record], samples: Sequence[Record], headlines: Mapping[str, Headline], asked: bool
) -> Record:
    """`tasks` are the tasks' summaries. If eval.metric `asked` for a metric, no other stands in for it."""
    members = list(dict.fromkeys(task.task_name for task in group.get_all_tasks() if task.task_name in tasks))
    own = [sample for sample in samples if sample["task"] in members]
    counts = Counter((sample["task"], key) for sample in own for key in sample["metrics"])
    sizes = {name: max((counts[name, key] for key in tasks[name]["metrics"]), default=0) for name in members}
    found = group.aggregate({name: tasks[name]["metrics"] | {"sample_len": sizes[name]} for name in members})
    metrics = {key: value for key, value in found.items() if "," in key and "_stderr," not in key}
    usual = [str(headlines[name]) for name in members]
    # Of a metric's filters, the tasks' own choice comes first.
    others = sorted(metrics, key=lambda key: key.rpartition(",")[2] not in {headlines[name].filter for name in members})
    main = next((key for key in (usual if asked else usual + others) if _is_score(group, key, metrics, own)), None)
    interval = None
    if main is not None:
        scored = [sample for sample in own if main in sample["metrics"]]
        rule = [each for each in group.aggregate_metric_list if _covers(each, main)][-1]
        weights = [(sizes[s["task"]] if rule.weight_by_size else 1) / counts[s["task"], main] for s in scored]
        interval = list(wilson_interval([sample["metrics"][main] for sample in scored], weights))
    return {
        "members": members,
        **{name: sum(tasks[member][name] for member in members) for name in ("samples", "errors", "unparsed")},
        "accuracy": plain(metrics.get(main)),
        "accuracy_interval": interval,
        "metric": main or "none",
        "metrics": plain(metrics),
    }


def group_accuracy(groups: Mapping[str, Record], names: Sequence[str]) -> Record:
    """What replaces the mean over all samples, if the run is one group and lm-eval gives that a score."""
    group = groups.get(names[0]) if len(names) == 1 else None
    if group is None or group["accuracy"] is None:
        return {}
    return {name: group[name] for name in ("accuracy", "accuracy_interval")}


def _covers(rule: AggMetricConfig, key: str) -> bool:
    metric, _, filter = key.rpartition(",")
    return rule.metric == metric and (rule.filter_list is None or filter in rule.filter_list)


def _is_score(group: Group, key: str, metrics: Record, samples: Sequence[Record]) -> bool:
    """Whether the group has this metric, and it is a mean of scores from 0 to 1."""
    metric = key.rpartition(",")[0]
    values = (sample["metrics"][key] for sample in samples if key in sample["metrics"])
    return (
        key in metrics
        and all(isinstance(value, int | float) and 0 <= value <= 1 for value in values)
        and all(
            task.aggregation().get(metric, mean) is mean and task.higher_is_better().get(metric, True)
            for task in group.get_all_tasks()
        )
    )
