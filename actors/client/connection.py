"""A client's socket, which many requests share. The engine's events for a request go to its sink, a callback."""

import asyncio
import contextlib
import itertools
import os
import uuid
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec
import zmq
from msgspec import Raw
from zmq.utils.monitor import parse_monitor_message

from chairlift.actors.client.decoding import EventDecoder
from chairlift.actors.runtime.keys import socket_options
from chairlift.actors.runtime.transport import ENDPOINT_FORMS, NOBLOCK, Socket, SocketReader, open_socket
from chairlift.engine.errors import ChairliftError, RequestError
from chairlift.engine.protocol import (
    MAX_TEXT_REQUEST_BYTES,
    Cancel,
    Command,
    ErrorCode,
    Event,
    Failure,
    RequestId,
    has_images,
    is_final,
)
from chairlift.engine.settings import DEFAULT_ENDPOINT
from chairlift.engine.text.limits import check_request_size

Sink = Callable[[Event], None]
NESTING_MARGIN = b"\x91" * 100  # In msgpack, this prefix wraps a value in 100 nested lists.
HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
CLOSE_LINGER_MS = 200  # Closing waits this long for the last aborts to be sent.
# When messages pile up, the client reads the socket for this long before it yields to the code that consumes streams.
# Each stream's unread deltas (pieces of output) are merged meanwhile, which lets the client catch up.
READ_SECONDS = 0.02
# The timeout is split into this many periodic checks, so that a pause of this process does not count as silence.
MAX_SILENT_CHECKS = 10
CLOSED = "The client is closed."
FORKED = "This client belongs to the process that made it. After fork(), make a new one: Client(client.endpoint)."


def encode_field(name: str, value: Any) -> Raw:
    """Encodes a value as msgpack. A `Raw` value passes through, so many requests can share one encoding."""
    if isinstance(value, Raw):
        return value
    try:
        encoded = msgspec.msgpack.encode(value, enc_hook=to_encodable)
        # Refuse a value that is nested almost too deeply to decode. The engine could not read the command's id from
        # such a message, and an error without an id fails every request on this connection.
        msgspec.msgpack.decode(NESTING_MARGIN + encoded, type=Raw)
        return Raw(encoded)
    except (TypeError, OverflowError, UnicodeEncodeError, RecursionError) as error:
        raise RequestError.invalid(name, error) from None


def is_pydantic_class(value: Any) -> bool:
    return isinstance(value, type) and hasattr(value, "model_json_schema")


def to_encodable(value: Any) -> Any:
    if is_pydantic_class(value):
        return value.model_json_schema()
    if not hasattr(value, "tolist"):  # NumPy arrays and torch tensors have this method.
        raise TypeError(f"a {type(value).__name__} cannot be sent")
    return value.tolist()


def encode_options(options: Mapping[str, Any]) -> dict[str, Raw]:
    """Encodes each option separately, so that an error can name the option."""
    if is_pydantic_class(model := options.get("response_format")):
        options = {**options, "response_format": {"type": "json_schema", "json_schema": {"schema": model}}}
    return {name: encode_field(name, value) for name, value in options.items()}


def encode_request(prompt: Any, options: Mapping[str, Any]) -> tuple[Raw, Raw]:
    encoded_options = Raw(msgspec.msgpack.encode(encode_options(options)))
    encoded_prompt = encode_field("prompt", prompt)
    if len(encoded_prompt) + len(encoded_options) > MAX_TEXT_REQUEST_BYTES:
        check_request_size(encoded_prompt, encoded_options, has_images(encoded_prompt))
    return encoded_prompt, encoded_options


class OpenSocket(NamedTuple):
    socket: Socket
    reader: SocketReader
    monitor: SocketReader


