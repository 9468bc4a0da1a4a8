"""An adapter's config, which peft reads, and the network that the adapter makes of its base."""

import dataclasses
import re
import warnings
from typing import TYPE_CHECKING, Any

from diffulex.loading.checkpoint import open_adapter
from diffulex.loading.files import read_config
from diffulex.loading.tensor_files import unwrapped
from diffulex.models.architecture import Architecture
from diffulex.models.config_file import ConfigFile
from diffulex.models.inspected import AdapterInfo, Location

if TYPE_CHECKING:
    from peft import LoraConfig

ADAPTER_CONFIG = "adapter_config.json"
# These change the base by training data or by random numbers, so nobody can repeat them, peft included.
_LOST_INITS = re.compile(r"corda|astra|loftq|lora_ga|pissa_niter_\d+")
_NAMING_MODULES = ("target_modules", "exclude_modules", "modules_to_save", "target_parameters")


def inspect_adapter(location: Location) -> AdapterInfo:
    return adapter_info(location, read_config(location.folder / ADAPTER_CONFIG))


def adapter_info(location: Location, config: ConfigFile) -> AdapterInfo:
    import peft

    config.expect(peft_type="LORA")
    config.whole("r", 8), config.number("lora_alpha", 8)  # peft checks neither
    known = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    if newer := [key for key, value in config.values.items() if value and key not in known]:
        raise config.error(f"the adapter uses {', '.join(newer)}, which peft {peft.__version__} doesn't know")
    if _LOST_INITS.fullmatch(init := str(config.values.get("init_lora_weights"))):
        raise config.error(
            f"init_lora_weights is {init!r}, which changed the base in a way that can't be repeated. Save the merged "
            "model, or a plain LoRA with peft's path_initial_model_for_weight_conversion"
        )
    settings = {key: value for key, value in config.values.items() if key in known}
    for key in _NAMING_MODULES:
        if isinstance(settings.get(key), list):
            settings[key] = [unwrapped(name) for name in config.texts(key)]
    for key in ("rank_pattern", "alpha_pattern"):
        section = config.section(key)
        settings[key] = {
            unwrapped(name): (section.whole if key == "rank_pattern" else section.number)(name)
            for name in section.values
        }
        for pattern in section.values:
            try:
                re.compile(pattern)
            except re.error as error:
                raise section.error(f"{pattern!r} is not a regular expression ({error.msg})") from None
    info = AdapterInfo(
        location=location, base_name=config.text("base_model_name_or_path", "") or None, settings=settings
    )
    try:
        lora_config(info)
    except (ValueError, TypeError, ImportError) as error:
        raise config.error(f"peft refuses it: {str(error).rstrip('.')}") from None
    return info


def lora_config(adapter: AdapterInfo, **changes: Any) -> "LoraConfig":
    import peft

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they are advice on training
        return peft.LoraConfig(**{**adapter.settings, **changes})


def layer_order(adapter: AdapterInfo) -> list[int]:
    """Under `layer_replication`, the base's layer behind each layer. Otherwise empty."""
    return [index for start, end in adapter.settings.get("layer_replication") or () for index in range(start, end)]


def adapted_architecture(base: Architecture, adapter: AdapterInfo) -> Architecture:
    """With the adapter's layers and its size of vocabulary."""
    if order := layer_order(adapter):
        if not 0 <= min(order) <= max(order) < len(base.layers):
            config = read_config(adapter.location.folder / ADAPTER_CONFIG)
            raise config.error(f"layer_replication reaches outside the model's {len(base.layers)} layers")
        base = dataclasses.replace(base, layers=tuple(base.layers[index] for index in order))
    # Only the tensors show a resized vocabulary.
    tables = "|".join(map(re.escape, (base.names.embedding, base.names.head)))
    for name, stored in open_adapter(adapter.location).stored.items():
        if re.fullmatch(rf"({tables})(\.(?!lora_)\w+)*\.weight", name) and stored.shape[1:] == (base.hidden_size,):
            return dataclasses.replace(base, vocab_size=stored.shape[0])
    return base
