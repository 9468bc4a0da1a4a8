"""The second logit stage: requests' own controls."""

import functools
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from diffulex.engine.work import Biased
from diffulex.kernels.batch import upload


def add_biases(logits: Tensor, start: int, biased: Sequence[Biased]) -> None:
    """In place. The first row of `logits` is that prediction."""
    on_device = functools.partial(upload, device=logits.device)

    def joined(arrays: list[np.ndarray]) -> tuple[Tensor, Tensor]:
        owners = np.arange(len(arrays)).repeat([*map(len, arrays)])
        return on_device(owners), on_device(np.concatenate(arrays))

    table = on_device(np.array([[each.bias.rest] for each in biased], np.float32)).repeat(1, logits.shape[1])
    table[joined([each.bias.tokens for each in biased])] = on_device(
        np.concatenate([each.bias.values for each in biased])
    )
    owners, rows = joined([each.rows - start for each in biased])
    logits.index_add_(0, rows, table[owners])
