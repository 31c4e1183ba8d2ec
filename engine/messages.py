"""What the actors say to each other.

    frontend -Task-> tokenizer -Checked-> frontend
    frontend -PackedRequest-> scheduler -Generated-> detokenizer -Texts-> frontend
                         Step |   ^ StepResult
                              executor

Requests go by the frontend's numbers. Each choice has a number of its own, counted on from its request's, and the
scheduler runs it as a sequence of its own.
"""

from typing import Any, Literal

from msgspec import Raw, Struct

from chairlift.engine.encoded import OutputRules, PackedRequest, SharedOptions
from chairlift.engine.protocol import Delta, Failure, FinishReason, Options, TopLogprobs

Logprob = tuple[float, TopLogprobs]  # A token's log-probability, and the likeliest tokens in its place.

NO_REQUEST = 0  # Requests are numbered from 1.
MAX_UNVERIFIED_TOKENS = 16  # Two steps of drafts can put a sequence this far ahead of its known tokens.


class Message(Struct, tag=True, array_like=True, gc=False):
    """`PackedRequest` is one too."""


class TokenizeTask(Message):
    """Asks only for a prompt's tokens."""

    request: int
    prompt: Raw
    options: Raw
    light: bool = False  # It is short and has no schema, so it cannot take long.


class GenerateTask(Message):
    request: int
    prompt: Raw
    options: Raw
    seed: int  # For a request that gives none.
    choices: int = 1  # The request numbers that have been set aside for it.
    tenant: int = 0
    key: str = ""
    light: bool = False


Task = TokenizeTask | GenerateTask


class Checked(Message):
    """The answer to a `GenerateTask`. The raw fields are for the client, so the frontend never decodes them."""

    packed: PackedRequest
    prompt_token_ids: Raw
    options: Raw
    finished_tokens: int = 0


class PackedTokens(Message):
    """The answer to a `TokenizeTask`."""

    request: int
    token_ids: Raw
    pieces: Raw


class Failed(Message):
    request: int
    failure: Failure


class Abort(Message):
    requests: list[int]
    reason: FinishReason


class LoadGrammar(Message):
    """Compile a sequence's grammar and follow its output, outside any step. The scheduler admits it afterwards."""

    request: int
    sampling: SharedOptions
    output: bytes


class GrammarLoaded(Message):
    request: int


class DropGrammar(Message):
    """The sequence has ended without being admitted."""

    request: int


class LoadAdapter(Message):
    """Read a LoRA adapter into a slot, outside any step. The scheduler admits the adapter's requests afterwards."""

    adapter_path: str
    slot: int


class AdapterLoaded(Message):
    adapter_path: str
    succeeded: bool


class SlottedAdapter(Struct, array_like=True, gc=False):
    """A LoRA adapter, and the slot that it has been read into."""

    adapter_path: str
    slot: int


class NewRequest(Struct, array_like=True, gc=False):
    """A sequence takes a row."""

    row: int
    tokens: list[int]
    computed: int  # Those that are already in the cache.
    options: Options
    rules: OutputRules = OutputRules()
    generated: int = 0  # The last of the tokens that are output, not prompt.
    choice: int = 0
    prompt_logprobs_from: int | None = None  # The first position whose logits are wanted, for prompt log-probabilities.
    request: int = 0
    adapter: SlottedAdapter | None = None


class DraftWork(Struct, array_like=True, gc=False):
    """What the draft model computes at the start of a step."""

    chunks: list[tuple[int, int, int]]  # row, first position, tokens: for sequences that it is still catching up with
    rows: dict[int, int]  # Those that it follows to their last token and drafts for, with the tokens in its cache.
    acceptance: float  # How often its guesses have been right.
    min_gain: float  # One more pass of it is worth its time if it adds this many tokens to the step.


class DraftPass(Struct, array_like=True, gc=False):
    """One forward pass of the draft model."""

    tokens: int
    rows: int
    seconds: float


class Step(Message):
    """What has changed, then what to compute. A row samples when its last token is computed."""

    number: int
    new_requests: list[NewRequest]
    blocks: list[tuple[int, int, int, int]]  # row, cache group, index in its block table, block
    decodes: list[int]  # Rows that compute their last token.
    chunks: list[tuple[int, int]]  # row, tokens
    draft_budget: dict[int, int] = {}  # Decoding rows that may also check this many drafted tokens,
    min_acceptance: list[float] = []  # and the chance of acceptance that makes each of those worth its cost.
    draft_work: DraftWork | None = None
    min_batch_gain: float = 0.0  # The tokens that the batch's drafts must gain to pay for making a GPU wait once.


