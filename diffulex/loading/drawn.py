"""A weights file that holds no weights, but says how to draw them, so that a large model can be timed at once."""

import functools
import json
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

SUFFIX = ".drawn"
_BLOCK = 2**20
"""The elements that have one seed. So a row is the same, whichever rows are read with it."""


class Drawn(NamedTuple):
    """A tensor of normal noise, or in int32 of random bits. The mean may be one for each column."""

    shape: tuple[int, ...]
    spread: float = 0.0
    mean: float | tuple[int, ...] = 0.0
    dtype: str = "bfloat16"


def write_drawn(path: Path, tensors: Mapping[str, Drawn], device: str) -> None:
    path.write_text(json.dumps({"device": device, "tensors": tensors}))


class DrawnFile:
    def __init__(self, path: Path) -> None:
        document = json.loads(path.read_text())
        self.tensors = {name: Drawn(tuple(shape), *rest) for name, (shape, *rest) in document["tensors"].items()}
        generator = torch.Generator(document["device"])
        self._block = functools.lru_cache(2)(functools.partial(_block, self.tensors, generator))

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        height = max(1, _BLOCK // math.prod(self.tensors[name].shape[1:]))
        firsts = range(start - start % height, max(stop, start + 1), height)
        parts = [self._block(name, first, height)[max(0, start - first) : stop - first] for first in firsts]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _block(tensors: Mapping[str, Drawn], generator: torch.Generator, name: str, first: int, height: int) -> Tensor:
    shape, spread, mean, dtype = tensors[name]
    generator.manual_seed(zlib.crc32(f"{name} {first}".encode()))
    size, device = (min(height, shape[0] - first), *shape[1:]), generator.device
    if dtype == "int32":
        return torch.randint(-(2**31), 2**31, size, generator=generator, dtype=torch.int32, device=device)
    noise = torch.randn(size, generator=generator, device=device).mul_(spread)
    return (noise + noise.new_tensor(mean) if mean else noise).to(getattr(torch, dtype))
