"""What the config of a quantised checkpoint says about its weights."""

from collections.abc import Collection
from pathlib import Path

from diffulex.loading.files import read_config
from diffulex.models.config_file import ConfigFile
from diffulex.models.inspected import Scheme

_MODELOPT = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"), 4),
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "FP8_BLOCK_SCALES", "MXFP8"), 8),
}
"""The bits of a weight under each algorithm."""
_FORMATS = {
    "float-quantized": ("float8",),
    "int-quantized": ("int8", "int4"),
    "naive-quantized": ("float8", "int8", "int4"),
    "pack-quantized": ("int8", "int4"),
    "nvfp4-pack-quantized": ("float4",),
    "mxfp8-quantized": ("float8",),
}
"""The types of weight that stay compressed, in each format of compressed-tensors."""
_GPTQ = {
    "gptq": (("checkpoint_format", "format"), ("gptq", "gptq_v2"), (4, 8)),
    "awq": (("checkpoint_format", "format", "version"), ("gemm",), (4,)),
}
"""By method: the keys that may name a layout, the layouts that can be read, and their bits."""


def read_scheme(folder: Path) -> Scheme | None:
    """None for a float checkpoint. A scheme that can't be read is an error."""
    config = read_config(folder / "config.json", optional=True)
    if "quantization_config" not in config:
        older = read_config(folder / "hf_quant_config.json", optional=True)
        gptq = read_config(folder / "quantize_config.json", optional=True)
        return _modelopt(older) if older.values else _gptq(gptq) if gptq.values else None
    section = config.section("quantization_config")
    match _choice(section, "quant_method", ("compressed-tensors", "modelopt", "modelopt_fp4", "gptq", "awq")):
        case "compressed-tensors":
            is_nested = "quantization_config" in section
            return _compressed_tensors(section.section("quantization_config") if is_nested else section)
        case "gptq" | "awq":
            return _gptq(section)
    return _modelopt(section)


def _gptq(config: ConfigFile) -> Scheme:
    """AWQ's config has the same keys. Each library and version names the layout under another."""
    method = _choice(config.with_defaults(quant_method="gptq"), "quant_method", ("gptq", "awq"))
    keys, layouts, widths = _GPTQ[method]
    named = [_choice(config, key, layouts) for key in keys if key in config]
    config.expect(is_marlin_format=False)
    if (bits := config.whole("bits", 4)) not in widths:
        raise config.error(f"{method.upper()} in {bits} bits is not supported, only in {' or '.join(map(str, widths))}")
    size = config.whole("group_size", 128, low=-1)
    packing = "gptq_v2" if "gptq_v2" in named else method
    return Scheme(f"{method.upper()} int{bits}", bits, ((1, size),) if size > 0 else (), packing=packing)


def _modelopt(config: ConfigFile) -> Scheme:
    config = config.section("quantization") if "quantization" in config else config
    algorithm, layers = _choice(config, "quant_algo", _MODELOPT), config.section("quantized_layers")
    for layer in layers.values:
        _choice(layers.section(layer), "quant_algo", _MODELOPT)
    return Scheme(f"ModelOpt {algorithm}", _MODELOPT[algorithm], ((1, 16), (1, 32), (128, 128)))


def _compressed_tensors(config: ConfigFile) -> Scheme:
    if config.section("transform_config").values:
        raise config.error("transform_config is set, and such quantized weights are not supported")
    config.section("sparsity_config").expect(format="dense")
    groups, types, blocks, bits, is_foreign = config.section("config_groups"), set[str](), set(), 16, False
    rounds: dict[str, bool] = {}
    for key, value in groups.values.items():
        if isinstance(value, list):  # The targets of a preset, which only the library knows.
            types, is_foreign = types | {key}, True
        elif "weights" in (group := groups.section(key)):
            weights, format = group.section("weights"), group.text("format", config.text("format", "dense"))
            if format == "dense":
                raise config.error("the format is dense, so the weights aren't rounded yet. Save them compressed")
            types.add(name := f"{weights.text('type', 'int')}{weights.whole('num_bits', 8)}")
            rounds[name] = rounds.get(name, True) and _rounds_rows(group.section("input_activations"), name)
            is_foreign |= name not in _FORMATS.get(format, ())
            bits = min(bits, weights.whole("num_bits", 8) if "pack" in format else 8)
            if block := weights.indices("block_structure"):
                if len(block) != 2 or 0 in block:
                    raise weights.error("block_structure must be two sizes")
                blocks.add((block[0], block[1]))
            elif (size := weights.whole("group_size", -1, low=-1, nullable=True)) > 0:
                blocks.add((1, size))
    name = " ".join(["compressed-tensors", " and ".join(sorted(types)) or "K/V"])
    if is_foreign:
        return Scheme(name, 16, (), config.values)
    rounded = tuple(kind for kind, theirs in (("int8", "int8"), ("fp8", "float8")) if rounds.get(theirs))
    return Scheme(name, bits, tuple(sorted(blocks)), rounded=rounded)


def _rounds_rows(inputs: ConfigFile, name: str) -> bool:
    """Whether it asks for this type, in a way that one symmetric scale for each row can stand in for."""
    if not inputs.values or f"{inputs.text('type', 'int')}{inputs.whole('num_bits', 8)}" != name:
        return False
    return name == "float8" or (inputs.flag("symmetric", True) and inputs.values.get("strategy") in ("token", "tensor"))


def _choice(config: ConfigFile, key: str, valid: Collection[str]) -> str:
    value = config.text(key)
    if (found := next((each for each in valid if each.lower() == value.lower()), None)) is None:
        raise config.error(f"quantized weights whose {key} is {value} are not supported, only {', '.join(valid)}")
    return found
