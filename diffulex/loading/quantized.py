"""The tensors of quantised checkpoints, as the matrices that they stand for.

Each module is judged by the tensors that it has, since checkpoints differ in which modules they quantise.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from diffulex.contract.errors import UsageError, warn
from diffulex.kernels.formats import Format, Kind, Planes
from diffulex.loading.gptq import repacked
from diffulex.loading.tensor_files import Coded, Stored
from diffulex.models.inspected import Scheme

_GLOBAL_SCALES = ("weight_global_scale", "weight_scale_2")
_OF_ACTIVATIONS = (
    *(f"{side}_{what}" for side in ("input", "output") for what in ("scale", "zero_point", "global_scale")),
    *(f"{vector}_{what}" for vector in "qkv" for what in ("scale", "zero_point")),
)
"""Activations and K/V are not rounded as the checkpoint's maker would, so their scales have no use."""
_KINDS: dict[torch.dtype | None, Kind] = {torch.int8: "int8", torch.float8_e4m3fn: "fp8", torch.uint8: "fp4"}


def decoded(owner: str, stored: Mapping[str, Stored], scheme: Scheme) -> dict[str, Stored]:
    """The tensors under a float checkpoint's names and shapes. A matrix can also be read as it is stored."""
    stored = repacked(owner, stored, scheme.packing) if scheme.packing else stored
    tensors = {name: tensor for name, tensor in stored.items() if name.rpartition(".")[2] not in _OF_ACTIVATIONS}
    modules: dict[str, dict[str, Stored]] = {}
    for name, tensor in stored.items():
        path, _, part = name.rpartition(".")
        if part == "weight_g_idx" and scheme.foreign:
            raise UsageError(f"{owner} has {name}. Groups in activation order (actorder) need 4 or 8 bits.")
        if part.startswith("weight") and f"{path}.weight_scale" in stored:
            modules.setdefault(path, {})[part] = tensors.pop(name)
        elif name in tensors and tensor.dtype in (torch.bfloat16, torch.float16):
            tensors[name] = tensor._replace(coded=_as_stored(tensor, Format.of(tensor.dtype)))
    if scheme.foreign:
        warn(f"{owner} is in a format that no kernel reads ({scheme.name}), so its weights are expanded to floats.")
        return tensors | _expanded(owner, modules, scheme.foreign)
    for path, parts in modules.items():
        tensors[f"{path}.weight"] = _Module(f"{owner} has tensors for {path}", parts, scheme).stored()
    return tensors


def _expanded(owner: str, modules: dict[str, dict[str, Stored]], settings: Mapping[str, Any]) -> dict[str, Stored]:
    """As compressed-tensors recovers them, one matrix at a time."""
    try:
        from compressed_tensors import BaseCompressor, QuantizationConfig, match_targets
    except ImportError:
        raise UsageError(f"{owner} needs its library: pip install compressed-tensors.") from None

    @functools.lru_cache(1)
    def matrix(path: str) -> Tensor:
        parts = {name: part.all() for name, part in modules[path].items()}
        try:
            config: Any = QuantizationConfig.model_validate(settings)
            groups = {target: group for group in config.config_groups.values() for target in group.targets}
            group = groups[match_targets(path, torch.nn.Linear(1, 1, device="meta"), groups)[0]]
            compressor = BaseCompressor.get_value_from_registry(group.format or config.format)
            return compressor.decompress(parts, group)["weight"]
        except (ValueError, LookupError, RuntimeError, AssertionError) as error:
            raise UsageError(f"{owner} has tensors for {path} that compressed-tensors can't read: {error!r}") from error

    def stored(path: str) -> Stored:
        return Stored(tuple(matrix(path).shape), lambda start, stop: matrix(path)[start:stop])

    return {f"{path}.weight": stored(path) for path in modules}


def _as_stored(tensor: Stored, format: Format) -> Coded:
    return Coded(format, lambda start, stop: {"values": tensor.rows(start, stop)})


