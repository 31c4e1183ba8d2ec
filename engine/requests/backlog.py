"""The queue of events for a client that reads more slowly than they are generated."""

from collections import deque
from collections.abc import Sized
from typing import Any

from msgspec import Raw, Struct

from chairlift.engine.protocol import Delta, Event, RequestId

# Rough sizes in memory, as Python objects.
EVENT_BYTES = 300
TOKEN_BYTES = 40
TOP_LOGPROB_BYTES = 120
MAX_MERGED_BYTES = 256 << 10  # A larger merged delta would take long to encode.


class RawAccepted(Struct, tag="accepted"):
    """An `Accepted` event whose large fields stay in msgpack."""

    id: RequestId
    request: int
    prompt_token_ids: Raw
    options: Raw
    model: str = ""


class RawTokens(Struct, tag="tokens"):
    """A `Tokens` event whose large fields stay in msgpack."""

    id: RequestId
    token_ids: Raw
    pieces: Raw


OutgoingEvent = Event | RawAccepted | RawTokens


class QueuedEvent(Struct, gc=False):
    event: Any
    bytes: int


class Backlog:
    """A queue of events. To save memory, a choice's new delta (a piece of output) is merged into its queued delta."""

    def __init__(self) -> None:
        self.bytes = 0
        self._events: deque[QueuedEvent] = deque()
        # The queued delta that can still be extended, for each request id and choice.
        self._open_deltas: dict[RequestId | None, dict[int, QueuedEvent]] = {}

    def __len__(self) -> int:
        return len(self._events)

    def put(self, event: OutgoingEvent) -> None:
        size = estimate_bytes(event)
        # A delta with `usage` ends its request. Merging stops there, because a new request may reuse the id.
        if type(event) is not Delta or event.usage:
            self._open_deltas.pop(event.id, None)
            self._append(QueuedEvent(event, size))
            return
        choices = self._open_deltas.get(event.id)
        earlier = choices.get(event.index) if choices else None
        if earlier and earlier.bytes < MAX_MERGED_BYTES:
            earlier.event.extend(event)
            earlier.bytes += size - EVENT_BYTES
            self.bytes += size - EVENT_BYTES
        else:
            queued = QueuedEvent(event, size)
            self._open_deltas.setdefault(event.id, {})[event.index] = queued
            self._append(queued)

    def pop(self) -> OutgoingEvent:
        queued = self._events.popleft()
        event: OutgoingEvent = queued.event
        self.bytes -= queued.bytes
        choices = self._open_deltas.get(event.id, {})
        if type(event) is Delta and choices.get(event.index) is queued:
            del choices[event.index]
            if not choices:
                del self._open_deltas[event.id]
        return event

    def pop_up_to(self, max_bytes: int) -> list[OutgoingEvent]:
        """Remove and return the oldest events, up to about this many bytes."""
        events = []
        bytes_to_keep = self.bytes - max_bytes
        while self._events and self.bytes > bytes_to_keep:
            events.append(self.pop())
        return events

    def _append(self, queued: QueuedEvent) -> None:
        self._events.append(queued)
        self.bytes += queued.bytes


def estimate_bytes(event: OutgoingEvent) -> int:
    if type(event) is Delta:
        content = len(event.text) + len(event.reasoning) + len(event.pooled) + TOKEN_BYTES * len(event.token_ids)
        if event.logprobs:
            content += _logprob_bytes(event.logprobs, event.top_logprobs)
        if event.prompt_logprobs:
            content += _logprob_bytes(event.prompt_logprobs, event.prompt_top_logprobs)
        return EVENT_BYTES + content
    fields = (getattr(event, name) for name in event.__struct_fields__)
    return EVENT_BYTES + sum(len(each) for each in fields if isinstance(each, Sized))


def _logprob_bytes(logprobs: Sized, top_logprobs: list[list[tuple[int, float]]] | Raw | None) -> int:
    if isinstance(top_logprobs, Raw):
        return len(logprobs) + len(top_logprobs)
    top_count = len(top_logprobs[0]) if top_logprobs else 0
    return len(logprobs) * (TOKEN_BYTES + TOP_LOGPROB_BYTES * top_count)
