"""What the engine knows about a checkpoint before any weight is read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffulex.contract.engine_options import DType
from diffulex.contract.facts import ModelFacts
from diffulex.models.architecture import Architecture
from diffulex.plugins.files import Imported


@dataclass(frozen=True, kw_only=True)
class Location:
    """Where the files of a model, a tokenizer or an adapter are."""

    name: str
    """The Hub id or folder, as the user gave it."""
    folder: Path
    revision: str | None = None
    """For a Hub id, the commit that the small files came from. The weights come from the same one."""
    subfolder: str = ""
    """For files inside a Hub repository: the end of `name` and of `folder` that follows the repository's own."""
    stamp: tuple[tuple[str, int, int, int], ...] = ()
    """For a folder, the name, size and times of each weight file. Saving them again changes it."""

    def holds(self, patterns: Iterable[str]) -> bool:
        """Whether a file at hand matches any of these glob patterns."""
        return any(any(self.folder.glob(pattern)) for pattern in patterns)


@dataclass(frozen=True, kw_only=True)
class AdapterInfo:
    """A LoRA adapter, as its config describes it."""

    location: Location
    base_name: str | None
    """The model that the adapter says it was made for."""
    settings: Mapping[str, Any]
    """The arguments of peft's `LoraConfig`."""


@dataclass(frozen=True)
class Scheme:
    """How a quantised checkpoint holds its matrices, as its config says."""

    name: str
    bits: int
    """Of a weight, in the smallest of its formats."""
    blocks: tuple[tuple[int, int], ...]
    """The outputs and inputs that share a scale, where that is neither one row nor the whole matrix."""
    foreign: Mapping[str, Any] | None = None
    """The config, if no kernel reads the format, so that compressed-tensors must expand the weights to floats."""
    rounded: tuple[str, ...] = ()
    """The kinds of weight, int8 or fp8, whose activations it asks to have rounded to that same kind."""
    packing: str | None = None
    """For the libraries that name their tensors `qweight`: gptq, gptq_v2 or awq."""


@dataclass(frozen=True, kw_only=True)
class ModelInfo(ModelFacts):
    """Resolved once, before any worker starts. Plain and picklable."""

    dtype: DType
    """The dtype to run in on a GPU."""
    default_strategy: str
    trained_for: frozenset[str]
    """Built-in strategies that this checkpoint, with its adapter if any, was trained for."""
    strategy_defaults: Mapping[str, Any]
    """Option values, such as the trained block size, for any strategy that has an option of that name."""
    origins: Mapping[str, str]
    """Where "model_name" and "mask_token_id" came from, in a few words."""
    code: Imported | None = None
    """The file of a family of the user's own. It must come before `architecture`, which may refer to it."""
    architecture: Architecture
    auto_tokenizer: bool = False
    """As in `Family`."""
    location: Location
    tokenizer_location: Location
    adapter: AdapterInfo | None = None
    scheme: Scheme | None = None
