"""The one decoder that every family runs on."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from diffulex.contract.errors import warn
from diffulex.kernels import Attention, AttentionShape, Ops
from diffulex.kernels.batch import Batch
from diffulex.models.adapters import LoRALinear, Switch
from diffulex.models.architecture import Architecture
from diffulex.models.fusion import Fusion
from diffulex.models.layers import Layer, SandwichLayer, SelfConditioning
from diffulex.models.parts import AddNorm, Build, Pass
from diffulex.models.reader import Places, Submatrix, WeightReader
from diffulex.models.rope import Rope

Stream = tuple[Tensor, Tensor | None]
"""What passes between two layers: the residual stream is the sum of the two."""
Around = Callable[[int, Stream, Callable[[Stream, Tensor | None], Stream], Tensor | None], Stream]
"""Runs a layer in the decoder's place, given its index, its input, the layer and the rows that are wanted of it."""


class Embedding(nn.Module):
    """Each rank holds some of the vocabulary."""

    def __init__(self, build: Build) -> None:
        super().__init__()
        architecture, weights = build.architecture, build.weights
        self.shard = weights.shard
        self.span = self.shard.span(architecture.vocab_size)
        shape = (architecture.vocab_size, architecture.hidden_size)
        self.part = Submatrix(architecture.names.embedding, shape, self.span)
        self.weight = weights.table(self.part)
        self.dtype = weights.dtype
        # Models that scale their embedding were trained with the scale rounded to their dtype.
        self.scale = torch.tensor(architecture.embedding_scale, dtype=weights.dtype).item()

    def forward(self, ids: Tensor) -> Tensor:
        if self.shard.size == 1:
            return self._finish(self.weight.read(ids, dtype=self.dtype))
        local = ids - self.span.start
        held = local.clamp(0, self.weight.outputs - 1)
        return self._finish(self.weight.read(held, dtype=self.dtype).masked_fill_((held != local)[..., None], 0))

    def expected(self, probs: Tensor) -> Tensor:
        return self._finish(self.weight.mix(probs[:, self.span].to(self.dtype)))

    def _finish(self, partial: Tensor) -> Tensor:
        whole = self.shard.sum(partial)
        return whole if self.scale == 1 else whole.mul_(self.scale)


