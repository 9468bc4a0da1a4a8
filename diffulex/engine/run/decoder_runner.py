"""Our own decoder on its device, with its K/V pool and its graphs."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from diffulex.config import Config
from diffulex.engine.run import pool_size
from diffulex.engine.run.graphs import Graphs
from diffulex.engine.run.head import Head
from diffulex.engine.run.layer_stages import Ran, run_staged
from diffulex.engine.run.probe import Probe
from diffulex.engine.run.recorder import Recorder, cuda_recorder
from diffulex.engine.run.runner import WHILE_LOADING, Runner
from diffulex.engine.run.soft import blend, soft_inputs
from diffulex.engine.run.startup import check_kernels, describe, tune_kernels
from diffulex.engine.run.ticket import Ticket
from diffulex.engine.work import NO_LAYERS, Work
from diffulex.kernels import Pool
from diffulex.kernels.batch import Batch, upload
from diffulex.loading import load_model
from diffulex.loading.updates import Base, fitted
from diffulex.loading.weights import Weights
from diffulex.models.adapters import OWN, Factors, Size
from diffulex.models.decoder import Decoder
from diffulex.models.shard import WHOLE, Shard
from diffulex.models.watch import Watch, is_hooked_everywhere


class DecoderRunner(Runner):
    model: Decoder

    def __init__(self, config: Config, shard: Shard = WHOLE) -> None:
        super().__init__(config)
        options, self.shard = config.options, shard
        with self.on_device(WHILE_LOADING):
            self.model = load_model(
                config.model,
                ops=self.ops,
                device=self.device,
                dtype=self.dtype,
                merge_lora=options.pre_merge_lora,
                shard=shard,
                quantization=options.quantization,
                quantize_activations=options.quantize_activations,
            )
            self.ops.pack(self.model)
        if self.device.type == "mps" or (self.device.type == "cuda" and self.ops.name == "triton"):
            with self.on_device(), torch.inference_mode():
                check_kernels(self.model, config, self.device, self.dtype)
        with self.on_device(WHILE_LOADING), torch.inference_mode():
            self.choices = tune_kernels(self.model, config, self.device, self.dtype, shard)
        self.merged = self.model.merged if config.model.adapter else None
        """Why the engine's own adapter can't be switched off, if it can't."""
        self.slots = {OWN} if config.model.adapter and not self.merged else set[int]()
        """Those that hold an adapter which rows can switch on and off."""
        self.pool: Pool | None = None
        self.graphs: Graphs | None = None
        self._new_recorder: Callable[[], Recorder] | None = None
        self._watch: Watch | None = None
        self._swapped: dict[int, list[Tensor]] = {}
        self._home = self.device
        """Where the weights are."""

    def launch(self, work: Work) -> Ticket:
        batch, head = work.batch, self._head()
        with self.on_device(), torch.inference_mode():
            self._move(work)
            graphs = (
                self.graphs if self.graphs and not (work.is_eager or work.asks) and self.graphs.hold(batch) else None
            )
            if work.soft is not None:
                rows, width = len(batch.ids), self.config.model.hidden_size
                out = graphs.soft[:rows] if graphs else torch.zeros(rows, width, dtype=self.dtype, device=self.device)
                batch.soft = soft_inputs(work.soft, out, graphs.blend if graphs else self._blend)
            ran = graphs.forward(batch, work.layers, bool(self.slots)) if graphs else self._eagerly(work)
            adapted = self.model.head.is_adapted
            adapters = batch.adapters[batch.wanted] if adapted and batch.adapters is not None else None
            sampled = graphs.sample(work.table, adapters, adapted) if graphs and not work.logit_runs else None
            adapters = None if adapters is None else upload(adapters, self.device)
            sampled = sampled or head.run(ran.hidden, work, adapters)
            divergences = self._divergences(work, head, ran.hidden, adapters)
            if work.is_eager:
                self._accept_changes()  # what a hook does to the model in the forward is part of the forward
            return Ticket(sampled, ran.seen, ran.groups, divergences)

    def forward(self, batch: Batch) -> Tensor:
        """The hidden states of `batch.wanted`, without graphs. The batch is on the device."""
        return run_staged(self.model, self._pool, batch, NO_LAYERS).hidden

    def logits_of(self, ids: Tensor, causal: bool = True) -> Tensor:
        """For each position of one text, outside any engine: this replaces the pool."""
        self.allocate(1, len(ids))
        with self.on_device(), torch.inference_mode():
            return self.model.logits(self.forward(Batch.of_text(ids, causal).to(self.device)))

    def embed(self, ids: Tensor) -> Tensor:
        with self.on_device():
            return self.model.embed(upload(ids, self.device))

    def open_pool(self) -> int:
        graphs = self.device.type == "cuda" and self.ops.capturable and not self.config.options.enforce_eager
        num_pages = pool_size.open_pool(self, graphs)
        if graphs:
            self.on_ranks("capture", None, not self.is_altered)
        return num_pages

    def usable_memory(self) -> int:
        """The bytes that the tightest rank may hold."""
        own = pool_size.usable_memory(self.device, self.config.options.gpu_memory_utilization)
        least = int(self.shard.join(torch.tensor([[own]], device=self.device), self.shard.size).min())
        return least // self.shard.size if self.device.type == "cpu" else least  # CPU ranks share one memory

    def allocate(self, num_pages: int, page_size: int) -> None:
        """Replace the pool by one of `num_pages` pages, plus the scratch page, whose index is `num_pages`."""
        self._release()
        kv_dtype = self.config.options.kv_cache_dtype
        self.pool = Pool(self.model.attention_shapes, num_pages, page_size, self.dtype, self.device, kv_dtype)

    def capture(self, record: Recorder | None = None, at_once: bool = True) -> None:
        """Use graphs over the present pool from now on."""
        self._new_recorder = cuda_recorder if record is None else lambda: record
        self.renew_graphs()
        if at_once and self.graphs is not None:
            with self.on_device(), torch.inference_mode():
                self.graphs.record_usual(bool(self.slots), self.model.head.is_adapted)

    def renew_graphs(self) -> None:
        """Drop those that were recorded. Each is recorded again when it is next needed."""
        if self._new_recorder is not None:
            self._drop_graphs()
            forward, options = functools.partial(run_staged, self.model, self._pool), self.config.options
            with self.on_device():
                record = self._new_recorder()
                self.graphs = Graphs(forward, self._blend, self._head(), self._pool, record, options, self.max_keys)

    def describe(self) -> str:
        return describe(self.model, self.config.options, self.device, self.pool)

    def lend_model(self) -> nn.Module:
        """Looking costs time in every step, so it starts only now."""
        self._watch = self._watch or Watch(self.model)
        return self.model

    def has_changed(self) -> bool:
        is_changed = self._watch is not None and self._watch.has_changed()
        was_altered, self.is_altered = (
            self.is_altered,
            is_hooked_everywhere() or bool(self._watch and self._watch.added),
        )
        if is_changed:
            self.on_ranks("renew_graphs")
        return is_changed or was_altered != self.is_altered

    def write_adapter(self, slot: int, sizes: Mapping[str, Size], factors: Factors) -> None:
        """Give the slot these sizes, and write these of its factors."""
        with self.on_device():
            moved = [layer.reserve(slot, sizes) for layer in self.model.linears]
            for layer in self.model.linears:
                layer.write(slot, factors)
        self.slots = self.slots | {slot} if sizes else self.slots - {slot}
        self._accept_changes()
        if any(moved):
            self.renew_graphs()

    def write_base(self, base: Base) -> None:
        source = fitted("The update", base, self.model)
        coded = {name: tensor.coded for name, tensor in source.stored.items() if tensor.coded}
        with self.on_device():
            Weights(source, self._home, self.dtype, self.shard, coded=coded).rewrite(self.model.places)
        self._accept_changes()

    def set_asleep(self, asleep: bool) -> None:
        self._release()
        if self.device.type == "cuda":
            self._home = torch.device("cpu") if asleep else self.device
            self.model.to(self._home)
            torch.cuda.empty_cache()
        self._accept_changes()
        self.has_changed()

    def close(self) -> None:
        super().close()
        self._watch = None
        self._release()

    @property
    def _pool(self) -> Pool:
        assert self.pool is not None, "allocate() comes first"
        return self.pool

    @property
    def _blend(self) -> Callable[[Tensor, Tensor], None]:
        return functools.partial(blend, self.model.embed)

    def _head(self) -> Head:
        return Head(self.ops, self.config.model, self.model.logits, self.model.expected_embedding, self.shard)

    def _move(self, work: Work) -> None:
        if work.copies is not None:
            self._pool.copy(*upload(work.copies, self.device))
        for req_id, slots, is_out in work.swaps:
            held = self._swapped.pop(req_id, [])
            if slots is not None and is_out:
                taken = self._pool.take(None, upload(slots, self.device))
                self._swapped[req_id] = [each.to("cpu", non_blocking=each.is_cuda) for each in taken]
            elif slots is not None:
                self._pool.put(None, upload(slots, self.device), [upload(each, self.device) for each in held])

    def _eagerly(self, work: Work) -> Ran:
        if not (work.layers or work.asks):
            return Ran(self.forward(work.batch.to(self.device)))
        wanted = torch.cat([work.batch.wanted, *(ask.rows for ask in work.asks)])
        batch = dataclasses.replace(work.batch, wanted=wanted).to(self.device)
        probe = Probe(self.model, batch, self._pool, work.asks)
        ran = run_staged(
            self.model, self._pool, batch, work.layers.view_of(upload(work.layers.packed(), self.device)), probe
        )
        probe.leaving(ran.hidden[len(work.table) :])
        return Ran(ran.hidden[: len(work.table)], ran.groups, probe.seen)

    def _divergences(self, work: Work, head: Head, hidden: Tensor, adapters: Tensor | None) -> Tensor | None:
        pairs = []
        if work.recalled is not None:
            rows, places = (upload(each, self.device) for each in work.recalled)
            pairs.append((rows, self._pool.read_plane(places, hidden.shape[1])))
            self._pool.write_plane(places, hidden[rows])
        if work.compared is not None:
            rows, others = upload(work.compared, self.device)
            pairs.append((rows, hidden[others]))
        if not pairs:
            return None
        rows, others = map(torch.cat, zip(*pairs, strict=True))
        return head.divergences(hidden[rows], others, None if adapters is None else adapters[rows])

    def _accept_changes(self) -> None:
        if self._watch is not None:
            self._watch.has_changed()

    def _drop_graphs(self) -> None:
        if self.graphs is not None:
            self.graphs.clear()
        self.graphs = None

    def _release(self) -> None:
        self._drop_graphs()
        self._new_recorder = self.pool = None
        self._swapped = {}
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
