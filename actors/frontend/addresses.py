"""Opens the addresses that clients connect to, or says why it cannot."""

import errno
import socket
from pathlib import Path

import zmq

from chairlift.actors.runtime.keys import Keys, require_keys_beyond_loopback
from chairlift.actors.runtime.transport import ENDPOINT_FORMS, Socket
from chairlift.engine.errors import StartError

IN_USE = "the address is in use"
PROBLEMS: dict[int | None, str] = {errno.EADDRINUSE: IN_USE, errno.EINVAL: ENDPOINT_FORMS}


def bind_zeromq(router: Socket, endpoint: str, keys: Keys | None) -> str:
    """Returns the address with any wildcard filled in."""
    scheme, _, place = endpoint.partition("://")
    try:
        if scheme == "tcp" and ":" in place:
            require_keys_beyond_loopback(place.rpartition(":")[0], keys)
            router.ipv6 = place.startswith("[")
        elif scheme == "ipc":  # ZeroMQ would take over the path, whatever is there.
            if is_taken(Path(place)):
                raise zmq.ZMQError(errno.EADDRINUSE)
        else:
            raise zmq.ZMQError(errno.EINVAL)
        router.bind(endpoint.replace("tcp://localhost:", "tcp://127.0.0.1:"))
    except zmq.ZMQError as error:
        problem = PROBLEMS.get(error.errno, error)
        raise StartError(f"Cannot listen on {endpoint}: {problem}. Choose another with --bind.") from None
    return router.get_string(zmq.LAST_ENDPOINT)


def is_taken(path: Path) -> bool:
    """A socket's file that nobody listens on is left over from a killed engine, and is free."""
    if not path.is_socket():
        return path.exists()
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


def listen_http(address: str, keys: Keys | None) -> tuple[int, str]:
    """A socket's descriptor and its URL. The frontend keeps it open, so connections wait if the gateway restarts."""
    host, _, port = address.removeprefix("http://").rstrip("/").rpartition(":")
    host = host or "127.0.0.1"
    if not (port.isdecimal() and int(port) < 1 << 16):
        raise StartError(f"Cannot listen on {address}: --http looks like 127.0.0.1:8000.")
    require_keys_beyond_loopback(host, keys)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), int(port)), family=family, backlog=4096)
    except OSError as error:
        problem = IN_USE if error.errno == errno.EADDRINUSE else error.strerror
        raise StartError(f"Cannot listen on {address}: {problem}. Choose another with --http.") from None
    url = f"http://{host}:{listener.getsockname()[1]}"
    return listener.detach(), url
