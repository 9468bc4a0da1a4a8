"""The masked language models that transformers implements, which run as its own modules."""

import warnings
from dataclasses import replace
from typing import Any

import torch

from diffulex.models.config_file import ConfigFile
from diffulex.models.family import Family
from diffulex.models.torch_module import ModuleArchitecture


def is_masked_lm(config: ConfigFile) -> bool:
    """Whether transformers has the checkpoint's class, so that none of the checkpoint's code is needed."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    own = MODEL_FOR_MASKED_LM_MAPPING_NAMES.get(config.text("model_type", ""))
    return own is not None and own.endswith("ForMaskedLM") and config.texts("architectures")[:1] in ([], [own])


def _masked_lm(config: ConfigFile) -> ModuleArchitecture:
    from transformers import AutoConfig, AutoModelForMaskedLM

    if not is_masked_lm(config):
        raise config.error("it is not a masked language model that transformers implements")
    values: dict[str, Any] = {key: value for key, value in config.values.items() if key != "auto_map"}
    stock = AutoConfig.for_model(**values)
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        empty = AutoModelForMaskedLM.from_config(stock)
    return ModuleArchitecture(
        hidden_size=stock.hidden_size,
        vocab_size=stock.vocab_size,
        max_positions=positions_of(empty),
        count=empty.num_parameters(),
        offers=frozenset({"full"}),
    )


def positions_of(module: torch.nn.Module) -> int:
    """The longest text. RoBERTa and its kin count positions from after their padding id."""
    config = getattr(module, "config", None)
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_sequence_length", None) or 4096
    tables = (each for name, each in module.named_modules() if name.endswith("position_embeddings"))
    skipped = next((getattr(each, "padding_idx", None) for each in tables), None)
    return stated - (0 if skipped is None else skipped + 1)


MASKED_LM = Family(
    name="masked_lm",
    architecture=_masked_lm,
    inert_keys=("*",),  # transformers reads them
    alignment="no_shift",
    strategies=("semi_ar", "timestep"),
    strategy_defaults=lambda config, generation: {},
    auto_tokenizer=True,
)

# Its chat models end a reply with this text, which is no token.
MODERNBERT = replace(
    MASKED_LM,
    name="modernbert",
    architectures=("ModernBertForMaskedLM",),
    model_types=("modernbert",),
    stop_texts=("[/Answer]",),
)
