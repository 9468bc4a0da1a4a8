"""The stages that act inside the layers. Their shapes are known on the host, so nothing waits for it in between."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from diffulex.contract.errors import StrategyError
from diffulex.contract.layers import FoldedAttention, FreshRows, KeptKeys
from diffulex.engine.run.attention_weights import attention_weights
from diffulex.engine.run.probe import Probe
from diffulex.engine.work import Layers, Seen, StageGroup
from diffulex.kernels import Attention, HeadNorms, Pool, Rotation
from diffulex.kernels.batch import Batch
from diffulex.models.decoder import Decoder, Stream


class Ran(NamedTuple):
    hidden: Tensor
    """Of the wanted rows."""
    groups: Sequence[Tensor | Exception] = ()
    """As in `Results`, but on the device."""
    seen: Sequence[Seen] = ()


def run_staged(model: Decoder, pool: Pool, batch: Batch, layers: Layers, probe: Probe | None = None) -> Ran:
    """One forward. The batch and the stages' tables are on the device."""
    if not (layers or probe):
        return Ran(model(batch, model.ops.attention(batch, pool)))
    stages = _Stages(model, batch, pool, layers, probe)
    hidden = model(batch, stages, stages.around)
    folded = [stages.folded(group) if group.kind is FoldedAttention else torch.zeros(0) for group in layers.groups]
    return Ran(hidden, [stages.errors.get(group.key, its) for group, its in zip(layers.groups, folded, strict=True)])


