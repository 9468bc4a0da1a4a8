"""Each op in PyTorch, and beside that in Triton for a GPU and in C for a CPU."""

from diffulex.kernels.batch import Batch
from diffulex.kernels.formats import Format
from diffulex.kernels.linear import Activation, Experts, Linear, Routing
from diffulex.kernels.matrix import Matrix
from diffulex.kernels.ops import Attention, DenseLayer, HeadNorms, Ops, Rotation
from diffulex.kernels.pool import AttentionShape, Pool
from diffulex.kernels.selection import select_ops

__all__ = [
    "Activation",
    "Attention",
    "AttentionShape",
    "Batch",
    "DenseLayer",
    "Experts",
    "Format",
    "HeadNorms",
    "Linear",
    "Matrix",
    "Ops",
    "Pool",
    "Rotation",
    "Routing",
    "select_ops",
]
