"""The public socket: reads clients' commands, and sends each client its events without ever waiting for one."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from pathlib import Path

import msgspec
import zmq

from chairlift.actors.transport import ENDPOINT_FORMS, NOBLOCK, Reader, open_socket
from chairlift.engine.errors import RequestError, StartError
from chairlift.engine.ledger import Caller, Ledger
from chairlift.engine.protocol import KEEP_ALIVE_SECONDS, MAX_MESSAGE_BYTES, UNREADABLE, Command, RequestId

QUEUED_FRAMES = 256  # For one client. Past this its events wait in the ledger, where they merge.
RETRY_SECONDS = 0.02
FAREWELL_MS = 500
MORE = int(zmq.NOBLOCK | zmq.SNDMORE)


class Identified(msgspec.Struct):
    id: RequestId


class PublicSocket:
    def __init__(
        self,
        endpoint: str,
        ledger: Ledger,
        on_command: Callable[[Caller, Command], None],
        on_departure: Callable[[Caller], None],
    ) -> None:
        self._ledger, self._on_command, self._on_departure = ledger, on_command, on_departure
        self._encoder, self._decoder = msgspec.msgpack.Encoder(), msgspec.msgpack.Decoder(Command)
        self._loop = asyncio.get_running_loop()
        self._stalled: set[Caller] = set()
        self._retry: asyncio.TimerHandle | None = None
        self._keep_alive: asyncio.TimerHandle | None = None
        self._context = zmq.Context()  # Its own, so that closing can wait for the last events to leave.
        self._socket = open_socket(
            zmq.ROUTER, self._context, router_mandatory=1, sndhwm=QUEUED_FRAMES, rcvhwm=QUEUED_FRAMES,
            maxmsgsize=MAX_MESSAGE_BYTES,
        )  # fmt: skip
        try:
            self._socket.bind(checked_endpoint(endpoint))
        except zmq.ZMQError as error:
            self._socket.close()
            known: dict[int, str] = {zmq.EADDRINUSE: "the address is in use", zmq.EINVAL: ENDPOINT_FORMS}
            problem = known.get(error.errno or 0) or error
            raise StartError(f"Cannot listen on {endpoint}: {problem}. Choose another with --bind.") from None
        self.endpoint = self._socket.get_string(zmq.LAST_ENDPOINT)
        self._reader = Reader(self._socket, self._receive, self.flush)

    def flush(self) -> None:
        """Send every backlog, but for those of clients that have stopped reading: a timer tries these."""
        callers, self._ledger.unsent = self._ledger.unsent, set()
        for caller in callers - self._stalled:
            self._send(caller)
        self._reader.poke()

    def close(self) -> None:
        self.flush()
        for timer in (self._retry, self._keep_alive):
            if timer:
                timer.cancel()
        self._reader.close(FAREWELL_MS)
        self._context.term()
        if self.endpoint.startswith("ipc://"):
            Path(self.endpoint.removeprefix("ipc://")).unlink(missing_ok=True)

    def _receive(self) -> None:
        address, *frames = self._socket.recv_multipart(NOBLOCK)
        caller = self._ledger.caller(address)
        try:
            if len(frames) != 1:
                raise msgspec.DecodeError("it must be one frame, as a DEALER socket sends")
            command = self._decoder.decode(frames[0])
        except UNREADABLE as error:
            id = None
            with contextlib.suppress(*UNREADABLE):
                id = msgspec.msgpack.decode(frames[-1], type=Identified).id
            self._ledger.post(caller, RequestError(f"message: {error}").as_event(None if id in caller.live else id))
        else:
            self._on_command(caller, command)
        self._keep_alive = self._keep_alive or self._loop.call_later(KEEP_ALIVE_SECONDS, self._send_keep_alives)

    def _send(self, caller: Caller) -> None:
        try:
            self._socket.send(caller.address, MORE)
        except zmq.Again:
            caller.merge_backlog()
            self._stalled.add(caller)
            self._retry = self._retry or self._loop.call_later(RETRY_SECONDS, self._retry_stalled)
        except zmq.ZMQError:  # Unreachable: the client has gone.
            self._on_departure(caller)
            self._ledger.forget(caller)
        else:
            self._socket.send(self._encoder.encode(caller.backlog), NOBLOCK)
            caller.backlog = []

    def _retry_stalled(self) -> None:
        self._ledger.unsent |= self._stalled
        self._stalled, self._retry = set(), None
        self.flush()

    def _send_keep_alives(self) -> None:
        """A send is the only way to learn that a client has gone. It also tells the client that we have not."""
        for caller in list(self._ledger.callers.values()):
            if caller.live or caller.backlog or caller.questions:
                self._ledger.unsent.add(caller)
            else:
                self._ledger.forget(caller)
        self.flush()
        again = self._ledger.callers
        self._keep_alive = self._loop.call_later(KEEP_ALIVE_SECONDS, self._send_keep_alives) if again else None


def checked_endpoint(endpoint: str) -> str:
    if endpoint.startswith("ipc://"):  # ZeroMQ would take over the path, whatever is there.
        path = Path(endpoint.removeprefix("ipc://"))
        with socket.socket(socket.AF_UNIX) as probe:
            if path.exists() and (not path.is_socket() or probe.connect_ex(str(path)) == 0):
                raise zmq.ZMQError(zmq.EADDRINUSE)
    elif not endpoint.startswith("tcp://"):
        raise zmq.ZMQError(zmq.EINVAL)
    return endpoint.replace("tcp://localhost:", "tcp://127.0.0.1:")
