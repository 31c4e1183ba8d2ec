"""What the scheduler asks of the caches: how much of a prefix can be resumed, and whether there is room."""

import itertools
from array import array
from collections.abc import Hashable
from typing import NamedTuple

from chairlift.engine.messages import Capacity
from chairlift.engine.scheduling.kv_cache.block_pool import BlockPool
from chairlift.engine.scheduling.kv_cache.sliding_window import RecurrentStateCache, SlidingWindowCache
from chairlift.engine.scheduling.sequence import Sequence

Placement = tuple[int, int, int, int]  # As in `Step.blocks`.


class Prefix(NamedTuple):
    blocks: list[int]  # Those that every kind of cache can resume after.
    prefix_ids: list[Hashable]  # For no blocks, one, and so on, as far as full attention has them.


class PagedCache:
    """Keeps the blocks of full attention, and through them the names of prefixes. Other kinds are in `bounded`.

    A full block is found by its tokens and its predecessor's prefix id: a number that is never reused, and so stands
    for exactly the tokens before. Keys are compared whole, so there is no hash whose collision could serve another
    prompt's cache.
    """

    def __init__(self, capacity: Capacity, share_prefixes: bool = True) -> None:
        self.pool, self.block_size, self._share_prefixes = (
            BlockPool(capacity.blocks),
            capacity.block_size,
            share_prefixes,
        )
        self.bounded = [
            (RecurrentStateCache if group.kind == "state" else SlidingWindowCache)(group, capacity)
            for group in capacity.groups
        ]
        self._prefix_ids: dict[int, int] = {}  # By block.
        self._numbers = itertools.count()

    @property
    def available(self) -> int:
        return self.pool.total - self.pool.held

    def find_prefix(self, sequence: Sequence) -> Prefix:
        blocks: list[int] = []
        prefix_ids: list[Hashable] = [(sequence.source.key, sequence.source.options.cache_salt)]
        for index in range(sequence.skippable // self.block_size):
            if (block := self.pool.found.get(self._key(sequence, index, prefix_ids[-1]))) is None:
                break
            blocks.append(block)
            prefix_ids.append(self._prefix_ids[block])
        while not all(cache.can_resume(prefix_ids, len(blocks)) for cache in self.bounded):
            blocks.pop()
        return Prefix(blocks, prefix_ids)

    def will_extend(self, others: list[Sequence], sequence: Sequence, prefix: Prefix) -> bool:
        """Whether what these prompts are about to compute would lengthen this prefix of `sequence`."""
        index, prefix_id = len(prefix.prefix_ids) - 1, prefix.prefix_ids[-1]
        if any(cache.is_making(prefix_id) for cache in self.bounded):
            return True
        return (self._share_prefixes and (index + 1) * self.block_size <= sequence.skippable) and any(
            other.prefix_ids[-1] == prefix_id and self._key(other, index, None) == self._key(sequence, index, None)
            for other in others
        )

    def has_room(self, sequence: Sequence, prefix: Prefix, spare: int) -> bool:
        """Whether the sequence's present tokens would fit, with `spare` blocks left over."""
        shared = sum(block not in self.pool.cached for block in prefix.blocks)
        fits = self._blocks_for(sequence) - shared + spare <= self.available
        return fits and all(cache.has_room(sequence) for cache in self.bounded)

    def admit(self, sequence: Sequence, prefix: Prefix) -> list[Placement]:
        """Hold the prefix, and enough new blocks for the sequence's present tokens."""
        for block in prefix.blocks:
            self.pool.hold(block)
        sequence.blocks = prefix.blocks + [
            self.pool.take() for _ in range(self._blocks_for(sequence) - len(prefix.blocks))
        ]
        sequence.prefix_ids = prefix.prefix_ids[: len(prefix.blocks) + 1]
        sequence.computed, sequence.room = len(prefix.blocks) * self.block_size, len(sequence.blocks) * self.block_size
        common = prefix.prefix_ids if self._share_prefixes else []
        tables = [dict(enumerate(sequence.blocks)), *(cache.admit(sequence, common) for cache in self.bounded)]
        return [(sequence.row, group, *entry) for group, table in enumerate(tables) for entry in table.items()]

    def grow(self, sequence: Sequence) -> Placement:
        """Add a block to the sequence. One must be available."""
        self.publish(sequence)
        sequence.blocks.append(self.pool.take())
        sequence.room += self.block_size
        return sequence.row, 0, len(sequence.blocks) - 1, sequence.blocks[-1]

    def longest_chunk(self, sequence: Sequence) -> int:
        return (
            min((cache.chunk_end(sequence) for cache in self.bounded), default=len(sequence.tokens)) - sequence.computed
        )

    def allocate_slots(self, sequences: list[Sequence]) -> list[Placement]:
        """The bounded caches' new blocks, for what these sequences have just been given to compute."""
        return [
            (sequence.row, group, *entry)
            for group, cache in enumerate(self.bounded, 1)
            for sequence in sequences
            for entry in cache.allocate_slots(sequence).items()
        ]

    def trim(self) -> None:
        """Between steps, take back what the bounded caches no longer need."""
        for cache in self.bounded:
            for sequence in cache.tables:
                self.publish(sequence)
                cache.trim(sequence)

    def publish(self, sequence: Sequence) -> None:
        """Let others find each block whose tokens are both known and in a step that has been sent."""
        full = min(sequence.computed, len(sequence.tokens)) // self.block_size if self._share_prefixes else 0
        for index in range(len(sequence.prefix_ids) - 1, full):
            block = self.pool.name(sequence.blocks[index], self._key(sequence, index, sequence.prefix_ids[-1]))
            if block == sequence.blocks[index]:
                self._prefix_ids[block] = next(self._numbers)
            sequence.prefix_ids.append(self._prefix_ids[block])
            for cache in self.bounded:
                cache.publish(sequence, index)

    def release(self, sequence: Sequence) -> None:
        """Let go of the sequence's blocks, last first, so that a prefix outlives what follows it."""
        self.publish(sequence)
        for cache in self.bounded:
            cache.trim(sequence)
            cache.release(sequence)
        for block in reversed(sequence.blocks):
            self.pool.release(block)
        sequence.blocks, sequence.prefix_ids = [], []
        sequence.computed = sequence.room = 0

    def _blocks_for(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self.block_size)

    def _key(self, sequence: Sequence, index: int, prefix_id: Hashable) -> Hashable:
        start = index * self.block_size
        return prefix_id, array("i", sequence.tokens[start : start + self.block_size]).tobytes()
