"""Counts HTTP responses, logs the requests refused before they reach the engine, and echoes `X-Request-Id`."""

from collections.abc import Awaitable, Callable

from prometheus_client import CollectorRegistry, Counter, generate_latest
from starlette.routing import Match, Route
from starlette.types import Message, Scope, Send

from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import MAX_LOGGED_ID_LENGTH

UNCOUNTED_ROUTES = ("/live", "/health", "/version", "/metrics")
REQUEST_ID_HEADER = b"x-request-id"  # The caller's own name for a request, which is logged and sent back.


class AccessLog:
    """Logs a request's route and error code, never its path or error message, which may hold private user text."""

    def __init__(self, routes: list[Route], log: Callable[..., object]) -> None:
        self._routes = routes
        self._log = log
        self._registry = CollectorRegistry()
        labels = ["handler", "method", "status"]
        self._responses = Counter("http_requests", "Responses, by route and status.", labels, registry=self._registry)

    def count_success(self, scope: Scope) -> None:
        route = self._route_of(scope)
        if route not in UNCOUNTED_ROUTES:
            self._responses.labels(route, scope["method"], "2xx").inc()

    def record_refusal(self, scope: Scope, status: int, error: RequestError, key_name: str) -> None:
        route = self._route_of(scope)
        self._responses.labels(route, scope["method"], f"{status // 100}xx").inc()
        if not error.is_from_engine:
            client = scope["client"][0] if scope.get("client") else ""
            details = {"route": route, "client": client, "key": key_name, "request_id": request_id(scope)}
            known = {name: value for name, value in details.items() if value}
            self._log("request_refused", reason=error.reason or error.code, status=status, **known)

    def log_invalid_http(self, client: str) -> None:
        """Logs a connection whose bytes were not HTTP, or whose headers were too large."""
        self._log("request_refused", reason="invalid_http", status=400, client=client)

    def metrics(self) -> bytes:
        return generate_latest(self._registry)

    def _route_of(self, scope: Scope) -> str:
        return next((route.path for route in self._routes if route.matches(scope)[0] is not Match.NONE), "none")


def raw_request_id(scope: Scope) -> bytes:
    """Empty if the request has no id. The HTTP parser has already refused control characters."""
    return next((id[:MAX_LOGGED_ID_LENGTH].rstrip() for name, id in scope["headers"] if name == REQUEST_ID_HEADER), b"")


def request_id(scope: Scope) -> str:
    return raw_request_id(scope).decode(errors="replace")


def echoing_request_id(scope: Scope, send: Send) -> Send:
    """Wraps `send`, so that the response has the request's id as a header too."""
    id = raw_request_id(scope)

    def send_with_id(message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], (REQUEST_ID_HEADER, id)]
        return send(message)

    return send_with_id if id else send
