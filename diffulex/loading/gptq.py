"""The tensors of GPTQ and AWQ checkpoints, as compressed-tensors would have packed them.

Both have a row for each input. GPTQ packs a word with neighbouring inputs, and AWQ with neighbouring outputs.
"""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from diffulex.contract.errors import UsageError
from diffulex.kernels.formats import nibbles, paired
from diffulex.loading.tensor_files import Stored

_PARTS = ("qweight", "qzeros", "scales", "g_idx")
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in a word each of its outputs lies."""

_Cache = Callable[[Callable[[], Tensor]], Tensor]


def repacked(owner: str, stored: Mapping[str, Stored], packing: str) -> dict[str, Stored]:
    tensors = dict(stored)
    # Turning a tensor takes all of it, so those of the module that is being read are kept.
    cache: _Cache = functools.lru_cache(3)(lambda read: read())
    for path in [name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")]:
        parts = {part: tensors.pop(f"{path}.{part}") for part in _PARTS if f"{path}.{part}" in tensors}
        try:
            tensors |= {f"{path}.weight_{name}": each for name, each in _module(parts, packing, cache).items()}
        except ValueError as error:
            raise UsageError(f"{owner} has tensors for {path} that can't be read as {packing}: {error}.") from None
    return tensors


def _module(parts: Mapping[str, Stored], packing: str, cache: _Cache) -> dict[str, Stored]:
    if missing := [part for part in _PARTS[:3] if part not in parts]:
        raise ValueError(f"{missing[0]} is missing")
    words, zeros, scales = (parts[part] for part in _PARTS[:3])
    if {words.dtype, zeros.dtype} != {torch.int32} or {len(each.shape) for each in (words, zeros, scales)} != {2}:
        raise ValueError("qweight and qzeros must be matrices of int32, and scales a matrix")
    (groups, outputs), is_awq = scales.shape, packing == "awq"
    # GPTQModel can give each module its own bits.
    bits = next((bits for bits in (4, 8) if zeros.shape == (groups, -(-outputs * bits // 32))), 0)
    inputs = words.shape[0] if is_awq else words.shape[0] * 32 // (bits or 4)
    if bits not in ((4,) if is_awq else (4, 8)) or words.shape[1] != (zeros.shape[1] if is_awq else outputs):
        shapes = ", ".join(f"{name} is {list(each.shape)}" for name, each in parts.items())
        raise ValueError(f"their shapes fit no supported number of bits ({shapes})")

    def fields(packed: Tensor) -> Tensor:
        """[outputs, rows], for words that hold outputs."""
        found = nibbles(packed.view(torch.uint8)) if bits == 4 else packed.view(torch.uint8)
        return (found.unflatten(1, (-1, 8))[..., _AWQ_FIELDS].flatten(1) if is_awq else found)[:, :outputs].T

    def codes() -> Tensor:
        if not is_awq:
            return words.all().T.contiguous()
        whole_words = torch.nn.functional.pad(fields(words.all()), (0, -inputs % 8))
        return paired(whole_words).contiguous().view(torch.int32)

    def signed_zeros() -> Tensor:
        # The first format takes one off each field, as a whole word, so a field of 0 has borrowed from the next.
        ones = {4: 0x11111111, 8: 0x01010101}[bits] if packing == "gptq" else 0
        return (fields(zeros.all() + ones).short() - 2 ** (bits - 1)).to(torch.int8)

    def lazy(read: Callable[[], Tensor], dtype: torch.dtype | None, *shape: int) -> Stored:
        return Stored(shape, lambda start, stop: cache(read)[start:stop], dtype)

    module = {
        "packed": lazy(codes, torch.int32, outputs, -(-inputs * bits // 32)),
        "scale": lazy(lambda: scales.all().T, scales.dtype, outputs, groups),
        "shape": lazy(lambda: torch.tensor([outputs, inputs]), torch.int64, 2),
    }
    if signed_zeros().any():
        module["zero_point"] = lazy(signed_zeros, torch.int8, outputs, groups)
    return module | ({"g_idx": parts["g_idx"]} if "g_idx" in parts else {})
