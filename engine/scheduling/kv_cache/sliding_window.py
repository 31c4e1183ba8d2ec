"""The KV cache of sliding-window layers. A sequence releases each block once the window has moved past it."""

from chairlift.engine.scheduling.kv_cache.bounded_cache import BlockTable, BoundedCache
from chairlift.engine.scheduling.sequence import Sequence


class SlidingWindowCache(BoundedCache):
    def allocate_slots(self, sequence: Sequence) -> BlockTable:
        table = self.tables[sequence]
        first = next(reversed(table)) + 1 if table else 0
        last = (sequence.computed - 1) // self._block_size  # `computed` includes the tokens just scheduled.
        new_blocks = {index: self.pool.allocate() for index in range(first, last + 1)}
        table.update(new_blocks)
        return new_blocks

    def cache_block(self, sequence: Sequence, index: int) -> None:
        table = self.tables[sequence]
        if index in table:
            self.pool.register(table[index], sequence.prefix_hashes[index + 1])  # Hash n covers the first n blocks.

    def free_unneeded(self, sequence: Sequence) -> None:
        table = self.tables[sequence]
        first_needed = self._first_needed_block(sequence)
        while table and (oldest := next(iter(table))) < first_needed:
            self.pool.release(table.pop(oldest))
