"""New weights for a running model: reading them from what the user gave, and fitting them to the model's names."""

import functools
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from diffulex.contract.errors import UsageError
from diffulex.loading.adapter import ADAPTER_CONFIG, adapter_info, inspect_adapter
from diffulex.loading.checkpoint import Tensors, has_weights, open_adapter, open_checkpoint
from diffulex.loading.files import read_config
from diffulex.loading.hub import locate
from diffulex.loading.inspection import check_base, require
from diffulex.loading.source import check_shape, some_of
from diffulex.loading.tensor_files import Stored, unwrapped
from diffulex.loading.weights import is_in_order
from diffulex.models.config_file import ConfigFile
from diffulex.models.decoder import Decoder
from diffulex.models.families import family_named
from diffulex.models.inspected import AdapterInfo, Location, ModelInfo
from diffulex.models.reader import MatrixPlace

Source = str | os.PathLike[str] | nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
Base = Location | dict[str, Tensor]
"""A whole checkpoint, which each process reads for itself, or any tensors under their checkpoint names."""

_ADAPTER_NAME = re.compile(r"(?<=\.lora_[AB])\.[^.]+(?=\.(weight|bias)$)")
_STACKED = re.compile(r"(.*)\.(gate_up_proj|gate_proj|up_proj|down_proj)")


@dataclass(frozen=True)
class NewWeights:
    owner: str
    """What to call them in an error."""
    base: Base = field(default_factory=dict)
    lora: dict[str, Tensor] = field(default_factory=dict)
    """An adapter's tensors, as peft saves them."""
    adapter: AdapterInfo | None = None
    """Its config, if the source has one. Then `lora` is the whole adapter."""

    def on_cpu(self) -> "NewWeights":
        moved = functools.cache(Tensor.cpu)  # Tied tensors stay one.
        base = self.base if isinstance(self.base, Location) else {n: moved(t) for n, t in self.base.items()}
        return replace(self, base=base, lora={name: moved(tensor) for name, tensor in self.lora.items()})


def read_weights(source: Source, model: ModelInfo, what: str) -> NewWeights:
    """Tensors in memory are not copied. `what` names a folder that is missing."""
    if model.offers is not None:
        raise UsageError(
            f"{model.name} runs as a torch module, which takes neither adapters nor updates from the engine. Change "
            "the module's own parameters between steps: nothing that it computed is cached."
        )
    if isinstance(source, str | os.PathLike):
        return _of_files(locate(os.fspath(source), what), model)
    if isinstance(source, nn.Module):
        adapted = next((module for module in source.modules() if hasattr(module, "peft_config")), None)
        return _of_pairs("The module", source.state_dict().items()) if adapted is None else _of_peft(adapted)
    if isinstance(source, Tensor) or not isinstance(source, Iterable):
        raise UsageError(f"Give a folder, a Hub id, a module or (name, tensor) pairs, not {type(source).__name__}.")
    return _of_pairs("The update", source.items() if isinstance(source, Mapping) else source)


def read_adapter(info: AdapterInfo) -> NewWeights:
    files = open_adapter(info.location)
    tensors = {name: each.rows(0, (*each.shape, 1)[0]) for name, each in files.stored.items()}
    return NewWeights(files.owner, lora=tensors, adapter=info)


def fitted(owner: str, base: Base, model: Decoder) -> Tensors:
    """The tensors under the names of the model's `places`. Any that it can't take is an error."""
    places, names = model.places, model.architecture.names
    stored = dict(open_checkpoint(base).stored) if isinstance(base, Location) else in_memory(base)
    head, embedding = f"{names.head}.weight", f"{names.embedding}.weight"
    placed = {id(stored[name]) for name in stored.keys() & places.keys()}
    for name in stored.keys() - places.keys():
        tensor = stored.pop(name)
        if name == head:
            if (other := stored.setdefault(embedding, tensor)) is not tensor and not tensor.equals(other):
                raise UsageError(f"{owner} has a {head} that differs from {embedding}, but the model ties the two.")
        elif (stack := _STACKED.fullmatch(name)) and f"{stack[1]}.0.down_proj.weight" in places and tensor.shape[2:]:
            stored |= _unstacked(stack[1], stack[2], tensor)
        elif id(tensor) not in placed and not any(fnmatchcase(name, pattern) for pattern in names.ignored):
            stored[name] = tensor
    if left := stored.keys() - places.keys():
        raise UsageError(f"{owner} has tensors that the model has no place for: {some_of(left)}.")
    if isinstance(base, Location) and (missing := places.keys() - stored.keys()):
        raise UsageError(f"{owner} lacks {some_of(missing)}. For a subset, give (name, tensor) pairs.")
    for name, tensor in stored.items():
        check_shape(owner, name, tensor.shape, places[name][0].shape)
        if isinstance(base, Location):
            tensor.rows(0, 1)  # Only reading shows that it doesn't hold floats.
        # Rounding its weights again, in other groups, would double their error.
        if tensor.coded and not all(is_in_order(p, tensor.coded) for p in places[name] if isinstance(p, MatrixPlace)):
            raise UsageError(f"{owner} has {name} in another activation order than the model. Start an engine on it.")
    return Tensors(owner, stored)


