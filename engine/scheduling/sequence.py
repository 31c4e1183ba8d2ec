"""A sequence: one of a request's `n` choices, as the scheduler knows it."""

import enum
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec import Raw, msgpack

from chairlift.engine.encoded import PackedRequest, count_tokens, unpack_tokens
from chairlift.engine.messages import Logprob, NewRequest, PromptLogprobs, SlottedAdapter


class Status(enum.Enum):
    WAITING = enum.auto()  # The sequence has never been admitted.
    PREFILLING = enum.auto()
    DECODING = enum.auto()
    PREEMPTED = enum.auto()  # The sequence has lost its blocks, to other sequences or to a restart.
    FINISHING = enum.auto()  # The sequence's last step is in flight, so its row and blocks have been freed.
    FINISHED = enum.auto()


QUEUED = (Status.WAITING, Status.PREEMPTED)
RUNNING = (Status.PREFILLING, Status.DECODING)


class PromptLogprobsCollector:
    """Encodes a prompt's log-probabilities chunk by chunk, so that no single step has to encode them all."""

    def __init__(self) -> None:
        self.count = 0
        self._logprobs = bytearray()
        self._top_logprobs = bytearray()
        self._ranks: list[int] = []

    def add(self, logprobs: Iterable[Logprob], ranks: Iterable[int]) -> None:
        self._ranks += ranks
        for logprob, top_logprobs in logprobs:
            self.count += 1
            self._logprobs += msgpack.encode(logprob)
            self._top_logprobs += msgpack.encode(top_logprobs)

    def result(self, with_top_logprobs: bool) -> PromptLogprobs:
        list_header = b"\xdd" + self.count.to_bytes(4)  # The msgpack header of a list of this length.
        top_logprobs = list_header + self._top_logprobs if with_top_logprobs else msgpack.encode(None)
        return PromptLogprobs(Raw(list_header + self._logprobs), Raw(top_logprobs), Raw(msgpack.encode(self._ranks)))


@dataclass(slots=True, eq=False)
class Sequence:
    request: int  # Each choice of a request has a request number of its own.
    source: PackedRequest  # The request, with its prompt and options still encoded. All its choices share it.
    prompt_tokens: int
    max_length: int  # The sequence ends when its prompt and output together reach this length.
    arrived: float
    prompt_seconds: float  # The time to compute the prompt, as estimated on arrival.
    tenant_priority: int  # Used against other tenants: the API key's priority if there is a key, else the request's.
    prompt_logprobs: PromptLogprobsCollector | None  # None if they are not wanted, or have been sent.
    status: Status = Status.WAITING
    has_first_token: bool = False  # The first output token has been sent to the detokenizer.
    cached_tokens: int = 0  # How many prompt tokens the prefix cache had at the first admission.
    disk_tokens: int = 0  # How many of the cached tokens were read from the disk for this sequence.
    drafted: int = 0  # How many draft tokens have been verified.
    accepted: int = 0  # How many draft tokens have been accepted.

    # `unpack` sets these two fields. Until then, a request's choices share one packed prompt.
    tokens: "array[int]" = field(default_factory=lambda: array("i"))  # The prompt, then the output so far.
    eos_token_ids: frozenset[int] = frozenset()

    # Item n is the hash of the first n blocks. The cache extends the list, which survives a preemption.
    prefix_hashes: list[bytes] = field(default_factory=list)

    # The fields below are valid only while the sequence runs.
    row: int = 0  # The sequence's index in the executor's tables, such as its block table.
    prefill_due: float = 0.0  # The prompt with the lowest value gets its chunk first.
    computed: int = 0  # Tokens in the KV cache after the steps in flight, assuming that all drafts are accepted.
    blocks: list[int] = field(default_factory=list)
    slots: int = 0  # The number of KV positions in `blocks`.
    cached_blocks: int = 0  # How many of the leading blocks have been entered in the prefix cache.

    @property
    def choice(self) -> int:
        return self.request - self.source.request

    @property
    def is_running(self) -> bool:
        return self.status in RUNNING

    @property
    def output_tokens(self) -> int:
        if self.has_first_token:
            return len(self.tokens) - self.prompt_tokens
        return count_tokens(self.source.outputs[self.choice])  # A resumed request arrives with earlier output.

    @property
    def packed_output(self) -> bytes:
        if self.has_first_token:
            return self.tokens[self.prompt_tokens :].tobytes()
        return self.source.outputs[self.choice]

    @property
    def cacheable_tokens(self) -> int:
        """How many leading tokens need no logits, and can therefore come from the prefix cache."""
        if self.prompt_logprobs:
            return self.prompt_logprobs.count
        return len(self.tokens) - 1

    def unpack(self) -> None:
        if not self.tokens:
            _, rules = self.source.sampling.unpacked
            self.tokens = unpack_tokens(self.source.prompt + self.source.outputs[self.choice])
            self.eos_token_ids = frozenset(rules.eos_token_ids)

    def as_new_request(self, adapter: SlottedAdapter | None, scope: bytes) -> NewRequest:
        options, rules = self.source.unpack(self.source.sampling)
        return NewRequest(
            row=self.row,
            tokens=self.tokens.tolist(),
            computed=self.computed,
            options=options,
            rules=rules,
            generated=self.output_tokens,
            choice=self.choice,
            prompt_logprobs_from=self.prompt_logprobs.count if self.prompt_logprobs else None,
            request=self.request,
            adapter=adapter,
            tiles=[tile for image in self.source.images for tile in image.tiles],
            scope=scope,
        )
