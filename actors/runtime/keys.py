"""API keys: those of a key file, and plain keys, which are given with `--api-key`.

One string from `chairlift keys` serves a client both as its ZeroMQ CURVE key and as its HTTP bearer token. That string
is the server's public key followed by the client's secret key. The server's file holds its own secret key, and only the
public keys of clients. A plain key is any string. Over HTTP, the client sends it as the bearer token. Over ZeroMQ,
the client sends its SHA-256 digest as the password of the PLAIN mechanism.
"""

import base64
import contextlib
import functools
import hashlib
import ipaddress
import os
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import zmq
from zmq.utils import z85

from chairlift.engine.errors import ChairliftError, RequestError, StartError
from chairlift.engine.weights.text_files import read_text

CURVE_KEY_PREFIX = "cl-"
CURVE_KEY_BYTES = 32
TRAILING_COMMA = re.compile(r",(?=\s*\n\s*})")  # What is left when someone deletes the last key's line.


class CurveKeys(NamedTuple):
    """What a client's socket needs, in ZeroMQ's Z85 encoding."""

    server_public: bytes
    client_public: bytes
    client_secret: bytes


class KeyFile(msgspec.Struct, forbid_unknown_fields=True):
    server_secret: str = ""  # Empty until the first key is made.
    clients: dict[str, str] = {}  # Each client's public key, by the client's name.

    @classmethod
    def read(cls, path: Path) -> "KeyFile":
        try:
            file = msgspec.json.decode(TRAILING_COMMA.sub("", read_text(path)).strip() or "{}", type=cls)
            if file != cls():
                for key in (file.server_secret, *file.clients.values()):
                    if len(z85.decode(key)) != CURVE_KEY_BYTES:
                        raise ValueError("not a CURVE key")
        except (msgspec.MsgspecError, ValueError, KeyError, struct.error):
            raise StartError(f"{path} is not a file that `chairlift keys` made.") from None
        return file

    def write(self, path: Path) -> None:
        """Writes atomically. A new file is private, and an existing file keeps its owner and its mode."""
        path = path.resolve()
        temporary = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            temporary.touch(0o600, exist_ok=False)
            temporary.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")
            if path.exists() and path.stat().st_size:  # The server may run as another user, and needs read access.
                status = path.stat()
                temporary.chmod(status.st_mode)
                os.chown(temporary, status.st_uid, status.st_gid)
            temporary.replace(path)
        except OSError as error:
            temporary.unlink(missing_ok=True)
            raise ChairliftError(f"Cannot write {path}: {error.strerror}.") from None


class Keys(msgspec.Struct):
    """The keys that are valid right now. While the file is missing or damaged, its last good keys stay valid."""

    plain: dict[str, str]  # The names of the plain keys, by their digests.
    path: str | None
    file: KeyFile
    file_version: tuple[int, ...] = ()
    problem: str = ""  # Why the file cannot be used now, or empty if it can.

    @classmethod
    def read(cls, path: str | Path | None, api_keys: Sequence[str] = ()) -> "Keys":
        plain = {digest(key): f"api-key-{number}" for number, key in enumerate(api_keys, 1)}
        if not path:
            return cls(plain, None, KeyFile())
        return cls(plain, str(Path(path).absolute()), KeyFile.read(Path(path)))

    @property
    def names(self) -> list[str]:
        return [*self.file.clients, *self.plain.values()]

    def refresh(self) -> None:
        if not self.path:
            return
        with contextlib.suppress(OSError):
            status = Path(self.path).stat()
            version = (status.st_ino, status.st_ctime_ns, status.st_size)
            if version != self.file_version:
                try:
                    self.file = KeyFile.read(Path(self.path))
                    self.problem = ""
                except StartError as error:
                    self.problem = str(error)
                self.file_version = version

    def name_of(self, credential: str) -> str | None:
        """The key's name. `credential` is a CURVE public key, or a plain key's digest."""
        self.refresh()
        names_in_file = (name for name, public_key in self.file.clients.items() if public_key == credential)
        return self.plain.get(credential) or next(names_in_file, None)

    def name_of_bearer(self, key: str) -> str | None:
        try:
            return self.plain.get(digest(key)) or self.name_of(split_key(key).client_public.decode())
        except RequestError:
            return None


def read_keys(path: str | None, api_keys: Sequence[str]) -> Keys | None:
    return Keys.read(path, api_keys) if path or api_keys else None


def digest(key: str) -> str:
    """A secret is looked up by its digest, so that the time of a comparison reveals nothing."""
    return hashlib.sha256(key.strip().encode(errors="replace")).hexdigest()


def socket_options(key: str) -> dict[str, Any]:
    """The options with which a client's socket authenticates with this key."""
    if not key.strip().startswith(CURVE_KEY_PREFIX):
        return {"plain_username": b"chairlift", "plain_password": digest(key).encode()}
    names = ("curve_serverkey", "curve_publickey", "curve_secretkey")
    return dict(zip(names, split_key(key), strict=True))


@functools.lru_cache(1024)
def split_key(key: str) -> CurveKeys:
    """Cached, because deriving the public key is slow and the gateway does it for every request."""
    try:
        raw = base64.urlsafe_b64decode(key.strip().removeprefix(CURVE_KEY_PREFIX) + "==")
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


def add_key(path: Path, name: str) -> str:
    """Add a client to the file, which is made if it is not there, and return the client's key."""
    file = KeyFile.read(path) if path.exists() else KeyFile()
    if not name or name in file.clients:
        raise ChairliftError(f"{path} already has a key named {name!r}. Give another --name.")
    file.server_secret = file.server_secret or new_server_secret()
    client_public, client_secret = zmq.curve_keypair()
    file.clients[name] = client_public.decode()
    file.write(path)
    server_public = zmq.curve_public(file.server_secret.encode())
    raw = z85.decode(server_public) + z85.decode(client_secret)
    return CURVE_KEY_PREFIX + base64.urlsafe_b64encode(raw).decode().rstrip("=")


def revoke_key(path: Path, name: str) -> None:
    file = KeyFile.read(path)
    if not file.clients.pop(name, None):
        raise ChairliftError(f"{path} has no key named {name!r}. It has: {', '.join(file.clients) or 'none'}.")
    file.write(path)


def new_server_secret() -> str:
    _, secret = zmq.curve_keypair()
    return secret.decode()


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False
