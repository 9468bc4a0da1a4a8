"""The two file formats of weights. Each file is opened once, and a tensor is read only when it is wanted."""

import functools
import json
import math
import pickle
import re
import weakref
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from diffulex.contract.errors import UsageError
from diffulex.kernels.formats import Format, Planes
from diffulex.kernels.matrix import chunks
from diffulex.loading import drawn
from diffulex.loading.files import lfs_hint

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_CODES = {
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
}
"""What a quantised checkpoint holds besides."""
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module|module)\.")


class Coded(NamedTuple):
    """A matrix as a quantised checkpoint holds it."""

    format: Format
    rows: Callable[[int, int], Planes]
    """Reads from one row up to another."""
    groups: Tensor | None = None
    """The group of each input, if they are in activation order."""


class Stored(NamedTuple):
    """A tensor that hasn't been read yet."""

    shape: tuple[int, ...]
    rows: Callable[[int, int], Tensor]
    """Reads from one index of the first axis up to another. The result must not be changed."""
    dtype: torch.dtype | None = None
    """In its file, if it comes straight from one."""
    codes: Callable[[int, int], Tensor] | None = None
    """`rows` for a tensor in a file, which needn't hold floats."""
    coded: Coded | None = None
    """The same matrix as a quantised checkpoint holds it."""

    def raw(self, start: int, stop: int) -> Tensor:
        return (self.codes or self.rows)(start, stop)

    def all(self) -> Tensor:
        """As it is stored."""
        return self.raw(0, (*self.shape, 1)[0])

    def whole(self) -> Tensor:
        """A float32 copy."""
        return self.rows(0, self.shape[0]).to(torch.float32, copy=True)

    def equals(self, other: "Stored") -> bool:
        runs = chunks(slice(0, self.shape[0]), math.prod(self.shape[1:]))
        pairs = ([each.rows(run.start, run.stop).float().cpu() for each in (self, other)] for run in runs)
        return self.shape == other.shape and all(torch.equal(*pair) for pair in pairs)


def unwrapped(name: str) -> str:
    """The name without what torch.compile, DDP, FSDP, activation checkpointing, Lightning and peft put into it."""
    return _WRAPPERS.sub("", name).removeprefix("base_model.model.")


def read_tensors(path: Path) -> dict[str, Stored]:
    try:
        if path.suffix == drawn.SUFFIX:
            return _drawn(path)
        return _pickled(path) if path.suffix == ".bin" else _Safetensors(path).tensors()
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error}.") from None


class _Safetensors:
    """The library checks the file, but would map it, and mapped pages count as the process's memory. So this reads."""

    def __init__(self, path: Path) -> None:
        try:
            with safe_open(path, "pt"):
                self._path, self._file = path, path.open("rb")
        except SafetensorError as error:
            raise _damaged(path, error) from None
        weakref.finalize(self, self._file.close)

    def tensors(self) -> dict[str, Stored]:
        header = json.loads(self._file.read(int.from_bytes(self._file.read(8), "little")))
        header.pop("__metadata__", None)
        data, found = self._file.tell(), {}
        for name, entry in header.items():
            shape, offset = tuple(entry["shape"]), data + entry["data_offsets"][0]
            dtype = (_DTYPES | _CODES).get(entry["dtype"], entry["dtype"])
            found[name] = _stored(self._path, name, shape, dtype, functools.partial(self._rows, dtype, shape, offset))
        return found

    def _rows(self, dtype: torch.dtype, shape: tuple[int, ...], offset: int, start: int, stop: int) -> Tensor:
        rows = torch.empty(stop - start, *shape[1:], dtype=dtype)
        self._file.seek(offset + start * math.prod(shape[1:]) * rows.itemsize)
        if self._file.readinto(rows.view(torch.uint8).numpy().data) != rows.nbytes:
            raise UsageError(f"{self._path} was cut short while it was being read.")
        return rows


def _drawn(path: Path) -> dict[str, Stored]:
    file = drawn.DrawnFile(path)
    return {
        name: _stored(path, name, each.shape, getattr(torch, each.dtype), functools.partial(file.rows, name))
        for name, each in file.tensors.items()
    }


def _pickled(path: Path) -> dict[str, Stored]:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # What a damaged pickle raises depends on where it breaks off.
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise UsageError(
                f"{path} holds {found[1]} besides tensors, and reading that could run code. Save a plain state dict."
            ) from None
        raise _damaged(path, type(error).__name__) from None
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise UsageError(f"{path} must hold a plain state dict, with a tensor under each name.")

    def rows(name: str, start: int, stop: int) -> Tensor:
        return torch.atleast_1d(tensors[name].detach())[start:stop]

    return {
        name: _stored(path, name, tuple(t.shape), t.dtype, functools.partial(rows, name)) for name, t in tensors.items()
    }


def _stored(
    path: Path, name: str, shape: tuple[int, ...], dtype: torch.dtype | str, read: Callable[[int, int], Tensor]
) -> Stored:
    label = next((code for code in _CODES if _CODES[code] == dtype), dtype)

    def refuse(start: int, stop: int) -> Tensor:
        raise UsageError(
            f"{path} stores {name} as {label}. Quantized weights need their scales, and a quantization_config of "
            "compressed-tensors, ModelOpt, GPTQ or AWQ in config.json."
        )

    if isinstance(dtype, str):
        return Stored(shape, refuse)
    return Stored(shape, read if dtype in _DTYPES.values() else refuse, dtype, read)


def _damaged(path: Path, cause: object) -> UsageError:
    with path.open(encoding="latin-1") as text:
        advice = lfs_hint(text.read(64)) or " Download or copy it again."
    return UsageError(f"{path} is truncated or damaged ({cause}).{advice}")