class Connection:
    """Connects on the first `send`. Other threads may use only `is_in_forked_child` and `raise_if_forked`."""

    def __init__(self, endpoint: str, timeout: float, key: str | None, decoder: EventDecoder) -> None:
        if endpoint.startswith(("http://", "https://")):
            raise ChairliftError(
                f"Cannot connect to {endpoint}, which is an HTTP address. Give the server's ZeroMQ address, "
                f"which is {DEFAULT_ENDPOINT} unless `serve` was given --bind."
            )
        if not endpoint.startswith(("tcp://", "ipc://")):
            raise ChairliftError(f"Cannot connect to {endpoint}: {ENDPOINT_FORMS}.")
        self.ids = itertools.count()
        self._endpoint = endpoint
        self._timeout = timeout
        self._key_options = socket_options(key) if key else {}
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder = decoder
        self._sinks: dict[RequestId | None, Sink] = {}
        self._opened: OpenSocket | None = None
        self._next_check: asyncio.TimerHandle | None = None
        self._silent_checks = 0
        self._handshake_done = False
        self._closed = False
        self._pid = os.getpid()

    @property
    def is_in_forked_child(self) -> bool:
        """Whether we are in a forked child, which has the parent's descriptors but not ZeroMQ's threads."""
        return os.getpid() != self._pid

    def raise_if_forked(self) -> None:
        if self.is_in_forked_child:
            raise ChairliftError(FORKED)

    def connect(self) -> OpenSocket:
        if self._opened:
            return self._opened
        socket = open_socket(zmq.DEALER, ipv6=self._endpoint.startswith("tcp://["), **self._key_options)
        events = zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | HANDSHAKE_FAILED
        monitor = socket.get_monitor_socket(events, f"inproc://chairlift-{uuid.uuid4()}")
        self._opened = OpenSocket(
            socket=socket,
            reader=SocketReader(socket, lambda: self._receive(socket), turn_seconds=READ_SECONDS),
            monitor=SocketReader(monitor, lambda: self._on_monitor_event(monitor)),
        )
        self._handshake_done = False
        socket.connect(self._endpoint)
        return self._opened

    def send(self, command: Command, sink: Sink) -> None:
        """The sink gets the command's events, up to and including a final one."""
        self.raise_if_forked()
        if not self._sinks:
            self._silent_checks = 0
        self._sinks[command.id] = sink
        if self._closed:
            self._fail_all(CLOSED)
            return
        try:
            self._transmit(command)
        except zmq.ZMQError as error:
            self._fail_all(f"Cannot connect to {self._endpoint}: {error}; {ENDPOINT_FORMS}.")
            return
        if self._next_check is None:
            self._schedule_check()

    def abort(self, id: RequestId) -> None:
        if self._sinks.pop(id, None) and not self.is_in_forked_child:
            self._transmit(Cancel(id))

    def close(self) -> None:
        if self.is_in_forked_child:
            return
        self._closed = True
        for id in self._sinks:
            if id is not None:
                self._transmit(Cancel(id))
        self._fail_all(CLOSED, linger_ms=CLOSE_LINGER_MS)

    def _transmit(self, command: Command) -> None:
        opened = self.connect()
        # After a failed handshake, ZeroMQ refuses messages. `_on_monitor_event` will then report the failure.
        with contextlib.suppress(zmq.Again):
            opened.socket.send(self._encoder.encode(command), NOBLOCK)
        opened.reader.poke()

    def _receive(self, socket: Socket) -> None:
        self._silent_checks = 0
        for event in self._decoder.decode(socket.recv(NOBLOCK)):
            if sink := self._sinks.get(event.id):
                if is_final(event):
                    del self._sinks[event.id]
                sink(event)
            elif type(event) is Failure and event.id is None:
                self._fail_all(event.message, code=event.code)
                return

    def _on_monitor_event(self, monitor: Socket) -> None:
        event = parse_monitor_message(monitor.recv_multipart(NOBLOCK))["event"]
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._handshake_done = True
        elif self._handshake_done:
            while self._opened and self._opened.socket.poll(0):  # Deliver the engine's last events before the error.
                self._receive(self._opened.socket)
            self._fail_all(f"The engine at {self._endpoint} has gone.")
        else:
            cause = "does not know this key" if self._key_options else "needs a key (set CHAIRLIFT_KEY)"
            problem = f"The server at {self._endpoint} {cause}, or is not a Chairlift engine."
            self._fail_all(f"{problem} An engine's HTTP port does not speak ZeroMQ.", code="denied")

    def _schedule_check(self) -> None:
        interval = self._timeout / MAX_SILENT_CHECKS
        self._next_check = asyncio.get_running_loop().call_later(interval, self._check_silence)

    def _check_silence(self) -> None:
        """Fails all requests after a long silence. A healthy engine sends a waiting client a message every second."""
        self._next_check = None
        self._silent_checks += 1
        if self._opened:
            self._opened.reader.drain()
        if not self._sinks:
            return
        if self._silent_checks > MAX_SILENT_CHECKS:
            self._fail_all(f"No engine answers at {self._endpoint}. Start one with `chairlift serve MODEL`.")
        else:
            self._schedule_check()

    def _fail_all(self, message: str, linger_ms: int = 0, code: ErrorCode = "unavailable") -> None:
        """Fails every live request. Closes the socket too, or its queued commands would reach a restarted engine."""
        if self._next_check:
            self._next_check.cancel()
            self._next_check = None
        if self._opened:
            self._opened.socket.disable_monitor()
            self._opened.monitor.close()
            self._opened.reader.close(linger_ms)
            self._opened = None
        sinks = self._sinks
        self._sinks = {}
        for id, sink in sinks.items():
            sink(RequestError(message, code).as_event(id))