class StepResult(Message):
    number: int
    tokens: list[list[int]]  # For each decode, then each chunk.
    seconds: float  # The device's time in this step, apart from `draft_passes`,
    idle_seconds: float  # and between the last step and this one.
    ended: float  # When the executor saw it end, in Unix time.
    logprobs: dict[int, list[Logprob]] = {}  # By index into `tokens`, where they were asked for.
    prompt_logprobs: dict[int, list[Logprob]] = {}
    prompt_ranks: dict[int, list[int]] = {}
    broken: list[int] = []  # Indices of rows from which nothing could be drawn, or whose request has failed.
    draft_lengths: dict[int, int] = {}  # By index into `tokens`: the drafted tokens that were checked.
    draft_passes: list[DraftPass] = []
    right_guesses: int = 0  # Of the draft model, at the positions that this step has settled.
    wrong_guesses: int = 0
    failures: dict[int, Failure] = {}  # By request number: why a row is broken, where the executor knows.
    pooled: dict[int, bytes] = {}  # By index into `tokens`: the embedding or the score of a prompt that is complete.

    @property
    def drafted(self) -> int:
        return sum(self.draft_lengths.values())


class Running(Message):
    """These sequences have just been admitted. Only such a one can be to blame for a crash."""

    requests: list[int]


class PromptLogprobs(Struct, array_like=True, gc=False):
    """A whole prompt's, as the client will get them. They can be megabytes, so no actor decodes them."""

    logprobs: Raw
    top_logprobs: Raw  # Nil if they were not asked for.
    ranks: Raw


class Generated(Message):
    """One step's tokens. The maps are by sequence."""

    requests: list[int] = []
    tokens: list[list[int]] = []
    positions: list[int] = []  # Where each one's tokens go in its output.
    finished: dict[int, FinishReason] = {}
    drafted: dict[int, int] = {}  # The draft tokens that the step checked.
    logprobs: dict[int, list[Logprob]] = {}
    # What comes with a sequence's first token. `begun` has an output for just those choices.
    begun: list[PackedRequest] = []
    prompt_logprobs: dict[int, PromptLogprobs] = {}
    cached_tokens: dict[int, int] = {}
    # Sequences that end without a token.
    pooled: dict[int, bytes] = {}
    failed: list[Failed] = []
    aborted: list[int] = []
    serial: int = 0  # Counts these messages. The scheduler keeps each one until it is `Delivered`.


class CheckedDraft(Struct, array_like=True, gc=False):
    request: int
    drafted: int
    accepted: int  # Only the tokens that reach the client count, so not those after a stop string.


class Texts(Message):
    """The detokenizer's output. Its ids are still the engine's numbers."""

    replay: int  # The number of the `Replay` that this detokenizer started from.
    done_serial: int = 0  # Every `Generated` up to this one has been dealt with.
    deltas: list[Delta] = []
    prompt_logprobs: dict[int, PromptLogprobs] = {}
    cached_tokens: dict[int, int] = {}
    drafts: list[CheckedDraft] = []
    stopped: list[int] = []  # Ended by a stop string, which the scheduler does not know.
    failed: list[Failed] = []


class Delivered(Message):
    serial: int


class Replay(Message):
    """Starts a detokenizer. The scheduler passes it on, and then sends again each `Generated` after `serial`."""

    number: int
    serial: int
    streams: list[PackedRequest]  # With the output that clients have been sent.
    skipped: list[int]  # Sequences that have crashed a detokenizer.


class Report(Message):
    """The scheduler's latest log events, for the metrics."""

    events: list[tuple[str, dict[str, Any]]]


class CacheGroup(Struct, frozen=True):
    """The layers that keep one kind of cache. They share a block table."""

    kind: Literal["full", "window", "state"]
    window: int | None = None
    blocks: int = 0

    @property
    def is_recurrent(self) -> bool:
        """Whether a block holds one state for all earlier tokens. Such a cache cannot be rewound to drop a token."""
        return self.kind == "state"

    def quota(self, length: int, block_size: int) -> int:
        """The most blocks that a sequence of up to this length holds, apart from those of a long chunk."""
        if self.window is None:
            # A snapshot that waits for its last token, the state that is read, and those that may be written.
            return 2 + -(-MAX_UNVERIFIED_TOKENS // block_size)
        whole_sequence = -(-length // block_size)
        window_only = -(-(self.window + MAX_UNVERIFIED_TOKENS) // block_size) + 2
        return min(whole_sequence, window_only)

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
    draft_cache: Literal["paged", "recurrent"] | None = None  # What the draft model keeps, if there is one.
    bidirectional: bool = False  # An encoder takes each prompt whole, in one step, and caches nothing.

    @property
    def blocks_by_group(self) -> list[int]:
        return [self.blocks, *(group.blocks for group in self.groups)]

    @property
    def has_recurrent_cache(self) -> bool:
        return any(group.is_recurrent for group in self.groups)

    @property
    def max_samples(self) -> int:
        """Rows of logits in a step. Drafts and prompt log-probabilities need more than one for a sequence."""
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
    Task
    | Checked
    | PackedTokens
    | PackedRequest
    | Failed
    | Abort
    | LoadGrammar
    | GrammarLoaded
    | DropGrammar
    | LoadAdapter
    | AdapterLoaded
    | Step
    | StepResult
    | Running
    | Generated
    | Texts
    | Delivered
    | Replay
    | Report
    | Capacity
    | Ready
    | CannotStart
)
