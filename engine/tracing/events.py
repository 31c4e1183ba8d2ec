"""One line of the engine's log, parsed. `docs/tracing.md` says which event has which fields."""

import codecs
from collections.abc import Iterable, Iterator

import msgspec

from chairlift.engine.errors import ChairliftError

LOG_FORMAT = 1


class LogEvent(msgspec.Struct, omit_defaults=True, gc=False):
    ts: float
    actor: str  # The engine process that wrote the line, such as "scheduler".
    event: str
    run: str = ""  # A random id of the engine instance. Several engines can share one log.
    format: int = 0  # The version of the log's format.
    # The engine
    model: str = ""
    served_name: str = ""
    policy: str = ""
    device: str = ""
    blocks: int = 0
    block_size: int = 0
    max_num_seqs: int = 0
    max_num_batched_tokens: int = 0
    name: str = ""  # The name of the actor that died.
    contained: bool = False  # True if the scheduler kept its running requests despite that actor's death.
    # A request
    request: int = 0
    tenant: int = 0  # The number of the client or user, for fair scheduling.
    key: str = ""  # The name of the client's API key.
    request_id: str = ""
    response_id: str = ""
    gateway_seconds: float = 0.0  # The request's time in the HTTP server, before it reached the engine.
    priority: int = 0
    prompt_tokens: int = 0
    max_tokens: int = 0
    cached_tokens: int | None = None  # Prefix cache hits. Older logs omit this field from `request_first_token`.
    disk_cached_tokens: int = 0  # The part of `cached_tokens` that was read from the disk.
    output_tokens: int = 0
    drafts: tuple[int, int] | None = None  # (drafted, accepted) tokens, as in the client's usage. Not in older logs.
    row: int = 0  # The request's place in the running batch.
    reason: str = ""
    # A step
    step: int = 0
    ended: float = 0.0  # The Unix time of the step's end.
    seconds: float = 0.0
    idle_seconds: float = 0.0  # The pause between the previous step and this one.
    decodes: int = 0  # The sequences that decode in this step.
    chunks: list[tuple[int, int, int]] = []  # Each prefill chunk: request, token count, 1 if it ends the prompt.
    generated: int = 0  # The output tokens that the step made.
    drafted: int = 0
    accepted: int | list[int] = 0  # Accepted draft tokens: a request's total, or a count for each draft of a step.
    draft_seconds: float = 0.0
    tower_seconds: float = 0.0  # The vision tower's part of `seconds`. The tower runs at the start of the step.
    tower_requests: list[int] = []  # The requests whose images the tower worked on.
    tokens: int = 0  # The tokens that the step computed, of prompts and outputs alike.
    context: int = 0  # The KV cache positions that were read, summed over sequences.
    pairs: int = 0  # The query-key pairs that attention computed for prompt tokens and draft tokens.
    blocked_by: str = ""  # What kept the next waiting request out of the step. Older logs do not say.
    waiting: int = 0
    running: int = 0
    held_slots: int = 0  # Token positions in the KV cache that running requests hold.
    cached_slots: int = 0  # Positions that only the prefix cache keeps.
    empty_slots: int = 0  # Positions that running requests hold, but have not yet filled.

    @property
    def accepted_tokens(self) -> int:
        return self.accepted if isinstance(self.accepted, int) else sum(self.accepted)


def parse_events(lines: Iterable[bytes]) -> Iterator[LogEvent | None]:
    """None stands for a line that is not an event, such as the half line that ends a growing or truncated log."""
    decode = msgspec.json.Decoder(LogEvent).decode
    for line in lines:
        try:
            event = decode(line.removeprefix(codecs.BOM_UTF8))
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
            if line.strip():
                yield None
            continue
        if event.format > LOG_FORMAT:
            raise ChairliftError(f"This log has format {event.format}, and needs a newer Chairlift.")
        yield event
