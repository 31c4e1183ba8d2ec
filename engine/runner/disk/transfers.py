"""Carries out the scheduler's commands to move KV blocks to and from the disk, in one executor (model process)."""

from collections.abc import Callable

from torch import Tensor

from chairlift.engine.disk_cache.encryption import FileKey
from chairlift.engine.disk_cache.folder import BoundedFolder
from chairlift.engine.disk_messages import (
    BlockRecipe,
    BlocksWritten,
    CancelWrites,
    DiskBlock,
    DiskCommand,
    DiskReport,
    ReadBlocks,
    SetEngineKey,
    WriteBlocks,
)
from chairlift.engine.runner.disk.reader import BlockReader
from chairlift.engine.runner.disk.writer import BlockWriter
from chairlift.kernels.devices import Device

LAST_WRITES_SECONDS = 2.0  # How long a stopping executor waits for its pending writes.


class BlockTransfers:
    """`handle` never waits for the disk. Call it in the order in which the commands and the steps arrive."""

    def __init__(
        self, folder: BoundedFolder, recipe: BlockRecipe, caches_by_group: list[list[Tensor]], device: Device, rank: int
    ) -> None:
        self.recipe = recipe
        self._device = device
        self._reader = BlockReader(folder, caches_by_group)
        self._writer = BlockWriter(folder, caches_by_group)
        self._rank = rank
        self._engine_key: bytes | None = None
        self._report: Callable[[DiskReport], None] = lambda report: None

    def attach(self, report: Callable[[DiskReport], None]) -> None:
        """Serve a new or restarted scheduler, which regards every block as free. Other threads call `report`."""
        self._reader.cancel_all()
        self._writer.cancel_all()
        self._report = report

    def handle(self, command: DiskCommand) -> None:
        match command:
            case SetEngineKey(key):
                self._engine_key = key
                self._start_writing()
            case WriteBlocks(blocks):
                self._writer.add(blocks, self._device.mark())
                self._start_writing()
            case CancelWrites(blocks):
                self._writer.cancel(blocks)
            case ReadBlocks():
                keys = [self._key_of(each) for each in command.blocks]
                self._reader.start(command, keys, self._device.mark(), self._report)

    def finish_writes(self, seconds: float = LAST_WRITES_SECONDS) -> None:
        self._writer.wait(seconds)

    def _start_writing(self) -> None:
        if self._engine_key:  # Until the key is known, the writes stay pending.
            self._writer.start(self._key_of, lambda size: self._report(BlocksWritten(size)))

    def _key_of(self, block: DiskBlock) -> FileKey:
        assert self._engine_key
        return FileKey.of_block(self._engine_key, self._rank, block.group, block.prefix_hash)
