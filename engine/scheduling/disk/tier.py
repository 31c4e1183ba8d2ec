"""The scheduler's interface to the prefix cache on disk: reads and writes of KV blocks, and of images' embeddings."""

from collections.abc import Callable

from chairlift.engine.disk_cache.searcher import DiskSearcher
from chairlift.engine.disk_messages import BlocksRead, DiskCommand, DiskReport
from chairlift.engine.scheduling.disk.commands import DiskCommands
from chairlift.engine.scheduling.disk.costs import DiskCosts
from chairlift.engine.scheduling.disk.reads import DiskReads
from chairlift.engine.scheduling.disk.tiles import DiskTiles
from chairlift.engine.scheduling.disk.writes import DiskWrites
from chairlift.engine.scheduling.kv_cache.paged_cache import PagedCache
from chairlift.engine.scheduling.pacing import Pacer


class DiskTier:
    def __init__(
        self,
        searcher: DiskSearcher,
        cache: PagedCache,
        pacer: Pacer,
        log: Callable[..., object],
        executors: int,
        max_num_seqs: int,
    ) -> None:
        costs = DiskCosts(cache, pacer, searcher.block_bytes[: len(cache.pools)])
        self._commands = DiskCommands(searcher, executors)
        self.reads = DiskReads(cache, costs, searcher, self._commands, log, max_waiting=max_num_seqs)
        self.writes = DiskWrites(cache, costs, self._commands)
        self.tiles = DiskTiles(searcher, self._commands, log)
        self._log = log

    def commands_before_step(self) -> list[DiskCommand]:
        """Send these before a step that has just been scheduled, which may reuse a block that awaits its write."""
        return self._commands.take_urgent()

    def commands_after_steps(self) -> list[DiskCommand]:
        """Send these once all scheduled steps have been sent, because the blocks to write must be computed first."""
        self.writes.offer_new_blocks()
        return self._commands.take_urgent() + self._commands.take_writes()

    def handle(self, report: DiskReport) -> None:
        if isinstance(report, BlocksRead):
            self._commands.note_answer(report)
        else:
            self._log("disk_write", bytes=report.size)
