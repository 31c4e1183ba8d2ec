"""Listens on the ZeroMQ and HTTP addresses that clients connect to, and explains a failure to listen."""

import contextlib
import errno
import socket
import ssl
from pathlib import Path

import zmq

from chairlift.actors.runtime.keys import Keys, is_loopback, new_server_secret
from chairlift.actors.runtime.transport import ENDPOINT_FORMS, Socket
from chairlift.engine.errors import StartError
from chairlift.engine.settings import DEFAULT_ENDPOINT, ServerSettings

IN_USE = "the address is in use"
BIND_PROBLEMS: dict[int | None, str] = {errno.EADDRINUSE: IN_USE, errno.EINVAL: ENDPOINT_FORMS}
ANY_PORT = "tcp://127.0.0.1:*"


def require_keys_beyond_loopback(settings: ServerSettings) -> None:
    if settings.may_listen_beyond_loopback:
        return
    hosts = [] if settings.port is None else [settings.host]
    if settings.bind and settings.bind.startswith("tcp://") and settings.bind.count(":") > 1:
        hosts.append(settings.bind.removeprefix("tcp://").rpartition(":")[0])
    for host in hosts:
        if not is_loopback(host):
            advice = "Give --api-key KEY or --keys FILE, or --allow-keyless to let in anyone who can connect."
            raise StartError(f"Listening on {host}, beyond loopback, needs a key. {advice}")


class BindAddress:
    """The ZeroMQ address that `--bind` names. Its security options cannot change while it is bound."""

    def __init__(self, router: Socket, endpoint: str, keys: Keys | None) -> None:
        self._router = router
        self._keys = keys
        self._set_security_options()
        self.endpoint = bind_zeromq(router, endpoint)
        self._is_bound = True

    def rebind_if_secret_changed(self) -> None:
        """Poll this. A recreated API key file has a new server secret, which is the socket's private CURVE key.

        Unbinding takes time, so one call unbinds and a later call binds again.
        """
        if not self._is_bound:
            with contextlib.suppress(StartError):
                self._set_security_options()
                bind_zeromq(self._router, self.endpoint)
                self._is_bound = True
        elif self._keys and self._keys.file.server_secret not in ("", self._secret):
            self._router.unbind(self.endpoint)
            self._is_bound = False

    def remove_file(self) -> None:
        if self.endpoint.startswith("ipc://"):
            Path(self.endpoint.removeprefix("ipc://")).unlink(missing_ok=True)

    def _set_security_options(self) -> None:
        self._secret = ""
        if self._keys and self._keys.path:
            self._secret = self._keys.file.server_secret or new_server_secret()
            self._router.curve_secretkey = self._secret.encode()
            self._router.curve_server = True
        elif self._keys:
            self._router.plain_server = True


def bind_zeromq(router: Socket, endpoint: str) -> str:
    """Binds the socket, and returns its actual address, in which a port of `*` has become a number."""
    if endpoint == "auto":
        with contextlib.suppress(StartError):
            return bind_zeromq(router, DEFAULT_ENDPOINT)
        return bind_zeromq(router, ANY_PORT)
    scheme, _, location = endpoint.partition("://")
    try:
        if scheme == "tcp" and ":" in location:
            router.ipv6 = location.startswith("[")
        elif scheme == "ipc":  # ZeroMQ would take over the path, whatever is there.
            if is_path_in_use(Path(location)):
                raise zmq.ZMQError(errno.EADDRINUSE)
        else:
            raise zmq.ZMQError(errno.EINVAL)
        router.bind(endpoint.replace("tcp://localhost:", "tcp://127.0.0.1:"))
    except zmq.ZMQError as error:
        problem = BIND_PROBLEMS.get(error.errno, error)
        raise StartError(f"Cannot listen on {endpoint}: {problem}. Choose another with --bind.") from None
    return router.get_string(zmq.LAST_ENDPOINT)


def is_path_in_use(path: Path) -> bool:
    """A socket's file that nobody listens on is left over from a killed engine, and is free."""
    if not path.is_socket():
        return path.exists()
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


def check_certificate(certfile: str, keyfile: str | None) -> None:
    try:
        # Without the empty password, OpenSSL would prompt on the terminal if the key is encrypted.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certfile, keyfile, password="")
    except OSError as error:
        files = " and ".join(filter(None, [certfile, keyfile]))
        need = "TLS needs a PEM certificate and its own private key, without a password."
        raise StartError(f"Cannot use {files}: {error.strerror}. {need}") from None


def listen_http(host: str, port: int, scheme: str) -> tuple[int, str]:
    """A listening socket's descriptor and URL. It outlives an HTTP restart, so clients are queued, not refused."""
    host = host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    host_in_url = f"[{host}]" if ":" in host else host
    try:
        listener = socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        problem = IN_USE if error.errno == errno.EADDRINUSE else error.strerror
        raise StartError(f"Cannot listen on {host_in_url}:{port}: {problem}. Change --host or --port.") from None
    url = f"{scheme}://{host_in_url}:{listener.getsockname()[1]}"
    return listener.detach(), url
