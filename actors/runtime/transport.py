"""ZeroMQ sockets on an asyncio loop, and the inner network of one epoch."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import zmq

from chairlift.engine.messages import AnyMessage, Message

ENDPOINT_FORMS = "an address looks like tcp://127.0.0.1:5555 or ipc:///path"
DRAIN_LIMIT = 256  # Messages handled before the loop gets a turn.
# Plain integers: arithmetic on pyzmq's enums costs as much as a send.
EVENTS, POLLIN, NOBLOCK = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)

Socket = zmq.Socket[bytes]


def open_socket(kind: int, context: zmq.Context[Socket] | None = None, **options: Any) -> Socket:
    """Queues are unbounded unless said otherwise, because work is bounded where it is admitted."""
    socket = (context or zmq.Context.instance()).socket(kind)
    for name, value in ({"linger": 0, "sndhwm": 0, "rcvhwm": 0} | options).items():
        setattr(socket, name, value)
    return socket


class Reader:
    """Calls `receive` for each message that a socket has, and then `drained` once.

    ZeroMQ signals only changes, and a send can swallow the signal. So call `poke` after sending on the same socket.
    """

    def __init__(self, socket: Socket, receive: Callable[[], None], drained: Callable[[], None] = lambda: None) -> None:
        self._socket, self._receive, self._drained = socket, receive, drained
        self._loop, self._descriptor = asyncio.get_running_loop(), socket.fileno()
        self._loop.add_reader(self._descriptor, self.drain)
        self.poke()

    def poke(self) -> None:
        if self._readable():
            self._loop.call_soon(self.drain)

    def drain(self) -> None:
        for count in range(DRAIN_LIMIT):
            if not self._readable():
                if count:
                    self._drained()
                return
            self._receive()
        self._drained()
        self.poke()

    def close(self, linger_ms: int = 0) -> None:
        self._loop.remove_reader(self._descriptor)
        self._socket.close(linger_ms)

    def _readable(self) -> bool:
        return not self._socket.closed and bool(self._socket.get(EVENTS) & POLLIN)  # type: ignore[operator]


class Mailbox:
    """One actor's inbox, and its way to the others'. Each epoch has its own, so no old message can arrive."""

    def __init__(self, directory: str, epoch: int, name: str) -> None:
        self._prefix = f"ipc://{directory}/{epoch}-"
        self._encoder, self._decoder = msgspec.msgpack.Encoder(), msgspec.msgpack.Decoder(AnyMessage)
        self._outboxes: dict[str, Socket] = {}
        self._reader: Reader | None = None
        self._inbox = open_socket(zmq.PULL)
        self._path = f"{directory}/{epoch}-{name}"
        self._inbox.bind(self._prefix + name)
        self.closed = False

    def listen(self, handle: Callable[[AnyMessage], None], drained: Callable[[], None] = lambda: None) -> None:
        self._reader = Reader(self._inbox, lambda: handle(self._decoder.decode(self._inbox.recv(NOBLOCK))), drained)

    def connect(self, *names: str) -> None:
        for name in names:
            self._outboxes[name] = open_socket(zmq.PUSH, reconnect_ivl=10)
            self._outboxes[name].connect(self._prefix + name)

    def send(self, name: str, message: Message) -> None:
        """Never waits. A message for an epoch that is over is dropped."""
        if not self.closed:
            self._outboxes[name].send(self._encoder.encode(message), NOBLOCK)

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        (self._reader or self._inbox).close()
        Path(self._path).unlink(missing_ok=True)
        for socket in self._outboxes.values():
            socket.close()
