"""The tensors of a checkpoint or an adapter, in one file or in shards."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from diffulex.contract.errors import UsageError
from diffulex.loading.files import read_config
from diffulex.loading.hub import fetch
from diffulex.loading.quantized import decoded
from diffulex.loading.schemes import read_scheme
from diffulex.loading.source import Index, check_shape
from diffulex.loading.tensor_files import Stored, read_tensors, unwrapped
from diffulex.models.inspected import Location

INDEX = "model.safetensors.index.json"
_CHECKPOINT_FILES = ("model.safetensors", INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_VARIANTS = ("*model.*.index.*.json", "model.*.safetensors", "pytorch_model.*.bin", "gptq_model-*.safetensors")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_CHUNK_BYTES = 16 << 20


@dataclass(frozen=True)
class Tensors:
    """A tensor source that copies a few megabytes at a time."""

    owner: str
    stored: Mapping[str, Stored]

    @property
    def names(self) -> Collection[str]:
        return self.stored.keys()

    def get(self, name: str, shape: tuple[int, ...]) -> Stored:
        check_shape(self.owner, name, self.stored[name].shape if name in self.stored else None, shape)
        return self.stored[name]

    def copy(self, name: str, shape: tuple[int, ...], index: Index, out: Tensor) -> None:
        stored = self.get(name, shape)
        first, stop, _ = index[0].indices(shape[0])
        rows = max(1, _CHUNK_BYTES // (4 * math.prod(shape[1:])))
        for start in range(first, stop, rows):
            end = min(start + rows, stop)
            out[start - first : end - first].copy_(stored.rows(start, end)[(slice(None), *index[1:])])


def has_weights(location: Location) -> bool:
    """Whether it is a whole model. Some trainers save the base's config.json beside an adapter."""
    may_have = location.revision is None or location.holds(["config.json"])
    return may_have and _first_of(_checkpoint_files(location), location, optional=True) is not None


def open_checkpoint(location: Location) -> Tensors:
    """A quantised checkpoint reads like the float one that it stands for."""
    scheme = read_scheme(location.folder)
    tensors = _open(f"The checkpoint {location.name}", location, _checkpoint_files(location))
    return tensors if scheme is None else Tensors(tensors.owner, decoded(tensors.owner, tensors.stored, scheme))


def open_adapter(location: Location) -> Tensors:
    return _open(f"The adapter {location.name}", location, _ADAPTER_FILES)


def _checkpoint_files(location: Location) -> Sequence[str]:
    """The names to try, in transformers' order. A variant, such as model.fp16.safetensors, counts if it is alone."""
    config = read_config(location.folder / "config.json", optional=True)
    if "transformers_weights" in config:
        return [config.text("transformers_weights")]
    variants = sorted(path.name for each in _VARIANTS for path in location.folder.glob(each) if "-of-" not in path.name)
    if len(variants) > 1 and not location.holds(_CHECKPOINT_FILES):
        raise config.error(f"there are weights in {' and '.join(variants)}. Name one under transformers_weights")
    return [*_CHECKPOINT_FILES, *variants]


def _first_of(choices: Sequence[str], location: Location, optional: bool = False) -> str | None:
    """A repository may have its weights in several formats, so no more is fetched than the first."""
    at_hand = (file for file in choices if (location.folder / file).exists())
    fetched = (file for file in choices if (fetch(location, [file], optional=optional) / file).exists())
    return next(at_hand, None) or next(fetched, None)


def _open(owner: str, location: Location, choices: Sequence[str]) -> Tensors:
    if (first := _first_of(choices, location)) is None:
        raise UsageError(f"{owner} lacks {choices[0]}.{_unfinished(location)}")
    files = [first]
    if first.endswith(".json"):
        index = read_config(fetch(location, files) / first)
        weight_map = index.section("weight_map")
        if not weight_map.values:
            raise index.error("weight_map is missing")
        files = sorted({weight_map.text(name) for name in weight_map.values})
    folder = fetch(location, files)
    if missing := [file for file in files if not (folder / file).is_file()]:
        raise UsageError(f"{owner} lacks {', '.join(missing)}.")
    stored, places = {}, dict[str, str]()
    for file in files:
        for saved_name, tensor in read_tensors(folder / file).items():
            if (name := unwrapped(saved_name)) in stored:
                raise UsageError(f"{owner} has {name} in both {places[name]} and {file}.")
            stored[name], places[name] = tensor, file
    return Tensors(owner, stored)


def _unfinished(location: Location) -> str:
    """What a trainer has left in place of the weights."""
    signs = {
        "*-of-*": "It has shards but no index of them, so it was not saved or copied to the end.",
        "pytorch_model_fsdp*": "It has FSDP's shards: join them with `accelerate merge-weights`.",
        "global_step*": "It has DeepSpeed's shards: join them with the zero_to_fp32.py beside them.",
    }
    return next((f" {advice}" for pattern, advice in signs.items() if location.holds([pattern])), "")
