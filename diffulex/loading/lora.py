"""What a LoRA adapter does to a checkpoint.

A plain change, W + scale * B @ A on a linear layer, is handed out by `take`, and may run beside the weights. Every
other one is made to the checkpoint's tensors as they are read from `source`. A tensor with no place is an error.
"""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from diffulex.contract.errors import UsageError, warn
from diffulex.loading import peft_merge
from diffulex.loading.adapter import layer_order, lora_config
from diffulex.loading.adapter_tensors import PREFIX, sort_tensors
from diffulex.loading.checkpoint import Tensors
from diffulex.loading.source import some_of
from diffulex.loading.tensor_files import Stored
from diffulex.models.adapters import Factor, Size
from diffulex.models.architecture import Architecture
from diffulex.models.inspected import AdapterInfo

_STACKS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
"""The parameters of stacked experts, in the order in which peft wraps them."""


@dataclass(frozen=True)
class LowRank:
    """An adapter's change to one layer: W + scale * up @ down, and b + scale * bias. In float32."""

    down: Tensor
    up: Tensor
    scale: float
    bias: Tensor | None = None

    @property
    def size(self) -> Size:
        return Size(len(self.down), self.scale, self.bias is not None)

    @property
    def factors(self) -> dict[Factor, Tensor]:
        both: dict[Factor, Tensor] = {"down": self.down, "up": self.up}
        return both if self.bias is None else {**both, "bias": self.bias}


