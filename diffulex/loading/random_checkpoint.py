"""Checkpoints of any family with made-up weights, for checking strategies and for timing."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor

from diffulex.kernels import select_ops
from diffulex.loading.model import build_model
from diffulex.loading.source import Index
from diffulex.models.config_file import ConfigFile
from diffulex.models.families import detect_family

Size = tuple[int, ...]


class _Listing:
    """A tensor source that only notes what it is asked for."""

    names = ()

    def __init__(self) -> None:
        self.sizes: dict[str, Size] = {}

    def copy(self, name: str, shape: Size, index: Index, out: Tensor) -> None:
        self.sizes[name] = shape


def tensor_sizes(config: Mapping[str, Any]) -> dict[str, Size]:
    """The name and size of each tensor in a checkpoint with this config.json."""
    file, listing = ConfigFile(dict(config)), _Listing()
    architecture = detect_family(file).architecture(file)
    build_model(architecture, listing, ops=select_ops("cpu", "torch"), device="meta", dtype=torch.float32)
    return listing.sizes


def write_random_checkpoint(
    folder: Path, config: Mapping[str, Any], tokenizer: Tokenizer, draw: Callable[[str, Size, torch.Generator], Tensor]
) -> None:
    """`draw` makes up each tensor."""
    write_without_weights(folder, config, tokenizer)
    generator = torch.Generator().manual_seed(0)
    tensors = {name: draw(name, size, generator) for name, size in tensor_sizes(config).items()}
    save_file(tensors, folder / "model.safetensors")


def write_without_weights(folder: Path, config: Mapping[str, Any], tokenizer: Tokenizer) -> None:
    """The tokenizer must have the token <eos>."""
    folder.mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(dict(config)))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
