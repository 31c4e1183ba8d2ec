"""The public socket: reads clients' commands, and sends each client its events without ever waiting for one."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

import msgspec
import zmq
from zmq.utils import z85

from chairlift.actors.frontend.addresses import bind_zeromq
from chairlift.actors.runtime.keys import Keys
from chairlift.actors.runtime.transport import NOBLOCK, Reader, open_socket
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import KEEP_ALIVE_SECONDS, MAX_MESSAGE_BYTES, UNREADABLE, Command, RequestId
from chairlift.engine.requests.backlog import MAX_BACKLOG_TOKENS, Caller
from chairlift.engine.requests.ledger import Ledger

QUEUED_FRAMES = 256  # For one client. Past this its events wait in its backlog, where they merge.
RETRY_SECONDS = 0.05
FAREWELL_MS = 500
MORE = int(zmq.NOBLOCK | zmq.SNDMORE)
TOO_SLOW = RequestError("This connection has not read its events, and its backlog is full.", "overloaded")


class Identified(msgspec.Struct):
    id: RequestId


class PublicSocket:
    """It always listens on a private path too, for the gateway and for `launch`. That needs no key."""

    def __init__(
        self,
        ledger: Ledger,
        on_command: Callable[[Caller, Command], None],
        drop: Callable[[Caller, RequestError], None],
    ) -> None:
        self._ledger, self._on_command, self._drop = ledger, on_command, drop
        self._encoder, self._decoder = msgspec.msgpack.Encoder(), msgspec.msgpack.Decoder(Command)
        self._loop = asyncio.get_running_loop()
        self.callers: dict[bytes, Caller] = {}
        self._stalled: set[Caller] = set()
        self._retry: asyncio.TimerHandle | None = None
        self._keep_alive: asyncio.TimerHandle | None = None
        self._keys: Keys | None = None
        self._endpoints: list[str] = []
        self._context = zmq.Context()  # Its own, so that closing can wait for the last events to leave.
        self._gate = open_socket(zmq.REP, self._context)
        self._gate.bind("inproc://zeromq.zap.01")
        # A domain makes every peer pass the gate. That shuts out ZeroMQ's first protocol, which a web page could speak.
        self._socket = open_socket(
            zmq.ROUTER, self._context, router_mandatory=1, sndhwm=QUEUED_FRAMES, rcvhwm=QUEUED_FRAMES,
            maxmsgsize=MAX_MESSAGE_BYTES, zap_domain=b"chairlift",
        )  # fmt: skip
        self._readers = Reader(self._socket, self._receive, self.flush), Reader(self._gate, self._authenticate)

    def bind(self, endpoint: str, keys: Keys | None = None) -> str:
        """Keys apply to this address and to later ones."""
        if keys:
            self._keys = keys
            self._socket.curve_secretkey = keys.server_secret.encode()
            self._socket.curve_server = True
        self._endpoints.append(bind_zeromq(self._socket, endpoint, keys))
        self._readers[0].poke()
        return self._endpoints[-1]

    def flush(self) -> None:
        """Send every backlog, but for those of clients that have stopped reading: a timer tries these."""
        if self._socket.closed:
            return
        callers, self._ledger.unsent = self._ledger.unsent, set()
        for caller in callers - self._stalled:
            self._send(caller)
        self._readers[0].poke()

    def close(self) -> None:
        self.flush()
        for timer in (self._retry, self._keep_alive):
            if timer:
                timer.cancel()
        for reader in self._readers:
            reader.close(FAREWELL_MS)
        self._context.term()
        for endpoint in self._endpoints:
            if endpoint.startswith("ipc://"):
                Path(endpoint.removeprefix("ipc://")).unlink(missing_ok=True)

    def _authenticate(self) -> None:
        """Answers ZeroMQ's authentication protocol (RFC 27). The key's name comes back with each message."""
        version, request, _, _, _, mechanism, *credentials = self._gate.recv_multipart(NOBLOCK)
        name = "" if mechanism == b"NULL" else self._keys and self._keys.name_of(z85.encode(credentials[0]).decode())
        self._gate.send_multipart(
            [version, request, b"400" if name is None else b"200", b"", (name or "").encode(), b""]
        )

    def _receive(self) -> None:
        address, *frames = self._socket.recv_multipart(NOBLOCK, copy=False)
        key = str(frames[0].get("User-Id"))
        caller = self.callers.get(address.bytes) or self.callers.setdefault(address.bytes, Caller(address.bytes, key))
        self._keep_alive = self._keep_alive or self._loop.call_later(KEEP_ALIVE_SECONDS, self._send_keep_alives)
        if address.bytes[0]:  # One that a client chooses could be another's, just after that one has gone.
            self._ledger.post(caller, RequestError("message: a client may not set its routing id").as_event(None))
            return
        try:
            if len(frames) != 1:
                raise msgspec.DecodeError("it must be one frame, as a DEALER socket sends")
            command = self._decoder.decode(frames[0].bytes)
        except UNREADABLE as error:
            id = None
            with contextlib.suppress(*UNREADABLE):
                id = msgspec.msgpack.decode(frames[-1].bytes, type=Identified).id
            refusal = RequestError(f"message: {error}"[:500])
            self._ledger.post(caller, refusal.as_event(None if self._ledger.find(caller, id) else id))
        else:
            self._on_command(caller, command)

    def _send(self, caller: Caller) -> None:
        try:
            self._socket.send(caller.address, MORE)
        except zmq.Again:
            if caller.merge_backlog() > MAX_BACKLOG_TOKENS:
                self._drop(caller, TOO_SLOW)
                caller.backlog = [TOO_SLOW.as_event(None)]
            self._stalled.add(caller)
            self._retry = self._retry or self._loop.call_later(RETRY_SECONDS, self._retry_stalled)
        except zmq.ZMQError:  # Unreachable.
            self._drop(caller, RequestError("The client has gone.", "unavailable"))
            self._forget(caller)
        else:
            self._socket.send(self._encoder.encode(caller.backlog), NOBLOCK)
            caller.backlog = []

    def _forget(self, caller: Caller) -> None:
        self._ledger.unsent.discard(caller)
        self.callers.pop(caller.address, None)

    def _retry_stalled(self) -> None:
        self._ledger.unsent |= self._stalled
        self._stalled, self._retry = set(), None
        self.flush()

    def _send_keep_alives(self) -> None:
        """A send is the only way to learn that a client has gone. It also tells the client that we have not."""
        for caller in list(self.callers.values()):
            if caller in self._ledger.by_id or caller.backlog or caller.questions:
                self._ledger.unsent.add(caller)
            else:
                self._forget(caller)
        self.flush()
        self._keep_alive = self._loop.call_later(KEEP_ALIVE_SECONDS, self._send_keep_alives) if self.callers else None
