"""What a model family declares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from diffulex.models.architecture import Architecture
from diffulex.models.config_file import ConfigFile


def trained_block_size(config: ConfigFile, generation: ConfigFile) -> dict[str, Any]:
    return config.pick(block_size="bd_size") | config.pick(block_size="block_size")


@dataclass(frozen=True, kw_only=True)
class Family:
    """A kind of checkpoint: how its config describes a network, and how that network is decoded."""

    name: str
    """As the option `model_name` takes it."""
    architectures: tuple[str, ...] = ()
    """Entries of `architectures` in config.json that identify the family."""
    model_types: tuple[str, ...] = ()
    """Values of `model_type` that identify it when config.json has no `architectures`."""
    architecture: Callable[[ConfigFile], Architecture]
    """Gives the network that a config.json describes."""
    inert_keys: tuple[str, ...] = ()
    """Glob patterns of the keys in config.json that have no effect in the authors' code, or that `architecture` reads
    only sometimes. Any other key that it doesn't read is reported."""
    alignment: Literal["shift", "no_shift"]
    """Position p is predicted by row p - 1, or by row p."""
    also_shifted: bool = False
    """Its masks are read in place, but under causal attention its rows predict the next position."""
    strategies: tuple[str, ...]
    """The built-in strategies that it was trained for. The first is the default."""
    keyed_strategies: tuple[tuple[str, str], ...] = ()
    """Pairs of a key and a strategy. If config.json has the key, the strategy comes before the others."""
    adapter_strategies: tuple[str, ...] = ()
    """Strategies that it learns from an adapter. One that an adapter's name mentions becomes the default."""
    draft_adapter: str | None = None
    """The subfolder of an adapter that comes with the checkpoint, and is only for a strategy's drafts."""
    block_size: int | None = None
    """The trained block size, for checkpoints that don't state theirs."""
    strategy_defaults: Callable[[ConfigFile, ConfigFile], dict[str, Any]] = trained_block_size
    """Option values from config.json and generation_config.json."""
    auto_tokenizer: bool = False
    """transformers runs this family itself, so `model_type` has its say in the tokenizer's class."""
    mask_token: str | None = None
    """The mask's spelling, for a tokenizer that doesn't declare one."""
    mask_token_id: int | None = None
    """The mask's id, if no file gives it."""
    stop_tokens: tuple[str, ...] = ()
    """Tokens that end a text or a turn although the checkpoint's files may not say so."""
    stop_texts: tuple[str, ...] = ()
    """Strings that end a text, where no token does."""
