"""One decoder, and a short declaration for each model family. These names are all that a family's file needs."""

from diffulex.models.architecture import (
    Architecture,
    AttentionSpec,
    BlockRouting,
    ExpertsSpec,
    GroupedRouting,
    LayerSpec,
    SoftmaxRouting,
    TensorNames,
)
from diffulex.models.config_file import ConfigFile
from diffulex.models.decoder import Decoder
from diffulex.models.families import family_named
from diffulex.models.families.llama import llama_layout
from diffulex.models.family import Family
from diffulex.models.parts import Build
from diffulex.models.reader import Submatrix
from diffulex.models.rope import read_rope

__all__ = [
    "Architecture",
    "AttentionSpec",
    "BlockRouting",
    "Build",
    "ConfigFile",
    "Decoder",
    "ExpertsSpec",
    "Family",
    "GroupedRouting",
    "LayerSpec",
    "SoftmaxRouting",
    "Submatrix",
    "TensorNames",
    "family_named",
    "llama_layout",
    "read_rope",
]
