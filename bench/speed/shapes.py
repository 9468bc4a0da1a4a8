"""Named model shapes, and random checkpoints of them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models
from torch import Tensor

from diffulex.loading.random_checkpoint import tensor_sizes, write_random_checkpoint

EOS, MASK, FIRST_WORD = 0, 1, 2


@dataclass(frozen=True)
class Shape:
    config: Mapping[str, Any]
    twin: str | None
    """The model type in transformers that computes the same network, if there is one."""
    works: tuple[str, ...] = ("block-32", "memory")
    """What is measured unless the user chooses."""
    in_all_formats: bool = False
    """It is small enough for that to be the default."""

    def as_dream(self) -> "Shape":
        """The same sizes in Dream's layout: full attention, q/k/v biases, no QK-norm."""
        return Shape({**self.config, "architectures": ["DreamModel"]}, "qwen2")

    def parameters(self) -> int:
        return sum(map(math.prod, tensor_sizes(self.config).values()))


def _config(
    hidden: int, mlp: int, layers: int, heads: tuple[int, int, int], vocabulary: int, **more: Any
) -> dict[str, Any]:
    return {
        "architectures": ["SDARForCausalLM"],
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "eos_token_id": EOS,
        "mask_token_id": MASK,
        **more,
    }


def _experts(count: int, picks: int, width: int) -> dict[str, Any]:
    sizes = {"num_experts": count, "num_experts_per_tok": picks, "moe_intermediate_size": width}
    return {"architectures": ["SDARMoeForCausalLM"], "norm_topk_prob": True, "tie_word_embeddings": False, **sizes}


_LLADA2 = {
    "architectures": ["LLaDA2MoeModelLM"],
    "first_k_dense_replace": 1,
    "num_shared_experts": 1,
    "use_bias": False,
}

SHAPES = {
    "tiny": Shape(_config(32, 64, 2, (4, 2, 8), 512), "qwen3"),
    "135M": Shape(
        _config(576, 1536, 30, (9, 3, 64), 49152),
        "qwen3",
        (
            "block-32",
            "sampled",
            "rollouts",
            "block-4",
            "shared-prefix",
            "full-attention",
            "ten-requests",
            "host",
            "memory",
        ),
        in_all_formats=True,
    ),
    "1.7B": Shape(_config(2048, 6144, 28, (16, 8, 128), 151936), "qwen3"),
    "8B": Shape(_config(4096, 12288, 36, (32, 8, 128), 151936, tie_word_embeddings=False), "qwen3"),
    # SDAR-30B-A3B's routing, at a quarter of its width.
    "small-MoE": Shape(
        _config(512, 1536, 12, (8, 1, 128), 49152, **_experts(128, 8, 192)), "qwen3_moe", ("batch", "memory")
    ),
    "LLaDA2-mini": Shape(_config(2048, 5120, 20, (16, 4, 128), 157184, **_experts(256, 8, 512) | _LLADA2), None),
}


def write_checkpoint(shape: Shape, folder: Path) -> None:
    """In bfloat16 and in shards, as published checkpoints are, and with a tokenizer of one made-up word per id."""
    words = ["<eos>", "<mask>", *(f"w{index}" for index in range(FIRST_WORD, shape.config["vocab_size"]))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<eos>"))
    write_random_checkpoint(folder, shape.config, tokenizer, _random)


def _random(name: str, size: tuple[int, ...], generator: torch.Generator) -> Tensor:
    noise = torch.randn(size, generator=generator, dtype=torch.bfloat16)
    if name.endswith("bias"):
        return noise.mul_(0.02)
    noise = noise.mul_(0.1).add_(1) if len(size) == 1 else noise.mul_(size[-1] ** -0.5)
    # All masks look alike, so only sharp attention makes their predictions differ. A sharp head spreads confidences.
    gains = {"q_norm": 3, "q_proj": 3, "embed": 4, "lm_head": 4}
    return noise.mul_(next((gain for part, gain in gains.items() if part in name), 1))
