"""Copies blocks out of the KV cache and writes them to the disk, on a thread.

A group is a KV cache group: the layers with one kind of cache, such as full attention, a window or recurrent states.
"""

import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from torch import Tensor

from chairlift.engine.disk_cache.encryption import FileKey
from chairlift.engine.disk_cache.folder import BoundedFolder
from chairlift.engine.disk_messages import DiskBlock
from chairlift.engine.runner.disk.staging import StagedBlock
from chairlift.kernels.devices import Mark

# After a refused or failed write, nothing is written for this long, as blocks after a missing one could not be used.
PAUSE_SECONDS = 60.0


class PendingWrite(NamedTuple):
    block: DiskBlock
    computed: Mark  # The block is complete once the device has passed this mark (a CUDA event).


class BlockWriter:
    """Steps go on while a block is copied, and the scheduler may give the block to another sequence meanwhile.

    The scheduler cancels a block's write before it sends the step that overwrites the block. So if a write is still
    pending after its block has been copied, the copy is intact.
    """

    def __init__(self, folder: BoundedFolder, caches_by_group: list[list[Tensor]]) -> None:
        self._folder = folder
        self._staged = [StagedBlock(folder, caches) for caches in caches_by_group]
        self._pending: dict[tuple[int, int], PendingWrite] = {}  # By (group, block), so the cache's size bounds it.
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._latest_job: Future[None] | None = None
        self._paused_until = 0.0

    def add(self, blocks: list[DiskBlock], computed: Mark) -> None:
        self._pending.update({(each.group, each.block): PendingWrite(each, computed) for each in blocks})

    def cancel(self, blocks: list[tuple[int, int]]) -> None:
        for group_and_block in blocks:
            self._pending.pop(group_and_block, None)

    def cancel_all(self) -> None:
        self._pending.clear()

    def start(self, key_of: Callable[[DiskBlock], FileKey], report: Callable[[int], None]) -> None:
        """Write the pending blocks. `report` is called on another thread, with the number of bytes written."""
        latest = self._latest_job
        if latest is None or latest.running() or latest.done():  # A job that has not begun will see the new blocks.
            self._latest_job = self._thread.submit(self._write_pending, key_of, report)
            self._latest_job.add_done_callback(Future.result)  # This prints any exception.

    def wait(self, seconds: float) -> None:
        if self._latest_job:
            wait([self._latest_job], timeout=seconds)

    def _write_pending(self, key_of: Callable[[DiskBlock], FileKey], report: Callable[[int], None]) -> None:
        written_bytes = 0
        for group_and_block, write in self._pending.copy().items():
            block = write.block
            key = key_of(block)
            is_stored = self._folder.mark_used(key.name, block.used_ns)  # False if there is no such file.
            needs_writing = not is_stored and time.monotonic() > self._paused_until
            if needs_writing:
                write.computed.synchronize()
                self._staged[block.group].copy_from_cache(block.block)
            if self._pending.get(group_and_block) is write:
                self._pending.pop(group_and_block, None)
                written_bytes += self._write_staged(block, key) if needs_writing else 0
        if written_bytes:
            report(written_bytes)

    def _write_staged(self, block: DiskBlock, key: FileKey) -> int:
        """Returns the number of bytes written."""
        staged = self._staged[block.group]
        try:
            if staged.write_file(key, block.used_ns):
                return staged.size
            problem = "there is no room, or the limit on writes against SSD wear is reached (see --prefix-cache-gb)"
        except OSError as error:
            problem = error.strerror or str(error)
        warnings.warn(f"The prefix cache cannot write to {self._folder.path} for now: {problem}.", stacklevel=1)
        self._paused_until = time.monotonic() + PAUSE_SECONDS
        return 0
