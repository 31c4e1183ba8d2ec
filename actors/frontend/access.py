"""Decides who may connect to the public socket, and keeps connections from using up the process's descriptors."""

import contextlib
import socket

import zmq
from zmq.utils import z85
from zmq.utils.monitor import parse_monitor_message

from chairlift.actors.runtime.connections import borrowed, raise_descriptor_limit
from chairlift.actors.runtime.keys import Keys
from chairlift.actors.runtime.transport import NOBLOCK, Reader, Socket, open_socket

SPARE_DESCRIPTORS = 128  # For restarts and the log.


class Authenticator:
    """Answers ZeroMQ's authentication protocol (RFC 27). The key's name then comes with each of a client's messages."""

    def __init__(self, context: zmq.Context[Socket], keys: Keys | None) -> None:
        self._keys = keys
        self._socket = open_socket(zmq.REP, context)
        self._socket.bind("inproc://zeromq.zap.01")
        self.reader = Reader(self._socket, self._answer)

    def _answer(self) -> None:
        version, request, _, _, _, mechanism, *credentials = self._socket.recv_multipart(NOBLOCK)
        name: str | None = ""  # An address without keys.
        if mechanism != b"NULL":
            name = self._keys.name_of(z85.encode(credentials[0]).decode()) if self._keys else None
        status = b"400" if name is None else b"200"
        self._socket.send_multipart([version, request, status, b"", (name or "").encode(), b""])


class ConnectionLimit:
    """Hangs up on a new connection that would leave the process too few descriptors. ZeroMQ has no such limit."""

    def __init__(self, router: Socket, private_endpoint: str) -> None:
        self._highest = raise_descriptor_limit() - SPARE_DESCRIPTORS  # A new descriptor is the lowest that is free.
        self._private_endpoint = private_endpoint.encode()
        self._monitor = router.get_monitor_socket(zmq.EVENT_ACCEPTED)
        self.reader = Reader(self._monitor, self._check)

    def _check(self) -> None:
        event = parse_monitor_message(self._monitor.recv_multipart(NOBLOCK))
        descriptor = int(event["value"])
        if descriptor <= self._highest or event["endpoint"] == self._private_endpoint:
            return
        with contextlib.suppress(OSError), borrowed(descriptor) as connection:
            if is_at(connection, event["endpoint"].decode()):  # Or else the number has been reused meanwhile.
                connection.shutdown(socket.SHUT_RDWR)


def is_at(connection: socket.socket, endpoint: str) -> bool:
    address = connection.getsockname()
    return endpoint == f"ipc://{address}" if isinstance(address, str) else endpoint.endswith(f":{address[1]}")
