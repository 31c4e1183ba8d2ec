"""Holds the answer to a call (one HTTP request, with one or more prompts) in memory until it has been sent.

As Python objects, a token with 20 top log-probabilities takes 2.5 KB. So tokens are held as msgpack, which takes a
tenth of that. They are packed in runs, short groups of consecutive tokens, each quick to decode and write as JSON.
"""

import operator
import sys
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import Raw, Struct, msgpack, structs

from chairlift.engine.api.json_pieces import LongList
from chairlift.engine.protocol import Delta, TopLogprobs, Usage

RUN_TOKENS = 256
RUN_TOKENS_WITH_TOP_LOGPROBS = 16
IDS_AT_ONCE = 8192  # A long list of token ids is handled in slices of this length, so as not to block the event loop.
# Rough sizes in memory of an empty run and an empty choice.
RUN_OVERHEAD_BYTES = 50
CHOICE_OVERHEAD_BYTES = 600


class TokenRun(Struct, array_like=True, gc=False):
    """Consecutive tokens. A `Delta` (a piece of streamed output) has the same fields, so it can be used as a run."""

    token_ids: list[int]
    logprobs: list[float | None] | None  # A prompt's first token has None.
    top_logprobs: list[TopLogprobs] | None


class PackedRuns:
    def __init__(self) -> None:
        self.bytes = 0
        self._runs: list[bytes] = []

    def append(self, run: TokenRun) -> None:
        packed = bytes(memoryview(msgpack.encode(run)))  # Copying frees the encoder's spare capacity.
        self._runs.append(packed)
        self.bytes += RUN_OVERHEAD_BYTES + len(packed)

    def __iter__(self) -> Iterator[TokenRun]:
        return (msgpack.decode(packed, type=TokenRun) for packed in self._runs)


class BufferedChoice:
    """One choice of an unstreamed call. At its end, the merged `delta` has its texts, and `runs` has its tokens."""

    def __init__(self, prompt: int, index: int) -> None:
        self.prompt = prompt
        self.delta = Delta(0, "", [], index)
        self.runs = PackedRuns()
        self._counted_bytes = 0

    def add(self, later: Delta) -> int:
        """Appends a delta, and returns the bytes of memory added. That is 0 until a run fills or the choice ends."""
        delta = self.delta
        delta.extend(later)
        if len(delta.token_ids) < run_length(delta.top_logprobs) and not delta.finish_reason:
            return 0
        self._pack_tokens()
        size = CHOICE_OVERHEAD_BYTES + self.runs.bytes + len(delta.pooled) + sum(map(sys.getsizeof, texts_of(delta)))
        growth = size - self._counted_bytes
        self._counted_bytes = size
        return growth

    def _pack_tokens(self) -> None:
        delta = self.delta
        for run in split_runs(delta.token_ids, delta.logprobs, delta.top_logprobs):
            self.runs.append(run)
        delta.token_ids = []
        delta.top_logprobs = None
        if delta.logprobs is not None:  # An empty list still shows that log-probabilities were asked for.
            delta.logprobs = []


@dataclass
class AcceptedPrompt:
    token_ids: "array[int]"
    logprobs: PackedRuns = field(default_factory=PackedRuns)  # Empty until the prompt's log-probabilities arrive.
    ranks: Sequence[int] = ()  # Each token's rank among the model's predictions, from the second token on.

    def pack_logprobs(self, delta: Delta) -> Iterator[None]:
        """Moves the prompt's log-probabilities here from the delta, and yields between short stretches of work."""
        logprobs = [None, *(delta.prompt_logprobs or ())]
        top_logprobs: Any = delta.prompt_top_logprobs
        self.ranks = array("i", delta.prompt_ranks or ())
        delta.prompt_ranks = None
        delta.prompt_logprobs = None
        delta.prompt_top_logprobs = None
        if isinstance(top_logprobs, Raw):  # A long list arrives still in msgpack. Split it into one `Raw` per token.
            top_logprobs = msgpack.decode(top_logprobs, type=list[Raw])
        for run in split_runs(self.token_ids, logprobs, [[], *top_logprobs] if top_logprobs else None):
            self.logprobs.append(run)
            yield


@dataclass(kw_only=True)
class Reply:
    """What a dialect (an API format, such as OpenAI's chat) may need to write an answer, besides the deltas."""

    model: str
    request: int  # The engine's number for the first prompt.
    id: str  # A dialect adds a prefix to make the response's id, which `chairlift trace` can search for.
    created: int  # In Unix time.
    choices_per_prompt: int
    prompts: list[AcceptedPrompt]
    vocabulary: Sequence[bytes] = ()  # The bytes of each token. Set if the call has `needs_vocabulary`.
    max_model_len: int = 0  # Set if the call has `needs_max_model_len`.
    usage: Usage = field(default_factory=lambda: Usage(0, 0))  # The sum over the finished prompts.

    def add_usage(self, more: Usage) -> None:
        self.usage = Usage(*map(operator.add, structs.astuple(self.usage), structs.astuple(more)))


def texts_of(delta: Delta) -> list[str]:
    return [delta.text, delta.reasoning, *(call.arguments for call in delta.tool_calls or ())]


def run_length(top_logprobs: list[Any] | None) -> int:
    return RUN_TOKENS_WITH_TOP_LOGPROBS if top_logprobs else RUN_TOKENS


def split_runs(token_ids: Sequence[int], logprobs: list[Any] | None, tops: list[Any] | None) -> Iterator[TokenRun]:
    length = run_length(tops)
    for start in range(0, len(token_ids), length):
        span = slice(start, start + length)
        yield TokenRun(list(token_ids[span]), logprobs[span] if logprobs else None, tops[span] if tops else None)


def token_text(piece: bytes) -> str:
    """Bytes of an incomplete character are written as escapes, so that different tokens have different texts."""
    return piece.decode(errors="backslashreplace")


def long_id_list(ids: Sequence[int]) -> LongList:
    return LongList(list(ids[start : start + IDS_AT_ONCE]) for start in range(0, len(ids), IDS_AT_ONCE))
