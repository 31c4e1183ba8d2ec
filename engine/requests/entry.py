"""A connection and its live requests, as the frontend knows them."""

from array import array
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from msgspec import structs

from chairlift.engine.encoded import PackedRequest, pack_tokens
from chairlift.engine.messages import Task
from chairlift.engine.protocol import Describe, RequestId, Reserve, Tokenize
from chairlift.engine.requests.backlog import OutgoingEvent
from chairlift.engine.requests.quotas import Charge


@dataclass(slots=True, eq=False)
class Caller:
    address: bytes
    key: str = ""  # The name of the key that it proved, if any.
    entries: "dict[RequestId, Entry]" = field(default_factory=dict)
    events: list[OutgoingEvent] = field(default_factory=list)  # New since the last send.
    info_requests: list[Describe] = field(default_factory=list)  # They wait until their model is up.
    reservations: set[tuple[Hashable, str]] = field(default_factory=set)  # Each one's tenant and name.

    @property
    def is_waiting(self) -> bool:
        return bool(self.entries or self.events or self.info_requests or self.reservations)

    def tenant_of(self, command: Tokenize | Reserve) -> Hashable:
        key = self.key or command.key
        return ("key", key) if key else command.tenant or self.address


class Outbox:
    """The callers that have something to be sent. All engines of a server share it."""

    def __init__(self) -> None:
        self.callers: set[Caller] = set()

    def post(self, caller: Caller, event: OutgoingEvent) -> None:
        caller.events.append(event)
        self.callers.add(caller)

    def take(self) -> set[Caller]:
        callers = self.callers
        self.callers = set()
        return callers


@dataclass(slots=True, eq=False)
class Entry:
    caller: Caller
    id: RequestId  # The client's own.
    request: int
    tenant: Hashable
    charge: Charge
    message: Task | PackedRequest  # Before and after the tokenizer.
    outputs: "dict[int, array[int]]"  # What the client has been sent, for each unfinished choice.
    log_fields: dict[str, object] = field(default_factory=dict)  # For its `request_received` events.
    asked_model: str = ""
    reservation: str = ""  # The name of the room that may be held for it.
    model: str = ""  # The name that its answer carries.
    adapter_name: str = ""  # The name of the LoRA adapter that it asks for, if any.
    generated: int = 0  # In all choices, those that finished before the client resumed included.
    streaming: bool = False  # This engine has sent it a token.
    cached_tokens: int = 0
    draft_counts: dict[int, tuple[int, int]] = field(default_factory=dict)  # By sequence: drafted, and accepted.
    ended: bool = False
    cancel_deadline: Callable[[], None] | None = None

    @property
    def numbers(self) -> list[int]:
        """Of its unfinished choices."""
        return [self.request + choice for choice in self.outputs]

    @property
    def prompt_tokens(self) -> int:
        return self.message.prompt_tokens if isinstance(self.message, PackedRequest) else 0

    def resumed(self) -> PackedRequest:
        """The request from where its client last heard of it."""
        assert isinstance(self.message, PackedRequest)
        outputs = {choice: pack_tokens(output) for choice, output in self.outputs.items()}
        return structs.replace(self.message, outputs=outputs, recovered=self.streaming)
