"""Events that wait for a slow reader."""

from collections import deque
from collections.abc import Sized

from msgspec import Raw, Struct

from chairlift.engine.protocol import Delta, Event, RequestId

# Roughly what each takes as Python objects.
EVENT_BYTES = 300
TOKEN_BYTES = 40
TOP_LOGPROB_BYTES = 120
MAX_MERGED_BYTES = 256 << 10  # So that no delta takes long to encode.


class RawAccepted(Struct, tag="accepted"):
    """An `Accepted` as the frontend holds it."""

    id: RequestId
    request: int
    prompt_token_ids: Raw
    options: Raw


class RawTokens(Struct, tag="tokens"):
    """A `Tokens` as the frontend holds it."""

    id: RequestId
    token_ids: Raw
    pieces: Raw


OutgoingEvent = Event | RawAccepted | RawTokens


class Backlog:
    """A queue of events in which a choice's new delta joins the one that is waiting, and so takes little memory."""

    def __init__(self) -> None:
        self.bytes = 0
        self._events: deque[OutgoingEvent] = deque()
        self._open_deltas: dict[RequestId | None, dict[int, Delta]] = {}  # The last of each choice, by request.

    def __len__(self) -> int:
        return len(self._events)

    def put(self, event: OutgoingEvent) -> None:
        self.bytes += memory_of(event)
        if type(event) is not Delta or event.usage:  # A request's last event stays last. Its id may then be reused.
            self._open_deltas.pop(event.id, None)
            self._events.append(event)
            return
        choices = self._open_deltas.setdefault(event.id, {})
        earlier = choices.get(event.index)
        if earlier and memory_of(earlier) < MAX_MERGED_BYTES:
            earlier.extend(event)
            self.bytes -= EVENT_BYTES
        else:
            choices[event.index] = event
            self._events.append(event)

    def pop(self) -> OutgoingEvent:
        event = self._events.popleft()
        self.bytes -= memory_of(event)
        choices = self._open_deltas.get(event.id, {})
        if type(event) is Delta and choices.get(event.index) is event:
            del choices[event.index]
            if not choices:
                del self._open_deltas[event.id]
        return event

    def pop_up_to(self, size: int) -> list[OutgoingEvent]:
        """The oldest events, until they hold about this many bytes."""
        events = []
        remaining = self.bytes - size
        while self._events and self.bytes > remaining:
            events.append(self.pop())
        return events


def memory_of(event: OutgoingEvent) -> int:
    if type(event) is Delta:
        content = len(event.text) + len(event.reasoning) + TOKEN_BYTES * len(event.token_ids)
        content += _logprob_bytes(event.logprobs, event.top_logprobs)
        content += _logprob_bytes(event.prompt_logprobs, event.prompt_top_logprobs)
        return EVENT_BYTES + content
    fields = (getattr(event, name) for name in event.__struct_fields__)
    return EVENT_BYTES + sum(len(each) for each in fields if isinstance(each, Sized))


def _logprob_bytes(logprobs: Sized | None, top_logprobs: list[list[tuple[int, float]]] | Raw | None) -> int:
    if not logprobs:
        return 0
    if isinstance(top_logprobs, Raw):
        return len(logprobs) + len(top_logprobs)
    listed = len(top_logprobs[0]) if top_logprobs else 0
    return len(logprobs) * (TOKEN_BYTES + TOP_LOGPROB_BYTES * listed)
