"""Models that run as torch modules: the user's own, and transformers' masked language models."""

import contextlib
import dataclasses
from typing import Any, cast

import torch
from torch import nn

from diffulex.contract.engine_options import EngineOptions
from diffulex.contract.errors import UsageError
from diffulex.loading.checkpoint import open_checkpoint
from diffulex.loading.hub import locate
from diffulex.loading.inspection import describe, refuse_options
from diffulex.loading.source import some_of
from diffulex.models.config_file import ConfigFile
from diffulex.models.families import detect_family, family_named
from diffulex.models.families.masked_lm import MASKED_LM, positions_of
from diffulex.models.family import Family
from diffulex.models.inspected import ModelInfo
from diffulex.models.torch_module import Module, ModuleArchitecture
from diffulex.plugins import registry


def placed_like(module: nn.Module, options: EngineOptions) -> EngineOptions:
    """The options with the module's device and dtype. It is the user's, so we neither move nor convert it."""
    first = next((each for each in module.parameters() if each.is_floating_point()), torch.zeros(0))
    own: dict[str, Any] = {"device": str(first.device), "dtype": str(first.dtype).removeprefix("torch.")}
    own["device"] = own["device"].replace("mps:0", "mps")
    for name, value in own.items():
        if getattr(options, name) not in (None, value, value.partition(":")[0]):
            raise UsageError(f"{name} is {getattr(options, name)}, but the module's is {value}. Use its `to` first.")
    return dataclasses.replace(options, **own)


def inspect_own_module(module: nn.Module, options: EngineOptions, needs_shift: bool) -> ModelInfo:
    """The class of a causal model doesn't say how its weights were trained. One with a mask counts as unshifted."""
    refuse_options(options, "revision", "data_parallel_size", "ray_address")
    named = None if options.model_name is None else family_named(options.model_name)
    config, family, architecture = _tried(module, named)
    if not (origin := options.tokenizer_path or config.text("_name_or_path", "")):
        raise UsageError(
            "A module needs tokenizer_path: the Hub id or folder of its tokenizer.", field="tokenizer_path"
        )
    location, stock = locate(origin, "tokenizer"), getattr(module, "generation_config", None)
    generation = ConfigFile({"eos_token_id": getattr(stock, "eos_token_id", None)})
    info = describe(type(module).__name__, location, config, generation, family, architecture, None, options)
    is_generic = family.name == MASKED_LM.name or family.strategies == ("autoregressive",)
    if named is None and is_generic and family.alignment == "shift":
        denoises = info.mask_token_id is not None and not needs_shift
        alignment, strategy = ("no_shift", "semi_ar") if denoises else ("shift", "autoregressive")
        info = dataclasses.replace(info, alignment=cast(Any, alignment), default_strategy=strategy)
    return dataclasses.replace(info, trained_for=frozenset(registry.strategy_names())) if is_generic else info


def _tried(module: nn.Module, named: Family | None) -> tuple[ConfigFile, Family, ModuleArchitecture]:
    """A module that looks like one of our families takes that family's alignment, tokens and block size."""
    stock = getattr(module, "config", None)
    values = stock.to_dict() if stock is not None and hasattr(stock, "to_dict") else {}
    config, tried = ConfigFile(values, "the module's config"), Module(module)
    family = named
    for guess in (values.get("architectures"), [type(module).__name__], None):
        with contextlib.suppress(UsageError):
            family = family or detect_family(ConfigFile(values | {"architectures": guess}))
    family = family or dataclasses.replace(MASKED_LM, alignment="shift" if tried.is_causal else "no_shift")
    table = tried.table()
    architecture = ModuleArchitecture(
        hidden_size=getattr(table, "embedding_dim", 0),
        vocab_size=tried.vocab_size,
        max_positions=positions_of(module),
        count=sum(each.numel() for each in module.parameters()),
        offers=tried.offers(),
        module=module,
    )
    return config, family, architecture


def load_module(info: ModelInfo, device: torch.device, dtype: torch.dtype) -> nn.Module:
    assert isinstance(info.architecture, ModuleArchitecture)
    if info.architecture.module is not None:
        return info.architecture.module

    from transformers import AutoModelForMaskedLM
    from transformers.utils import logging

    owner = open_checkpoint(info.location).owner  # which fetches the files, and names one that is damaged
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        module, found = AutoModelForMaskedLM.from_pretrained(
            info.location.folder, dtype=dtype, trust_remote_code=False, weights_only=True, output_loading_info=True
        )
    except RuntimeError as error:
        raise UsageError(f"{owner} doesn't fit its config: {error}") from error
    except OSError as error:
        raise UsageError(f"{owner} can't be loaded by transformers: {error}") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
    if found["missing_keys"]:
        raise UsageError(f"{owner} lacks the tensors {some_of(found['missing_keys'])}, which its config calls for.")
    # A checkpoint from pretraining has heads for other objectives too.
    if left := [name for name in found["unexpected_keys"] if "pooler" not in name and "seq_relationship" not in name]:
        raise UsageError(f"{owner} has tensors that the model has no place for: {some_of(left)}.")
    return module.to(device)
