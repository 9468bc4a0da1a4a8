"""Checkpoints of any family with made-up weights, for checking strategies and for timing."""

import json
import math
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
_SHARD_ELEMENTS = 2**27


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
    """`draw` makes up each tensor. One shard at a time is in memory. The tokenizer must have the token <eos>."""
    folder.mkdir(parents=True)
    generator = torch.Generator().manual_seed(0)
    files, elements = {}, 0
    shards: dict[str, dict[str, Size]] = {}
    for name, size in tensor_sizes(config).items():
        files[name] = f"model-{elements // _SHARD_ELEMENTS:05}.safetensors"
        shards.setdefault(files[name], {})[name] = size
        elements += math.prod(size)
    for file, sizes in shards.items():
        save_file({name: draw(name, size, generator) for name, size in sizes.items()}, folder / file)
    tokenizer.save(str(folder / "tokenizer.json"))
    documents = {
        "config.json": dict(config),
        "model.safetensors.index.json": {"metadata": {}, "weight_map": files},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>"},
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
