"""A pool of KV cache blocks with reference counts. A released block keeps its content for as long as there is room."""

from collections import OrderedDict
from collections.abc import Callable


class BlockPool:
    """A block is free, held by one or more sequences, or cached. A cached block has no holder, but a hash finds it."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.by_hash: dict[bytes, int] = {}
        self.cached: OrderedDict[int, None] = OrderedDict()  # The least recently used block is first.
        # A draft model's KV cache uses the same block numbers. These are the blocks that it has filled there.
        self.filled_by_draft: set[int] = set()
        self.on_allocate: Callable[[int], None] = lambda block: None  # Told of each block that gets new content.
        # The reference count of each block that has ever been used. The blocks in `_free` are taken before the others.
        self._references: list[int] = []
        self._free: list[int] = []
        self._hashes: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._references) - len(self._free) - len(self.cached)

    def allocate(self) -> int:
        """Returns a block, and evicts a cached one if it must. The caller must first check that `held < total`."""
        if self._free:
            block = self._free.pop()
        elif len(self._references) < self.total:
            block = len(self._references)
            self._references.append(0)
        else:
            block, _ = self.cached.popitem(last=False)
            del self.by_hash[self._hashes.pop(block)]
        self._references[block] = 1
        self.filled_by_draft.discard(block)
        self.on_allocate(block)
        return block

    def hold(self, block: int) -> None:
        self.cached.pop(block, None)
        self._references[block] += 1

    def register(self, block: int, prefix_hash: bytes) -> None:
        """Let the block be found by this hash, unless another block already has the same content."""
        if self.by_hash.setdefault(prefix_hash, block) == block:
            self._hashes[block] = prefix_hash

    def release(self, block: int) -> None:
        self._references[block] -= 1
        if self._references[block] == 0:
            if block in self._hashes:
                self.cached[block] = None
            else:
                self._free.append(block)

    def evict(self, prefix_hash: bytes) -> None:
        """Free the block with this hash, if no sequence holds it."""
        block = self.by_hash.get(prefix_hash)
        if block is not None and block in self.cached:
            del self.cached[block]
            del self.by_hash[self._hashes.pop(block)]
            self._free.append(block)
