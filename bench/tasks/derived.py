"""The tasks that this package adds, each as a few changes to one of lm-eval's."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lm_eval.tasks.hendrycks_math import utils as math_utils
from lm_eval.tasks.hendrycks_math.utils import is_equiv

from .programs import humaneval_programs, mbpp_programs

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


def _filter(name: str, function: Callable[..., Any]) -> list[dict[str, Any]]:
    return [{"name": name, "filter": [{"function": "custom", "filter_fn": function}]}]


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
    "humaneval_chat": Derived(
        "humaneval_instruct",
        {
            "generation_kwargs": {"until": [], "do_sample": False, "max_gen_toks": 768},
            "filter_list": _filter("program", humaneval_programs),
        },
    ),
    "humaneval_infill": Derived(
        "humaneval_single_line_infilling",
        {
            "doc_to_text": "{{prompt}}",
            "generation_kwargs": {
                "until": [],
                "do_sample": False,
                "suffix": "{{suffix}}",
                "max_gen_toks": "{{canonical_solution}}",
            },
        },
    ),
    "mbpp_chat": Derived(
        "mbpp_instruct",
        {
            "num_fewshot": 0,
            "doc_to_text": "You are an expert Python programmer, and here is your task: {{text}} "
            "Your code should pass these tests:\n\n{{test_list[0]}}\n{{test_list[1]}}\n{{test_list[2]}}",
            "gen_prefix": "Here is the completed function:\n```python\n",
            "generation_kwargs": {"until": [], "do_sample": False, "max_gen_toks": 1024},
            "filter_list": _filter("program", mbpp_programs),
        },
    ),
    "math500_boxed": Derived(
        "hendrycks_math500",
        {
            "doc_to_text": "Problem: {{problem}}\nThink step by step, and put the answer in \\boxed{}.\nSolution:",
            "doc_to_target": "{{solution}}",
            "generation_kwargs": {"until": ["Problem:"], "do_sample": False, "max_gen_toks": 1024},
            "filter_list": _filter("boxed", _last_boxed),
            "process_results": _is_equivalent,
            "metric_list": [
                {"metric": "exact_match", "aggregation": "mean", "higher_is_better": True, "same_answer": is_equiv}
            ],
        },
    ),
}
