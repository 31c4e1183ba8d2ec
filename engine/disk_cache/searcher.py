"""The scheduler's view of the disk. It asks which blocks are stored, on a thread, so no step waits for the disk."""

import contextlib
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from chairlift.engine.disk_cache.encryption import FileKey, derive
from chairlift.engine.disk_cache.weight_hashes import WeightHasher
from chairlift.engine.disk_messages import BlockRecipe

# A healthy disk answers within this time, so the scheduler blocks that long, and a miss delays no request by a step.
QUICK_ANSWER_SECONDS = 0.002
# A search is given up after SEARCH_SECONDS, plus SEARCH_SECONDS_PER_BLOCK for each block that it looks for.
SEARCH_SECONDS = 0.25
SEARCH_SECONDS_PER_BLOCK = 0.0005
BACKOFF_SECONDS = 30.0  # After the disk has been too slow, no request waits for it for this long.

IsStored = Callable[[int, bytes], bool]
"""Says whether the disk has the block of a cache group with this chained hash."""


class Search(NamedTuple):
    answer: Future[int]
    deadline: float  # In `time.monotonic` seconds.


class DiskSearcher:
    """`wake(seconds)` may be called on any thread. It must make the scheduler try to schedule after that delay."""

    def __init__(self, hasher: WeightHasher, recipe: BlockRecipe, wake: Callable[[float], None]) -> None:
        self.block_bytes = recipe.block_bytes
        self.engine_key: bytes | None = None  # The root of all file names and keys. None until the weights are hashed.
        self._folder = hasher.folder
        self._wake = wake
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._finding_key = self._thread.submit(self._find_engine_key, hasher, recipe)
        self._latest: Search | None = None
        self._skip_disk_until = 0.0

    @property
    def is_available(self) -> bool:
        """False if there is no key, if a search is overdue, or if the disk has lately been too slow."""
        now = time.monotonic()
        has_failed = self._finding_key.done() and not self.engine_key
        is_stuck = self._latest and not self._latest.answer.done() and now >= self._latest.deadline
        return not (has_failed or is_stuck or now < self._skip_disk_until)

    def start(self, search: Callable[[IsStored], int], blocks: int) -> Search:
        """Runs a search for about this many blocks on the thread. Call `outcome` for its result."""
        max_seconds = SEARCH_SECONDS + SEARCH_SECONDS_PER_BLOCK * blocks
        is_idle = self.engine_key and (self._latest is None or self._latest.answer.done())
        answer = self._thread.submit(search, self._is_stored)
        self._latest = Search(answer, time.monotonic() + max_seconds)
        with contextlib.suppress(TimeoutError):
            answer.result(timeout=QUICK_ANSWER_SECONDS if is_idle else 0)
            return self._latest
        answer.add_done_callback(lambda _: self._wake(0.0))
        self._wake(max_seconds + QUICK_ANSWER_SECONDS)  # The extra time allows for a timer that fires early.
        return self._latest

    def outcome(self, search: Search) -> int | None:
        """The search's result, None if it is still running, or 0 if it has taken too long."""
        if search.answer.done():
            return search.answer.result()
        if time.monotonic() < search.deadline:
            return None
        if self.engine_key:  # Without the key, the search was waiting for the weights' hash and not for the disk.
            self.rest()
        return 0

    def rest(self) -> None:
        """Stop using the disk for `BACKOFF_SECONDS`, because it has been too slow."""
        self._skip_disk_until = time.monotonic() + BACKOFF_SECONDS

    def _is_stored(self, group: int, prefix_hash: bytes) -> bool:
        """Looks only for the first rank's shard of the block. If another shard is missing, the read finds that out."""
        key = self.engine_key
        return key is not None and self._folder.contains(FileKey.of_block(key, 0, group, prefix_hash).name)

    def _find_engine_key(self, hasher: WeightHasher, recipe: BlockRecipe) -> None:
        try:
            weights_key = hasher.weights_key(recipe.weight_files)
        except OSError as error:
            warnings.warn(f"The prefix cache on disk is off: {error}.", stacklevel=1)
            return
        self.engine_key = derive(weights_key, recipe.digest, recipe.block_bytes)
        self._wake(0.0)
