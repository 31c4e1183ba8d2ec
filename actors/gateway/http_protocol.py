"""One HTTP/1.1 connection: uvicorn's protocol, with bounds on what a connection can hold and for how long.

The connection also declines offers to upgrade to HTTP/2, which Java's client and `curl --http2` make. uvicorn's parser
stops at the headers of such a request and loses its body, so the request is parsed again without the offer.
"""

import asyncio
import socket
from collections import OrderedDict
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from chairlift.actors.gateway.access_log import AccessLog
from chairlift.actors.runtime.connections import is_peer_unreachable

MAX_HEAD_BYTES = 64 << 10  # The head is the request line and the headers.
MAX_HEADERS = 256
MAX_PIPELINED = 16  # How many requests may queue on a connection behind the one that is being answered.
FEED_BYTES = 8 << 10  # The parser gets this much at a time, and the limits are checked in between.
WRITE_BUFFER_BYTES = 16 << 10  # Writing pauses when this much waits outside the kernel's buffer.
# Timeouts count periodic checks instead of seconds, so that a pause of this process does not time out its clients.
CHECK_SECONDS = 2.5
MAX_CHECKS_WITHOUT_DATA = 12  # The time limit, in checks, for a whole head or for the next part of a body.
TCP_KEEP_ALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3}  # Seconds, seconds, and probes.


def enable_tcp_keep_alive(listener: socket.socket) -> None:
    """A request that does not stream is silent until it ends, so only TCP probes detect that its client's host is gone.

    Accepted connections inherit these options.
    """
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for name, value in TCP_KEEP_ALIVE.items():
        if hasattr(socket, name):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class ConnectionTable:
    """The open connections. When the table is full, a new connection replaces the one that has been idle for longest.

    A connection is idle while it waits for a request, or for the rest of one.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._open: set[HttpConnection] = set()
        self._idle: OrderedDict[HttpConnection, None] = OrderedDict()

    def add(self, connection: "HttpConnection") -> None:
        self._open.add(connection)
        self.mark_idle(connection)
        if len(self._open) > self._limit:
            longest_idle = next(iter(self._idle))
            self.remove(longest_idle)
            longest_idle.transport.abort()

    def remove(self, connection: "HttpConnection") -> None:
        self._open.discard(connection)
        self._idle.pop(connection, None)

    def mark_idle(self, connection: "HttpConnection") -> None:
        if connection in self._open:
            self._idle[connection] = None
            self._idle.move_to_end(connection)

    def mark_busy(self, connection: "HttpConnection") -> None:
        self._idle.pop(connection, None)


class HttpConnection(HttpToolsProtocol):
    def __init__(self, table: ConnectionTable, access_log: AccessLog, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._connection_table = table
        self._access_log = access_log
        self._unanswered: list[RequestResponseCycle] = []  # Oldest first. Only the last may be incomplete.
        self._checks_without_data = 0
        self._head_bytes = 0  # The size of the head so far. It is reset after each head and each part of a body.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._descriptor: int = transport.get_extra_info("socket").fileno()
        transport.set_write_buffer_limits(WRITE_BUFFER_BYTES)
        self._next_check = self.loop.call_later(CHECK_SECONDS, self._check_client)
        self._connection_table.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        self._connection_table.remove(self)
        for cycle in self._unanswered:  # uvicorn reports the disconnect only to the newest request.
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        for start in range(0, len(data), FEED_BYTES):
            if self.transport.is_closing():
                return
            self._feed(data[start : start + FEED_BYTES])
            if len(self._unanswered) > 1 + MAX_PIPELINED:
                self.transport.abort()
            elif self._head_bytes > MAX_HEAD_BYTES or len(self.headers or ()) > MAX_HEADERS:
                self._refuse("The request's head is too large.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._checks_without_data = 0

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        if not self.parser.should_upgrade():
            self._unanswered.append(self.cycle)
        self._note_progress()

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._note_progress()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self._is_answering():
            self._connection_table.mark_busy(self)

    def on_response_complete(self) -> None:
        del self._unanswered[0]
        if not self._is_answering():
            self._connection_table.mark_idle(self)
        super().on_response_complete()

    def _should_upgrade(self) -> bool:
        """With True, uvicorn starts no handler for a request that offers an upgrade. `_feed` then parses it again."""
        return True

    def _feed(self, data: bytes) -> None:
        self._head_bytes += len(data)
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserError:
                self._refuse("Invalid HTTP request received.")
                return
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    self._refuse("This server is not a proxy.")
                    return
                (end_of_head,) = upgrade.args
                data = self._head_without_upgrade() + data[end_of_head:]
                self.parser = httptools.HttpRequestParser(self)

    def _head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % (name, value) for name, value in self.headers if name != b"upgrade"]
        return b"\r\n".join([*lines, b"", b""])

    def _refuse(self, reason: str) -> None:
        if not self.transport.is_closing():
            self._access_log.log_invalid_http(self.client[0] if self.client else "")
            self.send_400_response(reason)

    def _is_answering(self) -> bool:
        """Whether a whole request has arrived, so that the client is now waiting for us."""
        return bool(self._unanswered) and not self._unanswered[0].more_body

    def _note_progress(self) -> None:
        self._head_bytes = 0
        self._checks_without_data = 0
        if not self._is_answering():
            self._connection_table.mark_idle(self)

    def _check_client(self) -> None:
        self._next_check = self.loop.call_later(CHECK_SECONDS, self._check_client)
        # Between a response and the next request, uvicorn's own idle timeout applies.
        has_idle_timer = self.timeout_keep_alive_task is not None
        if not has_idle_timer and not self._is_answering():
            self._checks_without_data += 1
            if self._checks_without_data > MAX_CHECKS_WITHOUT_DATA:
                self.transport.close()
        if self._unanswered and is_peer_unreachable(self._descriptor):
            self.transport.abort()
