"""The msgpack messages between clients and the engine, over ZeroMQ. `docs/protocol.md` describes them.

A gateway is the HTTP server, which is such a client. A tenant is who a quota applies to: an API key, or a connection.
"""

import re
import sys
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, MsgspecError, Raw, Struct, UnsetType, structs

MAX_MESSAGE_BYTES = 64 << 20  # Only a request with images may be this large.
MAX_TEXT_REQUEST_BYTES = 16 << 20
MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 100
MAX_LISTED_TOKENS = 1024  # The limit on each of `logit_bias`, `stop_token_ids` and `bad_words`.
MAX_LOGGED_ID_LENGTH = 200
MAX_NAME_LENGTH = 1024
KEEP_ALIVE_SECONDS = 1.0
UNREADABLE = (MsgspecError, UnicodeDecodeError, RecursionError, TypeError)  # What decoding a client's bytes can raise.
IMAGE_PART_TYPES = ("image_url", "input_image", "image")
# In msgpack: the key `type`, the header of a string in any of its four forms, and the start of an image part's type.
IMAGE_PART = re.compile(rb"type(?:[\xa0-\xbf]|\xd9.|\xda..|\xdb....)(?:input_)?image", re.DOTALL)
UNREADABLE_PART_NOTE = "[The result has a part of type {}, which this model cannot read.]"

RequestId = int | Annotated[str, Meta(max_length=256)]
FinishReason = Literal["stop", "length", "tool_calls", "abort"]
ErrorCode = Literal["invalid_request", "too_large", "overloaded", "deadline", "unavailable", "denied", "internal"]
ErrorReason = Literal["context_length_exceeded", "model_not_found", "route_not_found"]
State = Literal["loading", "ready", "degraded", "recovering", "failed", "draining"]
TaskName = Literal["generate", "embed", "rerank"]
StopString = Annotated[str, Meta(max_length=1024)]
BadWord = Annotated[str, Meta(max_length=256)]
Name = Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]
LoggedId = Annotated[str, Meta(max_length=MAX_LOGGED_ID_LENGTH)]  # An id that `chairlift trace` can search for.
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Choices = Annotated[int, Meta(ge=1, le=MAX_CHOICES)]
Priority = Annotated[int, Meta(ge=-100, le=100)]  # The lowest value is scheduled first.
Deadline = Annotated[float, Meta(gt=0, le=1e6)]
TopLogprobs = list[tuple[int, float]]  # Tokens and their log-probabilities.


class Options(Struct, frozen=True):
    """How to generate. A request gives any of these options, and `Accepted` reports the values that were used."""

    max_tokens: Annotated[int, Meta(ge=1)] = sys.maxsize
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    n: Choices = 1
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: int = 0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=1e-3, le=1e3)] = 1.0
    logit_bias: Annotated[dict[int, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=MAX_LISTED_TOKENS)] = {}
    allowed_token_ids: Annotated[tuple[int, ...], Meta(min_length=1)] | None = None
    bad_words: Annotated[tuple[BadWord, ...], Meta(max_length=MAX_LISTED_TOKENS)] = ()
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    prompt_logprobs: bool = False
    stop: Annotated[tuple[StopString, ...], Meta(max_length=64)] = ()
    stop_token_ids: Annotated[tuple[int, ...], Meta(max_length=MAX_LISTED_TOKENS)] = ()
    include_stop_str_in_output: bool | UnsetType = UNSET
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    tools: Annotated[list[dict[str, Any]], Meta(max_length=256)] = []
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    thinking_token_budget: Annotated[int, Meta(ge=0)] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | UnsetType = UNSET
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | UnsetType = UNSET
    continue_final_message: bool | UnsetType = UNSET
    add_special_tokens: bool | UnsetType = UNSET
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | UnsetType = UNSET
    truncation_side: Literal["left", "right"] | UnsetType = UNSET
    task: TaskName = "generate"
    dimensions: Annotated[int, Meta(ge=1)] | UnsetType = UNSET  # The length of an embedding.
    query: str | UnsetType = UNSET  # What a reranker compares the prompt with.
    instruction: str | UnsetType = UNSET  # Replaces an embedder's or a reranker's default prompt.
    input_type: Name | UnsetType = UNSET  # The name of one of an embedder's own prompts, such as "query".
    truncation: bool | UnsetType = UNSET  # Whether an embedder or a reranker truncates input that is too long.
    max_tokens_per_query: Annotated[int, Meta(ge=0)] | UnsetType = UNSET  # 0 is no limit.
    max_tokens_per_doc: Annotated[int, Meta(ge=0)] | UnsetType = UNSET
    use_activation: bool | UnsetType = UNSET  # Normalises an embedding, or applies the activation to a score.
    priority: Priority = 0
    deadline_seconds: Deadline | None = None
    cache_salt: Name = ""

    def scalars(self) -> dict[str, float]:
        """The options that are numbers or booleans. With `brief_accepted`, `Accepted` carries only these."""
        return {name: value for name, value in structs.asdict(self).items() if isinstance(value, int | float)}

    @property
    def answer_field(self) -> str:
        """The option that an error about the answer's format should name."""
        return "structured_outputs" if self.structured_outputs else "response_format"

    @property
    def grammar_field(self) -> str:
        """The option that an error about the grammar should name."""
        has_format = self.response_format or self.structured_outputs
        return self.answer_field if has_format and self.tool_choice in ("auto", "none") else "tools"


