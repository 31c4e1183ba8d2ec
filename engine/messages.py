"""What the actors say to each other. Requests go by the frontend's numbers.

frontend -Submit-> tokenizer -Encoded-> scheduler -Generated-> detokenizer -Texts-> frontend
                                 Step |   ^ StepResult
                                      executor

`Encoded` travels on round the whole ring, so each actor hears of a request before any of its tokens. One with a
grammar goes by way of the executor, which compiles it. Each choice has a number of its own, counted on from its
request's, and past the frontend it is a request like any other.
"""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Raw, Struct, field

from chairlift.engine.protocol import Delta, Failure, FinishReason, Options, Tokens, TopLogprobs

Logprob = tuple[float, TopLogprobs]  # A token's log-probability, and the likeliest in its place.
UNSURE_TOKENS = 16  # Two steps of drafts can put a sequence this far ahead of what is known of it.


class Message(Struct, tag=True, array_like=True, gc=False):
    pass


class TokenizeTask(Message):
    """Asks only for a prompt's tokens."""

    request: int
    prompt: Raw
    options: Raw


class GenerateTask(Message):
    request: int
    prompt: Raw
    options: Raw
    seed: int  # For a request that gives none.
    choices: int = 1  # The request numbers that have been set aside for it.
    tenant: int = 0
    key: str = ""


Task = TokenizeTask | GenerateTask


class Thinking(Struct, frozen=True, array_like=True):
    start: int  # Token ids.
    end: int
    state: Literal["open", "possible"]  # At the end of the prompt.
    syntax: str = "think"
    line_breaks: list[int] = []  # The tokens of the blank line that templates write after the end.


class Rules(Struct, frozen=True, array_like=True):
    """What the tokenizer has worked out about the form of the output."""

    eos_token_ids: list[int] = []
    grammar: str | None = None  # In llguidance's Lark syntax.
    thinking: Thinking | None = None
    tool_format: str | None = None
    checked_tools: list[str] = []  # Those whose calls are checked against their schemas at the end.
    checked_answer: str | None = None  # The answer's schema as JSON, if the grammar holds only a part of it.


class Encoded(Message):
    """A checked request. After a restart it is sent again, with the output that its client already has."""

    request: int
    tenant: int
    prompt: Sequence[int]
    options: Options
    rules: Rules = Rules()
    outputs: dict[int, list[int]] = field(default_factory=lambda: {0: []})  # For each choice that is unfinished.
    key: str = ""
    recovered: bool = False
    finished_tokens: int = 0  # The output of choices that had finished before the client resumed.

    @property
    def next_stop(self) -> str:
        return "executor" if self.rules.grammar else "scheduler"


class Tokenized(Message):
    request: int
    tokens: Tokens


class Failed(Message):
    request: int
    failure: Failure


class Abort(Message):
    request: int
    reason: FinishReason


class NewRequest(Struct, array_like=True, gc=False):
    """A sequence takes a row."""

    row: int
    tokens: list[int]
    computed: int  # Those that are already in the cache.
    options: Options
    rules: Rules = Rules()
    generated: int = 0  # The last of the tokens that are output, not prompt.
    choice: int = 0
    score_from: int | None = None  # The first position whose logits are wanted, to score the prompt.


class Step(Message):
    """What has changed, then what to compute. A row samples when its last token is computed."""

    number: int
    new_requests: list[NewRequest]
    blocks: list[tuple[int, int, int, int]]  # row, cache group, index in its block table, block
    decodes: list[int]  # Rows that compute their last token.
    chunks: list[tuple[int, int]]  # row, tokens
    draft_budget: dict[int, int] = {}  # Decoding rows that may also check this many drafted tokens,
    min_acceptance: list[float] = []  # and the chance of acceptance that makes each of those worth its cost.


class StepResult(Message):
    number: int
    tokens: list[list[int]]  # For each decode, then each chunk.
    seconds: float  # The device's time in this step,
    idle_seconds: float  # and between the last step and this one.
    ended: float  # When the executor saw it end, in Unix time.
    scores: dict[int, list[Logprob]] = {}  # By index into `tokens`, where they were asked for.
    prompt_scores: dict[int, list[Logprob]] = {}
    broken: list[int] = []  # Indices of rows from which nothing could be drawn.
    drafted: int = 0


class Generated(Message):
    """One step's tokens. The maps are by request."""

    requests: list[int] = []
    tokens: list[list[int]] = []
    finished: dict[int, FinishReason] = {}
    scores: dict[int, list[Logprob]] = {}
    prompt_scores: dict[int, list[Logprob]] = {}
    cached_tokens: dict[int, int] = {}


class Texts(Message):
    deltas: list[Delta]  # Their ids are still the engine's numbers.
    cached_tokens: dict[int, int]


class Report(Message):
    """The scheduler's latest log events, for the metrics."""

    events: list[tuple[str, dict[str, Any]]]


class CacheGroup(Struct, frozen=True):
    """The layers that keep one kind of cache. They share a block table."""

    kind: Literal["full", "window", "state"]
    window: int | None = None
    blocks: int = 0

    def quota(self, length: int, block_size: int) -> int:
        """The most blocks that a sequence of up to this length holds, apart from those of a long chunk."""
        if self.window is None:
            return 3  # A snapshot that waits for its last token, the state that is read, and the one that is written.
        return min(-(-length // block_size), -(-(self.window + UNSURE_TOKENS) // block_size) + 2)

    def headroom(self, capacity: "Capacity") -> int:
        """The blocks that all of a step's chunks can take beyond that."""
        return capacity.max_num_batched_tokens // capacity.block_size if self.window else 0


class Capacity(Message):
    """What the executor has room for. It goes to the scheduler, and from there to the frontend."""

    device: str
    blocks: int
    block_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    can_draft: bool = False
    groups: list[CacheGroup] = []  # Beside full attention, which `blocks` is for.
    kernels: str = ""  # For people: which were chosen.

    @property
    def blocks_by_group(self) -> list[int]:
        return [self.blocks, *(group.blocks for group in self.groups)]

    @property
    def max_samples(self) -> int:
        """Rows of logits in a step. Drafts and scored prompts need more than one for a sequence."""
        return min(self.max_num_batched_tokens, max(self.max_num_seqs, 64))

    @property
    def longest_sequence(self) -> int:
        """A sequence's last token is never computed, so it needs no slot."""
        return min(self.max_model_len, self.blocks * self.block_size + 1)


class Ready(Message):
    """The actor has joined this epoch, and holds no request."""

    actor: str


class CannotStart(Message):
    reason: str


AnyMessage = (
    Task | Encoded | Tokenized | Failed | Abort | Step | StepResult | Generated | Texts | Report | Capacity | Ready
    | CannotStart
)  # fmt: skip
