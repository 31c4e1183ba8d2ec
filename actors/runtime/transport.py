"""ZeroMQ sockets on an asyncio loop, and the mailboxes through which actors (the server's processes) talk."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import zmq

from chairlift.engine.encoded import SharedOptionsTable
from chairlift.engine.messages import AnyMessage

ENDPOINT_FORMS = "an address looks like tcp://127.0.0.1:5555 or ipc:///path"
TURN_SECONDS = 0.002  # Long work yields to the event loop this often.
LAST_MESSAGES_SECONDS = 0.1  # The time limit for handling the messages that a dead actor has left.
# Plain integers: arithmetic on pyzmq's enums costs as much as a send.
EVENTS = int(zmq.EVENTS)
POLLIN = int(zmq.POLLIN)
NOBLOCK = int(zmq.NOBLOCK)

Socket = zmq.Socket[bytes]


def open_socket(kind: int, context: zmq.Context[Socket] | None = None, **options: Any) -> Socket:
    """Queues are unbounded by default, because the server already limits how many requests it admits."""
    socket = (context or zmq.Context.instance()).socket(kind)
    for name, value in ({"linger": 0, "sndhwm": 0, "rcvhwm": 0} | options).items():
        setattr(socket, name, value)
    return socket


class SocketReader:
    """Calls `receive` for each message that a socket has, and `drained` after each batch of messages.

    ZeroMQ's descriptor is edge-triggered, and a send can consume the edge. So call `poke` after each send.
    """

    def __init__(
        self,
        socket: Socket,
        receive: Callable[[], None],
        drained: Callable[[], None] = lambda: None,
        turn_seconds: float = TURN_SECONDS,
    ) -> None:
        self._turn_seconds = turn_seconds
        self._socket = socket
        self._receive = receive
        self._drained = drained
        self._loop = asyncio.get_running_loop()
        self._descriptor = socket.fileno()
        self._next_drain: asyncio.Handle | None = None
        self._loop.add_reader(self._descriptor, self.drain)
        self.poke()

    def poke(self) -> None:
        """Checks for waiting messages now, and schedules their reading."""
        if self._next_drain is None and self._readable():
            self._next_drain = self._loop.call_soon(self.drain)

    def drain(self, seconds: float | None = None) -> None:
        if self._next_drain:
            self._next_drain.cancel()
            self._next_drain = None
        if not self._readable():
            return
        end_of_turn = time.perf_counter() + (seconds or self._turn_seconds)
        self._receive()
        while self._readable():
            if time.perf_counter() > end_of_turn:
                self.poke()
                break
            self._receive()
        self._drained()

    def close(self, linger_ms: int = 0) -> None:
        self._loop.remove_reader(self._descriptor)
        self._socket.close(linger_ms)

    def _readable(self) -> bool:
        return not self._socket.closed and bool(self._socket.get(EVENTS) & POLLIN)  # type: ignore[operator]


class Mailbox:
    """One actor's inbox, and its sockets to the other actors.

    A restart after a crash begins a new epoch. Each epoch has new sockets, so no message from before the crash arrives.
    """

    def __init__(self, directory: str, epoch: int, name: str) -> None:
        self.closed = False
        self._prefix = f"{directory}/{epoch}-"
        self._path = Path(self._prefix + name)
        shared_options = SharedOptionsTable()
        self.encode = msgspec.msgpack.Encoder(enc_hook=lambda options: options.data).encode
        self._decoder = msgspec.msgpack.Decoder(AnyMessage, dec_hook=lambda _, data: shared_options.intern(data))
        self._outboxes: dict[str, Socket] = {}
        self._reader: SocketReader | None = None
        self._inbox = open_socket(zmq.PULL)
        self._inbox.bind(f"ipc://{self._path}")

    def listen(self, handle: Callable[[AnyMessage], None], drained: Callable[[], None] = lambda: None) -> None:
        self._reader = SocketReader(
            self._inbox, lambda: handle(self._decoder.decode(self._inbox.recv(NOBLOCK))), drained
        )

    def handle_arrived_messages(self) -> None:
        if self._reader:
            self._reader.drain(LAST_MESSAGES_SECONDS)

    def connect(self, *names: str) -> None:
        """Connecting again drops whatever was still queued for that actor."""
        for name in names:
            if name in self._outboxes:
                self._outboxes[name].close()
            self._outboxes[name] = open_socket(zmq.PUSH, reconnect_ivl=10)
            self._outboxes[name].connect(f"ipc://{self._prefix}{name}")

    def send(self, name: str, message: AnyMessage) -> None:
        self.send_encoded(name, self.encode(message))

    def send_encoded(self, name: str, frame: bytes) -> None:
        """Never waits. A message for an epoch that is over is dropped."""
        if not self.closed:
            self._outboxes[name].send(frame, NOBLOCK)

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        (self._reader or self._inbox).close()
        self._path.unlink(missing_ok=True)
        for socket in self._outboxes.values():
            socket.close()