def in_memory(tensors: Mapping[str, Tensor]) -> dict[str, Stored]:
    """Names of one tensor get one object."""
    stored = {id(each): Stored(tuple(each.shape), functools.partial(_rows, each)) for each in tensors.values()}
    return {name: stored[id(tensor)] for name, tensor in tensors.items()}


def _of_files(location: Location, model: ModelInfo) -> NewWeights:
    if (location.folder / ADAPTER_CONFIG).exists() and not has_weights(location):
        info = inspect_adapter(location)
        check_base(info, model.location, read_config(model.location.folder / "config.json", optional=True))
        return read_adapter(info)
    owner = f"The checkpoint {location.name}"
    if (location.folder / "config.json").exists():
        theirs = family_named(model.family).architecture(read_config(location.folder / "config.json"))
        ours = model.architecture
        if differing := [each.name for each in fields(ours) if getattr(ours, each.name) != getattr(theirs, each.name)]:
            raise UsageError(f"{owner} is another network: by its config.json it differs in {', '.join(differing)}.")
    elif not has_weights(location):
        require(location, ADAPTER_CONFIG, "a checkpoint, nor an adapter")
    return NewWeights(owner, location)


def _of_peft(model: Any) -> NewWeights:
    """Its active adapter, and as much of its base as is being trained."""
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise UsageError(f"The peft model has {len(active)} active adapters. Choose one with its set_adapter.")
    values = json.loads(json.dumps(model.peft_config[active[0]].to_dict(), default=sorted))  # as it would be saved
    location = Location(name="of the peft model", folder=Path())
    info = adapter_info(location, ConfigFile(values, "The peft model's config"))
    # get_peft_model_state_dict compares each name with each module's, which takes ten times as long as the update.
    pattern = re.compile(rf"(\.(?:lora_\w+|modules_to_save|trainable_tokens_delta))\.{re.escape(active[0])}(?=\.|$)")
    owner, own, trained = f"The adapter {location.name}", [], []
    for name, tensor in model.state_dict(keep_vars=True).items():
        if (saved := pattern.sub(r"\1", name)) != name:
            own.append((saved, tensor))
        elif tensor.requires_grad and ".lora_" not in name:
            trained.append((name, tensor))
    return NewWeights(owner, _of_pairs(owner, trained).base, _checked(owner, own), info)


def _of_pairs(owner: str, pairs: Iterable[Any]) -> NewWeights:
    tensors = _checked(owner, pairs)
    base = {name.replace(".base_layer.", "."): each for name, each in tensors.items() if ".lora_" not in name}
    return NewWeights(owner, base, {name: each for name, each in tensors.items() if ".lora_" in name})


def _checked(owner: str, pairs: Iterable[Any]) -> dict[str, Tensor]:
    """By the name in a file. Views of the very same values become one tensor."""
    tensors, seen = dict[str, Tensor](), dict[object, Tensor]()
    for pair in pairs:
        match pair:
            case (str(given), Tensor() as tensor):
                name = _ADAPTER_NAME.sub("", unwrapped(given))
            case _:
                raise UsageError(f"{owner} must consist of (name, tensor) pairs, as named_parameters() gives them.")
        if name in tensors:
            raise UsageError(f"{owner} has {name} twice.")
        if tensor.is_meta or type(tensor.data) is not Tensor or tensor.layout != torch.strided:
            raise UsageError(f"{owner} has {name} without its values. Gather sharded or offloaded weights first.")
        if not tensor.is_floating_point() or tensor.itemsize == 1:
            raise UsageError(f"{owner} has {name} in {tensor.dtype}. Give floats of 16 bits or more.")
        view = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
        tensors[name] = seen.setdefault(view, tensor.detach())
    return tensors


def _unstacked(path: str, stack: str, tensor: Stored) -> dict[str, Stored]:
    """transformers stacks the experts that a checkpoint has apart."""
    parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
    height = -(-tensor.shape[1] // len(parts))

    def rows(expert: int, first: int, start: int, stop: int) -> Tensor:
        return tensor.rows(expert, expert + 1)[0, first + start : first + stop]

    return {
        f"{path}.{expert}.{part}.weight": Stored(
            (min(height, tensor.shape[1] - index * height), *tensor.shape[2:]),
            functools.partial(rows, expert, index * height),
        )
        for expert in range(tensor.shape[0])
        for index, part in enumerate(parts)
    }


def _rows(tensor: Tensor, start: int, stop: int) -> Tensor:
    return tensor[start:stop]
