"""What sliding windows and recurrent states have in common: a sequence needs only the blocks at its end."""

from abc import ABC, abstractmethod

from chairlift.engine.messages import CacheGroup, Capacity
from chairlift.engine.scheduling.kv_cache.block_pool import BlockPool
from chairlift.engine.scheduling.sequence import Sequence

BlockTable = dict[int, int]  # Blocks by their index in the sequence, in order.


class BoundedCache(ABC):
    """A cache in which a sequence holds a bounded number of blocks, however long the sequence grows.

    That number is reserved when the sequence is admitted, so this cache never preempts.
    A cached block is found by the same hash as the full-attention block that ends at the same token.
    """

    def __init__(self, group: CacheGroup, capacity: Capacity) -> None:
        self.pool = BlockPool(group.blocks)
        self.tables: dict[Sequence, BlockTable] = {}  # Each running sequence has a table.
        self._group = group
        self._block_size = capacity.block_size
        self._lookback = group.window - 1 if group.window else 1  # How many earlier positions a token reads.
        self._unreserved_blocks = group.blocks - group.headroom(capacity)

    def can_resume(self, sequence: Sequence, blocks: int) -> bool:
        """Whether the cache has all that the sequence needs to continue after its first `blocks` blocks."""
        needed = self.needed_blocks(blocks * self._block_size)
        return all(sequence.prefix_hashes[index + 1] in self.pool.by_hash for index in needed)

    def has_room(self, sequence: Sequence) -> bool:
        return self._reservation(sequence) <= self._unreserved_blocks

    def reserve(self, sequence: Sequence) -> None:
        self._unreserved_blocks -= self._reservation(sequence)

    def unreserve(self, sequence: Sequence) -> None:
        self._unreserved_blocks += self._reservation(sequence)

    def admit(self, sequence: Sequence, matched: int | None) -> BlockTable:
        """Hold the blocks that the sequence resumes from.

        `matched` counts the leading blocks that the full-attention cache has. It is None without prefix caching.
        """
        self.reserve(sequence)
        table = {}
        for index in self.needed_blocks(sequence.computed):
            table[index] = self.pool.by_hash[sequence.prefix_hashes[index + 1]]
            self.pool.hold(table[index])
        self.tables[sequence] = table
        return dict(table)

    def free(self, sequence: Sequence) -> None:
        self.unreserve(sequence)
        for block in self.tables.pop(sequence).values():
            self.pool.release(block)

    def chunk_end(self, sequence: Sequence) -> int:
        """The position at which the sequence's next chunk must stop, at the latest."""
        return len(sequence.tokens)

    def will_cache(self, prefix_hash: bytes) -> bool:
        """Whether a running sequence will soon cache the blocks that another needs to resume after this prefix."""
        return False

    @abstractmethod
    def allocate_slots(self, sequence: Sequence) -> BlockTable:
        """Returns the new blocks, for the positions that have just been scheduled."""

    @abstractmethod
    def cache_block(self, sequence: Sequence, index: int) -> None:
        """Note that the sequence's block at this index is full, and has been hashed."""

    @abstractmethod
    def free_unneeded(self, sequence: Sequence) -> None:
        """Between steps, let go of the blocks that no later step reads."""

    def needed_blocks(self, position: int) -> range:
        """The indices of the blocks that hold what the token at this position reads."""
        first = max(0, position - self._lookback) // self._block_size
        return range(first, -(-position // self._block_size))

    def _first_needed_block(self, sequence: Sequence) -> int:
        position = min(sequence.computed, len(sequence.tokens) - 1)  # Drafts may be rejected, so they do not count.
        return self.needed_blocks(position).start

    def _reservation(self, sequence: Sequence) -> int:
        return self._group.quota(sequence.max_length, self._block_size)
