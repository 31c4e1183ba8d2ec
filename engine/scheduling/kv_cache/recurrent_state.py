"""The states of recurrent layers, and the snapshots of them that make prefix caching possible."""

from collections.abc import Hashable

from chairlift.engine.messages import CacheGroup, Capacity
from chairlift.engine.scheduling.kv_cache.bounded_cache import BlockTable, BoundedCache
from chairlift.engine.scheduling.sequence import Sequence, Status

UNSURE_TAIL = 4  # A chat's next turn may differ in a prompt's last tokens, where the template opens the answer.


class RecurrentStateCache(BoundedCache):
    """A step reads the state of the block where it starts, and writes that of the block where it ends.

    So a step that ends on a block's edge leaves a snapshot behind, and nothing is ever copied. A prompt is cut to leave
    one after its system messages and tools, one where it parts from an earlier prompt, and one near its end. An answer
    leaves one at every edge, because the executor accepts no draft across one.
    """

    def __init__(self, group: CacheGroup, capacity: Capacity) -> None:
        super().__init__(group, capacity)
        self._snapshot_positions: dict[Sequence, list[int]] = {}
        self._pending_snapshot: dict[Sequence, int] = {}  # The index of the next one that steps will leave.
        self._shared_snapshot: dict[Sequence, tuple[int, Hashable]] = {}  # Its position, and the prefix id there.

    def admit(self, sequence: Sequence, shared_prefix_ids: list[Hashable]) -> BlockTable:
        self._snapshot_positions[sequence] = []
        if shared_prefix_ids:  # Empty without prefix caching.
            shared = (len(shared_prefix_ids) - 1) * self._block_size
            wanted = (sequence.source.first_turn_tokens, shared, len(sequence.tokens) - UNSURE_TAIL)
            self._snapshot_positions[sequence] = [position - position % self._block_size for position in wanted]
            if shared > sequence.computed:
                self._shared_snapshot[sequence] = (shared, shared_prefix_ids[-1])
        return super().admit(sequence, shared_prefix_ids)

    def free(self, sequence: Sequence) -> None:
        del self._snapshot_positions[sequence]
        self._pending_snapshot.pop(sequence, None)
        self._shared_snapshot.pop(sequence, None)
        super().free(sequence)

    def chunk_end(self, sequence: Sequence) -> int:
        ahead = [position for position in self._snapshot_positions[sequence] if position > sequence.computed]
        return min(ahead, default=len(sequence.tokens))

    def will_cache(self, prefix_id: Hashable) -> bool:
        coming = [shared_id for _, shared_id in self._shared_snapshot.values()]
        for sequence, index in self._pending_snapshot.items():
            coming += sequence.prefix_ids[index + 1 : index + 2]  # Nothing, if its last token is not known yet.
        return prefix_id in coming

    def allocate_slots(self, sequence: Sequence) -> BlockTable:
        table = self.tables[sequence]
        first = last = (sequence.computed - 1) // self._block_size
        if sequence.status is Status.DECODING:  # With drafts, the step may end anywhere from its last known token on.
            first = (len(sequence.tokens) - 1) // self._block_size
            self._pending_snapshot[sequence] = first
        elif sequence.computed % self._block_size == 0:
            self._pending_snapshot[sequence] = last
        new = {index: self.pool.allocate() for index in range(first, last + 1) if index not in table}
        table.update(new)
        return new

    def cache_block(self, sequence: Sequence, index: int) -> None:
        """Not until the next step is planned: a step may not read a state that the same step writes."""

    def free_unneeded(self, sequence: Sequence) -> None:
        self._cache_pending_snapshot(sequence)
        table = self.tables[sequence]
        first_needed = self._first_needed_block(sequence)
        for index in list(table):
            if index < first_needed and index != self._pending_snapshot.get(sequence):
                self.pool.release(table.pop(index))

    def _cache_pending_snapshot(self, sequence: Sequence) -> None:
        index = self._pending_snapshot.get(sequence)
        if index is None or index + 1 >= len(sequence.prefix_ids):  # Its block's last token is not known yet.
            return
        del self._pending_snapshot[sequence]
        self.pool.register(self.tables[sequence][index], sequence.prefix_ids[index + 1])
        if sequence in self._shared_snapshot:
            position, _ = self._shared_snapshot[sequence]
            if (index + 1) * self._block_size >= position:
                del self._shared_snapshot[sequence]
        if index * self._block_size > sequence.prompt_tokens:  # Of an answer's snapshots, only the last is kept.
            self.pool.evict(sequence.prefix_ids[index])

    def _lookback(self) -> int:
        return 1
