"""Decides who may connect to the clients' ZeroMQ socket, and keeps connections from using up file descriptors."""

import contextlib
import socket

import zmq
from zmq.utils import z85
from zmq.utils.monitor import parse_monitor_message

from chairlift.actors.runtime.connections import SPARE_DESCRIPTORS, borrowed_socket, hang_up, raise_descriptor_limit
from chairlift.actors.runtime.keys import Keys
from chairlift.actors.runtime.transport import NOBLOCK, Socket, SocketReader, open_socket


class Authenticator:
    """Answers ZeroMQ's authentication protocol (RFC 27). A client's credential then comes with each of its messages."""

    def __init__(self, context: zmq.Context[Socket], keys: Keys | None) -> None:
        self._keys = keys
        self._socket = open_socket(zmq.REP, context)
        self._socket.bind("inproc://zeromq.zap.01")
        self.reader = SocketReader(self._socket, self._answer)

    def _answer(self) -> None:
        version, request_id, _, _, _, mechanism, *credentials = self._socket.recv_multipart(NOBLOCK)
        credential = b""  # The credential stays empty on a server without keys.
        is_known = True
        if self._keys and mechanism != b"NULL":
            credential = z85.encode(credentials[0]) if mechanism == b"CURVE" else credentials[1]
            is_known = self._keys.name_of(credential.decode(errors="replace")) is not None
        self._socket.send_multipart([version, request_id, b"200" if is_known else b"400", b"", credential, b""])


class ConnectionLimit:
    """Hangs up on a new connection that would leave the process too few descriptors. ZeroMQ has no such limit."""

    def __init__(self, router: Socket, private_endpoint: str) -> None:
        self._highest_descriptor = raise_descriptor_limit() - SPARE_DESCRIPTORS
        self._private_endpoint = private_endpoint.encode()
        self._monitor = router.get_monitor_socket(zmq.EVENT_ACCEPTED)
        self.reader = SocketReader(self._monitor, self._check_new_connection)

    def _check_new_connection(self) -> None:
        event = parse_monitor_message(self._monitor.recv_multipart(NOBLOCK))
        descriptor = int(event["value"])
        # The OS gives out the lowest free descriptor, so a high one means that few are left.
        if descriptor <= self._highest_descriptor or event["endpoint"] == self._private_endpoint:
            return
        with contextlib.suppress(OSError), borrowed_socket(descriptor) as connection:
            if was_accepted_on(connection, event["endpoint"].decode()):  # The descriptor may have been reused.
                hang_up(descriptor)


def was_accepted_on(connection: socket.socket, endpoint: str) -> bool:
    address = connection.getsockname()
    return endpoint == f"ipc://{address}" if isinstance(address, str) else endpoint.endswith(f":{address[1]}")
