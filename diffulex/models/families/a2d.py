"""Tiny-A2D: Qwen3, converted to diffusion."""

from diffulex.models.families.qwen import CHATML_STOPS, QWEN_KEYS, qwen3
from diffulex.models.family import Family

A2D = Family(
    name="a2d",
    architectures=("A2DQwen3LMHeadModel",),
    model_types=("a2d-qwen3",),
    architecture=qwen3,
    inert_keys=QWEN_KEYS,
    alignment="no_shift",
    strategies=("bd3lm",),
    block_size=32,
    mask_token="<|mask|>",
    mask_token_id=151669,
    stop_tokens=CHATML_STOPS,
)
