"""The block tables of PagedAttention, with prefix caching: what is cached, and whether there is room."""

from bisect import bisect_left
from hashlib import sha256
from typing import NamedTuple

from msgspec import msgpack

from chairlift.engine.messages import Capacity
from chairlift.engine.scheduling.kv_cache.block_pool import BlockPool
from chairlift.engine.scheduling.kv_cache.bounded_cache import BoundedCache
from chairlift.engine.scheduling.kv_cache.recurrent_state import RecurrentStateCache
from chairlift.engine.scheduling.kv_cache.sliding_window import SlidingWindowCache
from chairlift.engine.scheduling.sequence import Sequence

TableUpdate = tuple[int, int, int, int]  # As in `Step.blocks`: row, cache group, index in its block table, block.
FULL_ATTENTION = 0  # The first cache group.
BOUNDED_CACHES: dict[str, type[BoundedCache]] = {"window": SlidingWindowCache, "state": RecurrentStateCache}


class CachedPrefix(NamedTuple):
    blocks: list[int]  # The leading cached blocks, up to a point from which every kind of cache can resume.
    matched: int  # How many leading blocks the full-attention cache has. This can be more than `blocks`.


class PagedCache:
    """Keeps full attention's blocks. Sliding windows and recurrent states need only recent blocks: see `bounded`.

    A full block is named by a SHA-256 hash of its tokens, of the images that start in it, and of the hash of the block
    before it. The chain starts from the request's `cache_scope` (its API key, salt and adapter). So a name means the
    same in every process, and no client can forge one. On disk, a name is also bound to the model by the engine key.
    """

    def __init__(self, capacity: Capacity, prefix_caching: bool) -> None:
        self.pool = BlockPool(capacity.blocks)
        self.block_size = capacity.block_size
        self.bounded = [BOUNDED_CACHES[group.kind](group, capacity) for group in capacity.groups]
        self.pools = [self.pool, *(cache.pool for cache in self.bounded)]  # One for each cache group.
        self._prefix_caching = prefix_caching

    @property
    def available(self) -> int:
        return self.pool.total - self.pool.held

    def find_prefix(self, sequence: Sequence) -> CachedPrefix:
        blocks: list[int] = []
        for count in range(1, self.cacheable_blocks(sequence) + 1):
            block = self.pool.by_hash.get(self._prefix_hash(sequence, count))
            if block is None:
                break
            blocks.append(block)
        matched = len(blocks)
        while not all(cache.can_resume(sequence, len(blocks)) for cache in self.bounded):
            blocks.pop()
        return CachedPrefix(blocks, matched)

    def prefix_will_grow(self, prefilling: list[Sequence], sequence: Sequence, prefix: CachedPrefix) -> bool:
        """Whether a running sequence is about to cache more of this sequence's prompt than `prefix` covers."""
        matched = prefix.matched
        if matched and any(cache.will_cache(sequence.prefix_hashes[matched]) for cache in self.bounded):
            return True
        if matched == self.cacheable_blocks(sequence):
            return False
        next_hash = self._prefix_hash(sequence, matched + 1)
        candidates = [other for other in prefilling if other.cached_blocks == matched]
        return any(
            len(other.tokens) // self.block_size > matched and self._prefix_hash(other, matched + 1) == next_hash
            for other in candidates
        )

    def shares_next_block(self, prefilling: Sequence, waiting: Sequence) -> bool:
        """A cheap estimate of `prefix_will_grow`, from the prompts' bytes alone. Only the log uses it."""
        end_byte = (prefilling.computed // self.block_size + 1) * self.block_size * prefilling.tokens.itemsize
        one, other = prefilling.source, waiting.source
        may_share = self._prefix_caching and one.cache_scope == other.cache_scope
        return may_share and end_byte < len(other.prompt) and one.prompt[:end_byte] == other.prompt[:end_byte]

    def has_room(self, sequence: Sequence, prefix: CachedPrefix, spare: int) -> bool:
        """Whether the sequence's tokens so far would fit, with `spare` blocks left over."""
        held_by_others = [block for block in prefix.blocks if block not in self.pool.cached]
        needed = self._blocks_for(sequence) - len(held_by_others)
        return needed + spare <= self.available and all(cache.has_room(sequence) for cache in self.bounded)

    def admit(self, sequence: Sequence, prefix: CachedPrefix) -> list[TableUpdate]:
        """Give the sequence its cached prefix's blocks, and enough new blocks for the rest of its tokens so far."""
        for block in prefix.blocks:
            self.pool.hold(block)
        missing = self._blocks_for(sequence) - len(prefix.blocks)
        sequence.blocks = prefix.blocks + [self.pool.allocate() for _ in range(missing)]
        sequence.slots = len(sequence.blocks) * self.block_size
        sequence.cached_blocks = len(prefix.blocks)
        sequence.computed = len(prefix.blocks) * self.block_size
        matched = prefix.matched if self._prefix_caching else None
        tables = [dict(enumerate(sequence.blocks))]
        tables += [cache.admit(sequence, matched) for cache in self.bounded]
        return [
            (sequence.row, group, index, block) for group, table in enumerate(tables) for index, block in table.items()
        ]

    def append_block(self, sequence: Sequence) -> TableUpdate:
        """The caller must check that a block is available."""
        self.cache_full_blocks(sequence)
        block = self.pool.allocate()
        sequence.blocks.append(block)
        sequence.slots += self.block_size
        return sequence.row, FULL_ATTENTION, len(sequence.blocks) - 1, block

    def longest_chunk(self, sequence: Sequence) -> int:
        """The most tokens that the sequence may compute in its next step."""
        end = min((cache.chunk_end(sequence) for cache in self.bounded), default=len(sequence.tokens))
        return end - sequence.computed

    def allocate_slots(self, sequences: list[Sequence]) -> list[TableUpdate]:
        """Allocate the bounded caches' blocks for the tokens that have just been scheduled."""
        return [
            (sequence.row, group, index, block)
            for group, cache in enumerate(self.bounded, start=1)
            for sequence in sequences
            for index, block in cache.allocate_slots(sequence).items()
        ]

    def free_unneeded(self) -> None:
        """Between steps, take back what the bounded caches no longer need."""
        for cache in self.bounded:
            for sequence in cache.tables:
                self.cache_full_blocks(sequence)
                cache.free_unneeded(sequence)

    def cache_full_blocks(self, sequence: Sequence) -> None:
        """Add to the prefix cache each full block whose tokens are known, and have been scheduled."""
        if not self._prefix_caching:
            return
        full_blocks = min(sequence.computed, len(sequence.tokens)) // self.block_size
        for index in range(sequence.cached_blocks, full_blocks):
            self.pool.register(sequence.blocks[index], self._prefix_hash(sequence, index + 1))
            sequence.cached_blocks = index + 1
            for cache in self.bounded:
                cache.cache_block(sequence, index)

    def free(self, sequence: Sequence) -> None:
        """Release the sequence's blocks from last to first, so that the pool evicts a prefix's end first."""
        self.cache_full_blocks(sequence)
        for cache in self.bounded:
            cache.free_unneeded(sequence)
            cache.free(sequence)
        for block in reversed(sequence.blocks):
            self.pool.release(block)
        sequence.blocks = []
        sequence.cached_blocks = 0
        sequence.computed = 0
        sequence.slots = 0

    def scope_hash(self, sequence: Sequence) -> bytes:
        """Equal for the sequences that may share prefixes. Without prefix caching none may, and the hash is empty."""
        return self._prefix_hash(sequence, 0) if self._prefix_caching else b""

    def cacheable_blocks(self, sequence: Sequence) -> int:
        return sequence.cacheable_tokens // self.block_size if self._prefix_caching else 0

    def cacheable_hashes(self, sequence: Sequence) -> list[bytes]:
        """The hash of each block that the sequence could take from a prefix cache."""
        count = self.cacheable_blocks(sequence)
        self._prefix_hash(sequence, count)
        return sequence.prefix_hashes[1 : count + 1]

    def bounded_blocks_at(self, blocks: int) -> list[tuple[int, int]]:
        """The cache group and index of each window block or state that is needed to resume after `blocks` blocks."""
        needed = [cache.needed_blocks(blocks * self.block_size) for cache in self.bounded]
        return [(group, index) for group, indices in enumerate(needed, start=1) for index in indices]

    def _blocks_for(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self.block_size)

    def _prefix_hash(self, sequence: Sequence, blocks: int) -> bytes:
        """The hash of the sequence's first `blocks` blocks, which must be full. Each block is hashed only once."""
        hashes = sequence.prefix_hashes
        if not hashes:
            hashes.append(sha256(msgpack.encode(sequence.source.cache_scope)).digest())
        while len(hashes) <= blocks:
            end = len(hashes) * self.block_size
            start = end - self.block_size
            content = sequence.tokens[start:end].tobytes()
            if images := sequence.source.images:  # Every image has the same placeholder tokens.
                first, stop = (bisect_left(images, at, key=lambda image: image.tiles[0].start) for at in (start, end))
                content += b"".join(msgpack.encode((image.digest, image.tiles)) for image in images[first:stop])
            hashes.append(sha256(hashes[-1] + content).digest())
        return hashes[blocks]
