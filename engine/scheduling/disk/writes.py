"""Chooses the blocks that the executors write to the disk, in the background.

No block is held for a write, so a slow disk takes no room from any sequence. If a block is reused before it has been
written, its write is cancelled.
A block is "offered" when the executors are told to store it. A resume point, or point, is a number of leading blocks
after which a sequence can continue. A sliding window or a recurrent state must be stored for each such point.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from chairlift.engine.disk_messages import DiskBlock
from chairlift.engine.scheduling.disk.commands import DiskCommands, time_of_use_ns
from chairlift.engine.scheduling.disk.costs import MIN_PREFIX_TOKENS, DiskCosts
from chairlift.engine.scheduling.kv_cache.paged_cache import FULL_ATTENTION, PagedCache
from chairlift.engine.scheduling.kv_cache.recurrent_state import GENERATION_PROMPT_TOKENS
from chairlift.engine.scheduling.sequence import Sequence, Status

# A window or a recurrent state is large, so only some resume points are stored. These distances are in tokens.
PROMPT_POINT_SPACING = 4096
ANSWER_POINT_SPACING = 256

# Each block is dated this much earlier than the block before it, so that a prefix is evicted from its end.
BLOCK_AGE_GAP_NS = 1000


@dataclass(slots=True)
class WriteProgress:
    used_ns: int  # When the sequence was admitted.
    likely_points: set[int]  # The resume points at which a later prompt is likely to diverge from this sequence.
    last_point: int  # The latest resume point that has been offered to the disk.
    is_worth_storing: bool = False  # False until that has been decided.
    blocks: int = 0  # How many leading blocks have been offered to the disk.


class DiskWrites:
    def __init__(self, cache: PagedCache, costs: DiskCosts, commands: DiskCommands) -> None:
        self._cache = cache
        self._costs = costs
        self._commands = commands
        self._followed: dict[Sequence, WriteProgress] = {}
        for group, pool in enumerate(cache.pools):
            pool.on_allocate = functools.partial(commands.note_reuse, group)

    def follow(self, sequence: Sequence, matched_blocks: int) -> None:
        """Store an admitted sequence's blocks as they are computed. `matched_blocks` is `CachedPrefix.matched`."""
        block_size = self._cache.block_size
        if sequence.max_length <= MIN_PREFIX_TOKENS:
            return
        resumed_at = sequence.cached_blocks
        positions = (sequence.source.first_turn_tokens, sequence.prompt_tokens - GENERATION_PROMPT_TOKENS)
        likely_points = {resumed_at, matched_blocks, *(position // block_size for position in positions)}
        self._followed[sequence] = WriteProgress(time_of_use_ns(), likely_points, resumed_at)

    def offer_new_blocks(self) -> None:
        for sequence, progress in list(self._followed.items()):
            if not progress.is_worth_storing:
                if not (
                    self._costs.has_timed_a_prompt or sequence.has_first_token or sequence.status is Status.FINISHED
                ):
                    continue  # This is the engine's first prompt, so the speed of computing is not known yet.
                progress.is_worth_storing = self._is_worth_storing(sequence)
                if not progress.is_worth_storing:
                    del self._followed[sequence]
                    continue
            if not sequence.is_running:
                del self._followed[sequence]
            elif sequence.cached_blocks == progress.blocks and not self._cache.bounded:
                continue  # This is the usual case in a step of decodes.
            for group, index in self._new_blocks(sequence, progress):
                prefix_hash = sequence.prefix_hashes[index + 1]
                block = self._cache.pools[group].by_hash.get(prefix_hash)
                if block is not None:
                    self._commands.offer(
                        DiskBlock(group, block, prefix_hash, progress.used_ns - index * BLOCK_AGE_GAP_NS)
                    )

    def _is_worth_storing(self, sequence: Sequence) -> bool:
        return self._costs.reading_pays(0, max(len(sequence.tokens), MIN_PREFIX_TOKENS) // self._cache.block_size)

    def _new_blocks(self, sequence: Sequence, progress: WriteProgress) -> Iterator[tuple[int, int]]:
        """Yields the cache group, and the index in the sequence, of each block to offer."""
        start = progress.blocks
        # A sequence that has left the batch no longer counts its blocks, but its hashes still find them.
        end = sequence.cached_blocks if sequence.is_running else self._cache.find_prefix(sequence).matched
        if end * self._cache.block_size < MIN_PREFIX_TOKENS:
            return
        progress.blocks = end
        for index in range(start, end):
            yield FULL_ATTENTION, index
        if not self._cache.bounded:
            return
        # The point `start` is examined again, because a recurrent state is cached one step after its block.
        for point in range(max(1, min(start, end)), end + 1):
            if self._should_store(sequence, progress, point):
                progress.likely_points.discard(point)
                progress.last_point = max(progress.last_point, point)
                yield from self._cache.bounded_blocks_at(point)

    def _should_store(self, sequence: Sequence, progress: WriteProgress, point: int) -> bool:
        block_size = self._cache.block_size
        spacing = ANSWER_POINT_SPACING if point * block_size > sequence.prompt_tokens else PROMPT_POINT_SPACING
        is_far = (point - progress.last_point) * block_size >= spacing
        is_final = not sequence.is_running and point == progress.blocks
        is_wanted = is_far or is_final or point in progress.likely_points
        return is_wanted and all(cache.can_resume(sequence, point) for cache in self._cache.bounded)
