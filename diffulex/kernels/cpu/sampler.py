"""Calls sampler.c."""

import torch
from torch import Tensor

from diffulex.kernels.cpu.library import Library
from diffulex.kernels.sampling import BEST, RESULTS, SETTINGS

_FORMATS = (torch.float32, torch.bfloat16, torch.float16)


def sample(library: Library, logits: Tensor, num_tokens: int, settings: Tensor, best: int) -> Tensor:
    (rows, width), kind = logits.shape, _FORMATS.index(logits.dtype)
    if not (logits.is_contiguous() and settings.is_contiguous() and settings.nbytes == rows * SETTINGS.itemsize):
        raise ValueError("The sampler takes contiguous logits, and settings for each of their rows.")
    out = logits.new_empty(rows, len(RESULTS) + best * len(BEST), dtype=torch.float32)
    library.call("sample", out, logits, settings, rows, width, min(num_tokens, width), best, kind)
    return out
