"""The formats in which a weight matrix is stored, and the conversions to and from floats."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

Kind = Literal["float32", "bfloat16", "float16", "int8", "fp8", "int4", "fp4"]
Planes = dict[str, Tensor]
"""The tensors that together hold some rows of a matrix, by name."""

_FLOATS: dict[Kind, torch.dtype] = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_LARGEST = {"int8": 127, "fp8": 448, "int4": 7, "fp4": 6}
_FP4_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


@dataclass(frozen=True)
class Format:
    """How the rows of a matrix W with I inputs are stored. The activations may have any float dtype beside it.

    A row has G scales: one, or I / `group`. Below, s and z are the scale and zero point of the group that holds i.

    | kind     | `values`        | W[o, i]                                                                        |
    |----------|-----------------|--------------------------------------------------------------------------------|
    | a float  | [I] of it       | values[i]                                                                      |
    | int8     | [I] int8        | (values[i] - z) * s. Without zero points z is 0                                |
    | fp8      | [I] uint8       | e4m3(values[i]) * s, where the byte has float8_e4m3fn's bits, and is no NaN    |
    | int4     | [I / 2] uint8   | (nibble - z) * s, with an unsigned nibble. Without zero points z is 8          |
    | fp4      | [I / 2] uint8   | e2m1(nibble) * (e4m3(s) / divisor), rounded to bfloat16 as NVFP4's readers do  |

    An even i is the low nibble of byte i // 2, and an odd one the high nibble. The other planes are `scales`, [G] of
    `scale_dtype` (for fp4, uint8); `zeros`, [G] int8; and for fp4 `divisors`, [1] float32.
    """

    kind: Kind
    group: int | None = None
    """The inputs that share a scale, if not the whole row. It divides the inputs, and for 4 bits it is even."""
    zero_points: bool = False
    scale_dtype: torch.dtype = torch.float32
    """Scales by group stay as narrow as their checkpoint has them."""
    rounds_inputs: bool = False
    """The user asked for a lossy format, so a kernel may quantise the activations too, each row by itself."""
    eight_bit_inputs: bool = False
    """For int8 and fp8: each row of activations is first rounded as a row of weights with one scale would be."""

    @staticmethod
    def of(dtype: torch.dtype) -> "Format":
        return Format(next(kind for kind in _FLOATS if _FLOATS[kind] == dtype))

    @property
    def is_float(self) -> bool:
        return self.kind in _FLOATS

    @property
    def per_byte(self) -> int:
        """The weights in one element of `values`."""
        return 2 if self.kind in ("int4", "fp4") else 1

    def planes(self, inputs: int) -> dict[str, tuple[int, torch.dtype]]:
        """The length and dtype of one row of each plane."""
        if self.is_float:
            return {"values": (inputs, _FLOATS[self.kind])}
        groups, rest = divmod(inputs, self.group or inputs)
        if rest or inputs // groups % self.per_byte:
            raise ValueError(f"{self} can't hold rows of {inputs} weights.")
        planes = {
            "values": (inputs // self.per_byte, torch.int8 if self.kind == "int8" else torch.uint8),
            "scales": (groups, torch.uint8 if self.kind == "fp4" else self.scale_dtype),
        }
        if self.zero_points:
            planes["zeros"] = (groups, torch.int8)
        if self.kind == "fp4":
            planes["divisors"] = (1, torch.float32)
        return planes

    def row_bytes(self, inputs: int) -> int:
        return sum(length * dtype.itemsize for length, dtype in self.planes(inputs).values())

    def narrowed(self, columns: slice) -> "Format | None":
        """The format that holds those columns exactly, if one can. A cut through a group makes the groups smaller."""
        unit = math.gcd(self.group or 0, columns.start, columns.stop)
        return None if unit % self.per_byte else replace(self, group=self.group and unit)

    def narrow(self, planes: Planes, columns: slice, group: int | None) -> Planes:
        """Those columns of the planes, with a scale for each `group` of them, as `narrowed` has it."""
        kept = {**planes, "values": planes["values"][:, columns.start // self.per_byte : columns.stop // self.per_byte]}
        if self.group and group:
            covering = torch.arange(columns.start, columns.stop, group) // self.group
            kept |= {name: planes[name][:, covering] for name in ("scales", "zeros") if name in planes}
        return kept

    def decode(self, planes: Planes) -> Tensor:
        """The weights of those rows: floats as they are stored, and the others in float32."""
        values = planes["values"]
        if self.is_float:
            return values
        scales = planes["scales"]
        codes = (nibbles(values) if self.per_byte == 2 else values).unflatten(-1, (scales.shape[-1], -1))
        if self.kind == "fp4":
            scales = _from_e4m3(scales) / planes["divisors"]
            return _from_e2m1(codes).mul_(scales[..., None]).bfloat16().float().flatten(-2)
        numbers = _from_e4m3(codes) if self.kind == "fp8" else codes.float()
        if self.zero_points or self.kind == "int4":
            numbers -= planes["zeros"][..., None] if self.zero_points else 8
        return numbers.mul_(scales[..., None]).flatten(-2)

    def as_multiplied(self, x: Tensor) -> Tensor:
        """These rows of activations as a product with this format takes them."""
        if not self.eight_bit_inputs or not len(x):
            return x
        by_row = Format(self.kind)
        return by_row.decode(by_row.encode(x)).to(x.dtype)

    def encode(self, weight: Tensor, columns: slice = slice(None)) -> Planes:
        """Those columns of `weight`, each rounded to the nearest value that its group's range allows.

        A row's one scale comes from the whole row, so that ranks which split it hold what a single rank would.
        """
        if self.is_float:
            return {"values": weight[..., columns].to(_FLOATS[self.kind])}
        kept = weight[..., columns].float()
        kept = kept.unflatten(-1, (-1, self.group or kept.shape[-1]))
        low, high = (kept if self.group else weight[..., None, :].float()).aminmax(dim=-1)
        least, most = (-128, 127) if self.kind == "int8" else (0, 15)
        if self.zero_points:
            scales = (high.clamp(min=0) - low.clamp_(max=0)) / (most - least)
        else:
            scales = torch.maximum(high, -low) / _LARGEST[self.kind]
        if self.kind == "fp4":
            divisors = _LARGEST["fp8"] / _nonzero(scales.amax(-1, keepdim=True))
            planes = {"scales": _to_e4m3(scales * divisors), "divisors": divisors}
            steps = _nonzero(_from_e4m3(planes["scales"]) / divisors)
        else:
            planes = {"scales": scales.to(self.scale_dtype)}
            steps = _nonzero(planes["scales"].float())
        numbers = kept / steps[..., None]
        if self.kind in ("fp8", "fp4"):
            codes = _to_e4m3(numbers) if self.kind == "fp8" else _to_e2m1(numbers)
        else:
            if self.zero_points:
                planes["zeros"] = (least - low / steps).round_().clamp_(least, most).to(torch.int8)
            numbers.round_().add_(planes["zeros"][..., None] if self.zero_points else (least + most + 1) // 2)
            codes = numbers.clamp_(least, most).to(torch.int8 if self.kind == "int8" else torch.uint8)
        return {"values": paired(codes.flatten(-2)) if self.per_byte == 2 else codes.flatten(-2), **planes}


def nibbles(values: Tensor) -> Tensor:
    """[..., n] bytes as their [..., 2n] halves, the low one first."""
    return torch.stack([values & 15, values >> 4], -1).flatten(-2)


def paired(codes: Tensor) -> Tensor:
    """The inverse of `nibbles`."""
    return codes[..., ::2] | codes[..., 1::2] << 4


def _nonzero(scales: Tensor) -> Tensor:
    return scales.masked_fill(scales == 0, 1)


def _from_e4m3(codes: Tensor) -> Tensor:
    """Moved into float16's fields, the bits mean 1/256 of the value. Not every device has float8."""
    return codes.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000).view(torch.half).float() * 256


def _from_e2m1(codes: Tensor) -> Tensor:
    """Moved into e4m3's fields, the bits mean 1/64 of the value."""
    return _from_e4m3((codes & 8) << 4 | (codes & 7) << 2).mul_(64)


def _to_e4m3(numbers: Tensor) -> Tensor:
    within = (numbers.cpu() if numbers.is_mps else numbers).clamp(-448, 448)
    return within.to(torch.float8_e4m3fn).view(torch.uint8).to(numbers.device)


def _to_e2m1(numbers: Tensor) -> Tensor:
    sizes = torch.bucketize(numbers.abs(), numbers.new_tensor(_FP4_MIDPOINTS), out_int32=True)
    return (sizes + 8 * (numbers < 0)).to(torch.uint8)
