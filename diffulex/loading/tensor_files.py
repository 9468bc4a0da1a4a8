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

from diffulex.errors import UsageError
from diffulex.loading.files import lfs_hint

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module|module)\.")


class Stored(NamedTuple):
    """A tensor that hasn't been read yet."""

    shape: tuple[int, ...]
    rows: Callable[[int, int], Tensor]
    """Reads from one index of the first axis up to another. The result must not be changed."""

    def whole(self) -> Tensor:
        """A float32 copy."""
        return self.rows(0, self.shape[0]).to(torch.float32, copy=True)


def unwrapped(name: str) -> str:
    """The name without what torch.compile, DDP, FSDP, activation checkpointing, Lightning and peft put into it."""
    return _WRAPPERS.sub("", name).removeprefix("base_model.model.")


def read_tensors(path: Path) -> dict[str, Stored]:
    try:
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
            found[name] = Stored(shape, functools.partial(self._rows, name, entry["dtype"], shape, offset))
        return found

    def _rows(self, name: str, dtype: str, shape: tuple[int, ...], offset: int, start: int, stop: int) -> Tensor:
        if dtype not in _DTYPES:
            raise _quantized(self._path, name, dtype)
        rows = torch.empty(stop - start, *shape[1:], dtype=_DTYPES[dtype])
        self._file.seek(offset + start * math.prod(shape[1:]) * rows.itemsize)
        if self._file.readinto(rows.view(torch.uint8).numpy().data) != rows.nbytes:
            raise UsageError(f"{self._path} was cut short while it was being read.")
        return rows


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
        if tensors[name].dtype not in _DTYPES.values():
            raise _quantized(path, name, tensors[name].dtype)
        return tensors[name].detach()[start:stop]

    return {name: Stored(tuple(tensor.shape), functools.partial(rows, name)) for name, tensor in tensors.items()}


def _quantized(path: Path, name: str, dtype: object) -> UsageError:
    return UsageError(f"{path} stores {name} as {dtype}. Quantized weights are not supported.")


def _damaged(path: Path, cause: object) -> UsageError:
    with path.open(encoding="latin-1") as text:
        advice = lfs_hint(text.read(64)) or " Download or copy it again."
    return UsageError(f"{path} is truncated or damaged ({cause}).{advice}")
