"""Turns what the user asked for into the finished, immutable settings of an engine."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch import nn

from diffulex.contract.engine_options import EngineOptions, WeightOptions
from diffulex.contract.errors import UnfitStrategyError, UsageError, unknown, warn
from diffulex.contract.options import options_of
from diffulex.contract.strategy import Strategy
from diffulex.devices import choose_device
from diffulex.loading.inspection import inspect_model
from diffulex.loading.torch_modules import inspect_own_module, placed_like
from diffulex.models.inspected import ModelInfo
from diffulex.plugins import registry

DEFAULT_MAX_MODEL_LEN = 4096


@dataclass(frozen=True)
class Config:
    model: ModelInfo
    options: EngineOptions
    """With `device`, `dtype`, `max_model_len`, `model_name` and `mask_token_id` filled in."""
    decoding_strategy: str | type
    decoding_options: Mapping[str, Any]
    """Only those that the user gave."""
    given: frozenset[str]
    """The names of all options that the user gave."""

    @property
    def max_model_len(self) -> int:
        assert self.options.max_model_len is not None
        return self.options.max_model_len

    @functools.cached_property
    def _own_class(self) -> type[Strategy[Any]]:
        # Found once, so that editing a strategy's file doesn't change a running engine.
        return registry.find_strategy(self.decoding_strategy)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_own_class"}

    def strategy(self, name: str | type | None = None, options: Mapping[str, Any] | None = None) -> Strategy[Any]:
        """The engine's strategy, or a request's. The engine's options carry over to the same strategy only."""
        name = self.decoding_strategy if name is None else name
        cls = self._own_class if name == self.decoding_strategy else registry.find_strategy(name)
        label = _label(name)
        if reason := _refusal(cls, self.model):
            raise _refused(label, self.model, reason)
        declared = options_of(cls)
        values = {key: value for key, value in self.model.strategy_defaults.items() if key in declared}
        values |= {**(self.decoding_options if cls is self._own_class else {}), **(options or {})}
        for key in values:
            if key not in declared:
                raise _misplaced(key, label, list(declared), [])
        if missing := [key for key in declared if key not in values and declared[key].default is dataclasses.MISSING]:
            raise UsageError(f"The strategy {label} needs a value for {', '.join(missing)}.")
        strategy = cls(**values)
        if lacking := self.model.lacks(strategy.needs()):
            raise _refused(label, self.model, f"with these options it needs {lacking}, which this torch module lacks")
        block = self.model.routing_block
        if block > 1 and (size := vars(strategy).get("block_size", block)) != block:
            raise UsageError(
                f"block_size must be {block}, not {size}: {self.model.name} routes by blocks of that size.",
                field="block_size",
            )
        return strategy

    def warn_if_untrained(self, name: str | type) -> None:
        if isinstance(name, str) and name not in self.model.trained_for and registry.is_built_in(name):
            trained = ", ".join(sorted(self.model.trained_for))
            warn(f"{self.model.name} was not trained for the strategy {name}, only for {trained}.")

    def shares_weights_with(self, other: "Config") -> bool:
        return self.shares_base_with(other) and self.model.adapter == other.model.adapter

    def shares_base_with(self, other: "Config") -> bool:
        """Whether they differ at most in adapters that were not asked to be merged."""
        mine, theirs = vars(self.options), vars(other.options)
        files = ("location", "architecture", "code", *["adapter"] * self.options.pre_merge_lora)
        same_files = all(vars(self.model)[name] == vars(other.model)[name] for name in files)
        return same_files and all(
            mine[name] == theirs[name] for name in options_of(WeightOptions).keys() - {"lora_path"}
        )

    def settings(self) -> dict[str, tuple[Any, str]]:
        """Each effective option with its origin: "given", "default", or what it was worked out from."""
        values = {"decoding_strategy": _label(self.decoding_strategy), **vars(self.strategy()), **vars(self.options)}
        derived = dict.fromkeys([*self.model.strategy_defaults, "decoding_strategy"], "checkpoint")
        derived |= {"device": "machine", "dtype": "machine", **self.model.origins}
        if self.max_model_len < DEFAULT_MAX_MODEL_LEN:
            derived["max_model_len"] = "checkpoint"
        return {key: (values[key], "given" if key in self.given else derived.get(key, "default")) for key in values}