class LoRA:
    def __init__(self, info: AdapterInfo, own: Tensors, checkpoint: Tensors, architecture: Architecture) -> None:
        self._info, self._config, self._architecture = info, lora_config(info), architecture
        self._base = _in_order(checkpoint, architecture.names.layers, layer_order(info))
        self._own = sort_tensors(own, self._config, self._base, architecture)
        self._changed: set[str] = set(self._own.copies)
        self._adapted: set[str] = set()
        self._latest: dict[Callable[[], Tensor], Tensor] = {}
        self._stored = {**self._base.stored, **self._own.copies}
        self.source = Tensors(f"{checkpoint.owner}, with the adapter {info.location.name},", self._stored)

        self._restack()
        head, embedding = f"{architecture.names.head}.weight", f"{architecture.names.embedding}.weight"
        if architecture.tied_head:
            self._tie(head, embedding)
        elif head in self._stored and head not in self._changed and embedding in self._changed:
            self._resize(head)
        for path, (indices, rows) in self._own.tokens.items():
            self._edit(f"{path}.weight", functools.partial(_with_rows, indices, rows))
        self._is_plain = self._merges_plainly()
        for path, tensors in self._own.factors.items():
            if path.endswith(f".{architecture.names.experts}"):
                self._edit_experts(path, tensors)
            elif f"{path}.weight" in self._stored and not (self._is_plain and self._has_plain_tensors(path)):
                self._adapted.add(path)
                self._edit(f"{path}.weight", functools.partial(self._merge, path))

    def take(self, path: str, shape: tuple[int, int]) -> LowRank | None:
        """The change to the module at `path` that can run beside its weights, if there is one."""
        if path not in self._own.factors:
            return None
        own, prefix = Tensors(self._own.owner, self._own.factors[path]), f"{PREFIX}{path}.lora_"
        rank, scale = self._rank_and_scale(path)
        bias = own.get(f"{prefix}B.bias", shape[:1]).whole() if f"{prefix}B.bias" in own.names else None
        if self._is_plain and self._has_plain_tensors(path):
            down, up = own.get(f"{prefix}A.weight", (rank, shape[1])), own.get(f"{prefix}B.weight", (shape[0], rank))
            self._adapted.add(path)
            return LowRank(down.whole(), up.whole(), scale, bias)
        if bias is None:
            return None  # the change is in the source
        return LowRank(torch.zeros(0, shape[1]), torch.zeros(len(bias), 0), scale, bias)

    def replaces(self, name: str) -> bool:
        return name in self._changed

    def unswitchable(self) -> str | None:
        """What it has that can't be switched on for some rows and off for others, if anything."""
        own, names = self._own, self._architecture.names
        if layer_order(self._info):
            return "it replicates layers"
        if trained := [*own.copies.keys() - own.frozen, *own.tokens]:
            return f"it trains whole tensors or rows of them ({some_of(trained)})"
        if routed := [path for path in own.factors if f".{names.experts}." in f"{path}."]:
            return f"it adapts routed experts ({some_of(routed)})"
        if names.embedding in own.factors:
            return "it adapts the embedding"
        if not (self._is_plain and all(map(self._has_plain_tensors, own.factors))):
            return "it is a variant, such as DoRA or PiSSA, that is more than a low-rank term beside the weights"
        for name in sorted(own.frozen):
            base = self._base.stored.get(name) or self._base.stored[f"{names.embedding}.weight"]
            if not own.copies[name].equals(base):
                return f"it brings a {name} that differs from the model's"
        return None

    def check_all_used(self) -> None:
        if left := [name for path, each in self._own.factors.items() if path not in self._adapted for name in each]:
            raise UsageError(f"{self._own.owner} has tensors that the model has no place for: {some_of(left)}.")
        for pattern in (*self._info.settings["rank_pattern"], *self._info.settings["alpha_pattern"]):
            if not any(_matches(pattern, path) for path in self._adapted):
                name = self._info.location.name
                warn(f"The pattern {pattern!r} in the config of the adapter {name} matches no adapted module.")

    def _rank_and_scale(self, path: str) -> tuple[int, float]:
        config = self._config
        rank, alpha = (
            next((value for pattern, value in (patterns or {}).items() if _matches(pattern, path)), default)
            for patterns, default in ((config.rank_pattern, config.r), (config.alpha_pattern, config.lora_alpha))
        )
        return rank, alpha / (math.sqrt(rank) if config.use_rslora else rank)

    def _has_plain_tensors(self, path: str) -> bool:
        names = ("A.weight", "B.weight", "B.bias") if self._config.lora_bias else ("A.weight", "B.weight")
        return self._own.factors[path].keys() == {f"{PREFIX}{path}.lora_{name}" for name in names}

    def _merges_plainly(self) -> bool:
        """Whether peft's merge is W + scale * B @ A under this config. Trying it needs no list of peft's variants."""
        paths = [p for p in self._own.factors if f"{p}.weight" in self._stored and self._has_plain_tensors(p)]
        if not paths:
            return True
        path = min(paths, key=lambda path: math.prod(self._stored[f"{path}.weight"].shape))
        weight = torch.randn(self._stored[f"{path}.weight"].shape, generator=torch.Generator().manual_seed(0))
        merged = self._merge(path, weight.clone())
        down, up = (self._own.factors[path][f"{PREFIX}{path}.lora_{name}.weight"].whole() for name in "AB")
        if (len(up), up.shape[1], down.shape[1]) != (len(weight), len(down), weight.shape[1]):
            return False
        return torch.allclose(merged, weight.addmm_(up, down, alpha=self._rank_and_scale(path)[1]), 1e-4, 1e-4)

    def _merge(self, path: str, weight: Tensor) -> Tensor:
        is_embedding = path == self._architecture.names.embedding
        return peft_merge.merge(self._info, path, weight, self._own.factors[path], is_embedding)

    def _edit(self, name: str, edit: Callable[[Tensor], Tensor], shape: tuple[int, ...] | None = None) -> None:
        """Pass the tensor through `edit` when it is read. Only the latest result is held."""
        before, latest = self._stored[name], self._latest

        def make() -> Tensor:
            return edit(before.whole())

        def rows(start: int, stop: int) -> Tensor:
            if make not in latest:
                latest.clear()
                made = make()
                latest.clear()
                latest[make] = made
            return latest[make][start:stop]

        self._stored[name] = Stored(shape or before.shape, rows)
        self._changed.add(name)

    def _tie(self, head: str, embedding: str) -> None:
        """Give the head a tensor of its own where the adapter changes either. The two are shared again if equal."""
        own, stored, names = self._own, self._stored, self._architecture.names
        touched = own.copies.keys() | {f"{path}.weight" for path in (*own.factors, *own.tokens)}
        if touched.isdisjoint((head, embedding)) or embedding not in self._base.names:
            return
        # A frozen copy of either is the tied matrix. A module that peft trains in full is apart from it.
        for name in own.frozen:
            stored.update({each: own.copies[name] for each in (embedding, head) if each not in own.copies})
        stored.setdefault(head, self._base.stored[embedding])
        self._changed.add(head)
        if names.embedding in own.tokens and (head in own.frozen or head not in own.copies):
            own.tokens.setdefault(names.head, own.tokens[names.embedding])

    def _resize(self, head: str) -> None:
        """Beside an adapted embedding peft saves no head, though it was resized too."""
        size, (rows, columns) = self._architecture.vocab_size, self._stored[head].shape
        if size > rows:
            warn(
                f"{self._own.owner} adds {size - rows} tokens but has no rows of the head for them. They get the mean "
                "of the others, as in transformers' resize_token_embeddings."
            )
        if size != rows:
            self._edit(
                head, lambda old: torch.cat([old, old.mean(0).expand(max(0, size - rows), -1)])[:size], (size, columns)
            )

    def _restack(self) -> None:
        """transformers stacks the experts that a checkpoint has apart, and so saves trained ones stacked."""
        stacks = {name.rpartition(".")[0] for name in self._own.copies if name.endswith(_STACKS)}
        for name in self._base.names if stacks else ():
            if name.rsplit(".", 3)[0] in stacks:
                del self._stored[name]

    def _edit_experts(self, path: str, tensors: dict[str, Stored]) -> None:
        """`target_parameters` on stacked experts. peft wraps the module once for each, so the names nest."""
        targets = self._config.target_parameters or ()
        stacks = [name for name in _STACKS if any(f".{path}.{name}".endswith(f".{target}") for target in targets)]
        spec = self._architecture.layers[int(re.findall(r"\d+", path)[0])].experts
        if spec is None or len(tensors) != 2 * len(stacks):
            return
        own, hidden = Tensors(self._own.owner, tensors), self._architecture.hidden_size
        for depth, stack in enumerate(reversed(stacks)):
            rank, scale = self._rank_and_scale(f"{path}.{stack}")
            parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
            rows, columns = (hidden, spec.width) if stack == "down_proj" else (len(parts) * spec.width, hidden)
            prefix = PREFIX + path + ".base_layer" * depth
            down = own.get(f"{prefix}.lora_A.weight", (spec.count * rank, columns)).whole().view(spec.count, rank, -1)
            up = own.get(f"{prefix}.lora_B.weight", (rows, rank * spec.count)).whole().view(rows, rank, -1)
            up = scale * up.permute(2, 0, 1)
            changes = {f"{path}.{stack}": (up, down)}
            if f"{path}.{stack}" not in self._stored:
                changes = {
                    f"{path}.{expert}.{part}.weight": (its_up[expert], down[expert])
                    for part, its_up in zip(parts, up.chunk(len(parts), 1), strict=True)
                    for expert in range(spec.count)
                }
            for name, (its_up, its_down) in changes.items():
                self.source.get(name, (*its_up.shape[:-1], columns))
                self._edit(name, functools.partial(_plus_product, its_up, its_down))
            self._adapted |= {path, f"{path}.{stack}"}


def _in_order(checkpoint: Tensors, layers: str, order: list[int]) -> Tensors:
    if not order:
        return checkpoint
    stored = {name: tensor for name, tensor in checkpoint.stored.items() if not name.startswith(f"{layers}.")}
    for new, old in enumerate(order):
        prefix = f"{layers}.{old}."
        names = [name for name in checkpoint.names if name.startswith(prefix)]
        stored |= {f"{layers}.{new}.{name.removeprefix(prefix)}": checkpoint.stored[name] for name in names}
    return Tensors(checkpoint.owner, stored)


def _with_rows(indices: list[int], rows: Stored, weight: Tensor) -> Tensor:
    return weight.index_copy_(0, torch.tensor(indices), rows.whole())


def _plus_product(up: Tensor, down: Tensor, weight: Tensor) -> Tensor:
    return weight.add_(up @ down)


def _matches(pattern: str, path: str) -> bool:
    return re.fullmatch(rf"(.*\.)?({pattern})", path) is not None
