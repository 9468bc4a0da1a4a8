"""How each kernel cuts up its work. A launch takes its tile as an argument, and by default the one chosen here.
A card times the default against a few others, each of which changes what is most in doubt.

None of the defaults has been timed. Each spills no register and fits the shared memory, as
tests/kernels/test_compile.py holds. All sizes are powers of two.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from triton import cdiv

from diffulex.kernels.gpu.card import Card
from diffulex.kernels.matrix import Matrix
from diffulex.kernels.pool import AttentionShape, Pool

T = TypeVar("T")
Change = Callable[[T], T]
"""Makes another tile of a default."""

ELEMENTS = 1024
"""What a program of a kernel without products takes at a time."""
WIDENED_ROWS = 512
"""Up to so many, our product widens its rows to float32 as it reads them. More repay a launch for that, and cuBLAS."""


class ProductTile(NamedTuple):
    """A program multiplies `outputs` rows of a matrix by `rows` rows of activations, `depth` inputs at a time."""

    rows: int
    outputs: int = 64
    depth: int = 128
    splits: int = 1
    """The programs that share a tile's inputs. Experts have tiles enough, and take none."""
    warps: int = 4
    stages: int = 4


def for_product(card: Card, matrix: Matrix, rows: int, dtype: torch.dtype) -> ProductTile:
    return _split(card, matrix, rows, _for_rows(card, matrix, 32 if rows <= 64 else 128, dtype))


def product_candidates(card: Card, matrix: Matrix, rows: int, dtype: torch.dtype) -> list[ProductTile]:
    tile = for_product(card, matrix, rows, dtype)
    if tile.rows > 32:  # A smaller tile fills the card sooner.
        others = [_split(card, matrix, rows, tile._replace(rows=64, outputs=64, warps=4))]
    else:  # A number of splits above one costs no compilation.
        others = [_split(card, matrix, rows, other_width(tile)), tile._replace(splits=2 * tile.splits)]
    return list(dict.fromkeys([tile, *others]))


def other_width(tile: ProductTile) -> ProductTile:
    return tile._replace(outputs=128, stages=3) if tile.outputs == 64 else tile._replace(outputs=64, warps=4)


def _split(card: Card, matrix: Matrix, rows: int, tile: ProductTile) -> ProductTile:
    # Few rows are bound by reading the weights, which takes all multiprocessors and several programs on each.
    tiles = cdiv(rows, tile.rows) * cdiv(matrix.outputs, tile.outputs)
    return tile._replace(splits=max(1, min(2 * card.multiprocessors // tiles, matrix.inputs // tile.depth // 4, 8)))


def for_experts(card: Card, matrix: Matrix, picks: int, dtype: torch.dtype) -> ProductTile:
    return _for_rows(card, matrix, 16 if picks <= 16 * (matrix.experts or 1) else 64, dtype)


EXPERT_CHANGES: dict[str, Change[ProductTile]] = {
    "our tile": lambda tile: tile,
    "our tile with the other width": other_width,
    "our tile with 32 rows": lambda tile: tile._replace(rows=32),
}


def _for_rows(card: Card, matrix: Matrix, rows: int, dtype: torch.dtype) -> ProductTile:
    if dtype == torch.float32 or matrix.format.kind == "float32" or card.capability < 80:  # no tensor cores
        return ProductTile(min(rows, 32), 32, 32)
    format = matrix.format
    depth = 128 if not format.is_float and matrix.inputs % 128 == 0 else 64
    if rows > 32:
        return ProductTile(rows, 128, depth if card.capability in (90, 100) else 64, warps=8, stages=3)
    if format.eight_bit_inputs and (format.group or matrix.inputs) % 256 == 0 and card.has_fp8:
        return ProductTile(rows, 64, 256, stages=3)
    return ProductTile(rows, 128 if format.kind == "int4" else 64, depth)


class AttentionTile(NamedTuple):
    """A program takes `rows` queries, and `keys` at a time."""

    rows: int
    keys: int
    warps: int
    stages: int
    splits: int = 16
    """The most programs that share a tile's keys."""
    least_keys: int = 64
    """Of a split. With fewer, it writes more than it reads."""


def for_attention(card: Card, shape: AttentionShape, pool: Pool) -> AttentionTile:
    if pool.dtype == torch.float32 or card.capability < 80:  # no tensor cores
        return AttentionTile(16, 32, 8, 2) if shape.head_dim <= 128 else AttentionTile(16, 16, 16, 1)
    if shape.head_dim > 256:
        return AttentionTile(16, 32, 8, 2)
    if shape.head_dim > 128:  # Hopper's products take 64 rows, and read the queries from shared memory
        return AttentionTile(64, 16, 8, 3) if card.capability == 90 else AttentionTile(32, 32, 8, 2)
    keys = 64 if card.capability in (80, 90, 100) and not pool.scales else 32  # decoding int8 takes registers
    return AttentionTile(64, keys, 8 if card.capability >= 100 else 4, 2 if card.capability in (86, 89) else 3)


ATTENTION_CHANGES: dict[str, Change[AttentionTile]] = {
    "our tile": lambda tile: tile,
    "our tile unsplit": lambda tile: tile._replace(splits=1),
    "our tile with half the rows": lambda tile: tile._replace(rows=max(16, tile.rows // 2)),
}


class SamplerTile(NamedTuple):
    """One tile must serve any number of rows, since the last bits of a probability depend on it."""

    logits: int = 4096
    """In a slice."""
    searched: int = 1024
    """What the search for a filter's boundary takes at a time. It holds sixteen sums for each."""
    scan_warps: int = 8
    warps: int = 16
