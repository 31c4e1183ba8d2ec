"""A connection and its live requests, as the frontend (the server's parent process) knows them."""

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
    """One client's connection."""

    address: bytes  # ZeroMQ's routing id.
    key: str = ""  # The name of the API key that the client authenticated with, if any.
    entries: "dict[RequestId, Entry]" = field(default_factory=dict)
    events: list[OutgoingEvent] = field(default_factory=list)  # The events that have not been sent yet.
    info_requests: list[Describe] = field(default_factory=list)  # These wait until their model has started.
    reservations: set[tuple[Hashable, str]] = field(default_factory=set)  # Its quota reservations: (tenant, name).

    @property
    def has_unfinished_work(self) -> bool:
        return bool(self.entries or self.events or self.info_requests or self.reservations)

    def tenant_of(self, command: Tokenize | Reserve) -> Hashable:
        """Whose quota applies: the API key's, else that of the command's HTTP client, else this connection's."""
        key = self.key or command.key
        return ("key", key) if key else command.tenant or self.address


class Outbox:
    """The callers that have unsent events. All engines of a server share one outbox."""

    def __init__(self) -> None:
        self.callers: set[Caller] = set()

    def post(self, caller: Caller, event: OutgoingEvent) -> None:
        caller.events.append(event)
        self.callers.add(caller)

    def take(self) -> set[Caller]:
        callers, self.callers = self.callers, set()
        return callers


@dataclass(slots=True, eq=False)
class Entry:
    """One live request, with all of its choices."""

    caller: Caller
    id: RequestId  # The id that the client chose.
    request: int  # The internal request number, for the actors and the log. Choice n is numbered `request + n`.
    tenant: Hashable
    charge: Charge  # What the request holds of its tenant's quota.
    message: Task | PackedRequest  # A task until the tokenizer has answered, and then the packed request.
    outputs: "dict[int, array[int]]"  # What the client has been sent, for each unfinished choice.
    log_fields: dict[str, object] = field(default_factory=dict)  # Added to the `request_received` events.
    asked_model: str = ""  # The model's name, as the client gave it.
    reservation: str = ""  # The name of the quota reservation that the request draws on, if there is one.
    model: str = ""  # The model's name, as the answer reports it.
    adapter_name: str = ""  # The LoRA adapter that the request asks for, if any.
    generated: int = 0  # Output tokens in all choices, including those from before the client resumed a broken stream.
    has_sent_token: bool = False  # Tokens that the request was resumed from do not count.
    cached_tokens: int = 0
    disk_cached_tokens: int = 0  # The part of `cached_tokens` that was read from the disk.
    draft_counts: dict[int, tuple[int, int]] = field(default_factory=dict)  # Each choice's (drafted, accepted).
    ended: bool = False
    cancel_deadline: Callable[[], None] | None = None

    @property
    def numbers(self) -> list[int]:
        """The request numbers of the unfinished choices."""
        return [self.request + choice for choice in self.outputs]

    @property
    def prompt_tokens(self) -> int:
        return self.message.prompt_tokens if isinstance(self.message, PackedRequest) else 0

    def resumed(self) -> PackedRequest:
        """The packed request, with all the output that the client has been sent."""
        assert isinstance(self.message, PackedRequest)
        outputs = {choice: pack_tokens(output) for choice, output in self.outputs.items()}
        return structs.replace(self.message, outputs=outputs, recovered=self.has_sent_token)
