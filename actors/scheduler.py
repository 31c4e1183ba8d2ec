"""The scheduler's process, or actor. It passes messages and the time to `Scheduler`, and reports events for metrics."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any

from chairlift.actors.runtime.process import Actor, ActorConfig, Log
from chairlift.actors.runtime.transport import Mailbox
from chairlift.actors.runtime.work_marker import marker_setter
from chairlift.engine.disk_cache.location import cache_location
from chairlift.engine.disk_cache.searcher import DiskSearcher
from chairlift.engine.disk_cache.weight_hashes import WeightHasher
from chairlift.engine.disk_messages import BlockRecipe
from chairlift.engine.messages import AnyMessage, Capacity, Report
from chairlift.engine.scheduling.scheduler import Scheduler
from chairlift.engine.scheduling.service import SchedulerService

REPORT_SECONDS = 0.25
REPORTED_EVENTS = ("step", "request_admitted", "request_preempted", "load", "disk_read", "disk_write")


def start(config: ActorConfig, log: Log) -> Actor:
    mark_request = marker_setter(config.work_marker, "scheduler")
    disk_cache_location = cache_location(config.settings, config.checkpoint)
    hasher = WeightHasher(disk_cache_location) if disk_cache_location else None
    if hasher:
        hasher.start_early(config.checkpoint)
    return Actor(lambda mailbox: SchedulerActor(mailbox, config, log, mark_request, hasher))


class SchedulerActor:
    def __init__(
        self,
        mailbox: Mailbox,
        config: ActorConfig,
        log: Log,
        mark_request: Callable[[int], None],
        hasher: WeightHasher | None,
    ) -> None:
        self._hasher = hasher  # Hashes the weights for the prefix cache on disk. None without that cache.
        self._mark_request = mark_request
        self._mailbox = mailbox
        self._config = config
        self._write_log = log
        self._service: SchedulerService | None = None  # Made when the executor sends its `Capacity` (cache size).
        self._report: Report | None = None  # The events that have not been sent to the frontend yet.
        self._timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        # What else decides a stored KV block's bits. It arrives before `Capacity`, if the cache on disk is in use.
        self._recipe: BlockRecipe | None = None
        mailbox.connect(*config.settings.executors, "detokenizer")
        mailbox.listen(self._handle, self._send_steps)

    def _handle(self, message: AnyMessage) -> None:
        if isinstance(message, BlockRecipe):
            self._recipe = message
        elif isinstance(message, Capacity):
            settings = self._config.settings
            disk = DiskSearcher(self._hasher, self._recipe, self._wake) if self._hasher and self._recipe else None
            scheduler = Scheduler(message, settings, self._log, disk=disk)
            self._service = SchedulerService(scheduler, self._mailbox, settings.executors, self._mark_request)
            self._mailbox.send("frontend", message)
        elif self._service:
            self._service.handle(message, time.monotonic())

    def _wake(self, seconds: float) -> None:
        """Try to schedule after this delay. Any thread may call this."""
        self._loop.call_soon_threadsafe(self._loop.call_later, seconds, self._send_steps)

    def _send_steps(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._mailbox.closed or not self._service:
            return
        now = time.monotonic()
        self._service.send_steps(now)
        due = self._service.scheduler.due  # The earliest time at which another step may be scheduled.
        if now < due < math.inf:
            self._timer = self._loop.call_later(due - now, self._send_steps)

    def _log(self, event: str, **fields: Any) -> None:
        """Writes an event to the log. The frontend keeps the metrics, so it gets batches of `REPORTED_EVENTS` too."""
        self._write_log(event, **fields)
        if self._report is None:
            self._report = Report([])
            self._loop.call_later(REPORT_SECONDS, self._send_report, self._report)
        if event in REPORTED_EVENTS:
            self._report.events.append((event, fields))

    def _send_report(self, report: Report) -> None:
        assert self._service
        self._log("load", **self._service.scheduler.occupancy)
        self._mailbox.send("frontend", report)
        self._report = None
