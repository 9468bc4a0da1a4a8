"""What the caches that act inside the layers save, against the same forwards without them."""

import statistics
from typing import Any, NamedTuple

from diffulex import Diffulex, SamplingParams

from .works import Work

WORK = Work(prompt=512, tokens=128, block=32, steps_per_block=32, full_attention=True)
BASELINE = "semi_ar"
METHODS: dict[str, dict[str, Any]] = {
    BASELINE: {"block_size": 32},
    "dllm_cache": {"block_size": 8, "prompt_refresh_every": 50, "refresh_every": 7, "refresh_ratio": 0.25},
    "sparse_dllm": {"block_size": 32, "keep_ratio": 0.5, "pool_size": 3},
    "d2_cache": {"mask_rows": 32, "rollout_share": 0.1},
}
"""The authors' settings for GSM8K on LLaDA. Each writes one token in a forward."""
_BASELINE_FORWARDS = 8
"""All of its forwards cost the same, so a few stand for the rest."""


class Cost(NamedTuple):
    seconds: float
    positions: float
    """Both for one forward, on average."""


def costs(llm: Diffulex, work: Work, rounds: int) -> dict[str, Cost]:
    def run(name: str, seed: int) -> Cost:
        most = _BASELINE_FORWARDS if name == BASELINE else None
        params = SamplingParams(
            0, work.tokens, most, ignore_eos=True, decoding_strategy=name, decoding_options=METHODS[name]
        )
        outputs = llm.generate(work.prompts(llm.config.model.num_tokens, seed), params, use_tqdm=False)
        if outputs[0].error:
            raise RuntimeError(f"A request of the benchmark failed: {outputs[0].error}")
        return Cost(outputs.seconds / outputs[0].nfe, outputs[0].positions_computed / outputs[0].nfe)

    for name in METHODS if llm.config.options.device != "cpu" else ():  # a GPU compiles and records at first use
        run(name, seed=0)
    found = [[run(name, seed + 1) for name in METHODS] for seed in range(rounds)]
    by_method = zip(METHODS, zip(*found, strict=True), strict=True)
    return {name: Cost(*map(statistics.median, zip(*its, strict=True))) for name, its in by_method}
