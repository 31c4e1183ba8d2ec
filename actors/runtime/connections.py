"""Raises the limit on file descriptors, and uses a descriptor to hang up a connection or to detect a dead peer."""

import contextlib
import resource
import socket
import struct
from collections.abc import Iterator

SPARE_DESCRIPTORS = 128  # For restarts and the log, and for connections that are being accepted or closed.
MAX_SILENT_SECONDS = 8
MIN_UNANSWERED_TRIES = 3  # A peer is unreachable after that silence and this many TCP retransmits or probes.
TCP_INFO = struct.Struct("2xBB52xI")  # From Linux's tcp_info: retransmits, window probes, and ms since the last ACK.


def raise_descriptor_limit() -> int:
    """Each connection is a descriptor. Returns how many the process may now have."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft_limit


@contextlib.contextmanager
def borrowed_socket(descriptor: int) -> Iterator[socket.socket]:
    """A socket that someone else owns and closes. Raises OSError if the descriptor is no longer a socket."""
    connection = socket.socket(fileno=descriptor)
    try:
        yield connection
    finally:
        connection.detach()


def hang_up(descriptor: int) -> None:
    """Shut the connection down without closing the descriptor. The socket's owner notices, and closes it."""
    with contextlib.suppress(OSError), borrowed_socket(descriptor) as connection:
        connection.shutdown(socket.SHUT_RDWR)


def is_peer_unreachable(descriptor: int) -> bool:
    """Whether the peer's host has stopped acknowledging what we send. This works only if we send every few seconds.

    The kernel of a client that is paused, or is not reading, still sends TCP acknowledgements, so that client is kept.
    An application-level heartbeat would wrongly cut it off.
    """
    if not hasattr(socket, "TCP_INFO"):
        return False
    try:
        with borrowed_socket(descriptor) as connection:
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, TCP_INFO.size)
    except OSError:  # The socket is closed, or is not TCP.
        return False
    retransmits, probes, silent_ms = TCP_INFO.unpack(info)
    return bool(max(retransmits, probes) >= MIN_UNANSWERED_TRIES and silent_ms > 1000 * MAX_SILENT_SECONDS)
