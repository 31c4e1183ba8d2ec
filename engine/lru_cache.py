"""A cache for costly work, such as building a grammar, so that requests with the same input share the result."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import Failure

Value = TypeVar("Value")
ENTRY_OVERHEAD_BYTES = 1024  # Covers an entry and its key, so keys must be small, such as digests.


class CacheEntry(Generic[Value]):
    outcome: Value | Failure

    def __init__(self) -> None:
        self.lock = threading.Lock()  # Held while the outcome is worked out.
        self.is_filled = False
        self.size_bytes = ENTRY_OVERHEAD_BYTES


class LruCache(Generic[Value]):
    """A cache that is bounded in bytes. If several threads want one value, the first computes it and the rest wait."""

    def __init__(self, max_bytes: int, size_of: Callable[[Value], int]) -> None:
        self._max_bytes = max_bytes
        self._size_of = size_of
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, CacheEntry[Value]] = OrderedDict()
        self._used_bytes = 0

    def get(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """The cached value, or else the result of `compute`. If that raises RequestError, the error is cached too."""
        entry = self._find_or_add_entry(key)
        with entry.lock:
            if not entry.is_filled:
                self._fill(key, entry, compute)
        if isinstance(entry.outcome, Failure):
            raise RequestError.from_event(entry.outcome)
        return entry.outcome

    def _find_or_add_entry(self, key: Hashable) -> CacheEntry[Value]:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
            entry: CacheEntry[Value] = CacheEntry()
            self._entries[key] = entry
            self._add_bytes_and_evict(entry.size_bytes)
            return entry

    def _fill(self, key: Hashable, entry: CacheEntry[Value], compute: Callable[[], Value]) -> None:
        try:
            value = compute()
            entry.outcome = value
            size_bytes = self._size_of(value)
        except RequestError as error:
            entry.outcome = error.as_event(None)
            size_bytes = len(str(error))
        entry.is_filled = True
        with self._lock:
            if self._entries.get(key) is entry:  # The entry may have been evicted during the computation.
                entry.size_bytes += size_bytes
                self._add_bytes_and_evict(size_bytes)

    def _add_bytes_and_evict(self, size_bytes: int) -> None:
        self._used_bytes += size_bytes
        while self._used_bytes > self._max_bytes:
            _, evicted = self._entries.popitem(last=False)
            self._used_bytes -= evicted.size_bytes
