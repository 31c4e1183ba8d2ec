"""The messages between the engine's processes, which are called actors.

    frontend -Task-> tokenizer -Checked-> frontend
    frontend -PackedRequest-> scheduler -Generated-> detokenizer -Texts-> frontend
                         Step |   ^ StepResult
                              executor

The frontend numbers the requests. Choice n of a request has the request's number plus n, and the scheduler runs each
choice as a sequence of its own. A row is a running sequence's index in the executor's tables. A tile is a rectangle of
an image that the vision tower encodes as a whole. A `Raw` field is still in msgpack.
"""

from typing import Any, Literal

from msgspec import Raw, Struct

from chairlift.engine.disk_messages import DiskMessage
from chairlift.engine.encoded import OutputRules, PackedRequest, PromptImage, SharedOptions, Tile
from chairlift.engine.protocol import Delta, Failure, FinishReason, Options, TopLogprobs

Logprob = tuple[float, TopLogprobs]  # A token's log-probability, and the likeliest tokens in its place.
# A draft model has a paged or a recurrent cache of its own. A draft head's cache is a part of the model's blocks.
DraftCacheKind = Literal["paged", "recurrent", "head"]

NO_REQUEST = 0  # Requests are numbered from 1.
MAX_DRAFT_TOKENS = 15  # The longest draft for one row in one step.
MAX_GUESSED_TOKENS = 7  # A draft model or head guesses only this far. Repeated or forced text may make a draft longer.
# Two steps can be in flight. A decoding sequence has at most this many tokens in them.
MAX_UNVERIFIED_TOKENS = 2 * (1 + MAX_DRAFT_TOKENS)


class Message(Struct, tag=True, array_like=True, gc=False):
    """The base of every message apart from `PackedRequest`."""


class TokenizeTask(Message):
    """Asks only for a prompt's tokens."""

    request: int
    prompt: Raw
    options: Raw
    light: bool = False  # The prompt is short and has no schema, so the task cannot take long.
    key: str = ""  # The name of the client's API key.
    has_images: bool = False


class GenerateTask(Message):
    """Asks the tokenizer to encode a prompt, and to check the options against the model."""

    request: int
    prompt: Raw
    options: Raw
    seed: int  # Used if the request gives no seed.
    choices: int = 1  # How many request numbers have been set aside for the request.
    tenant: int = 0
    key: str = ""
    light: bool = False  # As in `TokenizeTask`.
    brief_accepted: bool = False  # The client wants only the numeric and boolean options echoed back to it.
    has_images: bool = False


Task = TokenizeTask | GenerateTask


class Checked(Message):
    """The answer to a `GenerateTask`. The raw fields are for the client, so the frontend never decodes them."""

    packed: PackedRequest
    prompt_token_ids: Raw
    options: Raw
    finished_tokens: int = 0  # If the client is resuming a broken stream: the token count of its finished choices.
    replaced_images: int = 0  # How many images in tools' results became notes, because the model reads no images.


class PackedTokens(Message):
    """The answer to a `TokenizeTask`."""

    request: int
    token_ids: Raw
    pieces: Raw  # The bytes that each token stands for.


class Failed(Message):
    request: int
    failure: Failure


class Abort(Message):
    requests: list[int]
    reason: FinishReason


class LoadGrammar(Message):
    """Compile a sequence's grammar and advance it over the output so far, outside any step and before admission."""

    request: int
    sampling: SharedOptions
    output: bytes


class GrammarLoaded(Message):
    request: int


class DropGrammar(Message):
    """Forget a loaded grammar, because its sequence has ended without being admitted."""

    request: int


class LoadAdapter(Message):
    """Read a LoRA adapter into a slot, outside any step. The scheduler admits the adapter's requests afterwards."""

    adapter_path: str
    slot: int


class AdapterLoaded(Message):
    adapter_path: str
    succeeded: bool


class LoadImage(Message):
    """Decode and resize an image, outside any step, into one of the executor's slots for pixels."""

    slot: int
    image: PromptImage


class ImageLoaded(Message):
    slot: int
    succeeded: bool


class TowerPiece(Struct, array_like=True, gc=False):
    """One stage (about one layer) of the vision tower, run on a part of a tile. See `model/tower.py`."""

    slot: int  # The slot of the decoded image.
    tile: int  # The tile's index in the image.
    stage: int
    first: int  # The part is the patches of `count` of the tile's image tokens, from this one on.
    count: int
    pages: list[int]  # The tile's pages in the cache of image embeddings, for the stages that output embeddings.


class ChunkTile(Struct, array_like=True, gc=False):
    """A tile that has tokens in a row's prefill chunk, and the pages of the embedding cache that hold the tile."""

    row: int
    tile: Tile
    pages: list[int]


