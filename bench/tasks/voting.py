"""Which of several answers to a question has the most votes."""

from collections.abc import Sequence
from typing import Any

from lm_eval.api.metrics import exact_match_hf_evaluate
from lm_eval.api.task import ConfigurableTask

from diffulex.contract.errors import UsageError, warn

from ..config.settings import EvalOptions
from .headline import Headline
from .queries import generation_settings

_LENIENCIES = ("regexes_to_ignore", "ignore_case", "ignore_punctuation", "ignore_numbers")


def check_repeats(tasks: Sequence[ConfigurableTask], options: EvalOptions) -> None:
    """Says what would make `eval.repeats` pointless."""
    if options.repeats == 1:
        return
    if not (generating := [task for task in tasks if task.OUTPUT_TYPE == "generate_until"]):
        raise UsageError(f"eval.repeats needs a task that generates text, and {options.dataset_name} ranks choices.")
    settings = (generation_settings(task.config.generation_kwargs or {}, options) for task in generating)
    if any(each["temperature"][0] == 0 for each in settings):
        warn(f"At temperature 0 most strategies give the same answer {options.repeats} times. Set eval.temperature.")
    if whole := next((task for task in generating if not task.config.filter_list), None):
        warn(f"The task {whole.task_name} extracts no answer, so the majority vote compares whole replies.")


def majority(task: ConfigurableTask, main: Headline, verdicts: Sequence[dict[str, Any]]) -> int:
    """The first repeat that gives the commonest answer. An unparsed reply has no vote."""
    rule: dict[str, Any] = next((each for each in task.config.metric_list or () if each["metric"] == main.metric), {})
    lenient = {name: rule[name] for name in _LENIENCIES if name in rule}

    def agree(one: Any, other: Any) -> bool:
        if one == other or not (isinstance(one, str) and isinstance(other, str)):
            return one == other
        if "same_answer" in rule:
            return rule["same_answer"](one, other)
        return exact_match_hf_evaluate([one], [other], **lenient)["exact_match"] == 1

    votes: dict[int, int] = {}
    for index, verdict in enumerate(verdicts):
        if main.filter not in verdict["unparsed"]:
            first = next((each for each in votes if agree(verdicts[each]["answer"], verdict["answer"])), index)
            votes[first] = votes.get(first, 0) + 1
    return max(votes, key=votes.__getitem__, default=0)
