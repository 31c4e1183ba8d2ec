"""A dialect is one HTTP API, such as chat completions. It reads a request's body, and writes answers and errors.

A "call" is one HTTP request. The engine sends its output in increments, called deltas.
To add an API, define a `Dialect` and give it a line in `routes.py`. The gateway and `chairlift batch` do the rest.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from chairlift.engine.api.json_pieces import Json, Pieces
from chairlift.engine.api.replies import BufferedChoice, Reply
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import POOLING_OPTIONS, Delta, ErrorCode, Options

OPTION_NAMES = frozenset({*Options.__struct_fields__, "resume"}) - POOLING_OPTIONS
NO_STORED_STATE = "This server keeps no conversations."
KEEP_ALIVE_COMMENT = b": waiting\n\n"  # A comment, which a reader of server-sent events skips.
STATUSES: dict[ErrorCode, int] = {
    "invalid_request": 400,
    "denied": 401,
    "deadline": 408,
    "too_large": 413,
    "overloaded": 429,
    "internal": 500,
    "unavailable": 503,
}


class WholeResponder(Protocol):
    """Writes an unstreamed response. A dialect that never streams needs no more than this."""

    def whole(self, choices: list[BufferedChoice]) -> Json:
        """The unstreamed response. A list that grows with the answer should be a lazily encoded `LongList`."""


class Responder(WholeResponder, Protocol):
    """Writes one call's answer, either whole or as server-sent events."""

    keep_alive: bytes  # Sent while a stream has nothing else to send.

    def first_events(self) -> bytes:
        """Sent as soon as the call is accepted."""

    def events(self, prompt: int, delta: Delta) -> Pieces:
        """What to send for one delta of the prompt with this index: bytes, or an iterator of bytes if it is long."""

    def last_events(self) -> bytes: ...

    def error_events(self, error: RequestError) -> bytes:
        """The last events of a stream that fails after it has begun."""


@dataclass(frozen=True, kw_only=True)
class ApiCall:
    """An HTTP request in the engine's terms. Each prompt becomes one request, and they all have the same options."""

    model: str | None
    prompts: list[Any]
    options: dict[str, Any]  # The engine checks their values.
    stream: bool
    make_responder: Callable[[Reply], WholeResponder]  # Called once all the prompts are accepted.
    ignored_fields: Sequence[str] = ()  # The body's fields that were accepted but have no effect.
    needs_vocabulary: bool = False  # The responder needs each token's bytes, in `Reply.vocabulary`.
    needs_max_model_len: bool = False
    holds_streamed_output: bool = False  # The stream's last event repeats the whole output, so it must be kept.


@dataclass(frozen=True, kw_only=True)
class Dialect:
    read_call: Callable[[Json], ApiCall]  # Raises RequestError.
    error_body: Callable[[RequestError], Json]
    generates: bool = True  # False for embedding and reranking, which take no sampling options.
    takes_images: bool = False  # Such a route accepts a larger body.


def status_of(error: RequestError) -> int:
    return 404 if error.reason in ("model_not_found", "route_not_found") else STATUSES[error.code]
