"""Caches of which a sequence needs only its end: sliding windows, and recurrent states.

A sequence is promised its most at admission, so these never run out under it. A block is found by the prefix_id of the
tokens up to its end, which the full-attention cache keeps.
"""

from collections.abc import Hashable

from chairlift.engine.messages import CacheGroup, Capacity
from chairlift.engine.scheduling.kv_cache.block_pool import BlockPool
from chairlift.engine.scheduling.sequence import Sequence

UNSURE_TAIL = 4  # A chat's next turn may differ in a prompt's last tokens, where the template opens the answer.


class SlidingWindowCache:
    """What the two kinds share, and how a window works."""

    def __init__(self, group: CacheGroup, capacity: Capacity) -> None:
        self.pool, self._group, self._size = BlockPool(group.blocks), group, capacity.block_size
        self._unpromised = group.blocks - group.headroom(capacity)
        self.tables: dict[Sequence, dict[int, int]] = {}  # Each running sequence's blocks, by index, in order.

    def can_resume(self, prefix_ids: list[Hashable], blocks: int) -> bool:
        return all(prefix_ids[index + 1] in self.pool.found for index in self._needed(blocks * self._size))

    def has_room(self, sequence: Sequence) -> bool:
        return self._group.quota(sequence.limit, self._size) <= self._unpromised

    def admit(self, sequence: Sequence, common: list[Hashable]) -> dict[int, int]:
        """Hold what the sequence resumes from. `common` has the prefix_ids that others are known to share with it."""
        self._unpromised -= self._group.quota(sequence.limit, self._size)
        table = {index: self.pool.found[sequence.prefix_ids[index + 1]] for index in self._needed(sequence.computed)}
        for block in table.values():
            self.pool.hold(block)
        self.tables[sequence] = table
        return dict(table)

    def chunk_end(self, sequence: Sequence) -> int:
        """The position at which the sequence's next chunk must stop, at the latest."""
        return len(sequence.tokens)

    def is_making(self, prefix_id: Hashable) -> bool:
        """Whether a running sequence will soon make it possible to resume at this prefix_id."""
        return False

    def allocate_slots(self, sequence: Sequence) -> dict[int, int]:
        """New blocks, for the positions that have just been planned."""
        table = self.tables[sequence]
        indices = range(next(reversed(table), -1) + 1, (sequence.computed - 1) // self._size + 1)
        table |= (new := {index: self.pool.take() for index in indices})
        return new

    def publish(self, sequence: Sequence, index: int) -> None:
        if (block := self.tables[sequence].get(index)) is not None:
            self.pool.name(block, sequence.prefix_ids[index + 1])

    def trim(self, sequence: Sequence) -> None:
        """Between steps, let go of what no later step reads. Drafts may yet be rejected, so they do not count."""
        table, first = self.tables[sequence], self._needed(min(sequence.computed, len(sequence.tokens) - 1)).start
        while table and (index := next(iter(table))) < first:
            self.pool.release(table.pop(index))

    def release(self, sequence: Sequence) -> None:
        self._unpromised += self._group.quota(sequence.limit, self._size)
        for block in self.tables.pop(sequence).values():
            self.pool.release(block)

    def _needed(self, computed: int) -> range:
        """The blocks that the token at this position reads, of those before it."""
        return range(max(0, computed + 1 - (self._group.window or 2)) // self._size, -(-computed // self._size))


class RecurrentStateCache(SlidingWindowCache):
    """A step reads the state in the slot of the block where it starts, and writes to that of the block where it ends.

    So a step that ends on a block's edge leaves a snapshot behind, and nothing is ever copied. Prompts are cut to leave
    one near their end, and one where they part from a prefix that is known to be shared.
    """

    def __init__(self, group: CacheGroup, capacity: Capacity) -> None:
        super().__init__(group, capacity)
        self._wanted: dict[Sequence, tuple[int, ...]] = {}  # Positions for snapshots.
        self._unnamed: dict[Sequence, int] = {}  # The index of a snapshot that the last step leaves.
        self._making: dict[Sequence, Hashable] = {}

    def admit(self, sequence: Sequence, common: list[Hashable]) -> dict[int, int]:
        shared, near_end = len(common) - 1, (len(sequence.tokens) - UNSURE_TAIL) // self._size
        self._wanted[sequence] = (shared * self._size, near_end * self._size) if common else ()
        if shared * self._size > sequence.computed:
            self._making[sequence] = common[-1]
        return super().admit(sequence, common)

    def chunk_end(self, sequence: Sequence) -> int:
        return min((end for end in self._wanted[sequence] if end > sequence.computed), default=len(sequence.tokens))

    def is_making(self, prefix_id: Hashable) -> bool:
        return prefix_id in self._making.values()

    def allocate_slots(self, sequence: Sequence) -> dict[int, int]:
        table, index = self.tables[sequence], (sequence.computed - 1) // self._size
        if sequence.computed % self._size == 0:
            self._unnamed[sequence] = index
        table |= (new := {} if index in table else {index: self.pool.take()})
        return new

    def publish(self, sequence: Sequence, index: int) -> None:
        """Not yet: a step may not read a state that the same step writes."""

    def trim(self, sequence: Sequence) -> None:
        table, index = self.tables[sequence], self._unnamed.get(sequence)
        if index is not None and index + 1 < len(sequence.prefix_ids):
            self.pool.name(table[self._unnamed.pop(sequence)], sequence.prefix_ids[index + 1])
            if (index + 1) * self._size >= min(self._wanted[sequence], default=0):
                self._making.pop(sequence, None)
            if index * self._size > len(sequence.source.prompt):  # Of an answer's snapshots, only the last is kept.
                self.pool.evict(sequence.prefix_ids[index])
        for index in [index for index in list(table)[:-1] if index != self._unnamed.get(sequence)]:
            self.pool.release(table.pop(index))

    def release(self, sequence: Sequence) -> None:
        for record in (self._wanted, self._unnamed, self._making):
            record.pop(sequence, None)
        super().release(sequence)
