"""The frontend's dealings with requests: it admits them, passes them on, and hands their results to the ledger."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import structs

from chairlift.actors.frontend.public_socket import PublicSocket
from chairlift.actors.runtime.transport import Mailbox
from chairlift.engine.errors import RequestError
from chairlift.engine.messages import Abort, AnyMessage, Encoded, Failed, Report, Texts, Tokenized
from chairlift.engine.protocol import (
    UNREADABLE,
    Cancel,
    Check,
    Choices,
    Command,
    Deadline,
    Describe,
    EngineInfo,
    Generate,
    Health,
    Tokenize,
)
from chairlift.engine.requests.backlog import Caller
from chairlift.engine.requests.ledger import Entry, Ledger
from chairlift.engine.requests.quotas import Quotas
from chairlift.engine.requests.recovery import Recovery
from chairlift.engine.settings import Settings
from chairlift.engine.tracing.metrics import Metrics

BLAMED = RequestError("This request crashed the engine each time that it ran alone, and has been dropped.", "internal")
LATE = RequestError("The request's deadline has passed.", "deadline", "deadline_seconds")


class OwnOptions(msgspec.Struct):
    """The options that the frontend acts on. The tokenizer refuses bad values, here as elsewhere."""

    n: Choices | None = None
    deadline_seconds: Deadline | None = None


class RequestHandler:
    def __init__(self, settings: Settings, write_log: Callable[..., object], healthy: Callable[[], bool]) -> None:
        self._write_log, self._healthy, self._metrics = write_log, healthy, Metrics()
        self.ledger = Ledger(Quotas(settings.max_queued_requests, settings.max_queued_tokens), self.log)
        self.public = PublicSocket(self.ledger, self._handle_command, self._fail_all_of)
        self._recovery = Recovery(self.ledger.entries)
        self._post: Mailbox | None = None  # While an epoch is ready.
        self._info: EngineInfo | None = None
        self.draining = False
        self.on_request: Callable[[], None] = lambda: None

    def log(self, event: str, **fields: Any) -> None:
        self._write_log(event, **fields)
        self._metrics.observe(event, fields, time.monotonic())

    def open(self, post: Mailbox, info: EngineInfo) -> None:
        self._post, self._info = post, info
        self._recovery.resume()
        for caller in self.public.callers.values():
            while caller.questions:
                self._handle_command(caller, Describe(caller.questions.pop()))
        self.flush()

    def pause(self) -> None:
        self._post = None
        if culprit := self._recovery.crash():
            self.ledger.fail(culprit, BLAMED.as_event(None))
        self.flush()

    def flush(self) -> None:
        self._release()
        self.public.flush()

    def handle_message(self, message: AnyMessage) -> None:
        match message:
            case Texts():
                self.ledger.deliver(message)
            case Encoded(request) if not self.ledger.accept(message):
                self._stop_work([request + choice for choice in message.outputs])
            case Tokenized():
                self.ledger.answer(message)
            case Failed(request, failure) if entry := self.ledger.owner(request):
                self._stop_work(entry.numbers)
                self.ledger.fail(entry, failure)
            case Report(events):
                for event, fields in events:
                    self._metrics.observe(event, fields, 0.0)

    def _handle_command(self, caller: Caller, command: Command) -> None:
        entry = self.ledger.find(caller, command.id)
        match command:
            case Cancel():
                if entry:
                    self._stop_work(entry.numbers)
                    self.ledger.abort(entry)
                    self._release()
            case _ if entry:  # The answer cannot carry the id: that would end the live request.
                self.ledger.post(caller, RequestError.invalid("id", f"{command.id!r} is in use").as_event(None))
            case Tokenize():
                try:
                    self._admit(caller, command)
                except RequestError as error:
                    self.log("request_refused", reason=error.code)
                    self.ledger.post(caller, error.as_event(command.id))
            case Describe(id) if self._info:
                self.ledger.post(caller, structs.replace(self._info, id=id))
            case Describe(id):
                caller.questions.append(id)
            case Check(id, metrics):
                healthy = bool(self._healthy() and self._post and not self.draining)
                self.ledger.post(caller, Health(id, healthy, self._metrics.render() if metrics else ""))

    def _admit(self, caller: Caller, command: Tokenize) -> None:
        if self.draining:
            raise RequestError("The engine is shutting down.", "unavailable")
        own, seed = OwnOptions(), None
        if isinstance(command, Generate):
            seed = secrets.randbits(63)
            with contextlib.suppress(*UNREADABLE):
                own = msgspec.msgpack.decode(command.options, type=OwnOptions)
        entry = self.ledger.open(caller, command, own.n or 1, seed)
        if own.deadline_seconds:
            entry.deadline = asyncio.get_running_loop().call_later(own.deadline_seconds, self._expire, entry)
        if self._recovery.admit(entry):
            self._submit(entry)
        self.on_request()

    def _release(self) -> None:
        for entry in self._recovery.release():
            self._submit(entry)

    def _submit(self, entry: Entry) -> None:
        if self._post:
            message = entry.submission()
            self._post.send(message.next_stop if isinstance(message, Encoded) else "tokenizer", message)

    def _stop_work(self, numbers: list[int]) -> None:
        """If this overtakes the request, it is sent again when the request's `Encoded` comes round."""
        for number in numbers:
            if self._post:
                self._post.send("scheduler", Abort(number, "abort"))

    def _expire(self, entry: Entry) -> None:
        self._stop_work(entry.numbers)
        self.ledger.fail(entry, LATE.as_event(None))
        self.flush()

    def _fail_all_of(self, caller: Caller, error: RequestError) -> None:
        for entry in list(self.ledger.by_id.get(caller, {}).values()):
            self._stop_work(entry.numbers)
            self.ledger.fail(entry, error.as_event(None))
        asyncio.get_running_loop().call_soon(self.flush)
