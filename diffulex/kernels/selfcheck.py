"""Holds a set of ops to the PyTorch ops on the CPU, on random inputs of a model's own shapes."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from diffulex.kernels.batch import Batch
from diffulex.kernels.choosing import KernelError as KernelError
from diffulex.kernels.formats import Format
from diffulex.kernels.linear import Activation, Experts, Linear, Routing
from diffulex.kernels.matrix import Matrix
from diffulex.kernels.ops import HeadNorms, Ops
from diffulex.kernels.pool import AttentionShape, KVDType, Pool
from diffulex.kernels.sampling import BEST, RESULTS, SETTINGS, Settings
from diffulex.kernels.torch import TorchOps

TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
"""A kernel's result may differ from its twin's by this times 1 + |twin|, on inputs of unit scale."""

Span = tuple[int, int]


class Heads(NamedTuple):
    shape: AttentionShape
    pairs: int | None = None
    """Of dimensions that RoPE turns, if not all."""
    keys_as_values: bool = False


class Mixture(NamedTuple):
    experts: int
    routing: Routing
    width: int
    activation: Activation
    formats: tuple[Format | None, Format | None] = (None, None)
    """Of gate_up and down, if not the activations' own."""
    shared: bool = False


def random_batch(spans: Sequence[Span], page_size: int, generator: torch.Generator) -> tuple[Batch, int]:
    """One request for each (start, end), on shuffled pages and with random bounds. Also gives the number of pages."""
    needs = [-(-end // page_size) for _, end in spans]
    pages = torch.randperm(sum(needs), generator=generator).split(needs)
    table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True, padding_value=sum(needs))
    lengths = [end - start for start, end in spans]
    positions = torch.cat([torch.arange(start, end) for start, end in spans])
    owners = torch.arange(len(spans)).repeat_interleave(torch.tensor(lengths))
    see = torch.cat([torch.randint(start + 1, end + 1, (end - start,), generator=generator) for start, end in spans])
    batch = Batch(
        ids=torch.zeros_like(positions),
        positions=positions,
        slots=table[owners, positions // page_size] * page_size + positions % page_size,
        see=see,
        anchors=torch.minimum(positions, see - 1),
        starts=torch.tensor([0, *itertools.accumulate(lengths)]),
        page_table=table,
        wanted=torch.randperm(len(positions), generator=generator)[: (len(positions) + 1) // 2],
        page_size=page_size,
        max_keys=int(see.max()),
    )
    return batch, sum(needs)


def _branched(batch: Batch, generator: torch.Generator) -> Batch:
    """With blind keys, and with the slots of the pages that it writes to shuffled among those pages."""
    size, owners = batch.page_size, batch.owners(np.arange(len(batch.ids)))
    pages = (batch.slots // size).unique()
    slots = (pages[:, None] * size + torch.arange(size)).flatten()
    mixed = slots[torch.randperm(len(slots), generator=generator)].view(-1, size)
    is_mixed = torch.isin(batch.page_table, pages)
    table = torch.where(is_mixed, ~torch.searchsorted(pages, batch.page_table), batch.page_table)
    batch = dataclasses.replace(batch, page_table=table, mixed=mixed, blind=batch.anchors - 1)
    return dataclasses.replace(batch, slots=torch.from_numpy(batch.slots_at(owners, batch.positions.numpy())))


class Comparison:
    """Each method runs one op on both sides, and raises KernelError if they differ."""

    def __init__(self, ops: Ops, device: torch.device, dtype: torch.dtype) -> None:
        self._ops = ops
        self._twin = TorchOps()
        self._device = device
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(0)

    def norms(self, rows: int, width: int) -> None:
        x, residual, weight = self._random(rows, width), self._random(rows, width), self._gains(width)
        got = self._ops.add_norm(self._there(x), self._there(residual), self._there(weight), 1e-6)
        self._same("add_norm", torch.stack(got), torch.stack(self._twin.add_norm(x.clone(), residual, weight, 1e-6)))
        self._same("norm", self._ops.norm(self._there(x), self._there(weight), 0.1), self._twin.norm(x, weight, 0.1))
        self._same("norm", self._ops.norm(self._there(x), None, 1e-6), self._twin.norm(x, None, 1e-6))

    def linear(self, rows: int, inputs: int, outputs: int, bias: bool = True, format: Format | None = None) -> None:
        layer = Linear(self._matrix(outputs, inputs, format), self._random(outputs) * inputs**-0.5 if bias else None)
        x = self._random(rows, inputs)
        self._ops.pack(moved := copy.deepcopy(layer).to(self._device))
        self._same("linear", moved(self._there(x)), layer(x), self._tolerance(format))

    def act_mul(self, rows: int, width: int) -> None:
        for activation in get_args(Activation):
            x = self._random(rows, 2 * width)
            self._same("act_mul", self._ops.act_mul(self._there(x), activation), self._twin.act_mul(x, activation))

    def sample(self, vocab_size: int, num_tokens: int) -> None:
        asks = Settings(margin=True, entropy=True, drawn=True, best=3, probs=True, scored=vocab_size - 1)
        rows = [
            asks,
            asks._replace(temperature=1.0, top_p=0.9, distribution=1),
            asks._replace(temperature=0.7, top_p=0.8, top_k=4, distribution=2),
            asks._replace(temperature=1.5, top_p=0.7, top_k=3, top_p_first=True, distribution=2),
            Settings(),
        ]
        logits = self._random(len(rows), vocab_size) * 4
        table = np.array(rows, SETTINGS)
        table["banned"][::2] = logits[::2].argmax(1).numpy()
        table["seed_low"], table["seed_high"], table["position"] = 2**31 - 5, 2**30 + 7, range(len(rows))
        settings, probs = torch.from_numpy(table.view(np.int32)).view(len(rows), -1), self._there(logits)
        got = self._ops.sample(probs, num_tokens, self._there(settings), asks.best)
        twin = self._twin.sample(logits, num_tokens, settings, asks.best)
        ids = [column for column, name in enumerate(RESULTS + BEST * asks.best) if name in ("token", "argmax", "id")]
        self._same("sampled ids", got[:-1, ids], twin[:-1, ids], tolerance=0)
        self._same("sampling", got[:-1], twin[:-1], tolerance=TOLERANCE[torch.float32])
        self._same("probabilities", probs[:-1], logits[:-1])
        self._same("argmax", got[-1, 0], twin[-1, 0], tolerance=0)
        self._same("confidence", got[-1, 1], twin[-1, 1], tolerance=TOLERANCE[torch.float32])

    def product_in_float32(self, rows: int, inputs: int, outputs: int) -> None:
        layer, x = Linear(self._matrix(outputs, inputs, Format("float32"))), self._random(rows, inputs)
        self._ops.pack(moved := copy.deepcopy(layer).to(self._device))
        got = self._ops.product_in_float32(self._there(x), moved.weight)
        self._same("a router's product", got, layer(x.float()), TOLERANCE[torch.float32])

    def route(self, rows: int, count: int, routing: Routing) -> None:
        # No two of a row tie, even in bfloat16.
        ranks = torch.rand(rows, count, generator=self._generator).argsort()
        logits = ((ranks - count // 2) * 2.0 ** (3 - count.bit_length())).to(
            torch.float32 if routing.sigmoid else self._dtype
        )
        bias, gains = 0.1 * torch.randn(2, count, generator=self._generator)
        extras = (bias, None) if routing.sigmoid else (None, 1 + gains)
        got = self._ops.route(
            self._there(logits), routing, *(each if each is None else self._there(each) for each in extras)
        )
        twin = self._twin.route(logits, routing, *extras)
        self._same("a router's choice", got[0], twin[0], tolerance=0)
        self._same("a router's weights", got[1], twin[1], TOLERANCE[torch.float32])

    def experts(
        self,
        rows: int,
        hidden: int,
        width: int,
        count: int,
        picks: int,
        activation: Activation,
        formats: tuple[Format | None, Format | None] = (None, None),
        shared: bool = False,
    ) -> None:
        gate_up, down = (
            self._matrix(2 * width, hidden, formats[0], count),
            self._matrix(hidden, width, formats[1], count),
        )
        experts = Experts(gate_up, down, activation)
        x = self._random(rows, hidden)
        weights, chosen = torch.randn(rows, count, generator=self._generator).float().softmax(1).topk(picks)
        self._ops.pack(moved := copy.deepcopy(experts).to(self._device))
        beside = moved_beside = None
        if shared:
            beside = self._matrix(2 * width, hidden, formats[0]), self._matrix(hidden, width, formats[1])
            moved_beside = copy.deepcopy(beside)
            self._ops.pack(torch.nn.ModuleList(map(Linear, moved_beside)).to(self._device))
        got = self._ops.experts(self._there(x), moved, self._there(chosen), self._there(weights), moved_beside)
        # Inner values that differ in their last bit may round to neighbouring codes.
        tolerance = 0.1 if down.format.eight_bit_inputs else self._tolerance(*formats)
        self._same("experts", got, self._twin.experts(x, experts, chosen, weights, beside), tolerance)

    def attention(
        self,
        shape: AttentionShape,
        spans: Sequence[Span],
        page_size: int,
        *,
        pairs: int | None = None,
        normed: bool = True,
        branching: bool = False,
        keys_as_values: bool = False,
        kv_dtype: KVDType = "auto",
    ) -> None:
        batch, pages = random_batch(spans, page_size, self._generator)
        if branching:
            batch = _branched(batch, self._generator)
        devices = (self._device, batch.ids.device)
        pool, twin_pool = (Pool([shape], pages, page_size, self._dtype, device, kv_dtype) for device in devices)
        (twin_pool.scales or twin_pool.layers)[0].fill_(torch.nan)

        def level() -> None:
            for ours, theirs in zip(pool.layers + pool.scales, twin_pool.layers + twin_pool.scales, strict=True):
                ours.copy_(theirs)

        for owner, (start, _) in enumerate(spans):
            earlier = batch.slots_at(owner, np.arange(start))
            twin_pool.write(0, torch.from_numpy(earlier), self._random(2, shape.kv_heads, start, shape.head_dim))
        level()
        moved = batch.to(self._device)
        attention, twin = self._ops.attention(moved, pool), self._twin.attention(batch, twin_pool)

        qkv = self._random(
            len(batch.ids), (shape.heads + (1 if keys_as_values else 2) * shape.kv_heads) * shape.head_dim
        )
        frequencies = 0.7 ** torch.arange(pairs or shape.head_dim // 2, dtype=torch.float32)
        norms = moved_norms = None
        if normed:
            q, k = self._gains(shape.head_dim), self._gains(shape.head_dim)
            norms = HeadNorms(eps=1e-6, q_weight=q, k_weight=k, values=keys_as_values)
            moved_norms = dataclasses.replace(norms, q_weight=self._there(q), k_weight=self._there(k))
        rotation = self._ops.rotation(moved.positions, self._there(frequencies))
        got = attention.write(0, self._there(qkv), rotation, moved_norms)
        queries = twin.write(0, qkv, self._twin.rotation(batch.positions, frequencies), norms)
        self._same("RoPE", got, queries)
        if pool.scales:
            peaks, twin_peaks = (each.scales[0].nan_to_num(-9) * 127 for each in (pool, twin_pool))
            self._same("K/V scales", peaks, twin_peaks)
            # Inputs that differ in their last bit may round to neighbouring integers.
            steps = (pool.layers[0].cpu().float() - twin_pool.layers[0]).abs_().sub_(1).clamp_(min=0) / 127
            self._same("K/V write", steps, torch.zeros_like(steps))
        else:
            self._same("K/V write", pool.layers[0].nan_to_num(-9), twin_pool.layers[0].nan_to_num(-9))

        # Equal inputs and scores of unit scale, or the softmax would magnify the rounding of the step above.
        level()
        queries = (queries / (shape.scale * shape.head_dim**0.5)).contiguous()
        for wanted_only in (False, True):
            got = attention.read(0, self._there(queries), wanted_only=wanted_only)
            self._same("attention", got, twin.read(0, queries, wanted_only=wanted_only))

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._dtype)

    def _matrix(self, outputs: int, inputs: int, format: Format | None, experts: int | None = None) -> Matrix:
        matrix = Matrix(outputs, inputs, format or Format.of(self._dtype), experts=experts)
        matrix.load_state_dict(
            matrix.format.encode(self._random(*matrix.planes["values"].shape[:-1], inputs) * inputs**-0.5)
        )
        return matrix

    def _tolerance(self, *formats: Format | None) -> float:
        """C may round its inputs to 8 bits where the twin doesn't, and a card sums 8-bit floats in 14."""
        by_group = 5e-2 * (self._ops.name == "c")
        losses = (max(by_group * each.rounds_inputs, 1e-2 * each.eight_bit_inputs) for each in formats if each)
        return max([TOLERANCE[self._dtype], *losses])

    def _gains(self, width: int) -> Tensor:
        return 1 + 0.2 * self._random(width)

    def _there(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, copy=True)

    def _same(self, op: str, got: Tensor, twin: Tensor, tolerance: float | None = None) -> None:
        tolerance = TOLERANCE[self._dtype] if tolerance is None else tolerance
        got = got.cpu()
        if (got.shape, got.dtype) == (twin.shape, twin.dtype) and torch.allclose(got, twin, tolerance, tolerance):
            return  # `torch.testing` takes a second to import, so it only says what is wrong
        try:
            torch.testing.assert_close(got, twin, rtol=tolerance, atol=tolerance)
        except AssertionError as error:
            way_out = "device='cpu'" if self._ops.name == "torch" else "kernels='torch'"
            raise KernelError(
                f"The {self._ops.name} kernel for {op} disagrees with its PyTorch twin on {self._device} in "
                f"{self._dtype}. Please report this; {way_out} runs without it.\n{error}"
            ) from None

    def model(
        self,
        heads: Sequence[Heads],
        mixtures: Sequence[Mixture],
        hidden: int,
        vocab_size: int,
        page_size: int,
        matrices: Sequence[tuple[Format, int]] = (),
        kv_dtype: KVDType = "auto",
    ) -> None:
        """Every op that a model of these shapes uses. `matrices` has the format and inputs of its linear layers."""
        self.norms(5, hidden)
        self.linear(5, hidden, 64)
        for format, inputs in dict.fromkeys(matrices):
            for rows in () if format == Format.of(self._dtype) else (5, 70):
                self.linear(rows, inputs, 72, format=format)
        self.act_mul(5, hidden)
        self.sample(vocab_size, vocab_size - 1)
        for count, routing, width, activation, formats, shared in dict.fromkeys(mixtures):
            self.route(5, count, routing)
            if routing.sigmoid:
                self.product_in_float32(5, hidden, count)
            for rows in (5, 70):  # Few picks and many take different tiles.
                self.experts(rows, hidden, width, 3, 2, activation, formats, shared)
                # All experts at full size would take long.
                self.experts(rows, 64, 64, count, routing.picks, activation, shared=shared)
        for shape, pairs, keys_as_values in dict.fromkeys(heads):
            compare = functools.partial(
                self.attention, shape, pairs=pairs, keys_as_values=keys_as_values, kv_dtype=kv_dtype
            )
            compare([(0, 37), (20, 21)], page_size)
            compare([(0, 37), (150, 151)], page_size, branching=True)
            compare([(300, 304)], page_size, normed=False)  # Long enough to split the keys.
