"""Tiny random checkpoints, one for each kind of model that a strategy can meet."""

import json
import string
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models
from torch import Tensor

from diffulex.kernels import select_ops
from diffulex.loading import build_model
from diffulex.models.config_file import ConfigFile
from diffulex.models.families import detect_family
from diffulex.models.source import Index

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


class _RandomTensors:
    """Makes up each tensor that the decoder asks for, and keeps it."""

    names = ()

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._generator = torch.Generator().manual_seed(0)

    def copy(self, name: str, shape: tuple[int, ...], index: Index, out: Tensor) -> None:
        if name not in self.tensors:
            noise = torch.randn(shape, generator=self._generator)
            # A sharp head spreads the confidences out, so that thresholds are both passed and missed.
            gain = 6 if "lm_head" in name else 1
            self.tensors[name] = 1 + 0.2 * noise if len(shape) == 1 else noise * gain * shape[-1] ** -0.5
        out.copy_(self.tensors[name][index])


def write_checkpoint(kind: str, folder: Path) -> None:
    folder.mkdir(parents=True)
    config, source, cpu = ConfigFile(CONFIGS[kind]), _RandomTensors(), torch.device("cpu")
    architecture = detect_family(config).architecture(config)
    build_model(architecture, source, ops=select_ops(cpu, "torch"), device=cpu, dtype=torch.float32)
    save_file(source.tensors, folder / "model.safetensors")
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(_TOKENS)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config.json": CONFIGS[kind],
        "generation_config.json": {"max_denoising_steps": 4},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>"},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
