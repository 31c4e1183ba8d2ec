"""Brings a waiting sequence's blocks back from the disk, into the prefix cache in memory.

When a sequence is next in line and would fit, the disk is searched for a longer prefix than memory has. If reading
that prefix is quicker than computing it, the sequence waits for the read. It is then admitted like any cache hit.
A resume point, or point, is a number of leading blocks after which every cache group can continue the sequence.
"""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from chairlift.engine.disk_cache.searcher import DiskSearcher, IsStored, Search
from chairlift.engine.disk_messages import DiskBlock
from chairlift.engine.scheduling.disk.commands import DiskCommands
from chairlift.engine.scheduling.disk.costs import MIN_PREFIX_TOKENS, DiskCosts
from chairlift.engine.scheduling.kv_cache.paged_cache import FULL_ATTENTION, CachedPrefix, PagedCache
from chairlift.engine.scheduling.sequence import Sequence, Status


@dataclass(slots=True)
class PrefixRead:
    sequence: Sequence
    resumed_at: int  # The resume point that memory had before the read.
    blocks: list[DiskBlock] = field(default_factory=list)  # The newly allocated blocks that are being filled.
    held: list[tuple[int, int]] = field(default_factory=list)  # Each (group, block) that must outlast the read.


@dataclass(slots=True)
class DiskWait:
    """One waiting sequence's progress, from its search until its admission."""

    began: float
    search: Search | None  # None once the search has been acted on.
    is_reading: bool = False
    search_was_late: bool = False  # The search did not answer at once, so the sequence has had to wait for it.


