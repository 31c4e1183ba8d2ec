"""Who may call the gateway: the holder of a key, or, if there are no keys, a program on this machine."""

from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.requests import Request

from chairlift.actors.runtime.keys import Keys, is_loopback
from chairlift.engine.api.dialect import Dialect
from chairlift.engine.errors import RequestError

OPEN_PATHS = ("/health",)
NO_BROWSERS = "Without keys, the gateway serves only programs on this machine, at a loopback address, and no web page."


class Forbidden(RequestError):
    """No key would help, so the status is 403 and not 401."""


class Caller(NamedTuple):
    connection: str
    key_name: str = ""

    @property
    def tenant(self) -> str:
        return self.key_name or self.connection


def identify(request: Request, path: str, keys: Keys | None, dialect: Dialect) -> Caller:
    """Raises RequestError if the caller is not let in."""
    connection = str(request.scope.get("client"))
    if path in OPEN_PATHS:
        return Caller(connection)
    if keys is None:
        if not is_local_program(request):
            raise Forbidden(NO_BROWSERS, "denied")
        return Caller(connection)
    key = dialect.read_key(request.headers)
    key_name = keys.name_of_bearer(key) if key else None
    if not key_name:
        raise RequestError(f"A valid key is needed, as `{dialect.key_header}`.", "denied")
    return Caller(connection, key_name)


def is_local_program(request: Request) -> bool:
    """A web page can reach loopback, but it cannot hide its origin or choose the host's name."""
    headers = request.headers
    peer = request.client.host if request.client else ""
    try:
        host = urlsplit(f"//{headers.get('host') or 'localhost'}").hostname or ""
    except ValueError:
        return False
    from_a_page = "origin" in headers or headers.get("sec-fetch-site", "none") != "none"
    return is_loopback(peer) and is_loopback(host) and not from_a_page
