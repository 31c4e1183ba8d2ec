"""API keys. One string serves a client both as its ZeroMQ CURVE key and as its HTTP bearer token.

That string is the server's public key followed by the client's secret key. The server's file holds its own secret key,
and only the public keys of clients.
"""

import base64
import functools
import ipaddress
import os
from pathlib import Path
from typing import NamedTuple

import msgspec
import zmq
from zmq.utils import z85

from chairlift.engine.errors import ChairliftError, RequestError, StartError
from chairlift.engine.weights.checkpoint import read_text

PREFIX = "cl-"
CURVE_KEY_BYTES = 32


class CurveKeys(NamedTuple):
    """What a client's socket needs, in ZeroMQ's Z85 encoding."""

    server_public: bytes
    client_public: bytes
    client_secret: bytes


class Keys(msgspec.Struct, forbid_unknown_fields=True):
    """The server's file."""

    server_secret: str
    clients: dict[str, str]  # Each one's public key, by name.

    @classmethod
    def read(cls, path: Path) -> "Keys":
        try:
            keys = msgspec.json.decode(read_text(path), type=cls)
            for key in (keys.server_secret, *keys.clients.values()):
                if len(z85.decode(key)) != CURVE_KEY_BYTES:
                    raise ValueError("not a CURVE key")
        except (msgspec.MsgspecError, ValueError, KeyError):
            raise StartError(f"{path} is not a file that `chairlift keys` made.") from None
        return keys

    def write(self, path: Path) -> None:
        """Only its owner can read the file, and nobody sees it half written."""
        temporary = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            temporary.touch(0o600, exist_ok=False)
            temporary.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")
            temporary.replace(path)
        except OSError as error:
            raise ChairliftError(f"Cannot write {path}: {error.strerror}.") from None

    def name_of(self, public: str) -> str | None:
        return next((name for name, known in self.clients.items() if known == public), None)

    def name_of_bearer(self, key: str) -> str | None:
        try:
            return self.name_of(split_key(key).client_public.decode())
        except RequestError:
            return None


@functools.lru_cache(1024)
def split_key(key: str) -> CurveKeys:
    """Cached, because deriving the public key is slow and the gateway does it for every request."""
    try:
        raw = base64.urlsafe_b64decode(key.strip().removeprefix(PREFIX) + "==")
    except ValueError:
        raw = b""
    if len(raw) != 2 * CURVE_KEY_BYTES:
        raise RequestError("That is not a key that `chairlift keys` printed.", "denied")
    secret = z85.encode(raw[CURVE_KEY_BYTES:])
    return CurveKeys(
        server_public=z85.encode(raw[:CURVE_KEY_BYTES]),
        client_public=zmq.curve_public(secret),
        client_secret=secret,
    )


def join_key(server_public: bytes, client_secret: bytes) -> str:
    raw = z85.decode(server_public) + z85.decode(client_secret)
    return PREFIX + base64.urlsafe_b64encode(raw).decode().rstrip("=")


def add_key(path: Path, name: str) -> str:
    """Add a client to the file, which is made if it is not there, and return the client's key."""
    if path.exists():
        keys = Keys.read(path)
    else:
        _, server_secret = zmq.curve_keypair()
        keys = Keys(server_secret.decode(), clients={})
    if not name or name in keys.clients:
        raise ChairliftError(f"{path} already has a key named {name!r}. Give another --name.")
    client_public, client_secret = zmq.curve_keypair()
    keys.clients[name] = client_public.decode()
    keys.write(path)
    return join_key(zmq.curve_public(keys.server_secret.encode()), client_secret)


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def require_keys_beyond_loopback(host: str, keys: Keys | None) -> None:
    if not keys and not is_loopback(host):
        advice = "Make one with `chairlift keys FILE`, and start with --keys FILE."
        raise StartError(f"Listening on {host}, beyond loopback, needs a key. {advice}")