class SlottedAdapter(Struct, array_like=True, gc=False):
    """A LoRA adapter, and the slot that it has been read into."""

    adapter_path: str
    slot: int


class NewRequest(Struct, array_like=True, gc=False):
    """Tells the executor that a sequence has been admitted to a row."""

    row: int
    tokens: list[int]
    computed: int  # How many of the tokens are already in the KV cache.
    options: Options
    rules: OutputRules = OutputRules()
    generated: int = 0  # How many of the tokens, at their end, are output and not prompt.
    choice: int = 0
    prompt_logprobs_from: int | None = None  # The first position whose logits are wanted, for prompt log-probabilities.
    request: int = 0
    adapter: SlottedAdapter | None = None
    tiles: list[Tile] = []  # The tiles of all the prompt's images, including those in its cached prefix.
    scope: bytes = b""  # A hash of the API key, salt and adapter, whose outputs may be drafted from. Empty for none.


class DraftWork(Struct, array_like=True, gc=False):
    """What the draft model computes at the start of a step."""

    chunks: list[tuple[int, int, int]]  # (row, first position, tokens) that only fill the draft model's KV cache.
    rows: dict[int, int]  # The rows to draft for, and how many of their tokens are in the draft model's cache.
    acceptance: float  # How often the draft model's guesses have been right.
    min_gain: float  # One more draft pass is worth its time if it is expected to add this many accepted tokens.


class DraftPass(Struct, array_like=True, gc=False):
    """One forward pass of the draft model."""

    tokens: int
    rows: int
    seconds: float


class Step(Message):
    """The changes to the executor's tables, and what to compute. A row samples when its last token is computed."""

    number: int
    new_requests: list[NewRequest]
    blocks: list[tuple[int, int, int, int]]  # New entries of block tables: (row, cache group, index, block).
    decodes: list[int]  # Rows that compute their last token.
    chunks: list[tuple[int, int]]  # The prefill chunks: (row, number of tokens).
    draft_budget: dict[int, int] = {}  # How many draft tokens each decoding row may verify.
    min_acceptance: list[float] = []  # For each draft position, the acceptance chance at which verifying breaks even.
    draft_work: DraftWork | None = None
    min_batch_gain: float = 0.0  # Drafts can make a GPU wait for the host. They must gain this many tokens per wait.
    tower_pieces: list[TowerPiece] = []  # These run first, so the chunks can use their results.
    chunk_tiles: list[ChunkTile] = []


class StepResult(Message):
    """Unless a comment says otherwise, the keys of the maps are indices into `tokens`."""

    number: int
    tokens: list[list[int]]  # The sampled tokens of each decode, and then of each chunk.
    seconds: float  # The device's time in this step, apart from `draft_passes` and `tower_seconds`.
    idle_seconds: float  # The device's idle time between the previous step and this step.
    ended: float  # When the executor saw the step end, in Unix time.
    logprobs: dict[int, list[Logprob]] = {}
    prompt_logprobs: dict[int, list[Logprob]] = {}
    prompt_ranks: dict[int, list[int]] = {}
    broken: list[int] = []  # Indices into `tokens` of the rows that could sample no token, or have failed.
    draft_lengths: dict[int, int] = {}  # How many draft tokens were verified.
    draft_passes: list[DraftPass] = []
    right_guesses: int = 0  # How many of the draft model's guesses this step has shown to be right.
    wrong_guesses: int = 0
    failures: dict[int, Failure] = {}  # Why a row is broken, if the executor knows. The keys are request numbers.
    pooled: dict[int, bytes] = {}  # The embedding or the score of each prompt that is complete.
    tower_seconds: float = 0.0  # The device's time in the vision tower.

    @property
    def drafted(self) -> int:
        return sum(self.draft_lengths.values())


class Running(Message):
    """These sequences have just been admitted. Only an admitted sequence can be blamed for a crash."""

    requests: list[int]


class PromptLogprobs(Struct, array_like=True, gc=False):
    """A whole prompt's log-probabilities, encoded for the client. They can be megabytes, so no actor decodes them."""

    logprobs: Raw
    top_logprobs: Raw  # An encoded None if they were not asked for.
    ranks: Raw