def resolve_config(model: str | nn.Module, options: Mapping[str, Any], *, local: bool = True) -> Config:
    """Check every option and fill in the rest from the checkpoint. No weight is read.

    Unless `local`, another machine will run the model, so this one need not have the device.
    """
    engine_names = [*options_of(EngineOptions), "decoding_strategy"]
    asked = EngineOptions(**{key: options[key] for key in options if key in options_of(EngineOptions)})
    rest = {key: options[key] for key in options if key not in engine_names}
    name = options.get("decoding_strategy")
    if name is not None:
        _check_names(rest, name, engine_names)  # before anything is downloaded
    name_given, model = model, _own_module(model) if isinstance(model, str) and ".py:" in model else model
    asked = asked if isinstance(model, str) else placed_like(model, asked)
    device = choose_device(asked.device, local=local and asked.ray_address is None)
    if isinstance(model, str):
        info = inspect_model(model, asked)
    else:
        info = inspect_own_module(model, asked, name is not None and registry.find_strategy(name).needs_shift)
        if isinstance(name_given, str):
            info = dataclasses.replace(info, name=name_given, code=registry.code_of(name_given))
    if name is None:
        # A torch module may lack what the family's first choice needs.
        trained = [info.default_strategy, *sorted(info.trained_for)] if info.offers is not None else []
        name = next((each for each in trained if _runs_on(each, info)), info.default_strategy)
        _check_names(rest, name, engine_names)
    if asked.max_model_len is not None and asked.max_model_len > info.max_positions:
        warn(f"max_model_len {asked.max_model_len} is lowered to the model's limit of {info.max_positions}.")
    resolved = dataclasses.replace(
        asked,
        model_name=info.family,
        mask_token_id=info.mask_token_id,
        device=device,
        dtype=asked.dtype or ("float32" if device == "cpu" else info.dtype),
        max_model_len=min(asked.max_model_len or DEFAULT_MAX_MODEL_LEN, info.max_positions),
    )
    given = frozenset(key for key in options if options[key] is not None or key in rest)
    config = Config(info, resolved, name, rest, given)
    config.strategy()
    config.warn_if_untrained(name)
    return config


def _own_module(name: str) -> nn.Module:
    """The module that a function in the user's file returns. It is loaded again only when that file changes."""
    return _loaded(registry.from_file(name, FunctionType, "function"), name)


@functools.lru_cache(maxsize=1)
def _loaded(load: Any, name: str) -> nn.Module:
    if not isinstance(module := load if isinstance(load, nn.Module) or not callable(load) else load(), nn.Module):
        raise UsageError(f"{name} must return a torch module, not {type(module).__name__}.")
    return module


def _label(name: str | type) -> str:
    return name if isinstance(name, str) else name.__name__


def _refused(label: str, model: ModelInfo, reason: str) -> UsageError:
    valid = ", ".join(name for name in registry.strategy_names() if _runs_on(name, model))
    why = f"{model.name}: {reason}"
    return UnfitStrategyError(f"The strategy {label} cannot run {why}. Valid choices: {valid}.", why=why)


def _runs_on(name: str, model: ModelInfo) -> bool:
    """With its default options."""
    cls = registry.find_strategy(name)
    has_defaults = all(option.default is not dataclasses.MISSING for option in options_of(cls).values())
    return not _refusal(cls, model) and not (model.offers is not None and has_defaults and model.lacks(cls().needs()))


def _refusal(strategy: type[Strategy[Any]], model: ModelInfo) -> str | None:
    if strategy.needs_self_conditioning != model.self_conditioned:
        return "a self-conditioned model and its strategy need each other"
    if strategy.needs_shift and model.alignment != "shift" and not model.also_shifted:
        return "it needs a model that predicts the next position"
    if model.routing_block > 1 and not strategy.whole_blocks:
        return f"the model routes whole blocks of {model.routing_block} positions, which this strategy doesn't keep to"
    if strategy.needs_mask and model.mask_token_id is None:
        return "it needs a mask token, and the checkpoint names none (set mask_token_id)"
    return None


def _check_names(options: Mapping[str, Any], strategy: str | type, engine_names: list[str]) -> None:
    declared = list(options_of(registry.find_strategy(strategy)))
    for key in options:
        if key not in declared:
            raise _misplaced(key, _label(strategy), declared, engine_names)


def _misplaced(key: str, label: str, declared: list[str], others: list[str]) -> UsageError:
    owners = [name for name in registry.strategy_names() if key in options_of(registry.find_strategy(name))]
    if not owners:
        hint = "`diffulex.compat.from_original` translates the original Diffulex's options."
        return UsageError(f"{unknown('option', key, declared + others)} {hint}", field=key)
    return UsageError(
        f"The option {key!r} does not apply to the strategy {label}, which takes {', '.join(declared) or 'none'}. "
        f"It belongs to {', '.join(owners)}.",
        field=key,
    )
