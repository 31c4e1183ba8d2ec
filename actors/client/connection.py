"""A client's socket: many requests share it, and each one's events go to a callback."""

import asyncio
import itertools
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import zmq
from msgspec import Raw
from zmq.utils.monitor import parse_monitor_message

from chairlift.actors.runtime.keys import split_key
from chairlift.actors.runtime.transport import ENDPOINT_FORMS, NOBLOCK, Reader, Socket, open_socket
from chairlift.engine.errors import ChairliftError, RequestError
from chairlift.engine.protocol import MAX_MESSAGE_BYTES, Cancel, Command, ErrorCode, Event, Failure, RequestId, is_final

Sink = Callable[[Event], None]
ENVELOPE_BYTES = 4096
NESTING_MARGIN = b"\x91" * 100  # As many lists, each around the next.
REFUSED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
FAREWELL_MS = 200


def encode_field(name: str, value: Any) -> Raw:
    try:
        encoded = msgspec.msgpack.encode(value, enc_hook=plain_value)
        # What is too deep for the engine to skip over would lose it the id, and fail every stream of this connection.
        msgspec.msgpack.decode(NESTING_MARGIN + encoded, type=Raw)
        return Raw(encoded)
    except (TypeError, OverflowError, UnicodeEncodeError, RecursionError) as error:
        raise RequestError.invalid(name, error) from None


def plain_value(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # as NumPy's and torch's values have
        raise TypeError(f"a {type(value).__name__} cannot be sent")
    return value.tolist()


def encode_request(prompt: Any, options: Mapping[str, Any]) -> tuple[Raw, Raw]:
    """Each field by itself, so that an error can name it."""
    fields = {name: encode_field(name, value) for name, value in options.items()}
    encoded = encode_field("prompt", prompt), encode_field("options", fields)
    if sum(map(len, encoded)) + ENVELOPE_BYTES > MAX_MESSAGE_BYTES:
        problem = f"the request is over the limit of {MAX_MESSAGE_BYTES >> 20} MiB"
        raise RequestError.invalid("prompt", problem, "too_large")
    return encoded


class Connection:
    """Only `ids` may be used outside the event loop. It connects on the first `send`."""

    def __init__(self, endpoint: str, timeout: float, key: str | None) -> None:
        if not endpoint.startswith(("tcp://", "ipc://")):
            raise ChairliftError(f"Cannot connect to {endpoint}: {ENDPOINT_FORMS}.")
        self._endpoint, self._timeout = endpoint, timeout
        names = ("curve_serverkey", "curve_publickey", "curve_secretkey")
        self._security = dict(zip(names, split_key(key), strict=True)) if key else {}
        self._encoder, self._decoder = msgspec.msgpack.Encoder(), msgspec.msgpack.Decoder(list[Event])
        self.ids = itertools.count()
        self._sinks: dict[RequestId | None, Sink] = {}
        self._link: tuple[Socket, Reader, Reader] | None = None  # The socket, its reader and its monitor's.
        self._watchdog: asyncio.TimerHandle | None = None
        self._last_heard = 0.0
        self._greeted = self._closed = False

    def send(self, command: Command, sink: Sink) -> None:
        """The sink gets the command's events, up to and including a final one."""
        if not self._sinks:
            self._last_heard = time.monotonic()
        self._sinks[command.id] = sink
        if self._closed:
            return self._fail_all("The client is closed.")
        try:
            self._transmit(command)
        except zmq.ZMQError as error:
            return self._fail_all(f"Cannot connect to {self._endpoint}: {error}; {ENDPOINT_FORMS}.")
        if self._watchdog is None:
            self._watchdog = asyncio.get_running_loop().call_later(self._timeout, self._check_silence)
        return None

    def abort(self, id: RequestId) -> None:
        if self._sinks.pop(id, None):
            self._transmit(Cancel(id))

    def close(self) -> None:
        self._closed = True
        for id in self._sinks:
            if id is not None:
                self._transmit(Cancel(id))
        self._fail_all("The client is closed.", FAREWELL_MS)

    def _transmit(self, command: Command) -> None:
        socket, reader, _ = self._link or self._connect()
        socket.send(self._encoder.encode(command), NOBLOCK)
        reader.poke()

    def _connect(self) -> tuple[Socket, Reader, Reader]:
        socket = open_socket(zmq.DEALER, None, ipv6=self._endpoint.startswith("tcp://["), **self._security)
        events = zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | REFUSED
        monitor = socket.get_monitor_socket(events, f"inproc://chairlift-{uuid.uuid4()}")
        self._link = (
            socket,
            Reader(socket, lambda: self._receive(socket)),
            Reader(monitor, lambda: self._watch(monitor)),
        )
        self._greeted = False
        socket.connect(self._endpoint)
        return self._link

    def _receive(self, socket: Socket) -> None:
        self._last_heard = time.monotonic()
        for event in self._decoder.decode(socket.recv(NOBLOCK)):
            if sink := self._sinks.get(event.id):
                if is_final(event):
                    del self._sinks[event.id]
                sink(event)
            elif type(event) is Failure and event.id is None:
                return self._fail_all(event.message, code=event.code)
        return None

    def _watch(self, monitor: Socket) -> None:
        event = parse_monitor_message(monitor.recv_multipart(NOBLOCK))["event"]
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._greeted = True
        elif self._greeted:
            while self._link and self._link[0].poll(0):  # Its last words come first.
                self._receive(self._link[0])
            self._fail_all(f"The engine at {self._endpoint} has gone.")
        else:
            cause = "does not know this key" if self._security else "needs a key (set CHAIRLIFT_KEY)"
            self._fail_all(f"The server at {self._endpoint} {cause}, or is not a Chairlift engine.", code="denied")

    def _check_silence(self) -> None:
        """The engine sends something every second while a request is live."""
        if self._link:
            self._link[1].drain()
        patience, self._watchdog = self._last_heard + self._timeout - time.monotonic(), None
        if self._sinks and patience > 0:
            self._watchdog = asyncio.get_running_loop().call_later(patience, self._check_silence)
        elif self._sinks:
            self._fail_all(f"No engine answers at {self._endpoint}. Is `chairlift serve` running there?")

    def _fail_all(self, message: str, linger_ms: int = 0, code: ErrorCode = "unavailable") -> None:
        """The socket goes too, or it would replay its queue to the next engine at this address."""
        if self._watchdog:
            self._watchdog.cancel()
        if self._link:
            socket, reader, monitor = self._link
            socket.disable_monitor()
            monitor.close()
            reader.close(linger_ms)
        sinks, self._sinks, self._link, self._watchdog = self._sinks, {}, None, None
        for id, sink in sinks.items():
            sink(RequestError(message, code).as_event(id))
