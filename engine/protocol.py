"""What clients and the engine say to each other. `docs/protocol.md` describes the same in words."""

import sys
from typing import Annotated, Literal

from msgspec import Meta, MsgspecError, Raw, Struct

MAX_MESSAGE_BYTES = 16 << 20
MAX_LIVE_REQUESTS = 16_384
KEEP_ALIVE_SECONDS = 1.0
UNREADABLE = (MsgspecError, UnicodeDecodeError, RecursionError, TypeError)  # What decoding a client's bytes can raise.

RequestId = int | Annotated[str, Meta(max_length=256)]
FinishReason = Literal["stop", "length", "abort"]
ErrorCode = Literal["invalid_request", "overloaded", "unavailable", "internal"]
StopString = Annotated[str, Meta(min_length=1, max_length=1024)]


class Options(Struct, frozen=True, forbid_unknown_fields=True):
    """How to generate. A request gives any of these, and is told all of them as they were used."""

    max_tokens: Annotated[int, Meta(ge=1)] = sys.maxsize
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: int = 0
    logprobs: bool = False
    stop: Annotated[tuple[StopString, ...], Meta(max_length=64)] = ()
    stop_token_ids: Annotated[tuple[int, ...], Meta(max_length=1024)] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    priority: Annotated[int, Meta(ge=-100, le=100)] = 0
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""


class ChatMessage(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    role: str
    content: str
    name: str | None = None


class Usage(Struct, frozen=True):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0


# From a client: one in each frame.


class Generate(Struct, tag="generate", frozen=True, forbid_unknown_fields=True):
    id: RequestId
    prompt: Raw  # A string, token ids or chat messages. Only the tokenizer opens it.
    options: Raw = Raw(b"\x80")  # A map of some of the Options, here the empty one.


class Cancel(Struct, tag="abort", frozen=True, forbid_unknown_fields=True):
    id: RequestId


class Describe(Struct, tag="describe", frozen=True, forbid_unknown_fields=True):
    id: RequestId


Command = Generate | Cancel | Describe


# To a client: a list in each frame. An empty list is a keep-alive.


class Accepted(Struct, tag="accepted", frozen=True):
    id: RequestId
    request: int  # The engine's own number for it, as in the log.
    prompt_token_ids: list[int]
    options: Options


class Delta(Struct, tag="delta", omit_defaults=True, gc=False):
    """The next piece of an answer. The last one has a finish reason and the usage."""

    id: RequestId
    text: str
    token_ids: list[int]
    logprobs: list[float] | None = None
    finish_reason: FinishReason | None = None
    usage: Usage | None = None

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        if later.logprobs:
            self.logprobs = self.logprobs or []
            self.logprobs += later.logprobs
        self.finish_reason, self.usage = later.finish_reason, later.usage


class Failure(Struct, tag="error", frozen=True):
    id: RequestId | None  # None if the message was too broken to tell.
    code: ErrorCode
    message: str
    field: str | None = None
    retry: bool = False


class EngineInfo(Struct, tag="info", frozen=True):
    id: RequestId
    model: str
    device: str
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    kv_cache_tokens: int
    log: str


Event = Accepted | Delta | Failure | EngineInfo
