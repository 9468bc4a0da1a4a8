"""Lets ops run whole dense layers in one call, as long as nobody could tell from their modules."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from diffulex.kernels import DenseLayer, Ops
from diffulex.models.adapters import LoRALinear
from diffulex.models.layers import Layer
from diffulex.models.parts import MLP, AddNorm, SelfAttention
from diffulex.models.watch import are_stock, is_hooked_everywhere


class Fusion:
    """The fused form of a model's first layers, up to the first that is hooked, altered or of another kind.

    It is made anew when a hook, a submodule or a parameter's memory changes. PyTorch has no public list of hooks,
    and its public walks would take a tenth of a step, so this reads the dicts in which a `Module` keeps them.
    """

    def __init__(self, ops: Ops, dtype: torch.dtype) -> None:
        self._ops = ops
        self._dtype = dtype
        self._fused: list[Any] = []
        self._seen: object = None
        self._watch([])

    def of(self, layers: nn.ModuleList) -> list[Any]:
        """For `Attention.layers`."""
        if not self._ops.fuses or is_hooked_everywhere():
            return []
        if self._seen != self._state(layers):
            self._watch(layers.modules())
            self._seen = self._state(layers)
            each = (dense and self._ops.fuse(dense, self._dtype) for dense in map(_as_dense, layers))
            self._fused = list(itertools.takewhile(bool, each))
        return self._fused

    def _watch(self, modules: Iterable[nn.Module]) -> None:
        fields = self._fields = [vars(module) for module in modules]
        self._hooks = [each[name] for each in fields for name in ("_forward_hooks", "_forward_pre_hooks")]
        self._children = [each["_modules"] for each in fields if each["_modules"]]
        self._parameters = [each["_parameters"] for each in fields if each["_parameters"]]

    def _state(self, layers: nn.ModuleList) -> object:
        """The count of a module's fields shows a `forward` or a first parameter that was set on it."""
        return (
            layers,
            list(map(len, itertools.chain(self._fields, self._hooks))),
            [child for children in self._children for child in children.values()],
            [each.data_ptr() for held in self._parameters for each in held.values() if each is not None],
        )


def _as_dense(layer: Any) -> DenseLayer | None:
    if not are_stock([layer], [Layer]) or layer.shard.size > 1:
        return None
    before, attention, between, mlp = parts = layer.attention_norm, layer.attention, layer.mlp_norm, layer.mlp
    if not are_stock(parts, [AddNorm, SelfAttention, AddNorm, MLP]):
        return None
    linears = attention.qkv_proj, attention.o_proj, mlp.gate_up_proj, mlp.down_proj
    if not are_stock(linears, [LoRALinear] * 4) or any(linear.is_adapted for linear in linears):
        return None
    gains, eps = (before.weight, between.weight), (before.eps, between.eps)
    return DenseLayer(linears, gains, eps, attention.head_norms(), mlp.activation)
