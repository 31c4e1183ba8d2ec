"""The frontend's dealings with clients: it carries out their commands, and keeps the time for the dispatcher."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import msgspec
from msgspec import Raw, structs

from chairlift.actors.frontend.public_socket import PublicSocket
from chairlift.actors.runtime.keys import Keys
from chairlift.actors.runtime.transport import TURN_SECONDS
from chairlift.engine.errors import RequestError, as_request_error
from chairlift.engine.messages import NO_REQUEST, AnyMessage, Report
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
from chairlift.engine.requests.dispatcher import Dispatcher
from chairlift.engine.requests.entry import Caller, Entry
from chairlift.engine.requests.ledger import Ledger
from chairlift.engine.requests.quotas import Quotas
from chairlift.engine.settings import Settings
from chairlift.engine.tracing.metrics import Metrics

LIGHT_BYTES = 4 << 10  # A chat of this size has too few messages for any template to take long.
ACKNOWLEDGE_SECONDS = 0.1
LATE = RequestError("The request's deadline has passed.", "deadline", "deadline_seconds")


class Actors(Protocol):
    """The other processes, as far as requests are concerned."""

    def send(self, name: str, message: AnyMessage) -> None: ...

    def are_healthy(self) -> bool: ...

    def watch(self) -> None: ...


class FrontendOptions(msgspec.Struct):
    """The options that the frontend acts on. The tokenizer refuses bad values, here as elsewhere."""

    n: Choices | None = None
    deadline_seconds: Deadline | None = None
    tools: Raw = Raw()
    response_format: Raw = Raw()
    structured_outputs: Raw = Raw()

    @property
    def has_schema(self) -> bool:
        return any(len(option) > 1 for option in (self.tools, self.response_format, self.structured_outputs))


class RequestHandler:
    def __init__(
        self, settings: Settings, keys: Keys | None, private_endpoint: str, actors: Actors, log: Callable[..., object]
    ) -> None:
        self._actors = actors
        self._write_log = log
        self._metrics = Metrics()
        self._loop = asyncio.get_running_loop()
        self.ledger = Ledger(Quotas(settings.max_queued_requests, settings.max_queued_tokens), self.log)
        self.dispatcher = Dispatcher(self.ledger, actors.send)
        self.socket = PublicSocket(
            self.ledger,
            private_endpoint,
            keys,
            on_command=self._handle_command,
            on_drained=self.flush,
            on_abandoned=self._abandon,
        )
        self.draining = False
        self._info: EngineInfo | None = None  # Known once the engine has started.
        self._awaiting_info: set[Caller] = set()
        self._abandoned: deque[tuple[Entry, RequestError]] = deque()
        self._next_flush: asyncio.Handle | None = None
        self._acknowledgement: asyncio.TimerHandle | None = None

    def log(self, event: str, **fields: Any) -> None:
        self._write_log(event, **fields)
        self._metrics.observe(event, fields, time.monotonic())

    def open(self, info: EngineInfo) -> None:
        """An epoch is ready."""
        limit = self.ledger.quotas.tenant_limit
        self._info = structs.replace(info, max_tenant_requests=limit.requests, max_tenant_tokens=limit.tokens)
        self.dispatcher.open_epoch(info.max_model_len)
        for caller in self._awaiting_info:
            while caller.info_requests:
                self._handle_command(caller, Describe(caller.info_requests.pop()))
        self._awaiting_info.clear()
        self.flush()

    def handle_message(self, message: AnyMessage) -> None:
        if isinstance(message, Report):
            for event, fields in message.events:
                self._metrics.observe(event, fields, 0.0)
            return
        self.dispatcher.handle(message)
        if self._acknowledgement is None:
            self._acknowledgement = self._loop.call_later(ACKNOWLEDGE_SECONDS, self._acknowledge)

    def flush(self) -> None:
        """Send what is ready, to clients and to actors. Thousands of requests at once take several turns."""
        if self._abandoned:
            self._fail_abandoned()
        self.dispatcher.dispatch()
        self.socket.flush()
        if self._abandoned or self.dispatcher.can_dispatch:
            self._flush_soon()

    def _flush_soon(self) -> None:
        if self._next_flush:
            self._next_flush.cancel()
        self._next_flush = self._loop.call_soon(self.flush)

    def _acknowledge(self) -> None:
        self._acknowledgement = None
        self.dispatcher.acknowledge()

    def _handle_command(self, caller: Caller, command: Command) -> None:
        entry = caller.entries.get(command.id)
        match command:
            case Cancel():
                if entry:
                    self.dispatcher.abort(entry)
            case _ if entry:  # The answer cannot carry the id: that would end the live request.
                self.ledger.post(caller, RequestError.invalid("id", f"{command.id!r} is in use").as_event(None))
            case Tokenize():
                try:
                    self._admit(caller, command)
                except Exception as error:
                    refusal = as_request_error(error, "frontend", NO_REQUEST)
                    self.log("request_refused", reason=refusal.code)
                    self.ledger.post(caller, refusal.as_event(command.id))
            case Describe(id) if self._info:
                self.ledger.post(caller, structs.replace(self._info, id=id))
            case Describe(id):
                caller.info_requests.append(id)
                self._awaiting_info.add(caller)
            case Check(id, with_metrics):
                healthy = self._actors.are_healthy() and not self.draining
                self.ledger.post(caller, Health(id, healthy, self._metrics.render() if with_metrics else ""))

    def _admit(self, caller: Caller, command: Tokenize) -> None:
        if self.draining:
            raise RequestError("The engine is shutting down.", "unavailable")
        options = FrontendOptions()
        with contextlib.suppress(*UNREADABLE):
            options = msgspec.msgpack.decode(command.options, type=FrontendOptions)
        generates = isinstance(command, Generate)
        choices = options.n if generates and options.n else 1
        light = len(command.prompt) + len(command.options) <= LIGHT_BYTES and not options.has_schema
        entry = self.ledger.open(caller, command, choices, light)
        if generates and options.deadline_seconds:
            entry.cancel_deadline = self._loop.call_later(options.deadline_seconds, self._expire, entry).cancel
        self.dispatcher.add(entry)
        self._actors.watch()

    def _expire(self, entry: Entry) -> None:
        self._abandoned.appendleft((entry, LATE))
        self._flush_soon()

    def _abandon(self, caller: Caller, error: RequestError) -> None:
        if caller.entries:
            self._abandoned.extend((entry, error) for entry in caller.entries.values())
            self._flush_soon()

    def _fail_abandoned(self) -> None:
        end_of_turn = time.perf_counter() + TURN_SECONDS
        while self._abandoned and time.perf_counter() < end_of_turn:
            entry, error = self._abandoned.popleft()
            if not entry.ended:
                self.dispatcher.fail(entry, error.as_event(None))
