"""A2D: Qwen3, Qwen2 and Llama, converted to diffusion."""

from dataclasses import replace

from diffulex.models.families.llama import LLAMA, llama
from diffulex.models.families.qwen import CHATML_STOPS, QWEN_KEYS, qwen2, qwen3
from diffulex.models.family import Family

A2D = Family(
    name="a2d",
    architectures=("A2DQwen3LMHeadModel",),
    model_types=("a2d-qwen3",),
    architecture=qwen3,
    inert_keys=QWEN_KEYS,
    alignment="no_shift",
    strategies=("bd3lm", "semi_ar"),  # nothing in the files tells a block-causal one from one with full attention
    block_size=32,
    mask_token="<|mask|>",
    mask_token_id=151669,
    stop_tokens=CHATML_STOPS,
)

A2D_QWEN2 = replace(
    A2D,
    name="a2d_qwen2",
    architectures=("A2DQwen2LMHeadModel",),
    model_types=("a2d-qwen2",),
    architecture=qwen2,
    mask_token_id=None,
)

A2D_LLAMA = replace(
    A2D_QWEN2,
    name="a2d_llama",
    architectures=("A2DLlamaLMHeadModel",),
    model_types=("a2d-llama",),
    architecture=llama,
    inert_keys=LLAMA.inert_keys,
    stop_tokens=("<|eot_id|>", "<|end_of_text|>"),
)
