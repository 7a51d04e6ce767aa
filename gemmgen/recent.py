"""A bounded cache whose look-up is as cheap as a dict's."""

import threading
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Recent(Generic[K, V]):
    """Keeps the entries that were put last."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[K, V] = {}
        self._lock = threading.RLock()
        self.get = self._entries.get
        self.clear = self._entries.clear

    @property
    def full(self) -> bool:
        return len(self._entries) >= self._capacity

    def put(self, key: K, value: V) -> V:
        with self._lock:
            self._entries.pop(key, None)
            self._entries[key] = value
            if len(self._entries) > self._capacity:
                del self._entries[next(iter(self._entries))]
        return value
