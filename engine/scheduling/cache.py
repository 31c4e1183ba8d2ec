"""The pool of KV blocks: who holds which, and which prefixes they contain."""

import itertools
from array import array
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from chairlift.engine.scheduling.sequence import Sequence

Key = tuple[Hashable, bytes]


class Content(NamedTuple):
    block: int
    lineage: int  # Never reused, so it stands for exactly this block's tokens and all before them.


class Prefix(NamedTuple):
    blocks: list[int]
    lineage: Hashable


class BlockCache:
    """A block is free, held by one or more sequences, or cached: held by none, and still there to be found.

    A full block is found by its own tokens and its predecessor's lineage. Keys are compared whole, so there is no
    hash whose collision could serve the wrong prompt.
    """

    def __init__(self, blocks: int, block_size: int, share_prefixes: bool = True) -> None:
        self.total, self.block_size = blocks, block_size
        self._share_prefixes = share_prefixes
        self._holders: list[int] = []  # For each block used so far. The rest are untouched memory, and are taken last.
        self._free: list[int] = []
        self._cached: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._contents: dict[Key, Content] = {}
        self._keys: dict[int, Key] = {}
        self._lineages = itertools.count()

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def held(self) -> int:
        return len(self._holders) - len(self._free) - len(self._cached)

    @property
    def available(self) -> int:
        return self.total - self.held

    def find_prefix(self, sequence: Sequence) -> Prefix:
        """How much of the sequence can be resumed."""
        blocks: list[int] = []
        lineage: Hashable = (sequence.source.key, sequence.source.options.cache_salt)
        for index in range(sequence.skippable // self.block_size):
            content = self._contents.get(self._key(sequence, index, lineage))
            if content is None:
                break
            blocks.append(content.block)
            lineage = content.lineage
        return Prefix(blocks, lineage)

    def will_extend(self, other: Sequence, sequence: Sequence, prefix: Prefix) -> bool:
        """Whether the next block that `other` computes would lengthen this prefix of `sequence`."""
        index = len(prefix.blocks)
        return (
            self._share_prefixes
            and other.lineage == prefix.lineage
            and (index + 1) * self.block_size <= sequence.skippable
            and self._key(other, index, None) == self._key(sequence, index, None)
        )

    def has_room(self, sequence: Sequence, prefix: Prefix, spare: int) -> bool:
        """Whether the sequence's present tokens would fit, with `spare` blocks left over."""
        shared = sum(block not in self._cached for block in prefix.blocks)
        return self._blocks_for(sequence) - shared + spare <= self.available

    def admit(self, sequence: Sequence, prefix: Prefix) -> None:
        """Hold the prefix, and enough new blocks for the sequence's present tokens."""
        for block in prefix.blocks:
            self._cached.pop(block, None)
            self._holders[block] += 1
        sequence.blocks, sequence.lineage, sequence.published = list(prefix.blocks), prefix.lineage, len(prefix.blocks)
        sequence.computed = sequence.room = len(prefix.blocks) * self.block_size
        for _ in range(self._blocks_for(sequence) - len(prefix.blocks)):
            self.grow(sequence)

    def grow(self, sequence: Sequence) -> None:
        """Add a block to the sequence. One must be available."""
        if self._free:
            block = self._free.pop()
        elif len(self._holders) < self.total:
            block = len(self._holders)
            self._holders.append(0)
        else:
            block, _ = self._cached.popitem(last=False)
            del self._contents[self._keys.pop(block)]
        self._holders[block] = 1
        sequence.blocks.append(block)
        sequence.room += self.block_size

    def publish(self, sequence: Sequence) -> None:
        """Let others find each block whose tokens are both known and in a step that has been sent."""
        full = min(sequence.computed, len(sequence.tokens)) // self.block_size if self._share_prefixes else 0
        for index in range(sequence.published, full):
            key = self._key(sequence, index, sequence.lineage)
            content = self._contents.get(key)
            if content is None:
                content = self._contents[key] = Content(sequence.blocks[index], next(self._lineages))
                self._keys[content.block] = key
            sequence.lineage, sequence.published = content.lineage, index + 1

    def release(self, sequence: Sequence) -> None:
        """Let go of the sequence's blocks, last first, so that a prefix outlives what follows it."""
        self.publish(sequence)
        for block in reversed(sequence.blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._keys:
                    self._cached[block] = None
                else:
                    self._free.append(block)
        sequence.blocks = []
        sequence.computed = sequence.room = sequence.published = 0

    def _blocks_for(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self.block_size)

    def _key(self, sequence: Sequence, index: int, lineage: Hashable) -> Key:
        start = index * self.block_size
        return lineage, array("i", sequence.tokens[start : start + self.block_size]).tobytes()
