"""The tasks that this package adds, each as a few changes to one of lm-eval's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lm_eval.tasks.hendrycks_math import utils as math_utils
from lm_eval.tasks.hendrycks_math.utils import is_equiv

UNPARSED = "[invalid]"
"""What lm-eval's filters give when they find no answer."""


class Derived(NamedTuple):
    base: str
    changes: Mapping[str, Any]
    data: str | None = None


def _last_boxed(responses: list[list[str]], docs: list[dict[str, Any]]) -> list[str]:
    boxes = (math_utils.last_boxed_only_string(each[0]) or "" for each in responses)
    return [math_utils.remove_boxed(box) if box.startswith(("\\boxed{", "\\boxed ")) else UNPARSED for box in boxes]


def _is_equivalent(doc: Mapping[str, Any], answers: list[str]) -> dict[str, int]:
    return {"exact_match": int(is_equiv(answers[0], doc["answer"]))}


DERIVED = {
    "demo": Derived("gsm8k", {"num_fewshot": 0}, data=str(Path(__file__).parents[1] / "demo" / "data")),
    "gsm8k_dmax": Derived(
        "gsm8k", {"num_fewshot": 0, "doc_to_text": "Question: {{question}}\nLet's think step by step\nAnswer:"}
    ),
    "gsm8k_fast_dllm_v2": Derived(
        "gsm8k",
        {
            "num_fewshot": 0,
            # The authors' prompt does have two pairs of braces, and their script applies no stop string.
            "doc_to_text": "Question: {{question}}\nPlease reason step by step, and put your final answer within "
            "{% raw %}\\boxed{{}}{% endraw %}.",
            "generation_kwargs": {"until": [], "do_sample": False},
        },
    ),
    "math500_boxed": Derived(
        "hendrycks_math500",
        {
            "doc_to_text": "Problem: {{problem}}\nThink step by step, and put the answer in \\boxed{}.\nSolution:",
            "doc_to_target": "{{solution}}",
            "generation_kwargs": {"until": ["Problem:"], "do_sample": False, "max_gen_toks": 1024},
            "filter_list": [{"name": "boxed", "filter": [{"function": "custom", "filter_fn": _last_boxed}]}],
            "process_results": _is_equivalent,
            "metric_list": [
                {"metric": "exact_match", "aggregation": "mean", "higher_is_better": True, "same_answer": is_equiv}
            ],
        },
    ),
}
