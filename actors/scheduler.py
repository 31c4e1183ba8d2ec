"""The scheduler actor: feeds the scheduler messages and the time, and sends out what it decides."""

import asyncio
import math
import time
from typing import Any

from chairlift.actors.runtime.process import Actor, ActorConfig, Log
from chairlift.actors.runtime.transport import Mailbox
from chairlift.engine.errors import RequestError
from chairlift.engine.messages import Abort, AnyMessage, Capacity, Encoded, Failed, Report, StepResult
from chairlift.engine.scheduling.scheduler import Scheduler
from chairlift.engine.settings import Settings

REPORT_SECONDS = 0.25
REPORTED = ("step", "request_admitted", "request_preempted", "load")


def load(orders: ActorConfig, log: Log) -> Actor:
    return Actor(lambda post: SchedulerActor(post, orders.settings, log))


class SchedulerActor:
    _scheduler: Scheduler  # Made when the executor's capacity is known. No request comes before that.

    def __init__(self, post: Mailbox, settings: Settings, log: Log) -> None:
        self._post, self._settings, self._write_log = post, settings, log
        self._report: Report | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._executors = settings.executors
        post.connect(*self._executors, "detokenizer")
        post.listen(self._handle, self._send_steps)

    def _handle(self, message: AnyMessage) -> None:
        match message:
            case StepResult():
                generated, failed = self._scheduler.commit(message, time.monotonic())
                for failure in failed:
                    self._post.send("detokenizer", failure)
                if generated.requests:
                    self._post.send("detokenizer", generated)
            case Encoded():
                try:
                    self._scheduler.add(message, time.monotonic())
                    self._post.send("detokenizer", message)
                except RequestError as error:
                    self._post.send("frontend", Failed(message.request, error.as_event(None)))
            case Abort(request, reason):
                if self._scheduler.abort(request, reason) and reason == "abort":
                    self._post.send("detokenizer", message)
            case Capacity():
                self._scheduler = Scheduler.configured(message, self._settings, self._log)
                self._post.send("frontend", message)

    def _send_steps(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._post.closed:
            return
        now = time.monotonic()
        while step := self._scheduler.schedule(now):
            for executor in self._executors:
                self._post.send(executor, step)
        if now < self._scheduler.due < math.inf:
            self._timer = asyncio.get_running_loop().call_later(self._scheduler.due - now, self._send_steps)

    def _log(self, event: str, **fields: Any) -> None:
        """The frontend keeps the metrics, so it is sent the events too, a few times a second."""
        self._write_log(event, **fields)
        if self._report is None:
            self._report = Report([])
            asyncio.get_running_loop().call_later(REPORT_SECONDS, self._send_report, self._report)
        if event in REPORTED:
            self._report.events.append((event, fields))

    def _send_report(self, report: Report) -> None:
        self._log("load", **self._scheduler.load)
        self._post.send("frontend", report)
        self._report = None
