"""Dream and DiffuCoder (Qwen2.5 with full attention), and DreamReasoner (Qwen3 with block-causal attention)."""

from dataclasses import replace

from diffulex.models.families.qwen import CHATML_STOPS, QWEN_KEYS, qwen2, qwen3
from diffulex.models.family import Family

DREAM = Family(
    name="dream",
    architectures=("DreamModel",),
    model_types=("Dream",),
    architecture=qwen2,
    inert_keys=QWEN_KEYS,
    alignment="shift",
    strategies=(
        "fast_dllm_v1",
        "timestep",
        "semi_ar",
        "adablock",
        "dkv_cache",
        "dpad",
        "dllm_cache",
        "sparse_dllm",
        "d2_cache",
        "klass",
    ),
    adapter_strategies=("d2f", "lopa"),
    mask_token="<|mask|>",
    mask_token_id=151666,
    stop_tokens=CHATML_STOPS,
)

# Its config is Dream's, so it is detected as Dream.
DIFFUCODER = replace(DREAM, name="diffucoder", architectures=(), model_types=())

DREAM_REASONER = Family(
    name="dream_reasoner",
    architectures=("DreamForCausalLM",),
    architecture=qwen3,
    inert_keys=QWEN_KEYS,
    alignment="no_shift",
    strategies=("multi_bd", "block"),
    block_size=32,
    mask_token_id=151669,
    stop_tokens=CHATML_STOPS,
)
