"""The other formats of weights in which a work can be timed."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from diffulex.engine.run.runner import DTYPES
from diffulex.kernels import Format
from diffulex.loading.drawn import Drawn
from diffulex.loading.random_checkpoint import tensor_sizes

from .shapes import Shape, drawn_tensors, write_checkpoint

FORMATS = ("bfloat16", "int8", "fp8", "int4")
GGUF_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}
"""llama.cpp's nearest."""
_INT4 = Format("int4", 32, scale_dtype=torch.bfloat16)


@dataclass(frozen=True)
class Variant:
    """The run's dtype, or one of `FORMATS`. A quantised one computes in the run's dtype."""

    run_dtype: str
    format: str | None = None

    @property
    def dtype(self) -> str:
        return self.format if self.format in DTYPES else self.run_dtype

    @property
    def is_float(self) -> bool:
        return self.format is None or self.format in DTYPES

    def name(self, contender: str) -> str:
        return contender if self.format is None else f"{contender}-{self.format}"

    def options(self) -> dict[str, Any]:
        """For `Diffulex`. int4 is a checkpoint's format, and needs none."""
        return {"dtype": self.dtype, "quantization": self.format if self.format in ("int8", "fp8") else None}

    def stored_bytes(self, shape: Shape) -> int:
        total = 0
        for name, size in tensor_sizes(shape.config).items():
            format = Format.of(DTYPES[self.dtype])
            if self.format == "int4" and len(size) > 1:
                format = _INT4 if _is_int4(name, size) else Format("bfloat16")
            elif (kind := self.options()["quantization"]) and len(size) > 1:
                format = Format(kind)
            total += math.prod(size[:-1]) * format.row_bytes(size[-1])
        return total


def write_int4(shape: Shape, folder: Path, device: str) -> None:
    """A checkpoint as compressed-tensors writes its W4A16 scheme, which leaves the embedding and the head alone."""
    tensors = drawn_tensors(shape)
    for name in [name for name, tensor in tensors.items() if _is_int4(name, tensor.shape)]:
        (outputs, inputs), spread, *_ = tensors.pop(name)
        tensors[f"{name}_packed"] = Drawn((outputs, inputs // 8), dtype="int32")
        tensors[f"{name}_scale"] = Drawn((outputs, _INT4.planes(inputs)["scales"][0]), spread / 4.6)  # a code's spread
        tensors[f"{name}_shape"] = Drawn((2,), mean=(outputs, inputs), dtype="int64")
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": _INT4.group}
    scheme = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", r"re:.*\.gate$"],
    }
    write_checkpoint(replace(shape, config={**shape.config, "quantization_config": scheme}), folder, device, tensors)


def _is_int4(name: str, size: tuple[int, ...]) -> bool:
    return len(size) == 2 and ".layers." in name and not name.endswith(".gate.weight")
