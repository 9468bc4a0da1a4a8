"""The model on its device. Everything that runs the model goes through here."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from diffulex.config import Config
from diffulex.contract.engine_options import MAX_BLOCK_SIZE
from diffulex.engine.run.graphs import Graphs, Recorder, cuda_recorder
from diffulex.engine.run.probe import Ask, Probe, Seen
from diffulex.engine.run.weights_fit import advising, available_ram
from diffulex.kernels import Experts, Linear, Pool, select_ops
from diffulex.kernels.batch import Batch, upload
from diffulex.kernels.selfcheck import Comparison, Heads, Mixture
from diffulex.loading import load_model
from diffulex.loading.updates import Base, fitted
from diffulex.loading.weights import Weights
from diffulex.models.adapters import OWN, Factors, Size
from diffulex.models.decoder import Decoder
from diffulex.models.shard import WHOLE, Shard

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_GPU_HEADROOM = 2**30
"""Bytes left free on a card that others fill, for what CUDA allocates by itself: graphs, kernels and workspaces."""
_WHILE_LOADING = "Free the card of other programs, or set quantization='int8' or a larger tensor_parallel_size."
_WHILE_RUNNING = (
    "Lower gpu_memory_utilization or num_pages, which leaves more beside the K/V pool, or lower "
    "max_num_batched_tokens and max_model_len, which makes the largest step smaller."
)


class Runner:
    def __init__(self, config: Config, shard: Shard = WHOLE) -> None:
        options = config.options
        assert options.device is not None and options.dtype is not None
        self.config = config
        self.device = torch.device(options.device)
        if self.device.type == "cuda" and self.device.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device())
        self.dtype = DTYPES[options.dtype]
        self.ops = select_ops(self.device, options.kernels, self.dtype)
        self.pool: Pool | None = None
        self._graphs: Graphs | None = None
        self._new_recorder: Callable[[], Recorder] | None = None
        self._home = self.device
        """Where the weights are."""
        with advising(_WHILE_LOADING):
            self.model = self._load(config, shard)
        self.merged = self.model.merged if config.model.adapter else None
        """Why the engine's own adapter can't be switched off, if it can't."""
        self.slots = {OWN} if config.model.adapter and not self.merged else set[int]()
        """Those that hold an adapter which rows can switch on and off."""
        untried = self.device.type == "mps" or (self.device.type == "cuda" and self.ops.name == "triton")
        if untried and config.model.offers is None:
            self._check_kernels()

    @property
    def max_keys(self) -> int:
        """The furthest that a span can reach."""
        assert self.config.options.max_model_len is not None
        return self.config.options.max_model_len + MAX_BLOCK_SIZE

    def configure(self, config: Config) -> None:
        """Take new limits for the same model. They apply from the next `allocate`."""
        self.config = config

    def usable_memory(self, utilization: float) -> int:
        """Bytes: on a GPU all that the engine may hold, what it holds now included; on a CPU what is available."""
        if self.device.type != "cuda":
            return available_ram()
        free, total = torch.cuda.mem_get_info(self.device)
        return min(int(total * utilization), free + torch.cuda.memory_reserved(self.device) - _GPU_HEADROOM)

    def allocate(self, num_pages: int, page_size: int) -> None:
        """Replace the pool by one of `num_pages` pages, plus the scratch page, whose index is `num_pages`."""
        self._release()
        self.pool = Pool(
            self.model.attention_shapes,
            num_pages,
            page_size,
            self.dtype,
            self.device,
            self.config.options.kv_cache_dtype,
        )

    def capture(self, record: Recorder | None = None) -> None:
        """Record graphs over the present pool. `forward` replays them from then on."""
        self._new_recorder = cuda_recorder if record is None else lambda: record
        self._record()

    def write_adapter(self, slot: int, sizes: Mapping[str, Size], factors: Factors) -> None:
        """Give the slot these sizes, and write these of its factors."""
        with self._running():
            moved = [layer.reserve(slot, sizes) for layer in self.model.linears]
            for layer in self.model.linears:
                layer.write(slot, factors)
        self.slots = self.slots | {slot} if sizes else self.slots - {slot}
        if any(moved):
            self._graphs = None  # The next forward records them again, however many adapters come before it.

    def write_base(self, base: Base) -> None:
        source = fitted("The update", base, self.model)
        coded = {name: tensor.coded for name, tensor in source.stored.items() if tensor.coded}
        with self._running():
            Weights(source, self._home, self.dtype, self.model.shard, coded=coded).rewrite(self.model.places)

    def set_asleep(self, asleep: bool) -> None:
        """Asleep, it has no pool, and the weights of a GPU are in the host's memory. Waking brings the weights back."""
        if self.device.type == "cuda":
            self._home = torch.device("cpu") if asleep else self.device
            self._graphs = None
            with torch.inference_mode(False):
                self.model.to(self._home)
        self._release()

    def forward(self, batch: Batch) -> Tensor:
        """The hidden states of `batch.wanted`. The batch is on the CPU.

        Where the head is adapted, a last column has each row's slot, which so follows the row to `logits`.
        """
        if self._graphs is None and self._new_recorder is not None:
            self._record()
        with self._running():
            hidden = None if self._graphs is None else self._graphs.run(batch)
            hidden = self._forward(batch.to(self.device)) if hidden is None else hidden
            return self._with_slots(hidden, batch)

    def probe(self, batch: Batch, asks: list[Ask]) -> tuple[Tensor, list[Seen]]:
        """`forward` without graphs or fused layers, and with what is asked of it."""
        assert self.pool is not None, "allocate() comes first"
        wider = dataclasses.replace(batch, wanted=torch.cat([batch.wanted, *(ask.rows for ask in asks)]))
        with self._running():
            placed = wider.to(self.device)
            probe = Probe(self.ops.attention(placed, self.pool), self.model, batch, self.pool, asks)
            hidden = self.model(placed, probe, probe.entering)
            probe.leaving(hidden[len(batch.wanted) :])
            return self._with_slots(hidden[: len(batch.wanted)], batch), probe.seen

    def copy_slots(self, pairs: Tensor) -> None:
        """In every layer, copy the K/V from the slots of the first row to those of the second."""
        assert self.pool is not None, "allocate() comes first"
        with self._running():
            self.pool.copy(*self.upload(pairs))

    def logits(self, hidden: Tensor) -> Tensor:
        with self._running():
            if self.model.head.is_adapted:
                return self.model.logits(hidden[:, :-1].contiguous(), hidden[:, -1].long())
            return self.model.logits(hidden)

    def sample(self, logits: Tensor, num_tokens: int, settings: Tensor, best: int) -> Tensor:
        with self._running():
            return self.ops.sample(logits, num_tokens, settings, best)

    def upload(self, tensor: Tensor) -> Tensor:
        return upload(tensor, self.device)

    def embed(self, ids: Tensor) -> Tensor:
        with self._running():
            return self.model.embed(self.upload(ids))

    def expected_embedding(self, probs: Tensor) -> Tensor:
        with self._running():
            return self.model.expected_embedding(probs)

    def close(self) -> None:
        """Give the weights and the pool back. The runner can't be used afterwards."""
        vars(self).pop("model", None)
        self._release()

    def _load(self, config: Config, shard: Shard) -> Decoder:
        options, info = config.options, config.model
        model = load_model(
            info,
            ops=self.ops,
            device=self.device,
            dtype=self.dtype,
            merge_lora=options.pre_merge_lora,
            shard=shard,
            quantization=options.quantization,
        )
        self.ops.pack(model)
        return model

    def _check_kernels(self) -> None:
        """Raise KernelError unless the ops agree with their twins on this model's shapes."""
        info, options = self.config.model, self.config.options
        layers = info.architecture.layers
        heads = [
            Heads(shape, len(layer.attention.rope.frequencies), layer.attention.values_from_keys)
            for shape, layer in zip(self.model.attention_shapes, layers, strict=True)
        ]
        specs = [layer.experts for layer in layers if layer.experts]
        modules = list(self.model.modules())
        held = [module for module in modules if isinstance(module, Experts)]
        matrices = [(each.weight.format, each.weight.inputs) for each in modules if isinstance(each, Linear)]
        mixtures = [
            Mixture(
                spec.count,
                spec.per_token,
                experts.width,
                experts.activation,
                (experts.gate_up.format, experts.down.format),
            )
            for spec, experts in zip(specs, held, strict=True)
        ]
        with self._running():
            comparison = Comparison(self.ops, self.device, self.dtype)
            comparison.model(
                heads, mixtures, info.hidden_size, info.vocab_size, options.page_size, matrices, options.kv_cache_dtype
            )

    def _record(self) -> None:
        assert self.pool is not None and self._new_recorder is not None, "allocate() comes first"
        with self._running():
            self._graphs = Graphs(
                self._forward,
                self.pool,
                self._new_recorder(),
                hidden_size=self.config.model.hidden_size,
                max_rows=self.config.options.max_num_batched_tokens,
                max_requests=self.config.options.max_num_reqs,
                max_keys=self.max_keys,
                adapted=bool(self.slots),
            )
            if self.device.type == "cuda":
                self._graphs.check(self.config.model.vocab_size)

    def _forward(self, batch: Batch) -> Tensor:
        assert self.pool is not None, "allocate() comes first"
        return self.model(batch, self.ops.attention(batch, self.pool))

    def _with_slots(self, hidden: Tensor, batch: Batch) -> Tensor:
        if not self.model.head.is_adapted:
            return hidden
        slots = torch.full_like(batch.wanted, OWN) if batch.adapters is None else batch.adapters[batch.wanted]
        return torch.cat([hidden, self.upload(slots).to(hidden.dtype)[:, None]], 1)

    def _release(self) -> None:
        self._graphs = self._new_recorder = self.pool = None
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        # Triton launches on the current device, and each thread has its own.
        device = torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()
        with torch.inference_mode(), device, advising(_WHILE_RUNNING):
            yield
