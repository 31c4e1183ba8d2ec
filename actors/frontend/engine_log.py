"""Sends the frontend's events about one engine to the log, the metrics and the console."""

import secrets
import time
from collections.abc import Callable
from typing import Any

from chairlift.actors.runtime.logfile import LogFile
from chairlift.engine.errors import print_failure
from chairlift.engine.messages import CheckedDraft, Report, Running
from chairlift.engine.tracing.monitor import Monitor


class EngineLog:
    """All engines write to one log. A random run id marks each engine's events there."""

    def __init__(self, logfile: LogFile, monitor: Monitor) -> None:
        self.run_id = secrets.token_hex(4)
        self._logfile = logfile
        self._monitor = monitor  # Keeps the metrics and writes the console's lines.
        self._monitor_has_failed = False

    def log(self, event: str, **fields: Any) -> None:
        self._logfile.log(event, run=self.run_id, **fields)
        self._tell_monitor(self._monitor.observe, event, fields, time.monotonic())

    def observe(self, message: Report | Running) -> None:
        self._tell_monitor(self._monitor.observe_scheduler, message, time.monotonic())

    def count_delivered(self, tokens: int, drafts: list[CheckedDraft]) -> None:
        self._tell_monitor(self._monitor.count_delivered, tokens, drafts)

    def _tell_monitor(self, observe: Callable[..., None], *arguments: object) -> None:
        """A fault in the metrics or the console must not stop any request. Only the first fault is printed."""
        try:
            observe(*arguments)
        except Exception as error:
            if not self._monitor_has_failed:
                print_failure("The monitor failed, so metrics and console lines may be missing", error)
            self._monitor_has_failed = True