class Generated(Message):
    """One step's tokens. The keys of the maps are request numbers."""

    requests: list[int] = []
    tokens: list[list[int]] = []
    positions: list[int] = []  # Where each sequence's new tokens begin in its output.
    finished: dict[int, FinishReason] = {}
    drafted: dict[int, int] = {}  # How many draft tokens the step checked.
    logprobs: dict[int, list[Logprob]] = {}
    # The next four fields come with a sequence's first token. A request in `begun` lists only the choices that begin.
    begun: list[PackedRequest] = []
    prompt_logprobs: dict[int, PromptLogprobs] = {}
    cached_tokens: dict[int, int] = {}
    disk_tokens: dict[int, int] = {}  # The part of `cached_tokens` that was read from the disk, unless that is 0.
    # The next three fields are for sequences that end without a token.
    pooled: dict[int, bytes] = {}
    failed: list[Failed] = []
    aborted: list[int] = []
    serial: int = 0  # Numbers the messages. The scheduler keeps each message until it is `Delivered`.


class CheckedDraft(Struct, array_like=True, gc=False):
    """The outcome of one sequence's draft in one step."""

    request: int
    drafted: int
    accepted: int  # Tokens after a stop string never reach the client, and do not count.


class Texts(Message):
    """The detokenizer's output. The deltas' ids are still request numbers, and not the clients' own ids."""

    replay: int  # The `number` of this detokenizer's `StartDetokenizer`. It tells a dead one's output apart.
    done_serial: int = 0  # Every `Generated` up to this `serial` has been detokenized.
    deltas: list[Delta] = []
    prompt_logprobs: dict[int, PromptLogprobs] = {}
    cached_tokens: dict[int, int] = {}
    disk_tokens: dict[int, int] = {}
    drafts: list[CheckedDraft] = []
    stopped: list[int] = []  # The sequences that a stop string has ended. The scheduler has yet to be told.
    failed: list[Failed] = []


class Delivered(Message):
    """The frontend has recorded every `Generated` up to this serial, so the scheduler may forget them."""

    serial: int


class StartDetokenizer(Message):
    """The scheduler passes this message on to a new detokenizer, and then replays each `Generated` after `serial`."""

    number: int
    serial: int
    streams: list[PackedRequest]  # The live streams, with the output that their clients have been sent.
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
        """The most blocks that a sequence of up to this length holds. Prefill chunks can take more: see `headroom`."""
        if self.window is None:
            # A recurrent group: one snapshot not cached yet, the state that a step reads, and those that it may write.
            return 2 + -(-MAX_UNVERIFIED_TOKENS // block_size)
        # Two more blocks allow for the window's two ends falling inside blocks.
        whole_sequence = -(-length // block_size)
        window_only = -(-(self.window + MAX_UNVERIFIED_TOKENS) // block_size) + 2
        return min(whole_sequence, window_only)

    def headroom(self, capacity: "Capacity") -> int:
        """The blocks that all of a step's chunks together can take beyond their sequences' quotas."""
        return capacity.max_num_batched_tokens // capacity.block_size if self.window else 0


class TowerCapacity(Struct, frozen=True):
    """What the scheduler needs to know about the vision tower."""

    pages: int  # The size of the embedding cache. A page holds as many image tokens as a block of the KV cache.
    patches_per_token: int
    stage_weights: list[int]  # For each stage, the number of weights that a patch is multiplied by.
    attention_width: int  # The heads times their size.
    whole_images: bool  # A prefill chunk may not end inside a tile.


class Capacity(Message):
    """What the executor has room for. It goes to the scheduler, and from there to the frontend."""

    device: str
    blocks: int
    block_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    can_draft: bool = False
    groups: list[CacheGroup] = []  # The caches other than full attention. `blocks` sizes only full attention.
    kernels: str = ""  # A description of the chosen kernels, for the console.
    draft_cache: DraftCacheKind | None = None  # What the draft model keeps, if there is one.
    bidirectional: bool = False  # An encoder takes each prompt whole, in one step, and caches nothing.
    tower: TowerCapacity | None = None

    @property
    def blocks_by_group(self) -> list[int]:
        return [self.blocks, *(group.blocks for group in self.groups)]

    @property
    def has_recurrent_cache(self) -> bool:
        return any(group.is_recurrent for group in self.groups)

    @property
    def max_samples(self) -> int:
        """The most rows of logits in a step. Drafts and prompt log-probabilities need several for one sequence."""
        return min(self.max_num_batched_tokens, max(self.max_num_seqs, 64))

    @property
    def longest_sequence(self) -> int:
        """A sequence's last token is never computed, so it needs no room in the KV cache."""
        return min(self.max_model_len, self.blocks * self.block_size + 1)


class Ready(Message):
    """The actor has started or been reset after a crash, and holds no request."""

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
    | LoadImage
    | ImageLoaded
    | DiskMessage
    | Step
    | StepResult
    | Running
    | Generated
    | Texts
    | Delivered
    | StartDetokenizer
    | Report
    | Capacity
    | Ready
    | CannotStart
)
