"""Fast-dLLM v2: Qwen2.5, trained on block-causal attention with its next-token shift kept."""

from diffulex.models.families.qwen import CHATML_STOPS, QWEN_KEYS, qwen2
from diffulex.models.family import Family

FAST_DLLM_V2 = Family(
    name="fast_dllm_v2",
    architectures=("Fast_dLLM_QwenForCausalLM",),
    model_types=("Fast_dLLM_Qwen",),
    architecture=qwen2,
    inert_keys=(*QWEN_KEYS, "conplemenrary_mask"),  # spelled so in the published file
    alignment="shift",
    strategies=("fast_dllm_v2", "multi_bd"),
    block_size=32,
    mask_token="|<MASK>|",  # The bars are outside, and the tokenizer doesn't declare it as its mask.
    mask_token_id=151665,
    stop_tokens=CHATML_STOPS,
)
