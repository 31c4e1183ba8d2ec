"""Carries out clients' commands, and gives each request to an engine: the processes (actors) that serve a model."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

import msgspec
from msgspec import Raw, structs

from chairlift.actors.frontend.engine import Engine, ServerResources
from chairlift.actors.frontend.engines import Engines
from chairlift.actors.frontend.public_socket import CLIENT_GONE_ERROR, PublicSocket
from chairlift.actors.runtime.keys import Keys
from chairlift.actors.runtime.transport import TURN_SECONDS
from chairlift.engine.errors import RequestError, as_request_error, print_failure
from chairlift.engine.messages import NO_REQUEST
from chairlift.engine.protocol import (
    UNREADABLE,
    Cancel,
    Check,
    Choices,
    Command,
    Deadline,
    Describe,
    Generate,
    Health,
    RequestId,
    Reserve,
    Reserved,
    TaskName,
    Tokenize,
    has_images,
)
from chairlift.engine.requests.entry import Caller, Entry
from chairlift.engine.requests.ledger import logged_ids
from chairlift.engine.text.limits import check_request_size

LIGHT_BYTES = 4 << 10  # A request up to this size with no schema or image is "light": it is quick to tokenize.
DEADLINE_ERROR = RequestError("The request's deadline has passed.", "deadline", "deadline_seconds")


class FrontendOptions(msgspec.Struct):
    """The request options that the frontend acts on. Bad values are left for the tokenizer to refuse."""

    n: Choices | None = None
    task: TaskName | None = None
    deadline_seconds: Deadline | None = None
    tools: Raw = Raw()
    response_format: Raw = Raw()
    structured_outputs: Raw = Raw()

    @classmethod
    def of(cls, command: Tokenize) -> "FrontendOptions":
        try:
            return msgspec.msgpack.decode(command.options, type=cls)
        except UNREADABLE:
            return cls()

    @property
    def has_schema(self) -> bool:
        """Whether any of these options is set. As raw msgpack, an absent option has no bytes, and a null has one."""
        return any(len(option) > 1 for option in (self.tools, self.response_format, self.structured_outputs))


class RequestHandler:
    def __init__(
        self,
        engines: Engines,
        shared: ServerResources,
        keys: Keys | None,
        private_endpoint: str,
        watch_gateway: Callable[[], None],
    ) -> None:
        self._engines = engines
        self._shared = shared
        self._post_event = shared.outbox.post
        self._watch_gateway = watch_gateway
        self._loop = asyncio.get_running_loop()
        self.socket = PublicSocket(
            shared.outbox,
            private_endpoint,
            keys,
            on_command=self._handle_command,
            on_drained=self.flush,
            on_abandoned=self._abandon,
        )
        self.draining = False
        self._awaiting_info: set[Caller] = set()
        # These requests' deadline has passed, or their client has gone or reads too slowly.
        self._requests_to_end: deque[tuple[Entry, RequestError]] = deque()
        self._next_flush: asyncio.Handle | None = None

    def flush(self) -> None:
        """Send what is ready, to clients and to actors. Thousands of requests take several turns of the event loop."""
        if self._requests_to_end:
            self._end_some_requests()
        if self._awaiting_info:
            self._answer_info_requests()
        has_more = self._engines.dispatch()
        self.socket.flush()
        if has_more or self._requests_to_end:
            self._flush_soon()

    def _flush_soon(self) -> None:
        if self._next_flush:
            self._next_flush.cancel()
        self._next_flush = self._loop.call_soon(self.flush)

    def _handle_command(self, caller: Caller, command: Command) -> None:
        """`Generate` is a subclass of `Tokenize`, so a `Tokenize` command may be either."""
        entry = caller.entries.get(command.id)
        match command:
            case Cancel():
                if entry:
                    self._engines.end_early(entry)
            case _ if entry:  # The error has no id, because one with this id would end the live request.
                self._post_event(caller, RequestError.invalid("id", f"{command.id!r} is in use").as_event(None))
            case Tokenize() | Reserve():
                self._admit_or_refuse(caller, command)
            case Describe():
                caller.info_requests.append(command)
                self._awaiting_info.add(caller)
            case Check(id, with_metrics):
                self._post_event(caller, self._health(id, with_metrics))

    def _health(self, id: RequestId, with_metrics: bool) -> Health:
        engines = self._engines.serving
        for engine in engines:
            self._watch_for_hangs(engine)
        state = "draining" if self.draining else self._engines.state
        return Health(
            id,
            healthy=state in ("ready", "degraded"),
            metrics=self._metrics() if with_metrics else "",
            state=state,
            models={engine.name: "draining" if self.draining else engine.state for engine in engines},
            engines=[info for engine in engines if not engine.error and (info := engine.info)],
        )

    def _metrics(self) -> str:
        try:
            return self._shared.metrics.render()
        except Exception as error:
            print_failure("The metrics could not be written", error)
            return ""

    def _answer_info_requests(self) -> None:
        for caller in self._awaiting_info:
            caller.info_requests = [each for each in caller.info_requests if not self._try_to_describe(caller, each)]
        self._awaiting_info = {caller for caller in self._awaiting_info if caller.info_requests}

    def _try_to_describe(self, caller: Caller, command: Describe) -> bool:
        """Answers the command and returns True, unless the model is still loading."""
        try:
            engine = self._engines.route(command.model, task=command.task)
            engine.check_alive()
        except RequestError as error:
            self._post_event(caller, error.as_event(command.id))
            return True
        if info := engine.info:
            self._post_event(caller, structs.replace(info, id=command.id))
        return info is not None

    def _admit_or_refuse(self, caller: Caller, command: Tokenize | Reserve) -> None:
        engine = self._engines.first
        try:
            if isinstance(command, Reserve):
                engine = self._engines.route(command.model)
                self._reserve(caller, command)
            else:
                options = FrontendOptions.of(command)
                engine = self._route(command, options.task or "generate")
                self._admit(engine, caller, command, options)
        except Exception as error:
            refusal = as_request_error(error, "frontend", NO_REQUEST)
            if refusal.reason != "model_not_found":
                engine.log("request_refused", reason=refusal.code, **logged_ids(caller, command))
            elif not command.tenant:  # Only the HTTP gateway sets `tenant`, and it logs an unknown model itself.
                engine.log("request_refused", reason=refusal.reason, **logged_ids(caller, command))
            self._post_event(caller, refusal.as_event(command.id))

    def _route(self, command: Tokenize, task: TaskName) -> Engine:
        """Picks the engine. While several models load, an embed or rerank request must name its model."""
        engine = self._engines.route(command.model, command.run, task)
        # `engine.task` is None until the model's files have been read.
        if task != "generate" and not (command.model or engine.task) and len(self._engines.serving) > 1:
            raise RequestError("model: the models are still loading. Name one, or retry later.", "unavailable", "model")
        return engine

    def _reserve(self, caller: Caller, command: Reserve) -> None:
        reservation = (caller.tenant_of(command), command.response_id)
        caller.reservations.discard(reservation)
        self._shared.quotas.release(*reservation)
        if command.requests:
            self._shared.quotas.reserve(*reservation, command.requests, command.tokens)
            caller.reservations.add(reservation)
        self._post_event(caller, Reserved(command.id))

    def _admit(self, engine: Engine, caller: Caller, command: Tokenize, options: FrontendOptions) -> None:
        engine.check_alive()
        if self.draining:
            raise RequestError("The engine is shutting down.", "unavailable")
        is_generate = isinstance(command, Generate)
        choices = options.n if is_generate and options.n else 1
        with_images = has_images(command.prompt)
        check_request_size(command.prompt, command.options, with_images)
        is_light = len(command.prompt) + len(command.options) <= LIGHT_BYTES and not (options.has_schema or with_images)
        entry = engine.ledger.open(caller, command, choices, is_light, with_images)
        if is_generate and options.deadline_seconds:
            entry.cancel_deadline = self._loop.call_later(options.deadline_seconds, self._expire, entry).cancel
        engine.add_request(entry)
        self._watch_for_hangs(engine)

    def _watch_for_hangs(self, engine: Engine) -> None:
        engine.watch_for_hangs()
        self._watch_gateway()

    def _expire(self, entry: Entry) -> None:
        self._requests_to_end.appendleft((entry, DEADLINE_ERROR))
        self._flush_soon()

    def _abandon(self, caller: Caller, error: RequestError) -> None:
        while caller.reservations:
            self._shared.quotas.release(*caller.reservations.pop())
        if caller.entries:
            self._requests_to_end.extend((entry, error) for entry in caller.entries.values())
            self._flush_soon()

    def _end_some_requests(self) -> None:
        end_of_turn = time.perf_counter() + TURN_SECONDS
        while self._requests_to_end and time.perf_counter() < end_of_turn:
            entry, error = self._requests_to_end.popleft()
            if not entry.ended:  # If the client has disconnected, its request ends as aborted, not as failed.
                self._engines.end_early(entry, None if error is CLIENT_GONE_ERROR else error)
