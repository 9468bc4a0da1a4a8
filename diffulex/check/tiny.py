"""Tiny random checkpoints, one for each kind of model that a strategy can meet."""

import json
import string
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models
from torch import Tensor

from diffulex.loading.random_checkpoint import write_random_checkpoint

BLOCK = 8
_TOKENS = [*string.ascii_letters, "<eos>", "<mask>"]
NUM_LETTERS = len(string.ascii_letters)

_SIZES = {
    "vocab_size": len(_TOKENS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "eos_token_id": _TOKENS.index("<eos>"),
}
_MASKED = {**_SIZES, "rope_theta": 100, "mask_token_id": _TOKENS.index("<mask>")}
_EXPERTS = {"num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 16}
_LAYERS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12, "global_head_dim": 16}

CONFIGS: dict[str, dict[str, Any]] = {
    "unshifted": {**_MASKED, "architectures": ["SDARForCausalLM"], "block_size": BLOCK},
    "shifted": {**_MASKED, "architectures": ["Fast_dLLM_QwenForCausalLM"], "bd_size": BLOCK},
    "self-conditioned": {
        "architectures": ["DiffusionGemmaForBlockDiffusion"],
        "canvas_length": BLOCK,
        "text_config": {**_SIZES, **_EXPERTS, **_LAYERS, "num_global_key_value_heads": 1},
    },
}


def write_checkpoint(kind: str, folder: Path) -> None:
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(_TOKENS)}, []))
    tokenizer.decoder = decoders.Fuse()
    write_random_checkpoint(folder, CONFIGS[kind], tokenizer, _random)
    (folder / "generation_config.json").write_text(json.dumps({"max_denoising_steps": 4}))


def _random(name: str, size: tuple[int, ...], generator: torch.Generator) -> Tensor:
    noise = torch.randn(size, generator=generator)
    # A sharp head spreads the confidences out, so that thresholds are both passed and missed.
    gain = 6 if "lm_head" in name else 1
    return 1 + 0.2 * noise if len(size) == 1 else noise * gain * size[-1] ** -0.5
