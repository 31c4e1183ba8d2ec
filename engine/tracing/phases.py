"""One request as the log shows it, and the phases that it goes through."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple


class Phase(enum.Enum):
    """The values are shown to users, and mostly begin with the process that holds the request.

    They say "slot" for what the code calls a row: a request's place in the batch.
    """

    GATEWAY = "gateway: reading the call and passing it on"
    TOKENIZER = "tokenizer: checking and encoding"
    TO_SCHEDULER = "on its way to the scheduler"
    WAITING = "scheduler: waiting in the queue"
    PAUSED = "scheduler: in a slot, waiting for its next chunk"
    TOWER = "executor: encoding its images"
    PROMPT = "executor: prompt chunks"
    DECODING = "executor: decoding"
    PREEMPTED = "scheduler: preempted"
    LOADING = "frontend: engine loading"
    RECOVERY = "frontend: engine restarting"
    DETOKENIZER = "detokenizer: the last text"
    FRONTEND = "frontend: the last event"


COMPLETE_OUTCOMES = ("stop", "length", "tool_calls")
PHASES_IN_BATCH = (Phase.TOWER, Phase.PROMPT, Phase.DECODING, Phase.PAUSED)
OUTAGES = (Phase.LOADING, Phase.RECOVERY)
QUEUED = (Phase.WAITING, Phase.PREEMPTED, *OUTAGES)


class Transition(NamedTuple):
    time: float  # When the request enters the phase.
    phase: Phase
    row: int  # The request's row in the batch. It is meaningful only in the phases of PHASES_IN_BATCH.


class PhaseSpan(NamedTuple):
    phase: Phase
    start: float
    end: float
    row: int


class TokenCounts(NamedTuple):
    """Output tokens, and speculative decoding's draft tokens: those proposed, and those accepted."""

    output: int = 0
    drafted: int = 0
    accepted: int = 0


NO_TOKENS = TokenCounts()


@dataclass(slots=True)
class TracedRequest:
    """A field that may be None is None until the log has shown that event."""

    number: int  # NO_REQUEST if the request was refused before it got a number.
    transitions: list[Transition] = field(default_factory=list)  # In the log's order, which is not chronological.
    row: int = 0  # Its latest row in the batch.
    tenant: int = 0
    key: str = ""  # The name of the client's API key.
    request_id: str = ""
    response_id: str = ""
    priority: int = 0
    prompt_tokens: int = 0
    max_tokens: int = 0
    cached_at_admission: int | None = None  # Prefix cache hits when first admitted. Later hits are its own blocks.
    cached_at_first_token: int | None = None  # Prompt tokens found in the prefix cache, as the frontend logged them.
    disk_cached_tokens: int = 0  # The part of the cached tokens that was read from the disk.
    disk_waits: tuple[tuple[float, float], ...] = ()  # When each wait for the disk began and ended.
    output_tokens: int = 0
    computed: TokenCounts = NO_TOKENS  # The scheduler's counts, which may include tokens after a stop string.
    delivered_drafts: tuple[int, int] | None = None  # (drafted, accepted) tokens, as in the client's usage.
    preemptions: int = 0
    received: float | None = None  # This field and the next five are Unix times.
    encoded: float | None = None
    admissible_at: float | None = None  # When it was in the queue, with its grammar compiled if it has one.
    admitted: float | None = None  # When its first step began.
    first_token: float | None = None
    ended: float | None = None
    reason: str = "unfinished"

    @property
    def cached_tokens(self) -> int | None:
        """The tokens found in the prefix cache. The frontend's count is used if the scheduler's is missing."""
        if self.cached_at_admission is not None:
            return self.cached_at_admission
        return self.cached_at_first_token

    @property
    def client_usage(self) -> TokenCounts:
        """The counts in the client's usage. An older log lacks its draft counts, so the scheduler's stand in."""
        return TokenCounts(self.output_tokens, *(self.delivered_drafts or self.computed[1:]))

    def enter(self, phase: Phase, time: float) -> None:
        self.transitions.append(Transition(time, phase, self.row))


def spans_between(transitions: list[Transition], end: float) -> list[PhaseSpan]:
    """Each phase lasts until the next begins, and the last one until `end`."""
    ordered = sorted((each for each in transitions if each.time < end), key=lambda each: each.time)
    ends = [each.time for each in ordered[1:]] + [end]
    spans: list[PhaseSpan] = []
    for transition, until in zip(ordered, ends, strict=False):
        if spans and continues_phase(spans[-1].phase, transition.phase):
            spans[-1] = spans[-1]._replace(end=until)
        elif until > transition.time:
            spans.append(PhaseSpan(transition.phase, transition.time, until, transition.row))
    return spans


def continues_phase(phase: Phase, following: Phase) -> bool:
    """Whether a request stays in `phase`, despite an event that would normally begin `following`."""
    if phase in OUTAGES:  # After a restart, older requests are sent again first. Waiting for them counts too.
        return following in (phase, Phase.TO_SCHEDULER)
    # After a stop string the scheduler is the last to learn of the end, so its events come too late to count.
    return phase is Phase.FRONTEND