class _Stages(Attention):
    """Stands between the model and its attention for one forward. In every table, -1 is padding."""

    def __init__(self, model: Decoder, batch: Batch, pool: Pool, work: Layers, probe: Probe | None) -> None:
        self._model, self._batch, self._pool, self._work, self._probe = model, batch, pool, work, probe
        self._inner = model.ops.attention(batch, pool)
        self.errors: dict[int, Exception] = {}
        self._scratch = pool.num_pages * pool.page_size
        self._weights: dict[int, list[Tensor]] = {group.key: [] for group in self._groups(FoldedAttention)}
        # These have one more entry than the batch has rows, which takes whatever is meant for padding.
        self._slots = F.pad(batch.slots, (0, 1), value=self._scratch)
        self._fresh = torch.ones_like(self._slots, dtype=torch.bool)
        self._chosen: Tensor | None = None

    def around(
        self, layer: int, stream: Stream, run: Callable[[Stream, Tensor | None], Stream], rows: Tensor | None
    ) -> Stream:
        """Run one layer. It is to give only `rows`, or else all."""
        x, residual = stream
        if self._probe is not None:
            self._probe.entering(layer, x, residual)
        if not (self._work.reuse and layer):
            return run(stream, rows)
        before, own, places = (
            x if residual is None else x + residual,
            self._work.reuse["rows"],
            self._work.reuse["places"],
        )
        self._chosen = chosen = self._slots.new_empty(self._work.fresh)  # `write` fills it
        x, residual = run((before, None), chosen)
        stored = self._pool.read_plane(places, before.shape[1], layer)
        before = F.pad(before, (0, 0, 0, 1))
        after = before.index_put((own,), before[own] + stored)
        after[chosen] = torch.where(self._fresh[chosen, None], x if residual is None else x + residual, after[chosen])
        self._pool.write_plane(places, torch.where(self._fresh[own, None], after[own] - before[own], stored), layer)
        return after[:-1] if rows is None else after[rows], None

    def write(self, layer: int, qkv: Tensor, rotation: Rotation, norms: HeadNorms | None = None) -> Tensor:
        if self._chosen is None:
            return self._inner.write(layer, qkv, rotation, norms)
        pool, idle, groups = self._pool, self._work.reuse["idle"], self._groups(FreshRows)
        kept, slots = pool.take(layer, self._slots[idle]), [self._slots[group.tables["among"]] for group in groups]
        old = [self._values(layer, its) for its in slots]
        queries = self._inner.write(layer, qkv, rotation, norms)
        self._fresh.index_fill_(0, idle % len(self._fresh), False)
        renews_value = self._fresh.clone()
        for group, its, before in zip(groups, slots, old, strict=True):
            among = group.tables["among"]
            scores = self._call(group, among.shape, self._values(layer, its), before)
            places = _ranked(scores, among).argsort(1)
            self._fresh[among], renews_value[among] = places < group.tables["count"], among >= 0
        pool.put(layer, self._slots[idle], kept, unless=torch.stack([self._fresh[idle], renews_value[idle]]))
        self._chosen.copy_(self._fresh[:-1].logical_not().byte().argsort(stable=True)[: len(self._chosen)])
        self._model.narrow(self._batch, self._chosen)
        return queries

    def read(self, layer: int, queries: Tensor, *, wanted_only: bool = False) -> Tensor:
        if self._probe is not None:
            self._probe.attending(layer, queries)
        for group in self._groups(FoldedAttention):
            rows, keys = group.tables["queries"], self._or_scratch(group.tables["keys"])
            weights = attention_weights(self._batch, self._pool, layer, queries, rows, keys, summed=True)
            self._weights[group.key].append(self._mean_over_heads(layer, weights).where(rows[..., None] >= 0, 0))
        attention = self._inner
        if self._chosen is not None:
            attention = self._model.ops.attention(dataclasses.replace(self._batch, wanted=self._chosen), self._pool)
        mixed = attention.read(layer, queries, wanted_only=wanted_only)
        for group in self._groups(KeptKeys):
            self._keep(layer, queries, group)
        return mixed

    def folded(self, group: StageGroup) -> Tensor:
        """After the forward: [requests, positions]."""
        positions, values = group.tables["positions"], (group.tables["keys"] >= 0).float()
        is_idle = F.pad(values, (0, 1)).scatter_(1, positions % (values.shape[1] + 1), 0)[:, :-1] > 0
        for weights in reversed(self._weights[group.key]):
            spread = (values.gather(1, positions.clamp(min=0))[:, None] @ weights)[:, 0]
            values = self._call(group, values.shape, values, spread + values.where(is_idle, 0))
        return values

    def _keep(self, layer: int, queries: Tensor, group: StageGroup) -> None:
        rows, keys, shape = group.tables["queries"], group.tables["keys"], self._pool.shapes[layer]
        is_real, slots = (rows >= 0)[..., None, None], self._or_scratch(keys)
        mean = queries[rows].float().where(is_real, 0).sum(1) / is_real.sum(1).clamp(min=1)
        grouped = mean.unflatten(1, (shape.kv_heads, -1)).sum(2) * shape.scale
        logits = self._mean_over_heads(layer, torch.einsum("rhd,hrkd->rk", grouped, self._pool.read(layer, 0, slots)))
        scores, targets = self._call(group, keys.shape, logits.where(keys >= 0, -torch.inf)), group.tables["targets"]
        sources = slots.gather(1, _ranked(scores, keys)[:, : targets.shape[1]])
        self._pool.put(layer, self._or_scratch(targets).flatten(), self._pool.take(layer, sources.flatten()))

    def _call(self, group: StageGroup, shape: torch.Size, *tensors: Tensor) -> Tensor:
        """Only rank 0 has the user's function, and the others take its result."""
        result = tensors[0].new_zeros(shape)
        try:
            if group.function is not None:
                given = group.function(*tensors, *group.arguments)
                if not isinstance(given, Tensor) or given.shape != shape:
                    raise StrategyError(f"Its layer stage's function must give a tensor of the shape {tuple(shape)}.")
                result.copy_(given)
        except Exception as error:
            self.errors[group.key] = error
        return self._model.shard.sum(result)

    def _values(self, layer: int, slots: Tensor) -> Tensor:
        """[requests, rows, all K/V heads * head size]"""
        own, shard = self._pool.read(layer, 1, slots).permute(1, 2, 0, 3).flatten(2), self._model.shard
        if shard.size == 1:
            return own
        copies = max(1, shard.size // self._model.architecture.layers[layer].attention.kv_heads)
        joined = shard.join(own.flatten(0, 1), own.shape[2] * shard.size).view(*slots.shape, shard.size, -1)
        return joined[:, :, ::copies].flatten(2)

    def _mean_over_heads(self, layer: int, total: Tensor) -> Tensor:
        return self._model.shard.sum(total.contiguous()) / self._model.architecture.layers[layer].attention.heads

    def _groups(self, kind: type) -> list[StageGroup]:
        return [group for group in self._work.groups if group.kind is kind]

    def _or_scratch(self, slots: Tensor) -> Tensor:
        return slots.where(slots >= 0, self._scratch)


def _ranked(scores: Tensor, table: Tensor) -> Tensor:
    """Each request's columns from the highest score down, with equals in their order and the padding last."""
    return scores.nan_to_num().masked_fill_(table < 0, -torch.inf).argsort(dim=1, descending=True, stable=True)