class _Module:
    """One quantised matrix. Scales by tensor or by block are given to each row that they cover."""

    def __init__(self, subject: str, parts: Mapping[str, Stored], scheme: Scheme) -> None:
        self._subject, self._parts = subject, parts
        self._values = self._part("weight_packed" if "weight_packed" in parts else "weight")
        self._is_packed = self._values.dtype == torch.int32
        if len(self._values.shape) != 2:
            raise self._error(f"the weight has the shape {list(self._values.shape)}")
        kind, outputs, inputs = self._kind_and_size()
        self._shape, scales = (outputs, inputs), self._part("weight_scale")
        # ModelOpt gives scales by block the shape [rows, 1, columns, 1].
        self._grid = (*scales.shape[:: 2 if len(scales.shape) == 4 else 1], 1, 1)[:2]
        self._groups, blocks = self._grouping([(1, inputs), self._shape, *scheme.blocks])
        fitting = [(tall, wide) for tall, wide in blocks if (-(-outputs // tall), -(-inputs // wide)) == self._grid]
        if not fitting:
            raise self._error(f"scales of the shape {list(scales.shape)} don't cover {outputs} x {inputs} weights")
        self._block = fitting[0]
        if kind == "fp4" and (scales.dtype != torch.float8_e4m3fn or parts.keys().isdisjoint(_GLOBAL_SCALES)):
            raise self._error("4-bit floats need scales in FP8 and a global scale, as in NVFP4")
        if kind != "fp4" and scales.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.uint8):
            raise self._error(f"{kind} weights have scales in {scales.dtype}")
        group = math.gcd(self._block[1], inputs) if self._grid[1] > 1 else None
        narrow = scales.dtype if group and scales.dtype in (torch.bfloat16, torch.float16) else None
        has_zeros = "weight_zero_point" in parts and kind.startswith("int")
        self._format = Format(kind, group, has_zeros, narrow or torch.float32)
        if (group or inputs) % self._format.per_byte:
            raise self._error(f"4-bit weights come in groups of {group or inputs}, which is odd")

    def stored(self) -> Stored:
        def rows(start: int, stop: int) -> Tensor:
            planes = self._planes(start, stop)
            if self._groups is not None:  # Each input becomes a group.
                planes |= {name: planes[name][:, self._groups] for name in planes.keys() & {"scales", "zeros"}}
            return self._format.decode(planes)

        return Stored(self._shape, rows, coded=Coded(self._format, self._planes, self._groups))

    def _grouping(self, blocks: list[tuple[int, int]]) -> tuple[Tensor | None, list[tuple[int, int]]]:
        """The group of each input unless they lie in runs, and the blocks to try: a module may have its own size."""
        groups = self._parts["weight_g_idx"].all().long() if "weight_g_idx" in self._parts else None
        if groups is None or (groups == -1).all():  # So compressed-tensors leaves it until it calibrates.
            return None, blocks
        inputs, count = self._shape[1], self._grid[1]
        if groups.shape != (inputs,) or groups.min() < 0 or groups.max() >= count:
            raise self._error(f"g_idx must put each of {inputs} inputs into one of {count} groups")
        own = 1, int(groups.bincount().max())
        return (None, [own]) if torch.equal(groups, torch.arange(inputs) // own[1]) else (groups, [*blocks, own])

    def _kind_and_size(self) -> tuple[Kind, int, int]:
        (outputs, length), dtype = self._values.shape, self._values.dtype
        if self._is_packed:
            shape = self._part("weight_shape").raw(0, 2).tolist()
            kinds: dict[tuple[int, int], Kind] = {(shape[0], -(-shape[1] // 4)): "int8"}
            kinds[shape[0], -(-shape[1] // 8)] = "int4"
            if (outputs, length) not in kinds:
                raise self._error(f"{outputs} x {length} words don't hold {shape[0]} x {shape[1]} weights")
            return kinds[outputs, length], outputs, shape[1]
        if dtype not in _KINDS:
            raise self._error(f"the weight has scales, but is stored as {dtype}")
        return _KINDS[dtype], outputs, length * (2 if dtype == torch.uint8 else 1)

    def _planes(self, start: int, stop: int) -> Planes:
        format, inputs, (tall, wide) = self._format, self._shape[1], self._block
        values = self._values.raw(start, stop).view(torch.uint8)[:, : inputs // format.per_byte]
        if format.kind == "int8":
            values = (values ^ 128 if self._is_packed else values).view(torch.int8)  # Packed fields are offset.
        rows = torch.arange(start, stop) // tall - start // tall
        columns = torch.arange(0, inputs, format.group or inputs) // wide if self._groups is None else slice(None)
        first, last = start // tall, -(-stop // tall)

        def spread(blocks: Tensor) -> Tensor:
            return blocks.reshape(last - first, -1)[rows][:, columns]

        scales = self._part("weight_scale").raw(first, last)
        if scales.dtype == torch.uint8:  # MX formats keep only the exponent.
            scales = torch.exp2(scales.float() - 127)
        scales = scales.view(torch.uint8) if format.kind == "fp4" else scales.to(format.scale_dtype)
        planes = {"values": values, "scales": spread(scales)}
        if format.zero_points:
            planes["zeros"] = spread(self._zeros(first, last))
        if format.kind == "fp4":
            divides = "weight_global_scale" in self._parts  # ModelOpt's multiplies.
            scale = self._part(_GLOBAL_SCALES[not divides]).raw(0, 1).float().view(1, 1)
            planes["divisors"] = (scale if divides else 1 / scale).expand(stop - start, 1)
        return planes

    def _zeros(self, first: int, last: int) -> Tensor:
        zeros, bits = self._part("weight_zero_point"), 8 // self._format.per_byte
        if zeros.dtype != torch.int32:  # Signed, beside values that are unsigned in 4 bits.
            return zeros.raw(first, last).to(torch.int8) + (8 if bits == 4 else 0)
        # They are packed along the outputs.
        per_word, rows = 32 // bits, torch.arange(first, last)
        words = zeros.raw(first // per_word, -(-last // per_word))[rows // per_word - first // per_word]
        fields = words >> (rows % per_word * bits)[:, None] & (2**bits - 1)
        return (fields - (128 if bits == 8 else 0)).to(torch.int8)

    def _part(self, name: str) -> Stored:
        if name not in self._parts:
            raise self._error(f"{name} is missing")
        return self._parts[name]

    def _error(self, problem: str) -> UsageError:
        return UsageError(f"{self._subject} that can't be read: {problem}.")