POOLING_OPTIONS = frozenset({
    "task", "dimensions", "query", "instruction", "input_type", "truncation", "max_tokens_per_query",
    "max_tokens_per_doc", "use_activation",
})  # fmt: skip
COMMON_POOLING_OPTIONS = {
    "instruction", "truncation", "truncate_prompt_tokens", "truncation_side", "use_activation", "priority",
    "deadline_seconds", "cache_salt",
}  # fmt: skip
OPTIONS_BY_POOLING_TASK = {
    "embed": COMMON_POOLING_OPTIONS | {"dimensions", "add_special_tokens", "input_type"},
    "rerank": COMMON_POOLING_OPTIONS | {"query", "max_tokens_per_query", "max_tokens_per_doc"},
}

Resume = list[int | list[int] | None]
"""The option `resume`: the output token ids of the only choice, or a list with an entry for each choice.

An unfinished choice's entry lists the ids received so far. A finished choice's entry is their count, or null for 0.
"""


def resumed_choices(resume: Sequence[Any] | None, n: int) -> list[list[int] | int]:
    """For each choice, the ids that it continues from, or its count of tokens if it has finished."""
    if not resume:
        return [[] for _ in range(n)]
    if all(isinstance(each, int) for each in resume):
        return [list(resume)]
    counts_or_ids = [0 if each is None else each for each in resume]
    return [each if isinstance(each, int) else list(each) for each in counts_or_ids]


def has_images(prompt: Raw) -> bool:
    """Whether an encoded prompt has an image part. This does not decode the prompt, which could take long."""
    return bool(IMAGE_PART.search(memoryview(prompt)))


class Usage(Struct, frozen=True):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0
    accepted_draft_tokens: int = 0
    rejected_draft_tokens: int = 0
    disk_cached_tokens: int = 0  # The part of `cached_tokens` that was read from the disk.


class ToolCall(Struct, omit_defaults=True):
    """In a stream, the first piece of a call has its id and name, and later ones only add to its arguments."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


# Commands, from a client. Each frame holds one command.


class Tokenize(Struct, tag="tokenize", frozen=True, forbid_unknown_fields=True):
    id: RequestId
    prompt: Raw  # A string, token ids or chat messages. Only the tokenizer decodes it.
    options: Raw = Raw(b"\x80")  # A map of some of the Options, and `resume`. The default is an empty map.
    # A gateway passes on its caller's tenant and API key name. Both are ignored if this connection has its own key.
    tenant: Name = ""
    key: Name = ""
    request_id: LoggedId = ""  # The caller's own name for the request.
    response_id: LoggedId = ""  # The random part of an HTTP response's id, which the requests of one call share.
    arrived: Annotated[float, Meta(ge=0)] = 0.0  # When the HTTP request reached a gateway, in Unix time.
    model: Name = ""  # A served name. Default: the first model that can do the task.
    run: Name = ""  # An engine's id, from `EngineInfo.run`. That engine gets the request even after a reload.
    brief_accepted: bool = False  # `Accepted.options` then has only numbers and booleans, and so no tools or schemas.


class Generate(Tokenize, tag="generate", frozen=True):
    pass


class Cancel(Struct, tag="abort", frozen=True, forbid_unknown_fields=True):
    id: RequestId


class Reserve(Struct, tag="reserve", frozen=True, forbid_unknown_fields=True):
    """Holds room in the queue for the requests that will have this `response_id`, in place of any room held before."""

    id: RequestId
    response_id: Annotated[str, Meta(min_length=1, max_length=MAX_LOGGED_ID_LENGTH)]
    requests: Annotated[int, Meta(ge=0)] = 0  # 0 releases the unused room.
    tokens: Annotated[int, Meta(ge=0)] = 0
    tenant: Name = ""
    key: Name = ""
    request_id: LoggedId = ""
    model: Name = ""  # If the room is refused, this model's log and metrics record it.


class Describe(Struct, tag="describe", frozen=True, forbid_unknown_fields=True):
    id: RequestId
    model: Name = ""
    task: TaskName | None = None  # Without a model, the first model that can do this task is described.


class Check(Struct, tag="check", frozen=True, forbid_unknown_fields=True):
    """Asks for the server's `Health`."""

    id: RequestId
    metrics: bool = False


Command = Generate | Tokenize | Cancel | Reserve | Describe | Check


# Events, to a client. Each frame holds a list of events. An empty list is a keep-alive.


