"""Reads blocks from the disk into the cache, on threads, for as long as reading is quicker than computing."""

import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from chairlift.engine.disk_cache.encryption import FileKey
from chairlift.engine.disk_cache.folder import BoundedFolder
from chairlift.engine.disk_messages import BlocksRead, DiskBlock, ReadBlocks
from chairlift.engine.runner.disk.staging import StagedBlock
from chairlift.kernels.devices import Mark

MAX_LAG_SECONDS = 0.25  # A read is given up once it has taken this much longer than computing the blocks would.
LOADERS = 2  # While one loader waits for the disk, the other decrypts.


class Loader:
    """A thread with its own buffers, which reads a file, checks it, and only then copies it into the cache."""

    def __init__(self, folder: BoundedFolder, caches_by_group: list[list[Tensor]]) -> None:
        self.staged = [StagedBlock(folder, caches) for caches in caches_by_group]
        self.copying = threading.Lock()
        self.thread = ThreadPoolExecutor(max_workers=1)

    def load(self, block: DiskBlock, key: FileKey, is_revoked: Callable[[], bool]) -> bool:
        staged = self.staged[block.group]
        if is_revoked() or not staged.read_file(key):
            return False
        with self.copying:
            if is_revoked():
                return False
            staged.copy_to_cache(block.block)
            return True


class BlockReader:
    """A separate thread waits for the loaders with a deadline, so a read can be given up even if the disk hangs."""

    def __init__(self, folder: BoundedFolder, caches_by_group: list[list[Tensor]]) -> None:
        self._loaders = [Loader(folder, caches_by_group) for _ in range(LOADERS)]
        self._block_bytes = [staged.size for staged in self._loaders[0].staged]
        self._watching_thread = ThreadPoolExecutor(max_workers=1)
        self._allowed_reads: set[object] = set()  # A ticket for each read that may still change the cache.

    def start(
        self, read: ReadBlocks, keys: list[FileKey], steps_end: Mark, answer: Callable[[BlocksRead], None]
    ) -> None:
        """Returns at once, and calls `answer` later on another thread.

        Earlier steps may still use the blocks, so the read waits for `steps_end`, a mark (CUDA event) behind them.
        """
        ticket = object()
        self._allowed_reads.add(ticket)

        def read_and_answer() -> None:
            outcome = BlocksRead(read.number, count=0)
            try:
                steps_end.synchronize()
                self._read(read, keys, lambda: ticket not in self._allowed_reads, outcome)
            finally:
                self._allowed_reads.discard(ticket)
                self._wait_for_copies()
                answer(outcome)

        self._watching_thread.submit(read_and_answer).add_done_callback(Future.result)  # This prints any exception.

    def cancel_all(self) -> None:
        """When this returns, no earlier read will change the cache."""
        self._allowed_reads.clear()
        self._wait_for_copies()

    def _wait_for_copies(self) -> None:
        for loader in self._loaders:
            with loader.copying:
                pass

    def _read(self, read: ReadBlocks, keys: list[FileKey], is_revoked: Callable[[], bool], outcome: BlocksRead) -> None:
        seconds_per_byte = read.compute_seconds / max(1, sum(self._block_bytes[each.group] for each in read.blocks))
        loads = [
            loader.thread.submit(loader.load, block, key, is_revoked)
            for block, key, loader in zip(read.blocks, keys, itertools.cycle(self._loaders))
        ]
        deadline = time.monotonic() + MAX_LAG_SECONDS
        try:
            for block, load in zip(read.blocks, loads, strict=True):
                deadline += seconds_per_byte * self._block_bytes[block.group]
                if not load.result(timeout=max(0.0, deadline - time.monotonic())):
                    return
                outcome.count += 1
        except TimeoutError:
            outcome.was_too_slow = True
