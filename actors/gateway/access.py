"""Who may call the HTTP server. With API keys, a key holder. Without, the addresses and web pages that flags allow."""

from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from chairlift.actors.runtime.keys import Keys, is_loopback
from chairlift.engine.errors import RequestError

KEYLESS_PATHS = ("/live", "/health", "/version")
NO_VALID_KEY = "A valid key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
NOT_LOCAL = "Without keys, the server answers only at a loopback address. Start it with a key, or --allow-keyless."
ORIGIN_NOT_ALLOWED = "Without keys, the server answers only the web pages that --allowed-origins names."


class Forbidden(RequestError):
    """A refusal by a server that has no keys. Sending a key would not help, so the status is 403 and not 401."""


class HttpCaller(NamedTuple):
    connection: str  # The peer's address and port.
    key_name: str = ""

    @property
    def tenant(self) -> str:
        """Whose quota the request counts against."""
        return self.key_name or self.connection


@dataclass(frozen=True)
class Access:
    keys: Keys | None
    allowed_origins: tuple[str, ...]
    allow_keyless: bool

    def identify(self, request: Request, path: str) -> HttpCaller:
        """Raises RequestError if the caller is not let in."""
        connection = str(request.scope.get("client"))
        if path in KEYLESS_PATHS:
            return HttpCaller(connection)
        if self.keys is None:
            self._check_keyless(request)
            return HttpCaller(connection)
        key = read_key(request)
        key_name = self.keys.name_of_bearer(key) if key else None
        if not key_name:
            raise RequestError(NO_VALID_KEY, "denied")
        return HttpCaller(connection, key_name)

    def with_cors(self, app: ASGIApp) -> ASGIApp:
        """Adds CORS for the allowed origins. Preflights from other origins go to the app, which refuses them."""
        if not self.allowed_origins:
            return app
        cors = CORSMiddleware(
            app,
            allow_origins=self.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )

        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            origin = Request(scope).headers.get("origin")
            await (cors if origin and cors.is_allowed_origin(origin) else app)(scope, receive, send)

        return answer

    def _check_keyless(self, request: Request) -> None:
        """Any web page can make a browser call localhost, so we check Origin and Host, which a page cannot forge."""
        if not self.allow_keyless and not is_local(request):
            raise Forbidden(NOT_LOCAL, "denied")
        if is_from_web_page(request) and not self._is_origin_allowed(request):
            raise Forbidden(ORIGIN_NOT_ALLOWED, "denied")

    def _is_origin_allowed(self, request: Request) -> bool:
        headers = request.headers
        if "*" in self.allowed_origins:
            return True
        # A browser sends no Origin with a same-origin GET, as when the page's own server is a proxy for the gateway.
        if "origin" not in headers and headers["sec-fetch-site"] == "same-origin":
            return headers.get("host") in [urlsplit(origin).netloc for origin in self.allowed_origins]
        return headers.get("origin") in self.allowed_origins


def read_key(request: Request) -> str | None:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return key if scheme.lower() == "bearer" else request.headers.get("x-api-key")


def is_local(request: Request) -> bool:
    peer = request.client.host if request.client else ""
    try:
        host = urlsplit(f"//{request.headers.get('host') or 'localhost'}").hostname or ""
    except ValueError:
        return False
    return is_loopback(peer) and is_loopback(host)


def is_from_web_page(request: Request) -> bool:
    return "origin" in request.headers or request.headers.get("sec-fetch-site", "none") != "none"