class Decoder(nn.Module):
    """The model: `embedding`, `layers`, `norm` and `head`. A layer has `attention` and `mlp`, each with its norm.

    Under tensor parallelism every method is a collective: all ranks call it alike, and all get the whole result.
    """

    def __init__(self, architecture: Architecture, weights: WeightReader, ops: Ops) -> None:
        super().__init__()
        architecture.check_tensor_parallel(weights.shard.size)
        build, sandwich = Build(architecture, weights, ops), architecture.sandwich
        self.architecture = architecture
        self.ops = ops
        self.shard = weights.shard
        self.merged: str | None = None
        """Why the adapter that it was loaded with has become part of its weights, if it has."""
        self.embedding = Embedding(build)
        # The head comes early: it may need a passing copy of itself, and memory is still nearly empty.
        self.head = _head(build, self.embedding)
        self.conditioning = SelfConditioning(build, sandwich) if sandwich else None
        layers = [
            SandwichLayer(build, index, sandwich) if sandwich else Layer(build, index)
            for index in range(len(architecture.layers))
        ]
        self.layers = nn.ModuleList(layers)
        self._fusion = Fusion(ops, weights.dtype)
        self.norm = AddNorm(build, architecture.names.final_norm)
        if architecture.customize is not None:
            architecture.customize(self, build)
        weights.check_all_used(architecture.names.ignored)
        # A family may have kept only something that it made from a tensor, and that can't be rewritten.
        held = {*self.modules(), *self.parameters()}
        self.places: Places = {name: found for name, found in weights.places.items() if found[0][0] in held}

        # Past a layer's attention, only some rows may go on: in the last layer the wanted ones, or those of a stage.
        self._every_row, self._wanted_rows = Switch(), Switch()
        late: set[nn.Module] = {self.head}
        for layer in layers:
            late |= {*layer.modules()} - {layer.attention.qkv_proj}
            if isinstance(layer, Layer) and layer.routes_by_block:  # there the rows are dropped after the router
                late -= {layer.attention.o_proj, *layer.mlp.get_submodule("router").modules()}
        self.linears = tuple(module for module in self.modules() if isinstance(module, LoRALinear))
        for linear in self.linears:
            linear.switch = self._wanted_rows if linear in late else self._every_row

        self.attention_shapes: tuple[AttentionShape, ...] = tuple(layer.attention.shape for layer in layers)
        ropes = list(dict.fromkeys(layer.attention.rope for layer in architecture.layers))
        self._ropes = [
            (torch.tensor(rope.frequencies, dtype=torch.float32, device=weights.device), rope) for rope in ropes
        ]
        self._rope_of_layer = [ropes.index(layer.attention.rope) for layer in architecture.layers]

    def forward(self, batch: Batch, attention: Attention, around: Around | None = None) -> Tensor:
        """The final, normed hidden states of `batch.wanted`, in that order."""
        if batch.adapters is None:
            return self._hidden(batch, attention, around)
        with self._switched(self._every_row, batch.adapters), self._switched(self._wanted_rows, batch.adapters):
            return self._hidden(batch, attention, around)

    def narrow(self, batch: Batch, rows: Tensor) -> None:
        """From now on only these rows go on past a layer's attention, which the adapters must know."""
        if batch.adapters is not None:
            self._wanted_rows.set(batch.adapters[rows], readable=rows.is_cpu and not self.ops.capturable)

    def _hidden(self, batch: Batch, attention: Attention, around: Around | None) -> Tensor:
        rotations = [self.ops.rotation(batch.positions, frequencies, rope.gain) for frequencies, rope in self._ropes]
        gains = [self._query_gain(rope, batch.positions) for _, rope in self._ropes]
        by_layer = [rotations[rope] for rope in self._rope_of_layer]
        stream: Stream = self._inputs(batch), None
        if fused := self._fusion.of(self.layers) if not around and all(gain is None for gain in gains) else []:
            stream = attention.layers(stream[0], fused, by_layer)

        def run(index: int, stream: Stream, rows: Tensor | None) -> Stream:
            step = Pass(attention, by_layer[index], batch.is_soft, rows, gains[self._rope_of_layer[index]])
            return self.layers[index](*stream, step)

        for index in range(len(fused), len(by_layer)):
            if (rows := batch.wanted if index == len(by_layer) - 1 else None) is not None:
                self.narrow(batch, rows)
            stream = around(index, stream, functools.partial(run, index), rows) if around else run(index, stream, rows)
        return self.norm(*stream)[0]

    def logits(self, hidden: Tensor, adapters: Tensor | None = None) -> Tensor:
        """`adapters` is as in a `Batch`, for these rows."""
        if adapters is not None:
            with self._switched(self._wanted_rows, adapters):
                return self.logits(hidden)
        logits = self.shard.join(self.head(hidden), self.architecture.vocab_size)
        cap = self.architecture.logit_cap
        return logits if cap is None else logits.float().div_(cap).tanh_().mul_(cap)

    def embed(self, ids: Tensor) -> Tensor:
        return self.embedding(ids)

    def expected_embedding(self, probs: Tensor) -> Tensor:
        """The mean of `embed` under each row of `probs`, which is [n, vocab_size]."""
        return self.embedding.expected(probs)

    @contextlib.contextmanager
    def _switched(self, switch: Switch, slots: Tensor) -> Iterator[None]:
        switch.set(slots, readable=slots.is_cpu and not self.ops.capturable)
        try:
            yield
        finally:
            switch.set(None)

    def _query_gain(self, rope: Rope, positions: Tensor) -> Tensor | None:
        growth = rope.query_growth
        # Fused layers can't scale their queries, so it pays to look whether they need to.
        if growth is None or (self.ops.fuses and bool((positions < growth.period).all())):
            return None
        return growth.gain(positions)

    def _inputs(self, batch: Batch) -> Tensor:
        embedded = self.embedding(batch.ids)
        if batch.soft is None or batch.is_soft is None:
            return embedded
        soft = batch.soft.to(embedded.dtype)
        if self.conditioning is not None:
            soft = self.conditioning(embedded, soft)
        return torch.where(batch.is_soft[:, None], soft, embedded)


def _head(build: Build, embedding: Embedding) -> LoRALinear:
    architecture, weights = build.architecture, build.weights
    part = Submatrix(architecture.names.head, (architecture.vocab_size, architecture.hidden_size), embedding.span)
    if not architecture.tied_head:
        return weights.linear(part)
    if f"{part.path}.weight" in weights and not weights.are_equal(part, embedding.part):
        if not weights.is_replaced(name := f"{part.path}.weight"):
            warn(f"The config ties the head to the embedding, but {name} differs from it. Using that tensor.")
        return weights.linear(part)
    return weights.tied_linear(part, embedding.part, embedding.weight)