class DiskReads:
    """Holds a sequence back from admission during its read. `Prerequisite` describes the public methods."""

    def __init__(
        self,
        cache: PagedCache,
        costs: DiskCosts,
        searcher: DiskSearcher,
        commands: DiskCommands,
        log: Callable[..., object],
        max_waiting: int,
    ) -> None:
        self._cache = cache
        self._costs = costs
        self._searcher = searcher
        self._log = log
        self._commands = commands
        self._max_waiting = max_waiting
        self._waits: dict[Sequence, DiskWait] = {}
        self._held_back: dict[Sequence, None] = {}
        self._hashes_being_read: set[bytes] = set()

    def hold_back(self, sequence: Sequence, running: list[Sequence]) -> bool:
        # Beyond the limit, the sequence stays at the front of the queue, so that the policy keeps ordering the rest.
        if len(self._held_back) >= self._max_waiting or self.check_or_load(sequence, running):
            return False
        self._held_back[sequence] = None
        return True

    def release(self, running: list[Sequence]) -> list[Sequence]:
        released = [sequence for sequence in self._held_back if self.check_or_load(sequence, running)]
        for sequence in released:
            del self._held_back[sequence]
        return released

    def check_or_load(self, sequence: Sequence, running: list[Sequence]) -> bool:
        wait = self._waits.get(sequence)
        if wait is None:
            if sequence.prompt_tokens + sequence.output_tokens <= MIN_PREFIX_TOKENS or not self._searcher.is_available:
                return True
            sequence.unpack()
            prefix = self._cache.find_prefix(sequence)
            if not self._could_read(sequence, prefix, running):
                return True
            if self._is_already_being_read(sequence, prefix):
                return False
            wait = self._waits[sequence] = DiskWait(time.monotonic(), self._search(sequence, prefix))
        if wait.search:
            stored_point = self._searcher.outcome(wait.search)
            if stored_point is None:
                wait.search_was_late = True
                return False
            if stored_point:
                prefix = self._cache.find_prefix(sequence)  # Memory may have changed during the search.
                if self._is_already_being_read(sequence, prefix):
                    return False
                is_worthwhile = self._costs.reading_pays(len(prefix.blocks), stored_point, len(running))
                if is_worthwhile and self._could_read(sequence, prefix, running):
                    self._start_read(sequence, len(prefix.blocks), stored_point)
                    wait.is_reading = True
            wait.search = None
            if wait.search_was_late and not wait.is_reading:
                self._log_wait(sequence, tokens=0, blocks=[])
        return not wait.is_reading

    def remove(self, sequence: Sequence) -> bool:
        self._waits.pop(sequence, None)
        was_held = sequence in self._held_back
        self._held_back.pop(sequence, None)
        return was_held

    def _could_read(self, sequence: Sequence, prefix: CachedPrefix, running: list[Sequence]) -> bool:
        """Whether the sequence lacks blocks that no running prompt is computing, and there is room for the sequence."""
        cache = self._cache
        prefilling = [each for each in running if each.status is Status.PREFILLING]
        return (
            self._costs.reading_pays(len(prefix.blocks), cache.cacheable_blocks(sequence), len(running))
            and cache.has_room(sequence, prefix, spare=len(running))
            and not cache.prefix_will_grow(prefilling, sequence, prefix)
        )

    def _is_already_being_read(self, sequence: Sequence, prefix: CachedPrefix) -> bool:
        """Whether a read for another sequence is bringing blocks that this sequence lacks."""
        lacking = self._cache.cacheable_hashes(sequence)[len(prefix.blocks) : prefix.matched + 1]
        return not self._hashes_being_read.isdisjoint(lacking)

    def _search(self, sequence: Sequence, prefix: CachedPrefix) -> Search:
        hashes = self._cache.cacheable_hashes(sequence)
        start = len(prefix.blocks)
        search = functools.partial(self._last_stored_point, hashes, start, prefix.matched)
        return self._searcher.start(search, blocks=len(hashes) - start)

    def _last_stored_point(self, hashes: list[bytes], start: int, matched: int, is_stored: IsStored) -> int:
        """The last resume point after `start` that the disk can supply, or 0. This runs on the searcher's thread."""
        end = matched
        while end < len(hashes) and is_stored(FULL_ATTENTION, hashes[end]):
            end += 1
        for point in range(end, start, -1):
            if all(is_stored(group, hashes[index]) for group, index in self._cache.bounded_blocks_at(point)):
                return point
        return 0

    def _start_read(self, sequence: Sequence, start: int, point: int) -> None:
        """Take the room that admitting the sequence would take, and ask for the blocks that memory lacks."""
        pools = self._cache.pools
        read = PrefixRead(sequence, resumed_at=start)
        for cache in self._cache.bounded:
            cache.reserve(sequence)
        hashes = self._cache.cacheable_hashes(sequence)
        # Windows and states come first, since the other blocks are of no use to this sequence without them.
        needed = [*self._cache.bounded_blocks_at(point), *((FULL_ATTENTION, index) for index in range(point))]
        # The blocks in memory are held before any block is allocated, because allocating could evict them.
        in_memory = {(group, index): pools[group].by_hash.get(hashes[index]) for group, index in needed}
        for (group, _), block in in_memory.items():
            if block is not None:
                pools[group].hold(block)
        for (group, index), block in in_memory.items():
            if block is None:
                block = pools[group].allocate()
                read.blocks.append(DiskBlock(group, block, hashes[index]))
            read.held.append((group, block))
        self._hashes_being_read.update(each.prefix_hash for each in read.blocks)
        compute_seconds = self._costs.compute_seconds(start, point)
        self._commands.read(read.blocks, compute_seconds, functools.partial(self._finish_read, read))

    def _finish_read(self, read: PrefixRead, filled: list[DiskBlock]) -> None:
        pools = self._cache.pools
        sequence = read.sequence
        self._hashes_being_read.difference_update(each.prefix_hash for each in read.blocks)
        for each in filled:
            pools[each.group].register(each.block, each.prefix_hash)
        for group, block in reversed(read.held):  # From last to first, so that a prefix's end is evicted first.
            pools[group].release(block)
        for cache in self._cache.bounded:
            cache.unreserve(sequence)
        wait = self._waits.get(sequence)
        if wait is None:  # The sequence has ended during the read.
            return
        wait.is_reading = False
        gained_blocks = len(self._cache.find_prefix(sequence).blocks) - read.resumed_at if filled else 0
        tokens = gained_blocks * self._cache.block_size
        if sequence.status is Status.WAITING:
            sequence.disk_tokens = tokens
        self._log_wait(sequence, tokens, filled)

    def _log_wait(self, sequence: Sequence, tokens: int, blocks: list[DiskBlock]) -> None:
        seconds = time.monotonic() - self._waits[sequence].began
        size = sum(self._costs.block_bytes[each.group] for each in blocks)
        self._log("disk_read", request=sequence.request, seconds=seconds, tokens=tokens, bytes=size)
