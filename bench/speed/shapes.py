"""Named model shapes, and random checkpoints of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models
from torch import Tensor

from diffulex.loading.drawn import SUFFIX, Drawn, write_drawn
from diffulex.loading.random_checkpoint import tensor_sizes, write_without_weights
from diffulex.loading.tensor_files import read_tensors
from diffulex.models.architecture import Architecture
from diffulex.models.config_file import ConfigFile
from diffulex.models.families import detect_family

EOS, MASK, FIRST_WORD = 0, 1, 2
WEIGHTS = f"model{SUFFIX}"
_ONE_BLOCK = {"decoding_strategy": "block", "block_size": 32, "accept_threshold": None}


@dataclass(frozen=True)
class Shape:
    config: Mapping[str, Any]
    twin: str | None
    """The model type in transformers that computes the same network, if there is one."""
    works: tuple[str, ...] = ("block-32", "memory")
    """What is measured unless the user chooses. With none, it has only a survey."""
    in_all_formats: bool = False
    """It is small enough for that to be the default."""
    strategy: Mapping[str, Any] = field(default_factory=lambda: _ONE_BLOCK)
    """The options of its survey, under which a step computes one block of each request and never ends it early."""
    block: int = 32
    adapted: tuple[str, ...] = ()
    """The modules that have a LoRA in its survey."""

    def as_dream(self) -> "Shape":
        """The same sizes in Dream's layout: full attention, q/k/v biases, no QK-norm."""
        return Shape({**self.config, "architectures": ["DreamModel"]}, "qwen2")

    def architecture(self) -> Architecture:
        file = ConfigFile(dict(self.config))
        return detect_family(file).architecture(file)

    def parameters(self) -> int:
        return self.architecture().parameters()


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

_LLADA = {
    "architectures": ["LLaDAModelLM"],
    "d_model": 4096,
    "mlp_hidden_size": 12288,
    "n_layers": 32,
    "n_heads": 32,
    "vocab_size": 126464,
    "rope_theta": 5e5,
    "eos_token_id": EOS,
    "mask_token_id": MASK,
}
_GEMMA = {
    "architectures": ["DiffusionGemmaForBlockDiffusion"],
    "text_config": {
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_hidden_layers": 30,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "num_global_key_value_heads": 2,
        "global_head_dim": 512,
        "sliding_window": 1024,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "vocab_size": 262144,
        "eos_token_id": EOS,
    },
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
    "LLaDA-8B": Shape(_LLADA, None, (), strategy={"decoding_strategy": "fast_dllm_v1", "accept_threshold": 1.0}),
    "LLaDA-8B-D2F": Shape(
        _LLADA,
        None,
        (),
        strategy={"decoding_strategy": "d2f", "accept_threshold": 1.0, "add_block_threshold": 1.0},
        adapted=("q_proj", "k_proj", "v_proj", "attn_out"),
    ),
    "DiffusionGemma": Shape(_GEMMA, None, (), strategy={"confidence_threshold": 0.0}, block=256),
}


def write_checkpoint(
    shape: Shape, folder: Path, device: str = "cpu", tensors: Mapping[str, Drawn] | None = None
) -> None:
    """With one made-up word for each id. The weights are drawn on the device as they are loaded, in bfloat16."""
    words = ["<eos>", "<mask>", *(f"w{index}" for index in range(FIRST_WORD, shape.architecture().vocab_size))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<eos>"))
    write_without_weights(folder, {**shape.config, "transformers_weights": WEIGHTS}, tokenizer)
    write_drawn(folder / WEIGHTS, tensors or drawn_tensors(shape), device)


def drawn_tensors(shape: Shape) -> dict[str, Drawn]:
    return {name: _drawn(name, size) for name, size in tensor_sizes(shape.config).items()}


def _drawn(name: str, size: tuple[int, ...]) -> Drawn:
    if name.endswith("bias"):
        return Drawn(size, 0.02)
    # All masks look alike, so only sharp attention makes their predictions differ. A sharp head spreads confidences.
    gains = {"q_norm": 3, "q_proj": 3, "embed": 4, "lm_head": 4}
    gain = next((gain for part, gain in gains.items() if part in name), 1)
    return Drawn(size, 0.1 * gain, gain) if len(size) == 1 else Drawn(size, gain * size[-1] ** -0.5)


def weights_in(folder: Path) -> dict[str, Tensor]:
    """All that `write_checkpoint` stands for, for a rival."""
    return {name: stored.rows(0, stored.shape[0]) for name, stored in read_tensors(folder / WEIGHTS).items()}
