"""The model families, and how a config selects one."""

import dataclasses
import importlib
import pkgutil
import re
from types import MappingProxyType

from diffulex.contract.errors import UsageError, unknown
from diffulex.models.config_file import ConfigFile
from diffulex.models.families.llama import LLAMA
from diffulex.models.families.masked_lm import MASKED_LM, is_masked_lm
from diffulex.models.families.qwen import QWEN2, QWEN3
from diffulex.models.family import Family
from diffulex.plugins import registry

_FILES = [importlib.import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)]
_ALL = {each.name: each for file in _FILES for each in vars(file).values() if isinstance(each, Family)}
FAMILIES = MappingProxyType(dict(sorted(_ALL.items())))
"""Every one that a file of this folder declares."""
_WRAPPER = re.compile(r"OptimizedModule$|PeftModel|LoraModel$|\w*DataParallel$|DeepSpeedEngine$|CheckpointWrapper$")
_OF_DIFFUSION = re.compile(r".*(mask|diffusion|bidirectional).*|block_(size|length)|bd_size|dlm_.*")


def family_named(name: str) -> Family:
    """A built-in family, one of another package's entry points, or `path/to/file.py:NAME`."""
    if name in FAMILIES:
        return FAMILIES[name]
    if registry.names_a_file(name):
        found = registry.from_file(name, Family, "family")
    elif name in (others := registry.family_entry_points()):
        found = others[name].load()
    else:
        raise unknown("model_name", name, [*FAMILIES, *others], field="model_name")
    if not isinstance(found, Family):
        raise UsageError(f"{name} is not a diffulex.models.Family.", field="model_name")
    return dataclasses.replace(found, name=name)


def detect_family(config: ConfigFile) -> Family:
    """Go by `architectures` where there is one, since different networks share a `model_type`."""
    # A model that is saved inside a training wrapper goes by the wrapper's name, or FSDP puts its own in front.
    architectures = [name.removeprefix("FSDP") for name in config.texts("architectures") if not _WRAPPER.match(name)]
    model_type = config.text("model_type", "")
    families = [family_named(name) for name in (*FAMILIES, *registry.family_entry_points())]
    for family in families:
        if architectures[0] in family.architectures if architectures else model_type in family.model_types:
            # transformers writes the name of the class that a model was trained in, but leaves `auto_map` alone.
            own = _own_classes(config) if family in (LLAMA, QWEN2, QWEN3) else set()
            diffusing = (other for other in families if other.strategies != family.strategies)
            return next((other for other in diffusing if own & {*other.architectures}), family)
    if is_masked_lm(config):
        return MASKED_LM
    found = f"the architecture {architectures[0]!r}" if architectures else f"the model_type {model_type!r}"
    raise config.error(
        f"{found} is not supported. Load it yourself and pass the module, write a family file for it, or, if it "
        "computes the same as a known family, set model_name to one of: " + ", ".join(FAMILIES)
    )


def check_autoregressive(family: Family, config: ConfigFile, generation: ConfigFile) -> None:
    """A diffusion model that was saved under an autoregressive class would run as one, and write nonsense."""
    if family not in (LLAMA, QWEN2, QWEN3):
        return
    settings = [*config.values.items(), *generation.values.items()]
    signs = {key for key, value in settings if _OF_DIFFUSION.fullmatch(key) and not (value is None or value is False)}
    signs |= {"is_causal"} if ("is_causal", False) in settings else set()
    signs |= {f"the class {name}" for name in _own_classes(config) - {*family.architectures}}
    model_type = config.text("model_type", "")
    if any(model_type in other.model_types for other in FAMILIES.values() if other.strategies != family.strategies):
        signs.add(f"the model_type {model_type}")
    if signs:
        raise UsageError(
            f"{config.origin} names the autoregressive {family.name}, but comes with {', '.join(sorted(signs))}, as a "
            f"diffusion model would. Set model_name to the family that it was trained as: {', '.join(FAMILIES)}.",
            field="model_name",
        )


def _own_classes(config: ConfigFile) -> set[str]:
    """The model classes in the checkpoint's own code."""
    classes = config.section("auto_map")
    classes.read.update(classes.values)
    keys = ("AutoModel", "AutoModelForCausalLM", "AutoModelForMaskedLM")
    return {classes.text(key).rpartition(".")[2] for key in keys if key in classes}
