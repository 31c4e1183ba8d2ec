"""The public ZeroMQ socket: reads clients' commands and sends their events, and never blocks on a slow client."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
import zmq

from chairlift.actors.frontend.access import Authenticator, ConnectionLimit
from chairlift.actors.frontend.addresses import BindAddress, bind_zeromq
from chairlift.actors.runtime.connections import hang_up, is_peer_unreachable
from chairlift.actors.runtime.keys import Keys
from chairlift.actors.runtime.transport import NOBLOCK, SocketReader, open_socket
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import (
    KEEP_ALIVE_SECONDS,
    MAX_MESSAGE_BYTES,
    MAX_TEXT_REQUEST_BYTES,
    UNREADABLE,
    Command,
    RequestId,
)
from chairlift.engine.requests.backlog import Backlog, OutgoingEvent
from chairlift.engine.requests.entry import Caller, Outbox
from chairlift.engine.text.limits import ENVELOPE_BYTES, count_values

# ZeroMQ's queues for one client, in frames. When the send queue is full, events wait and merge in the client's backlog.
SEND_QUEUE_FRAMES = 256
RECEIVE_QUEUE_FRAMES = 16
LARGE_FRAME_BYTES = 32 << 10  # A frame of this size is tracked until ZeroMQ has sent it.
MAX_UNSENT_BYTES = 4 << 20  # A client gets no more frames while this much of its large frames is unsent.
BACKLOG_FRAME_BYTES = 1 << 20  # This much of a backlog is sent at a time.
MAX_CLIENT_BACKLOG_BYTES = 160 << 20
MAX_TOTAL_BACKLOG_BYTES = 320 << 20
# A command is one frame. A message of up to this many frames gets an error, and a longer one closes the connection.
MAX_FRAMES = 8
DISCARDED_AT_ONCE = 1000  # The rest of such a long message is read this many frames at a time, between other work.
# Decoding a frame takes time for each msgpack value in it, and stalls every stream. So a frame over the size limit for
# text requests (one with images) may have only this many values, which is more than any valid request has.
MAX_LARGE_FRAME_VALUES = 2_000_000
RETRY_SECONDS = 0.01
HANDSHAKE_MS = 10_000
CLOSE_LINGER_MS = 500
SEND_MORE = int(zmq.NOBLOCK | zmq.SNDMORE)
TOO_SLOW_ERROR = RequestError("This connection has not read its events, and its backlog is full.", "overloaded")
CLIENT_GONE_ERROR = RequestError("The client has gone.", "unavailable")
TOO_MANY_FRAMES = RequestError("message: it must be one frame, as a DEALER socket sends")
TOO_MANY_VALUES = RequestError("message: it is too large, and holds too many values", "too_large")
REVOKED_ERROR = RequestError("This key has been revoked.", "denied")


def has_too_many_values(frame: zmq.Frame) -> bool:
    if len(frame) > MAX_TEXT_REQUEST_BYTES + ENVELOPE_BYTES:
        try:
            count_values("message", frame.buffer, MAX_LARGE_FRAME_VALUES)
        except RequestError:
            return True
    return False


class CommandId(msgspec.Struct):
    id: RequestId


@dataclass(slots=True, eq=False)
class Peer:
    caller: Caller  # The engine's side of this connection: its live requests and unsent events.
    credential: str  # The key that the client authenticated with, or empty if none was needed.
    descriptor: int  # The connection's file descriptor.
    backlog: Backlog = field(default_factory=Backlog)
    large_frames: deque[tuple[zmq.MessageTracker, int]] = field(default_factory=deque)  # Each with its size in bytes.

    @property
    def unsent_frame_bytes(self) -> int:
        while self.large_frames:
            tracker, _ = self.large_frames[0]
            if not tracker.done:
                break
            self.large_frames.popleft()
        return sum(size for _, size in self.large_frames)

    @property
    def held_bytes(self) -> int:
        return self.backlog.bytes + self.unsent_frame_bytes


class PublicSocket:
    """The socket also listens on a private path, where the HTTP gateway and `launch` connect without an API key."""

    def __init__(
        self,
        outbox: Outbox,
        private_endpoint: str,
        keys: Keys | None,
        on_command: Callable[[Caller, Command], None],
        on_drained: Callable[[], None],
        on_abandoned: Callable[[Caller, RequestError], None],
    ) -> None:
        self._outbox = outbox
        self._private_endpoint = private_endpoint
        self._keys = keys
        self._on_command = on_command
        self._on_abandoned = on_abandoned
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder = msgspec.msgpack.Decoder(Command)
        self._loop = asyncio.get_running_loop()
        self._peers: dict[bytes, Peer] = {}  # By routing id.
        self._backlogged: set[Peer] = set()
        self._is_discarding = False  # The rest of a message with too many frames is still to be read.
        self._retry_timer: asyncio.TimerHandle | None = None
        self._keep_alive: asyncio.TimerHandle | None = None
        self._context = zmq.Context()  # A context of its own, so that `close` can wait for unsent events.
        self._authenticator = Authenticator(self._context, keys)
        self._socket = open_socket(
            zmq.ROUTER,
            self._context,
            router_mandatory=1,
            sndhwm=SEND_QUEUE_FRAMES,
            rcvhwm=RECEIVE_QUEUE_FRAMES,
            maxmsgsize=MAX_MESSAGE_BYTES,
            handshake_ivl=HANDSHAKE_MS,
            tcp_keepalive=1,
            # This makes every peer authenticate. It shuts out ZeroMQ's oldest protocol, which a web page could imitate.
            zap_domain=b"chairlift",
        )
        self._connection_limit = ConnectionLimit(self._socket, private_endpoint)
        bind_zeromq(self._socket, private_endpoint)
        self._address: BindAddress | None = None
        self._reader = SocketReader(self._socket, self._receive, on_drained)

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlogged)

    def bind(self, endpoint: str) -> str:
        """Returns the address with any wildcard filled in."""
        self._address = BindAddress(self._socket, endpoint, self._keys)
        self._reader.poke()  # Using a ZeroMQ socket can swallow its "readable" signal, so `poke` checks for input.
        return self._address.endpoint

    def rebind_if_secret_changed(self) -> None:  # A recreated API key file has a new server secret for ZeroMQ.
        if self._address:
            self._address.rebind_if_secret_changed()
            self._reader.poke()

    def flush(self) -> None:
        """Send each caller its new events. A timer retries for the clients that have stopped reading."""
        if self._socket.closed:
            return
        for caller in self._outbox.take():
            events = caller.events
            caller.events = []
            peer = self._peers.get(caller.address)
            if peer and peer.caller is caller:
                self._send_or_backlog(peer, events)
        self._reader.poke()

    def close(self) -> None:
        self.flush()
        for timer in (self._retry_timer, self._keep_alive):
            if timer:
                timer.cancel()
        self._socket.disable_monitor()
        self._connection_limit.reader.close()
        self._reader.close(CLOSE_LINGER_MS)
        self._authenticator.reader.close(CLOSE_LINGER_MS)
        self._context.term()
        if self._address:
            self._address.remove_file()

    def _receive(self) -> None:
        if self._is_discarding:  # ZeroMQ hands over no other message until all of this one has been read.
            self._is_discarding = all(self._next_frame().more for _ in range(DISCARDED_AT_ONCE))
            return
        address = self._next_frame()
        frames = [self._next_frame()]
        while frames[-1].more and len(frames) < MAX_FRAMES:
            frames.append(self._next_frame())
        peer = self._get_or_add_peer(address.bytes, frames[0])
        caller = peer.caller
        if frames[-1].more:
            self._is_discarding = True
            self._close_connection(peer, TOO_MANY_FRAMES)
            return
        if any(map(has_too_many_values, frames)):
            self._close_connection(peer, TOO_MANY_VALUES)
            return
        # A client may not choose its routing id, because it could pick the id of a connection that has just closed.
        if address.bytes[0]:  # The ids that ZeroMQ assigns start with a zero byte.
            self._outbox.post(caller, RequestError("message: a client may not set its routing id").as_event(None))
            return
        if peer.credential and not self._key_name_of(peer.credential):
            self._refuse(caller, frames[-1], REVOKED_ERROR)
            return
        if len(frames) > 1:
            self._refuse(caller, frames[-1], TOO_MANY_FRAMES)
            return
        try:
            command = self._decoder.decode(frames[0].buffer)
        except UNREADABLE as error:
            self._refuse(caller, frames[-1], RequestError(f"message: {error}"[:500]))
        else:
            self._on_command(caller, command)

    def _next_frame(self) -> zmq.Frame:
        return self._socket.recv(NOBLOCK, copy=False)

    def _close_connection(self, peer: Peer, error: RequestError) -> None:
        """Sends the error, and hangs up. A client that has gone is left alone: its descriptor may be reused."""
        if self._begin_message(peer):
            self._finish_message(peer, [error.as_event(None)])
        if peer.caller.address in self._peers:
            hang_up(peer.descriptor)
            self._forget(peer)

    def _get_or_add_peer(self, address: bytes, frame: zmq.Frame) -> Peer:
        if address not in self._peers:
            credential = str(frame.get("User-Id"))
            caller = Caller(address, key=self._key_name_of(credential))
            self._peers[address] = Peer(caller, credential, descriptor=int(frame.get(zmq.SRCFD)))
        if self._keep_alive is None:
            self._keep_alive = self._loop.call_later(KEEP_ALIVE_SECONDS, self._send_keep_alives)
        return self._peers[address]

    def _key_name_of(self, credential: str) -> str:
        return (self._keys.name_of(credential) or "") if self._keys and credential else ""

    def _refuse(self, caller: Caller, frame: zmq.Frame, error: RequestError) -> None:
        id = None
        with contextlib.suppress(*UNREADABLE):
            id = msgspec.msgpack.decode(frame.buffer, type=CommandId).id
        if id in caller.entries:  # An error with this id would end the live request.
            id = None
        self._outbox.post(caller, error.as_event(id))

    def _send_or_backlog(self, peer: Peer, events: list[OutgoingEvent]) -> None:
        if peer not in self._backlogged and self._begin_message(peer):
            self._finish_message(peer, events)
        elif peer.caller.address in self._peers:
            for event in events:
                peer.backlog.put(event)
            self._backlogged.add(peer)
            if self._retry_timer is None:
                self._retry_timer = self._loop.call_later(RETRY_SECONDS, self._retry_backlogs)

    def _begin_message(self, peer: Peer) -> bool:
        """Sends the routing id that starts a message. Returns False if the client's queue is full, or it has gone."""
        if peer.large_frames and peer.unsent_frame_bytes > MAX_UNSENT_BYTES:
            return False
        try:
            self._socket.send(peer.caller.address, SEND_MORE)
        except zmq.Again:
            return False
        except zmq.ZMQError:  # The client has disconnected.
            self._forget(peer)
            return False
        return True

    def _finish_message(self, peer: Peer, events: list[OutgoingEvent]) -> None:
        frame = self._encoder.encode(events)
        if len(frame) < LARGE_FRAME_BYTES:
            self._socket.send(frame, NOBLOCK)
        else:
            tracker = self._socket.send(zmq.Frame(frame, track=True, copy=False), NOBLOCK, copy=False, track=True)
            peer.large_frames.append((tracker, len(frame)))

    def _retry_backlogs(self) -> None:
        delay = RETRY_SECONDS
        for peer in list(self._backlogged):
            if self._begin_message(peer):
                self._finish_message(peer, peer.backlog.pop_up_to(BACKLOG_FRAME_BYTES))
                delay = 0  # The client is reading again, and may take more.
                if not peer.backlog:
                    self._backlogged.remove(peer)
        self._drop_largest_backlog()
        self._retry_timer = self._loop.call_later(delay, self._retry_backlogs) if self._backlogged else None
        self._reader.poke()

    def _drop_largest_backlog(self) -> None:
        sizes = {peer: peer.held_bytes for peer in self._backlogged}
        largest = max(sizes.values(), default=0)
        if largest <= MAX_CLIENT_BACKLOG_BYTES and sum(sizes.values()) <= MAX_TOTAL_BACKLOG_BYTES:
            return
        peer = max(sizes, key=lambda each: each.backlog.bytes)
        self._on_abandoned(peer.caller, TOO_SLOW_ERROR)
        peer.caller = Caller(peer.caller.address, peer.caller.key)  # Events for the old caller are dropped.
        peer.backlog = Backlog()
        peer.backlog.put(TOO_SLOW_ERROR.as_event(None))

    def _forget(self, peer: Peer) -> None:
        del self._peers[peer.caller.address]
        self._backlogged.discard(peer)
        self._on_abandoned(peer.caller, CLIENT_GONE_ERROR)

    def _send_keep_alives(self) -> None:
        """A send is the only way to learn that a client has gone. It also tells the client that we are alive."""
        for peer in list(self._peers.values()):
            is_idle = not (peer.caller.has_unfinished_work or peer in self._backlogged or peer.unsent_frame_bytes)
            if is_idle:
                self._forget(peer)
            elif is_peer_unreachable(peer.descriptor):
                hang_up(peer.descriptor)  # If the host comes back, the client learns that its requests ended.
                self._forget(peer)
            elif peer.caller.has_unfinished_work:
                self._outbox.callers.add(peer.caller)
        self.flush()
        self._keep_alive = self._loop.call_later(KEEP_ALIVE_SECONDS, self._send_keep_alives) if self._peers else None
