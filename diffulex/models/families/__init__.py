"""The model families, and how a config selects one."""

import re
from types import MappingProxyType

from diffulex.errors import unknown
from diffulex.models.config_file import ConfigFile
from diffulex.models.families.a2d import A2D
from diffulex.models.families.diffusion_gemma import DIFFUSION_GEMMA
from diffulex.models.families.dream import DIFFUCODER, DREAM, DREAM_REASONER
from diffulex.models.families.fast_dllm_v2 import FAST_DLLM_V2
from diffulex.models.families.llada import LLADA
from diffulex.models.families.llada2 import LLADA2
from diffulex.models.families.llama import LLAMA
from diffulex.models.families.qwen import QWEN2, QWEN3
from diffulex.models.families.sdar import SDAR, SDAR_MOE
from diffulex.models.families.stable_diffcoder import STABLE_DIFFCODER
from diffulex.models.family import Family

_ALL = (
    A2D,
    DIFFUCODER,
    DIFFUSION_GEMMA,
    DREAM,
    DREAM_REASONER,
    FAST_DLLM_V2,
    LLADA,
    LLADA2,
    LLAMA,
    QWEN2,
    QWEN3,
    SDAR,
    SDAR_MOE,
    STABLE_DIFFCODER,
)
FAMILIES = MappingProxyType({family.name: family for family in _ALL})
_WRAPPER = re.compile(r"OptimizedModule$|PeftModel|LoraModel$|\w*DataParallel$|DeepSpeedEngine$|CheckpointWrapper$")


def family_named(name: str) -> Family:
    if name not in FAMILIES:
        raise unknown("model_name", name, FAMILIES, field="model_name")
    return FAMILIES[name]


def detect_family(config: ConfigFile) -> Family:
    """Go by `architectures` where there is one, since different networks share a `model_type`."""
    # A model that is saved inside a training wrapper goes by the wrapper's name, or FSDP puts its own in front.
    architectures = [name.removeprefix("FSDP") for name in config.texts("architectures") if not _WRAPPER.match(name)]
    model_type = config.text("model_type", "")
    for family in _ALL:
        if architectures[0] in family.architectures if architectures else model_type in family.model_types:
            return family
    found = f"the architecture {architectures[0]!r}" if architectures else f"the model_type {model_type!r}"
    raise config.error(
        f"{found} is not supported. If it computes the same as a known family, set model_name to one of: "
        + ", ".join(FAMILIES)
    )