class Accepted(Struct, tag="accepted", frozen=True):
    id: RequestId
    request: int  # The engine's number for the request, as in the log.
    prompt_token_ids: list[int]
    options: Options
    model: str = ""  # The model's name, as the answer should report it.


class Delta(Struct, tag="delta", omit_defaults=True, gc=False):
    """The next piece of one choice. A choice's last delta has a finish reason, and a request's last has the usage."""

    id: RequestId
    text: str
    token_ids: list[int]
    index: int = 0
    logprobs: list[float] | None = None
    top_logprobs: list[TopLogprobs] | None = None
    prompt_logprobs: list[float] | None = None  # From the prompt's second token on.
    prompt_top_logprobs: list[TopLogprobs] | None = None
    prompt_ranks: list[int] | None = None  # Each prompt token's rank among the predictions. 1 is the likeliest.
    reasoning: str = ""
    tool_calls: list[ToolCall] | None = None
    finish_reason: FinishReason | None = None
    stop_string: str | None = None  # In a choice's last delta: the stop string that matched.
    reasoning_tokens: int = 0  # In a choice's last delta: how many of its tokens were thinking.
    usage: Usage | None = None
    pooled: bytes = b""  # An embedding or a reranker's score, as little-endian float32.

    def extend(self, later: "Delta") -> None:
        """Append the content of a later delta of the same choice."""
        self.text += later.text
        self.reasoning += later.reasoning
        self.token_ids += later.token_ids
        if later.logprobs is not None:
            self.logprobs = concatenated(self.logprobs, later.logprobs)
            self.top_logprobs = concatenated(self.top_logprobs, later.top_logprobs)
        if later.prompt_logprobs is not None:
            self.prompt_logprobs = concatenated(self.prompt_logprobs, later.prompt_logprobs)
            self.prompt_top_logprobs = concatenated(self.prompt_top_logprobs, later.prompt_top_logprobs)
            self.prompt_ranks = concatenated(self.prompt_ranks, later.prompt_ranks)
        for call in later.tool_calls or ():
            if self.tool_calls and self.tool_calls[-1].index == call.index:
                self.tool_calls[-1].arguments += call.arguments
            else:
                self.tool_calls = [*(self.tool_calls or ()), call]
        self.finish_reason = later.finish_reason
        self.stop_string = later.stop_string
        self.reasoning_tokens = later.reasoning_tokens
        self.usage = later.usage
        self.pooled = later.pooled


def concatenated(items: list[Any] | None, more: list[Any] | None) -> list[Any] | None:
    """Concatenates two optional lists. `items` is extended in place."""
    if more is None:
        return items
    items = items or []
    items.extend(more)
    return items


class Failure(Struct, tag="error", frozen=True):
    id: RequestId | None  # None if the command's id could not be read, or the error is about the connection.
    code: ErrorCode
    message: str
    field: str | None = None
    retry: bool = False
    reason: ErrorReason | None = None  # A finer code, for the errors that a client may act on.


class EngineInfo(Struct, tag="info", frozen=True):
    id: RequestId
    model: str
    device: str
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    kv_cache_tokens: int
    log: str  # The path of the engine's trace log.
    kernels: str = ""  # Which kernels were chosen, in words for people.
    task: TaskName = "generate"
    max_tenant_requests: int = sys.maxsize  # The most choices that one tenant may have live at once.
    max_tenant_tokens: int = sys.maxsize  # The most prompt tokens that one tenant may have live at once.
    aliases: tuple[str, ...] = ()  # Other names of the model.
    run: str = ""  # The id of this engine, as in the log. An engine that replaces it has another id.
    adapters: tuple[str, ...] = ()
    # For the model and each adapter, by name: a hash of the files and settings that determine its answers.
    digests: dict[str, str] = {}
    special_tokens: dict[str, str] = {}  # From a name such as `eos_token` to that token's text.
    chat_template: str | None = None
    disk_cache: str = ""  # The size and the folder of the prefix cache on disk, in words for people.

    @property
    def names(self) -> tuple[str, ...]:
        """Every name by which a request's `model` can pick this engine."""
        return self.model, *self.aliases, *self.adapters


class Tokens(Struct, tag="tokens", frozen=True):
    id: RequestId
    token_ids: list[int]
    pieces: list[bytes]  # The bytes that each token stands for.


class Reserved(Struct, tag="reserved", frozen=True):
    id: RequestId


class Health(Struct, tag="health", frozen=True):
    id: RequestId
    healthy: bool
    metrics: str  # In Prometheus's text format, if they were asked for.
    state: State = "ready"  # "ready" and "degraded" count as healthy. "degraded" means only some models are ready.
    models: dict[str, State] = {}  # Each model's state, under the first of its served names.
    engines: list[EngineInfo] = []  # The engines that have started, and have not failed.


Event = Accepted | Delta | Failure | EngineInfo | Tokens | Reserved | Health


def is_final(event: Event) -> bool:
    if type(event) is Delta:
        return event.usage is not None
    return type(event) is not Accepted
