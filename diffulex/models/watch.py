"""Notices what a user does to a model: hooks, replaced modules, and parameters that are swapped or changed in place."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_MEMBERS = ("_modules", "_parameters", "_buffers")


class _Counted(nn.Parameter):
    """PyTorch counts a tensor's changes in place, except those made through `data`. This one's count too."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]


def is_hooked_everywhere() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def are_stock(modules: Iterable[nn.Module], classes: Iterable[type]) -> bool:
    """Whether they are of these very classes, with no hook and no `forward` of their own."""
    return all(
        type(module) is stock and not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
        for module, stock in zip(modules, classes, strict=True)
    )


class Watch:
    """PyTorch has no public list of hooks, and its public walks are slow, so this reads a `Module`'s own dicts."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._original = self._look()
        self.added = False
        """The model runs code that it didn't when the watch began."""

    def has_changed(self) -> bool:
        """Since the last call."""
        values = self._values()
        if (
            len(values) == len(self._seen)
            and all(map(operator.is_, values, self._seen))
            and self._marks() == self._marked
        ):
            return False
        self.added = not self._look().keys() <= self._original.keys()
        return True

    def _look(self) -> dict[int, Any]:
        """Take the model as it is now. Gives its modules, hooks and replaced forwards, by identity."""
        modules = list(self._root.modules())
        self._dicts = [vars(module)[name] for module in modules for name in _HOOKS + _MEMBERS] + [*map(vars, modules)]
        self._tensors = [*self._root.parameters(), *self._root.buffers()]
        self._counted = [tensor for tensor in self._tensors if not tensor.is_inference()]
        for tensor in self._counted:
            if type(tensor) is nn.Parameter:
                tensor.__class__ = _Counted
        self._seen, self._marked = self._values(), self._marks()
        hooks = [hook for module in modules for name in _HOOKS for hook in vars(module)[name].values()]
        forwards = [vars(module)["forward"] for module in modules if "forward" in vars(module)]
        return {id(each): each for each in modules + hooks + forwards}

    def _values(self) -> list[Any]:
        return list(itertools.chain.from_iterable(map(operator.methodcaller("values"), filter(None, self._dicts))))

    def _marks(self) -> list[int]:
        return [*map(Tensor.data_ptr, self._tensors), *map(operator.attrgetter("_version"), self._counted)]
