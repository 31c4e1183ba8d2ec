"""Keys. One string serves a client both as its CURVE key and as its bearer token.

A key is the server's public key followed by the client's secret one. The server's file has only clients' public keys.
"""

import base64
import functools
import ipaddress
import os
from pathlib import Path

import msgspec
import zmq
from zmq.utils import z85

from chairlift.engine.errors import ChairliftError, RequestError, StartError
from chairlift.engine.weights.checkpoint import read_text

PREFIX = "cl-"


class Keys(msgspec.Struct, forbid_unknown_fields=True):
    server_secret: str
    clients: dict[str, str]  # Each one's public key, by name.

    @classmethod
    def read(cls, path: Path) -> "Keys":
        try:
            keys = msgspec.json.decode(read_text(path), type=cls)
            if any(len(z85.decode(key)) != 32 for key in (keys.server_secret, *keys.clients.values())):
                raise ValueError
        except (msgspec.MsgspecError, ValueError, KeyError):
            raise StartError(f"{path} is not a file that `chairlift keys` made.") from None
        return keys

    def name_of(self, public: str) -> str | None:
        return next((name for name, known in self.clients.items() if known == public), None)

    def name_of_bearer(self, key: str) -> str | None:
        try:
            return self.name_of(split_key(key)[1].decode())
        except RequestError:
            return None


@functools.lru_cache(1024)
def split_key(key: str) -> tuple[bytes, bytes, bytes]:
    """The server's public key, and the client's public and secret ones."""
    try:
        raw = base64.urlsafe_b64decode(key.strip().removeprefix(PREFIX) + "==")
    except ValueError:
        raw = b""
    if len(raw) != 64:
        raise RequestError("That is not a key that `chairlift keys` printed.", "denied")
    secret = z85.encode(raw[32:])
    return z85.encode(raw[:32]), zmq.curve_public(secret), secret


def add_key(path: Path, name: str) -> str:
    """Add a client to the file, which is made if it is not there, and return its key."""
    keys = Keys.read(path) if path.exists() else Keys(zmq.curve_keypair()[1].decode(), {})
    if not name or name in keys.clients:
        raise ChairliftError(f"{path} already has a key named {name!r}. Give another --name.")
    public, secret = zmq.curve_keypair()
    keys.clients[name] = public.decode()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.touch(0o600, exist_ok=False)
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(keys)) + b"\n")
        draft.replace(path)
    except OSError as error:
        raise ChairliftError(f"Cannot write {path}: {error.strerror}.") from None
    raw = z85.decode(zmq.curve_public(keys.server_secret.encode())) + z85.decode(secret)
    return PREFIX + base64.urlsafe_b64encode(raw).decode().rstrip("=")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def require_keys_beyond_loopback(host: str, keys: Keys | None) -> None:
    if not keys and not is_loopback(host):
        advice = "Make one with `chairlift keys FILE`, and start with --keys FILE."
        raise StartError(f"Listening on {host}, beyond loopback, needs a key. {advice}")
