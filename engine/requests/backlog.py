"""A connection, and the events that have yet to be sent to it."""

from dataclasses import dataclass, field

from chairlift.engine.protocol import Accepted, Delta, Event, RequestId, Tokens

MAX_BACKLOG_TOKENS = 4_000_000
EVENT_TOKENS = 50  # An event takes about as much memory as this many tokens.


@dataclass(slots=True, eq=False)
class Caller:
    address: bytes
    key: str  # The name of the key that it proved, if any.
    backlog: list[Event] = field(default_factory=list)
    questions: list[RequestId] = field(default_factory=list)  # `describe` commands that came before the engine was up.

    def merge_backlog(self) -> int:
        """Join each choice's deltas, so that a reader who has paused costs little. Returns what is left, in tokens."""
        merged: list[Event] = []
        unfinished: dict[RequestId | None, dict[int, Delta]] = {}
        for event in self.backlog:
            if not isinstance(event, Delta):
                merged.append(event)
                unfinished.pop(event.id, None)
            elif event.usage is None and (earlier := unfinished.get(event.id, {}).get(event.index)):
                earlier.extend(event)
            else:  # The request's last event stays its last, and its id may then be used again.
                merged.append(event)
                unfinished.setdefault(event.id, {})[event.index] = event
                if event.usage:
                    del unfinished[event.id]
        self.backlog = merged
        return sum(map(size, merged))


def size(event: Event) -> int:
    if isinstance(event, Accepted):
        return EVENT_TOKENS + len(event.prompt_token_ids)
    return EVENT_TOKENS + (len(event.token_ids) if isinstance(event, Delta | Tokens) else 0)
