"""A bounded cache whose look-up is as cheap as a dict's."""

import threading
from collections import OrderedDict
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Recent(Generic[K, V]):
    """Keeps the entries that were put last."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        # A plain dict finds its oldest entry by scanning past all that have been deleted.
        self._entries: OrderedDict[K, V] = OrderedDict()
        self._lock = threading.RLock()
        self.get = self._entries.get

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    @property
    def full(self) -> bool:
        return len(self._entries) >= self._capacity

    def put(self, key: K, value: V) -> V:
        with self._lock:
            self._entries[key] = value
            self._entries.move_to_end(key)
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
        return value
