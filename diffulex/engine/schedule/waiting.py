"""The queue of requests that have no seat yet."""

from collections import Counter, OrderedDict
from collections.abc import Container, Hashable
from typing import Generic, Protocol, TypeVar


class _Grouped(Protocol):
    group: Hashable


R = TypeVar("R", bound=_Grouped)


class Waiting(Generic[R]):
    """The group with the fewest seats goes first, and among equals the one that came first."""

    def __init__(self) -> None:
        self._groups: OrderedDict[Hashable, OrderedDict[R, None]] = OrderedDict()

    def __len__(self) -> int:
        return sum(map(len, self._groups.values()))

    def __bool__(self) -> bool:
        return bool(self._groups)

    def add(self, request: R, in_front: bool = False) -> None:
        self._groups.setdefault(request.group, OrderedDict())[request] = None
        if in_front:
            self._groups[request.group].move_to_end(request, last=False)
            self._groups.move_to_end(request.group, last=False)

    def discard(self, request: R) -> None:
        if (members := self._groups.get(request.group)) is not None:
            members.pop(request, None)
            if not members:
                del self._groups[request.group]

    def first(self, seats: Counter[Hashable], passed_over: Container[Hashable] = ()) -> R | None:
        best = None
        for group in self._groups:
            if group not in passed_over and (best is None or seats[group] < seats[best]):
                best = group
                if not seats[group]:
                    break
        return None if best is None else next(iter(self._groups[best]))
