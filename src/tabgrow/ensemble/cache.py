"""A least-recently-used cache for the contexts that are built at prediction time."""

from collections.abc import Callable, Hashable
from threading import Lock
from typing import Any

from cachetools import LRUCache

from tabgrow.backbones.protocol import Context


def get_context_nbytes(context: Context) -> int:
    return sum(tensor.nbytes for tensor in context.values())


class SizeBoundedCache[Value]:
    """A thread-safe cache of at most `max_bytes`. A copy or an unpickled instance is empty."""

    def __init__(self, max_bytes: int, get_nbytes: Callable[[Value], int]) -> None:
        self.entries: LRUCache[Hashable, Value] = LRUCache(max_bytes, get_nbytes)
        self._lock = Lock()

    def get_or_create(self, key: Hashable, create_value: Callable[[], Value]) -> Value:
        """Return the cached value, or create it, and cache it unless it exceeds `max_bytes`."""
        with self._lock:
            value = self.entries.get(key)
        if value is None:
            value = create_value()  # outside the lock, so that other threads are not blocked
            if self.entries.getsizeof(value) <= self.entries.maxsize:
                with self._lock:
                    self.entries[key] = value
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return SizeBoundedCache, (self.entries.maxsize, self.entries.getsizeof)
