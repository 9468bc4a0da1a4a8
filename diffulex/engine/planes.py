"""Where planes lie. They take whole pages of the K/V pool, so they are counted, swapped and freed as K/V are."""

from array import array
from collections.abc import Collection, Sequence

import numpy as np
import torch

from diffulex.config import Config
from diffulex.contract.layers import Plane


class Planes:
    """The pool holds vectors of one head's size. A plane's row is cut into such vectors, which fill its pages in turn.

    Each layer has its deltas in its own part of the pages. The outputs are spread over all layers' parts.
    """

    def __init__(self, config: Config) -> None:
        options, architecture = config.options, config.model.architecture
        shapes = {(layer.attention.kv_heads, layer.attention.head_dim) for layer in architecture.layers}
        self.fit = len(shapes) == 1
        """Whether the model's layers are all alike, which planes need."""
        kv_heads, head_dim = min(shapes, default=(1, 1))
        shrunk = getattr(torch, str(options.dtype)).itemsize if options.kv_cache_dtype == "int8" else 1
        self._vectors = -(-architecture.hidden_size * shrunk // head_dim)
        in_a_layer = 2 * max(1, kv_heads // options.tensor_parallel_size)
        self._in_a_slot = {"deltas": in_a_layer, "outputs": in_a_layer * len(architecture.layers)}
        self._page_size = options.page_size

    def pages(self, names: Collection[Plane], positions: int) -> dict[Plane, int]:
        return {name: -(-positions * self._vectors // (self._in_a_slot[name] * self._page_size)) for name in names}

    def places(self, name: Plane, pages: "array[int]", positions: Sequence[int], scratch_page: int) -> np.ndarray:
        """[positions, vectors]: which of a layer's vectors, or of the whole pool's, hold these positions' rows."""
        size = self._page_size
        numbers = np.asarray(positions, np.int64)[:, None] * self._vectors + np.arange(self._vectors)
        page, within = np.divmod(numbers, self._in_a_slot[name] * size)
        return (within // size * (scratch_page + 1) + np.asarray(pages)[page]) * size + within % size
