"""The pages of the K/V pool, and the prefix cache that lets requests share them."""

import hashlib
import heapq
from array import array
from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """A page is free, held by requests, or idle: held by none, but still known by its key."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        # A heap: taking the lowest page keeps a request's pages adjacent, and the rest of the pool untouched.
        self._free = list(range(num_pages))
        self._holders = [0] * num_pages
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def take(self) -> int:
        """A free page, or else the one that has been idle longest."""
        if not self._free:
            self.forget([next(iter(self._idle))])
        page = heapq.heappop(self._free)
        self._holders[page] = 1
        return page

    def share(self, key: bytes) -> int | None:
        """The page with this key, if there is one."""
        page = self._pages.get(key)
        if page is not None:
            self._idle.pop(page, None)
            self._holders[page] += 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Offer a page that is final and computed. The first page to claim a key keeps it."""
        if key not in self._pages:
            self._pages[key], self._keys[page] = page, key

    def forget(self, pages: Iterable[int]) -> None:
        """Take pages out of the prefix cache."""
        for page in pages:
            if page in self._keys:
                del self._pages[self._keys.pop(page)]
            if page in self._idle:
                del self._idle[page]
                heapq.heappush(self._free, page)

    def forget_all(self) -> None:
        self.forget(list(self._keys))

    def release(self, pages: "array[int]") -> None:
        # Last page first, so that it is evicted first: a page is useless without the ones before it.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._keys:
                    self._idle[page] = None
                else:
                    heapq.heappush(self._free, page)


class PrefixKeys:
    """The cache keys of one request's final pages.

    A page's K/V depend on all that its rows see, directly or through other rows, which can lie past the page's end.
    So its key covers the tokens, the visibility and the adapter slots up to the first point that no earlier row sees
    beyond. The weights are covered too, since the pool forgets its keys when they change.
    """

    def __init__(self, page_size: int) -> None:
        self.keys: list[bytes] = []
        self._page_size = page_size
        self._reach = 0

    def clear(self) -> None:
        self.keys, self._reach = [], 0

    def extend(self, ids: "array[int]", see: "array[int]", final: int, adapters: "array[int] | None" = None) -> None:
        """Add the keys of the pages below `final`. No row below `final` sees past it."""
        while (end := (len(self.keys) + 1) * self._page_size) <= final:
            scanned = start = self._reach
            reach = max(start, end)
            while scanned < reach:
                scanned, reach = reach, max(reach, max(see[scanned:reach]))
            salt = b"with slots" if adapters else b""
            digest = hashlib.blake2b(self.keys[-1] if self.keys else b"", digest_size=16, salt=salt)
            digest.update(ids[start:reach])
            digest.update(see[start:reach])
            digest.update(adapters[start:reach] if adapters else b"")
            self.keys.append(digest.digest())
            self._reach = reach
