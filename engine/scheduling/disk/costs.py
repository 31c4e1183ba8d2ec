"""Compares reading blocks from the disk with computing them."""

from chairlift.engine.scheduling.costs import Work
from chairlift.engine.scheduling.kv_cache.paged_cache import PagedCache
from chairlift.engine.scheduling.pacing import MIN_TRUSTED_TOKENS, Pacer

MIN_PREFIX_TOKENS = 256  # A shorter prefix is neither written nor looked for.
# Blocks are worth storing if computing them is slower than reading them at this rate, which is half of a good SSD's.
BREAK_EVEN_BYTES_PER_SECOND = 1e9
# Until a prompt has been timed, computing is assumed to produce KV data no faster than this, which is a CPU's rate.
# That favours reading, which is safe: an engine like this one has already found the stored blocks worth storing.
UNMEASURED_BYTES_PER_SECOND = 50e6


class DiskCosts:
    """`start` and `end` count a sequence's leading blocks. `block_bytes` has a block's size in each cache group."""

    def __init__(self, cache: PagedCache, pacer: Pacer, block_bytes: list[int]) -> None:
        self.block_bytes = block_bytes
        self._cache = cache
        self._pacer = pacer

    @property
    def has_timed_a_prompt(self) -> bool:
        return self._pacer.model.largest_step_tokens >= MIN_TRUSTED_TOKENS

    def compute_seconds(self, start: int, end: int) -> float:
        block_size = self._cache.block_size
        seconds = self._pacer.seconds(Work().with_chunk(start * block_size, (end - start) * block_size))
        if not self.has_timed_a_prompt:
            return max(seconds, self._stored_bytes(start, end) / UNMEASURED_BYTES_PER_SECOND)
        return seconds

    def reading_pays(self, start: int, end: int, running: int = 0) -> bool:
        """With `running` sequences in the batch, a read also costs a step, since the executor answers between steps."""
        delay = self._pacer.seconds(Work(tokens=running, rows=running)) if running else 0.0
        read_seconds = delay + self._stored_bytes(start, end) / BREAK_EVEN_BYTES_PER_SECOND
        return end > start and read_seconds < self.compute_seconds(start, end)

    def _stored_bytes(self, start: int, end: int) -> int:
        position = end * self._cache.block_size
        counts = [end - start, *(len(cache.needed_blocks(position)) for cache in self._cache.bounded)]
        return sum(count * size for count, size in zip(counts, self.block_bytes, strict=True))
