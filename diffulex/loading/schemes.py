"""What the config of a quantised checkpoint says about its weights."""

import math
from collections.abc import Collection
from pathlib import Path

from diffulex.loading.files import read_config
from diffulex.models.config_file import ConfigFile
from diffulex.models.inspected import Scheme

MODELOPT_CONFIG = "hf_quant_config.json"
_MODELOPT = {"NVFP4": Scheme("ModelOpt NVFP4", 4, ((1, 16),)), "FP8": Scheme("ModelOpt FP8", 8, ())}
_FORMATS = {
    "float-quantized": ("float8",),
    "int-quantized": ("int8", "int4"),
    "naive-quantized": ("float8", "int8", "int4"),
    "pack-quantized": ("int8", "int4"),
    "nvfp4-pack-quantized": ("float4",),
}
"""The types of weight that can be read from each format of compressed-tensors."""


def read_scheme(folder: Path) -> Scheme | None:
    """None for a float checkpoint. A scheme that can't be read is an error."""
    config = read_config(folder / "config.json", optional=True)
    if "quantization_config" not in config:
        older = read_config(folder / MODELOPT_CONFIG, optional=True)
        return _modelopt(older) if older.values else None
    section = config.section("quantization_config")
    method = _choice(section, "quant_method", ("compressed-tensors", "modelopt"))
    return _modelopt(section) if method == "modelopt" else _compressed_tensors(section)


def _modelopt(config: ConfigFile) -> Scheme:
    config = config.section("quantization") if "quantization" in config else config
    return _MODELOPT[_choice(config, "quant_algo", tuple(_MODELOPT))]


def _compressed_tensors(config: ConfigFile) -> Scheme:
    for key in ("sparsity_config", "transform_config"):
        if config.section(key).values:
            raise config.error(f"{key} is set, and such quantized weights are not supported")
    _choice(config, "quantization_status", ("compressed",))
    groups, types, blocks, bits = config.section("config_groups"), set(), set(), math.inf
    for group in map(groups.section, groups.values):
        if "weights" not in group:
            continue
        weights, format = group.section("weights"), _choice(group if "format" in group else config, "format", _FORMATS)
        if (name := f"{weights.text('type')}{weights.whole('num_bits')}") not in _FORMATS[format]:
            raise weights.error(f"{name} weights in the format {format} are not supported")
        strategy = _choice(weights, "strategy", ("tensor", "channel", "group", "tensor_group", "block"))
        if strategy == "block":
            if len(block := weights.indices("block_structure")) != 2 or 0 in block:
                raise weights.error("block_structure must be two sizes")
            blocks.add((block[0], block[1]))
        elif strategy.endswith("group"):
            blocks.add((1, weights.whole("group_size")))
        types.add(name)
        bits = min(bits, weights.whole("num_bits") if "pack" in format else 8)
    if not types:
        raise config.error("no group of config_groups has quantized weights")
    return Scheme(f"compressed-tensors {' and '.join(sorted(types))}", int(bits), tuple(sorted(blocks)))


def _choice(config: ConfigFile, key: str, valid: Collection[str]) -> str:
    if (value := config.text(key)) not in valid:
        raise config.error(f"quantized weights whose {key} is {value} are not supported, only {', '.join(valid)}")
    return value
