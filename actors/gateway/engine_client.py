"""The gateway's client of the engine. All streams share it, so no request may take much of its time or memory."""

from collections import Counter
from collections.abc import Callable
from typing import Any, cast

from msgspec import Raw, msgpack, structs

from chairlift.actors.client.clients import AsyncClient
from chairlift.actors.client.decoding import EventDecoder
from chairlift.actors.client.inbox import Inbox
from chairlift.actors.gateway.calls import TOKENS_PER_FETCH
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import Accepted, Delta, EngineInfo, Event, Failure, Health, RequestId, Reserved, Tokens
from chairlift.engine.requests.backlog import RawTokens

TIMEOUT_SECONDS = 60
LARGE_FRAME_BYTES = 256 << 10
MAX_BACKLOG_BYTES = 256 << 20  # For all slow readers together.
# A stream's deltas (pieces of output) are merged as soon as this many are unread. The number is low because an HTTP
# chunk costs far more than a merge, and because only merged deltas count toward MAX_BACKLOG_BYTES.
MAX_UNMERGED_EVENTS = 2
TOO_SLOW_ERROR = RequestError("This stream has not been read, and the gateway's backlog is full.", "overloaded")
ENCODED_NONE = Raw(b"\xc0")  # In msgpack.


class PartlyDecodedDelta(Delta, tag="delta"):
    prompt_top_logprobs: Raw = ENCODED_NONE  # type: ignore[assignment]


class PartialDecoder(EventDecoder):
    """Decodes only part of a large frame, because decoding it all would stall every stream.

    A prompt's top log-probabilities stay encoded, as `Raw`. A long `Tokens` event loses its `pieces` (each token's
    bytes), which the gateway fetches in short requests instead.
    """

    def __init__(self) -> None:
        super().__init__()
        self._large_frame_decoder = msgpack.Decoder(
            list[Accepted | PartlyDecodedDelta | Failure | EngineInfo | RawTokens | Reserved | Health]
        )

    def decode(self, frame: bytes) -> list[Event]:
        if len(frame) < LARGE_FRAME_BYTES:
            return super().decode(frame)
        return [self._decode_partly(event) for event in self._large_frame_decoder.decode(frame)]

    def _decode_partly(self, event: Any) -> Event:
        match event:
            case PartlyDecodedDelta():
                delta = Delta(*structs.astuple(event))
                top_logprobs = event.prompt_top_logprobs
                delta.prompt_top_logprobs = None if top_logprobs == ENCODED_NONE else cast(Any, top_logprobs.copy())
                return delta
            case RawTokens():
                ids = msgpack.decode(event.token_ids, type=list[int])
                pieces = msgpack.decode(event.pieces, type=list[bytes]) if len(ids) <= TOKENS_PER_FETCH else []
                return Tokens(event.id, ids, pieces)
        return cast(Event, event)


class BacklogLimit:
    """Limits the unread bytes of all streams. Past the limit, the largest tenant's slowest streams are failed."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._sizes: dict[LimitedInbox, int] = {}
        self._total = 0

    def resize(self, inbox: "LimitedInbox", size: int) -> None:
        growth = size - self._sizes.pop(inbox, 0)
        self._total += growth
        if size:
            self._sizes[inbox] = size
        if growth > 0 and self._total > self._limit:
            self._make_room()

    def _make_room(self) -> None:
        by_tenant: Counter[str] = Counter()
        for inbox, size in self._sizes.items():
            by_tenant[inbox.tenant] += size
        largest_first = sorted(self._sizes, key=lambda each: (by_tenant[each.tenant], self._sizes[each]), reverse=True)
        for inbox in largest_first:
            inbox.fail_as_too_slow()
            if self._total < self._limit * 0.9:  # Free 10% more, so that we need not sort again at the next token.
                return


class LimitedInbox(Inbox):
    def __init__(self, tenant: str, limit: BacklogLimit, abort: Callable[[], None]) -> None:
        super().__init__(MAX_UNMERGED_EVENTS)
        self.tenant = tenant
        self._limit = limit
        self._abort = abort

    def fail_as_too_slow(self) -> None:
        self._abort()
        self.drop_backlog()
        self.unmerged.append(TOO_SLOW_ERROR.as_event(None))

    def _on_backlog_resized(self, size: int) -> None:
        self._limit.resize(self, size)


class GatewayClient(AsyncClient):
    _decoder_type = PartialDecoder

    def __init__(self, endpoint: str, max_backlog_bytes: int = MAX_BACKLOG_BYTES) -> None:
        super().__init__(endpoint, TIMEOUT_SECONDS)
        self._backlog_limit = BacklogLimit(max_backlog_bytes)
        self._connection.connect()  # Later, the socket's file may be gone, or the descriptors used up.

    def on_another_connection(self) -> "GatewayClient":
        """The engine reads its connections in turn, so commands on one do not wait behind those on another."""
        other = GatewayClient(self.endpoint)
        other._backlog_limit = self._backlog_limit
        return other

    def _new_inbox(self, id: RequestId) -> Inbox:
        return LimitedInbox(self._key_name or self._tenant, self._backlog_limit, lambda: self._connection.abort(id))
