"""Changes to the weights of a running engine. Each is checked whole before any of it is made."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffulex.contract.errors import UsageError
from diffulex.engine.run.decoder_runner import DecoderRunner
from diffulex.engine.run.runner import Runner
from diffulex.engine.work import AdapterSlots
from diffulex.loading.checkpoint import Tensors, open_checkpoint
from diffulex.loading.lora import LoRA
from diffulex.loading.source import check_shape, some_of
from diffulex.loading.tensor_files import Stored
from diffulex.loading.updates import Base, NewWeights, fitted, in_memory
from diffulex.models.adapters import NONE, OWN, Factor, Factors, Size

_SUFFIXES: dict[Factor, str] = {"down": "lora_A.weight", "up": "lora_B.weight", "bias": "lora_B.bias"}


class Update(NamedTuple):
    weights: NewWeights
    adapter: str | None = None
    """The adapter that they go to, which may be new. None is the engine's own, and its base."""


class Unload(NamedTuple):
    adapter: str | None


class Sleep(NamedTuple):
    asleep: bool


class Forget:
    """Drop all K/V."""


Change = Update | Unload | Sleep | Forget
Commit = Callable[[], None]


class Keeper:
    """Knows which adapter is in which slot, and what the runner's model can take."""

    def __init__(self, runner: Runner) -> None:
        self._any_runner = runner
        self._slots: dict[str | None, int] = {None: OWN}
        own = runner.config.model.adapter
        self._settings: dict[int, Mapping[str, Any]] = {OWN: own.settings} if own else {}

    @property
    def _runner(self) -> DecoderRunner:
        assert isinstance(self._any_runner, DecoderRunner), "reading new weights refuses any other model"
        return self._any_runner

    def slots(self, adapter: str | None) -> AdapterSlots:
        if not isinstance(self._any_runner, DecoderRunner):
            return AdapterSlots()
        return AdapterSlots(self._slots[adapter], NONE if OWN in self._runner.slots else OWN, self._runner.merged)

    def holds(self, adapter: str | None) -> bool:
        return adapter in self._slots

    def prepare(self, change: Update | Unload) -> Commit:
        """Raise UsageError, or give the function that makes the change."""
        if merged := self._runner.merged:
            raise UsageError(
                f"The engine's own adapter is merged into its weights, since {merged}. So they can't be updated, and "
                "no other adapter can take its place."
            )
        if isinstance(change, Unload):
            return functools.partial(self._unload, change.adapter)
        (new, name), runner = change, self._runner
        slot = (
            self._slots[name]
            if name in self._slots
            else min(set(range(len(self._slots) + 1)).difference(self._slots.values()))
        )
        sizes, factors = self._adapter(new, slot)
        if new.base and name is not None:
            what = f"tensors of the base ({some_of(new.base)})" if isinstance(new.base, dict) else "a whole model"
            raise UsageError(f"{new.owner} has {what}, which the adapter {name!r} can't take.")
        if not (fitted(new.owner, new.base, runner.model).names or factors):
            raise UsageError(f"{new.owner} holds none of the model's tensors.")

        def commit() -> None:
            if factors:
                runner.on_ranks("write_adapter", slot, sizes, factors)
                self._slots[name] = slot
            if new.adapter:
                self._settings[slot] = new.adapter.settings
            for some in self._portions(new.base) if new.base else ():
                runner.on_ranks("write_base", some)

        return commit

    def _unload(self, name: str | None) -> None:
        slot = OWN if name is None else self._slots.pop(name)
        self._settings.pop(slot, None)
        self._runner.on_ranks("write_adapter", slot, {}, {})

    def _portions(self, base: Base) -> Iterable[Base]:
        """Every rank gets each tensor whole, so to several ranks they go one at a time."""
        if not isinstance(base, dict) or self._runner.shard.size == 1:
            return [base]
        stored = fitted("The update", base, self._runner.model).stored
        return ({name: tensor.rows(0, tensor.shape[0])} for name, tensor in stored.items())

    def _adapter(self, new: NewWeights, slot: int) -> tuple[dict[str, Size], Factors]:
        """The sizes that the slot is to have, and the factors to write into it."""
        if not new.lora and not new.adapter:
            return {}, {}
        sizes, wanted = dict[str, Size](), dict[str, tuple[str, Factor, tuple[int, ...]]]()
        for part, size in (each for layer in self._runner.model.linears for each in layer.adapted(slot)):
            sizes[part.path] = size
            for factor, shape in size.shapes(*part.shape).items():
                wanted[f"{part.path}.{_SUFFIXES[factor]}"] = part.path, factor, shape
        # The usual update has the config that the slot was checked with, and checking takes longer than writing.
        if new.adapter and (new.adapter.settings != self._settings.get(slot) or new.lora.keys() != wanted.keys()):
            sizes, factors = self._vetted(new)
        elif left := new.lora.keys() - wanted.keys():
            where = "the adapter has no place for" if wanted else "need an adapter, and the engine has no lora_path"
            raise UsageError(f"{new.owner} has tensors that {where}: {some_of(left)}.")
        else:
            for name, tensor in new.lora.items():
                check_shape(new.owner, name, tuple(tensor.shape), wanted[name][2])
            factors = {wanted[name][:2]: tensor for name, tensor in new.lora.items()}
        self._check_range(new.owner, sizes, factors)
        return sizes, factors

    def _vetted(self, new: NewWeights) -> tuple[dict[str, Size], Factors]:
        assert new.adapter is not None
        model, location = self._runner.model, self._runner.config.model.location
        files = functools.cache(lambda: open_checkpoint(location).stored)  # Few adapters need a value of the base.

        def rows(name: str, start: int, stop: int) -> Tensor:
            return files()[name].rows(start, stop)

        base = {name: Stored(places[0].shape, functools.partial(rows, name)) for name, places in model.places.items()}
        own = Tensors(new.owner, in_memory({name: tensor.cpu() for name, tensor in new.lora.items()}))
        lora = LoRA(new.adapter, own, Tensors(f"The model {location.name}", base), model.architecture)
        if reason := lora.unswitchable():
            raise UsageError(
                f"{new.owner} can't be switched by row, since {reason}. Start an engine with it as lora_path."
            )
        shapes = {part.path: part.shape for layer in model.linears for part in layer.parts}
        changes = {path: change for path, shape in shapes.items() if (change := lora.take(path, shape))}
        lora.check_all_used()
        factors = {(path, factor): each for path in changes for factor, each in changes[path].factors.items()}
        return {path: change.size for path, change in changes.items()}, factors

    def _check_range(self, owner: str, sizes: Mapping[str, Size], factors: Factors) -> None:
        """Zero times NaN is NaN, so one such value would reach the rows of every other adapter."""
        most = torch.finfo(self._runner.dtype).max
        for (path, factor), tensor in factors.items():
            bound = most / (1 if factor == "down" else sizes[path].scale)
            if not all(abs(float(end)) <= bound for end in tensor.aminmax()):
                raise UsageError(f"{owner} has NaN or infinite values in {path}.{_SUFFIXES[factor]}.")
