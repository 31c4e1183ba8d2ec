"""What the actors say to each other. Requests go by the frontend's numbers.

frontend -Submit-> tokenizer -Encoded-> scheduler -Generated-> detokenizer -Texts-> frontend
                                 Step |   ^ StepResult
                                      executor

`Encoded` travels on round the whole ring, so each actor hears of a request before any of its tokens.
"""

from msgspec import Raw, Struct

from chairlift.engine.protocol import Failure, FinishReason, Options


class Message(Struct, tag=True, array_like=True, gc=False):
    pass


class Submit(Message):
    request: int
    tenant: int
    prompt: Raw
    options: Raw
    seed: int  # For a request that gives none.


class Encoded(Message):
    """A checked request. After a restart it is sent again, with the output that its client already has."""

    request: int
    tenant: int
    prompt: list[int]
    options: Options
    end_tokens: list[int]
    output: list[int] = []


class Failed(Message):
    request: int
    failure: Failure


class Abort(Message):
    request: int
    reason: FinishReason


class Admission(Struct, array_like=True, gc=False):
    """A sequence takes a row."""

    row: int
    tokens: list[int]  # Those that are not yet in the cache.
    computed: int  # Those before them, which are.
    options: Options


class Step(Message):
    """What has changed, then what to compute. A row samples when its last token is computed."""

    number: int
    admissions: list[Admission]
    blocks: list[tuple[int, int, int]]  # row, index in its block table, block
    decodes: list[int]  # Rows that compute one token.
    chunks: list[tuple[int, int]]  # row, tokens


class StepResult(Message):
    number: int
    tokens: list[list[int]]  # For each decode, then each chunk.
    logprobs: dict[int, list[float]]  # By index into `tokens`, where they were asked for.
    broken: list[int]  # Indices of rows whose logits were not finite.
    seconds: float  # The device's time in this step,
    idle_seconds: float  # and between the last step and this one.
    ended: float  # When the executor saw it end, in Unix time.


class Generated(Message):
    """One step's tokens."""

    requests: list[int]
    tokens: list[list[int]]
    logprobs: dict[int, list[float]]  # By request, as are the next two.
    finished: dict[int, FinishReason]
    cached_tokens: dict[int, int]


class Piece(Struct, array_like=True, gc=False):
    request: int
    text: str
    tokens: list[int]
    logprobs: list[float] | None
    finish_reason: FinishReason | None


class Texts(Message):
    pieces: list[Piece]
    cached_tokens: dict[int, int]


class Capacity(Message):
    """What the executor has room for. It goes to the scheduler, and from there to the frontend."""

    device: str
    blocks: int
    block_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int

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
    Submit | Encoded | Failed | Abort | Step | StepResult | Generated | Texts | Capacity | Ready | CannotStart
)  # fmt: skip
