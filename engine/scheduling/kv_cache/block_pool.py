"""A pool of blocks with reference counts. Those that nobody holds keep their content for as long as there is room."""

from collections import OrderedDict
from collections.abc import Hashable


class BlockPool:
    """A block is free, held by one or more sequences, or cached: held by none, and still there to be found."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.by_key: dict[Hashable, int] = {}
        self.cached: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        # For each block used so far. The rest are untouched memory, and are taken only when no block is free.
        self._references: list[int] = []
        self._free: list[int] = []
        self._keys: dict[int, Hashable] = {}

    @property
    def held(self) -> int:
        return len(self._references) - len(self._free) - len(self.cached)

    def allocate(self) -> int:
        """One must be available."""
        if self._free:
            block = self._free.pop()
        elif len(self._references) < self.total:
            block = len(self._references)
            self._references.append(0)
        else:
            block, _ = self.cached.popitem(last=False)
            del self.by_key[self._keys.pop(block)]
        self._references[block] = 1
        return block

    def hold(self, block: int) -> None:
        self.cached.pop(block, None)
        self._references[block] += 1

    def register(self, block: int, key: Hashable) -> int:
        """Let the block be found by this key, unless another already is. Returns the one that is."""
        if self.by_key.setdefault(key, block) == block:
            self._keys[block] = key
        return self.by_key[key]

    def release(self, block: int) -> None:
        self._references[block] -= 1
        if self._references[block] == 0:
            if block in self._keys:
                self.cached[block] = None
            else:
                self._free.append(block)

    def evict(self, key: Hashable) -> None:
        """Free the block that this key finds, if nobody holds it."""
        block = self.by_key.get(key)
        if block is not None and block in self.cached:
            del self.cached[block]
            del self.by_key[self._keys.pop(block)]
            self._free.append(block)
