"""Sorts the tensors that peft saves by what they do, and checks them against the adapter's config."""

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from diffulex.contract.errors import UsageError
from diffulex.loading.checkpoint import Tensors
from diffulex.loading.source import some_of
from diffulex.loading.tensor_files import Stored
from diffulex.models.architecture import Architecture

if TYPE_CHECKING:
    from peft import LoraConfig

PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.*?)(\.base_layer)*\.lora_\w+(\..*)?")
_TOKENS = ".token_adapter.trainable_tokens_delta"
# A state dict that didn't pass through peft's own saving has the adapter's name in it.
_NOISE = re.compile(r"\.default(?=\.|$)|\.modules_to_save(?=\.)")


@dataclass
class AdapterTensors:
    owner: str
    factors: dict[str, dict[str, Stored]] = field(default_factory=dict)
    """By module, its low-rank factors and whatever a variant adds to them, under peft's names."""
    tokens: dict[str, tuple[list[int], Stored]] = field(default_factory=dict)
    """By module, the ids whose rows were trained, and those rows."""
    copies: dict[str, Stored] = field(default_factory=dict)
    """Tensors that take the place of the checkpoint's, under its names."""
    frozen: set[str] = field(default_factory=set)
    """The copies that weren't trained. peft saves the embedding and the head in case they were resized."""


def sort_tensors(files: Tensors, config: "LoraConfig", base: Tensors, architecture: Architecture) -> AdapterTensors:
    names = architecture.names
    if not files.names:
        raise UsageError(f"{files.owner} holds no tensors.")
    own, left = AdapterTensors(files.owner), []
    vocabulary = (f"{names.embedding}.weight", f"{names.head}.weight")
    for saved, tensor in files.stored.items():
        name = _NOISE.sub("", saved).replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")
        plain = name.replace(".token_adapter", "").replace(".base_layer", "")
        if ".original_module." in name:
            continue  # the frozen twin of a module that was trained in full
        if factor := _FACTOR.fullmatch(name):
            own.factors.setdefault(factor[1], {})[PREFIX + name] = tensor
        elif name.endswith(_TOKENS) and (ids := _trained_ids(config, path := name.removesuffix(_TOKENS), architecture)):
            own.tokens[path] = ids, files.get(saved, (len(ids), architecture.hidden_size))
        elif plain in vocabulary:
            own.copies[plain] = tensor
            own.frozen |= set() if _is_saved(config, plain) else {plain}
        elif _is_saved(config, plain) or (config.bias != "none" and plain.endswith(".bias") and plain in base.names):
            own.copies[plain] = tensor
        else:
            left.append(PREFIX + saved)
    if left:
        raise UsageError(f"{own.owner} has tensors that the model has no place for: {some_of(left)}.")
    if missing := _missing(own, config, base, architecture):
        raise UsageError(f"{own.owner} is incomplete. It has nothing for what its config names: {some_of(missing)}.")
    return own


def _trained_ids(config: "LoraConfig", path: str, architecture: Architecture) -> list[int]:
    """A tied head takes the embedding's. An id outside the vocabulary leaves the tensor without a place."""
    ids = config.trainable_token_indices or []
    if isinstance(ids, dict):
        paths = (path, architecture.names.embedding)
        ids = next((each for path in paths for key, each in ids.items() if path.endswith(key)), [])
    is_table = path in (architecture.names.embedding, architecture.names.head)
    return ids if is_table and all(0 <= token < architecture.vocab_size for token in ids) else []


def _is_saved(config: "LoraConfig", name: str) -> bool:
    """Whether the tensor lies in one of `modules_to_save`, which older versions of peft match by any end of a path."""
    return any(f"{module}." in name for module in config.modules_to_save or ())


def _missing(own: AdapterTensors, config: "LoraConfig", base: Tensors, architecture: Architecture) -> list[str]:
    from peft.tuners.tuners_utils import check_target_module_exists

    names = architecture.names
    # The model in training may have stacked its experts, or have lacked the parts that play no part in text.
    ours = (names.layers, names.embedding, names.head, names.final_norm)
    weights = [n for n in base.names if n.startswith(ours) and n.endswith(".weight") and f".{names.experts}." not in n]
    trained = [f".{module}." for module in config.modules_to_save or ()]
    missing = [n for n in {*weights, f"{names.head}.weight"} - own.copies.keys() if any(m in f".{n}" for m in trained)]
    for name in weights if config.target_modules else ():
        path = name.removesuffix(".weight")
        is_absent = len(base.stored[name].shape) == 2 and path not in own.factors and name not in own.copies
        if is_absent and check_target_module_exists(config, path):
            missing.append(path)
    return missing + (["trainable_token_indices"] if config.trainable_token_indices and not own.tokens else [])
