"""A pool of blocks with reference counts. Those that nobody holds keep their content for as long as there is room."""

from collections import OrderedDict
from collections.abc import Hashable


class BlockPool:
    """A block is free, held by one or more sequences, or cached: held by none, and still there to be found."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.found: dict[Hashable, int] = {}
        self.cached: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._holders: list[int] = []  # For each block used so far. The rest are untouched memory, and are taken last.
        self._free: list[int] = []
        self._keys: dict[int, Hashable] = {}

    @property
    def held(self) -> int:
        return len(self._holders) - len(self._free) - len(self.cached)

    def take(self) -> int:
        """One must be available."""
        if self._free:
            block = self._free.pop()
        elif len(self._holders) < self.total:
            block = len(self._holders)
            self._holders.append(0)
        else:
            block, _ = self.cached.popitem(last=False)
            del self.found[self._keys.pop(block)]
        self._holders[block] = 1
        return block

    def hold(self, block: int) -> None:
        self.cached.pop(block, None)
        self._holders[block] += 1

    def name(self, block: int, key: Hashable) -> int:
        """Let the block be found by this key, unless another already is. Returns the one that is."""
        if self.found.setdefault(key, block) == block:
            self._keys[block] = key
        return self.found[key]

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block] == 0:
            if block in self._keys:
                self.cached[block] = None
            else:
                self._free.append(block)

    def evict(self, key: Hashable) -> None:
        """Free what this key finds, if nobody holds it."""
        if (block := self.found.get(key)) is not None and block in self.cached:
            del self.cached[block], self.found[self._keys.pop(block)]
            self._free.append(block)
