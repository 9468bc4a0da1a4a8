"""Every strategy with small blocks, on each kind of model that can run it."""

import pytest

from diffulex import SamplingParams

WINDOW = {"block_size": 4, "buffer_size": 3, "add_block_threshold": 0.25, "semi_complete_threshold": 0.5}

ANY_MODEL = {
    "block": ("block", {"block_size": 4, "steps_per_block": 3}),
    "multi_bd": ("multi_bd", WINDOW),
    "multi_bd-1": ("multi_bd", {**WINDOW, "buffer_size": 1}),
    "d2f": ("d2f", WINDOW),
    "bd3lm": ("bd3lm", {"block_size": 5, "steps_per_block": 3}),
    "semi_ar": ("semi_ar", {"block_size": 4, "steps_per_block": 3}),
    "timestep": ("timestep", {"steps": 7, "score": "entropy"}),
    "fast_dllm_v1-none": ("fast_dllm_v1", {"block_size": 4, "cache": "none"}),
    "fast_dllm_v1-prefix": ("fast_dllm_v1", {"block_size": 4, "cache": "prefix"}),
    "fast_dllm_v1-dual": ("fast_dllm_v1", {"block_size": 4, "cache": "dual"}),
    "semi_ar-guided": ("semi_ar", {"block_size": 4, "steps_per_block": 2, "cfg_scale": 1}),
    "fast_dllm_v1-credit": ("fast_dllm_v1", {"block_size": 4, "rule": "credit"}),
    "lopa-block": ("lopa", {**WINDOW, "attention": "block", "buffer_size": 2, "branches": 1}),
    "lopa-full": ("lopa", {**WINDOW, "buffer_size": 2, "branches": 1}),
    "wino": ("wino", {"block_size": 4, "accept_threshold": 0.3}),
    "dkv_cache": ("dkv_cache", {"block_size": 8, "steps_per_block": 4}),
    "dpad": ("dpad", {"block_size": 4, "suffix_window": 8}),
    "adablock": ("adablock", {"block_size": 4, "delimiter_ids": list(range(99)), "delimiter_threshold": 0.2}),
    "edit": ("edit", {"block_size": 4, "accept_threshold": 0.7, "edit_threshold": 0.5, "max_post_edit_steps": 2}),
    "dmax": ("dmax", {"block_size": 4, "token_merge_top_k": 2}),
}
SHIFTED_ONLY = {
    "fast_dllm_v2": ("fast_dllm_v2", {"block_size": 8, "sub_block_size": 4}),
    "fast_dllm_v2-cache": ("fast_dllm_v2", {"block_size": 8, "sub_block_size": 4, "use_block_cache": True}),
    "autoregressive": ("autoregressive", {}),
}
VARIANTS = ANY_MODEL | SHIFTED_ONLY
# The wider plans are the harder on a shifted model, and the golden files run them on the other kind.
WIDE = ("semi_ar-guided", "fast_dllm_v1-credit", "lopa-block", "lopa-full", "wino", "dkv_cache", "dpad", "adablock")
ON_MODEL = {"sdar": [variant for variant in ANY_MODEL if variant not in WIDE], "fast-dllm-v2": list(VARIANTS)}

every_pair = pytest.mark.parametrize(
    ("model", "variant"), [(model, variant) for model in ON_MODEL for variant in ON_MODEL[model]]
)


def params(variant, temperature=0, max_tokens=14, options=(), **others):
    strategy, own = VARIANTS[variant]
    return SamplingParams(
        temperature, max_tokens, decoding_strategy=strategy, decoding_options=own | dict(options), **others
    )
