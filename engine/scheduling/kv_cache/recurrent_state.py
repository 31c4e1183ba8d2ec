"""The states of recurrent layers, and the snapshots of them that make prefix caching possible."""

import math

from chairlift.engine.messages import CacheGroup, Capacity
from chairlift.engine.scheduling.kv_cache.bounded_cache import BlockTable, BoundedCache
from chairlift.engine.scheduling.sequence import Sequence, Status

# Snapshots stop this far before a prompt's end, since the next turn may render the final assistant header differently.
GENERATION_PROMPT_TOKENS = 4


class RecurrentStateCache(BoundedCache):
    """Each block-sized range of a sequence's positions gets a block, which holds one state: the latest in that range.

    A step reads the state of the range where it starts, and writes the state of the range where it ends. So a step
    that ends on a range's edge leaves a snapshot (a state to resume from), without a copy. A prompt is
    chunked to leave three snapshots: after its system messages and tools, where it diverges from a cached prompt, and
    near its end. An answer leaves a snapshot at every edge: no draft is accepted across an edge, so a step ends there.
    """

    def __init__(self, group: CacheGroup, capacity: Capacity) -> None:
        super().__init__(group, capacity)
        self._snapshot_positions: dict[Sequence, list[int]] = {}  # Where each prompt's chunks must end.
        self._pending_snapshot: dict[Sequence, int] = {}  # The index of the block that will hold the next snapshot.
        # For each prompt that will leave a snapshot where it diverges from a cached prompt: how many blocks they share.
        self._shared_blocks: dict[Sequence, int] = {}

    def admit(self, sequence: Sequence, matched: int | None) -> BlockTable:
        """`matched` counts the leading blocks in the full-attention cache. It is None without prefix caching.

        The sequence resumes earlier than that if no snapshot lies there.
        """
        self._snapshot_positions[sequence] = []
        if matched is not None:
            shared_tokens = matched * self._block_size
            near_the_end = len(sequence.tokens) - GENERATION_PROMPT_TOKENS
            before_first_turn = sequence.source.first_turn_tokens
            positions = (before_first_turn, shared_tokens, near_the_end)
            self._snapshot_positions[sequence] = [position - position % self._block_size for position in positions]
            if shared_tokens > sequence.computed:
                self._shared_blocks[sequence] = matched
        return super().admit(sequence, matched)

    def free(self, sequence: Sequence) -> None:
        del self._snapshot_positions[sequence]
        self._pending_snapshot.pop(sequence, None)
        self._shared_blocks.pop(sequence, None)
        super().free(sequence)

    def chunk_end(self, sequence: Sequence) -> int:
        snapshots_ahead = [position for position in self._snapshot_positions[sequence] if position > sequence.computed]
        return min(snapshots_ahead, default=len(sequence.tokens))

    def will_cache(self, prefix_hash: bytes) -> bool:
        coming_hashes = [sequence.prefix_hashes[blocks] for sequence, blocks in self._shared_blocks.items()]
        for sequence, index in self._pending_snapshot.items():
            if index < sequence.cached_blocks:  # A later block is not full yet, so it has no hash.
                coming_hashes.append(sequence.prefix_hashes[index + 1])
        return prefix_hash in coming_hashes

    def allocate_slots(self, sequence: Sequence) -> BlockTable:
        table = self.tables[sequence]
        first = last = (sequence.computed - 1) // self._block_size  # `computed` counts this step and its drafts.
        if sequence.status is Status.DECODING:  # If drafts are rejected, the step ends in an earlier block.
            first = (len(sequence.tokens) - 1) // self._block_size
            self._pending_snapshot[sequence] = first
        elif sequence.computed % self._block_size == 0:
            self._pending_snapshot[sequence] = last
        new_blocks = {index: self.pool.allocate() for index in range(first, last + 1) if index not in table}
        table.update(new_blocks)
        return new_blocks

    def cache_block(self, sequence: Sequence, index: int) -> None:
        """Does nothing. `free_unneeded` caches the state a step later, so that no step both reads and writes it."""

    def free_unneeded(self, sequence: Sequence) -> None:
        self._cache_pending_snapshot(sequence)
        table = self.tables[sequence]
        first_needed = self._first_needed_block(sequence)
        for index in list(table):
            if index < first_needed and index != self._pending_snapshot.get(sequence):
                self.pool.release(table.pop(index))

    def _cache_pending_snapshot(self, sequence: Sequence) -> None:
        index = self._pending_snapshot.get(sequence)
        if index is None or index >= sequence.cached_blocks:  # The block is not full yet, so it has no hash.
            return
        del self._pending_snapshot[sequence]
        self.pool.register(self.tables[sequence][index], sequence.prefix_hashes[index + 1])
        if index + 1 >= self._shared_blocks.get(sequence, math.inf):
            del self._shared_blocks[sequence]
        if index * self._block_size > sequence.prompt_tokens:  # Of an answer's snapshots, only the last is kept.
            self.pool.evict(sequence.prefix_hashes[index])
