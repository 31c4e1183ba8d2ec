"""Runs a call (one HTTP request in any of the APIs) on an engine, for both the HTTP gateway and `chairlift batch`."""

import asyncio
import contextlib
import dataclasses
import secrets
import time
from array import array
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, TypeVar, cast

from chairlift.actors.client.connection import encode_field
from chairlift.actors.gateway.exchange import Events, Exchange
from chairlift.actors.gateway.memory import PROMPT_OVERHEAD_BYTES, CallMemory
from chairlift.actors.gateway.pacer import LoopPacer
from chairlift.engine.api import call_sizes
from chairlift.engine.api.dialect import ApiCall
from chairlift.engine.api.replies import AcceptedPrompt, Reply
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import MAX_NAME_LENGTH, Accepted, EngineInfo, Health, TaskName, Tokens

TOKENS_PER_FETCH = 4096  # `fetch_token_bytes` asks the engine about this many tokens at a time.
# A call's prompts are sent in groups of at most this count and about this size. A group waits until the engine has
# accepted the previous group.
PROMPTS_AT_ONCE = 64
BYTES_AT_ONCE = 1 << 20
# A call reserves queue room for its tokens, by an estimate that is never too low. If the estimate is over this share of
# a tenant's token limit, the prompts are tokenized first for an exact count.
MAX_ESTIMATED_SHARE = 0.25
T = TypeVar("T")


class EngineApi(Protocol):
    """The part of `AsyncClient` that is used here. A prompt or an option may already be encoded by `encode_field`.

    Nothing is passed as `*_`. A type checker lets `*Any, **Any` match any parameters, such as the client's keywords.
    """

    def on_behalf_of(self, tenant: str = "", key: str = "") -> "EngineApi": ...

    async def info(self, model: str | None = None, task: TaskName | None = None) -> EngineInfo: ...

    async def reserve(self, response_id: str, requests: int, tokens: int, **log_fields: Any) -> None: ...

    async def health(self, metrics: bool = False) -> Health: ...

    async def tokenize(self, prompt: Any, *_: Any, **options: Any) -> Tokens: ...

    def events(self, prompt: Any, *_: Any, **options: Any) -> Events: ...


def in_msgpack(call: ApiCall) -> ApiCall:
    """Encodes the prompts and options as msgpack, for `CallSubmitter.open`. All prompts share the encoded options."""
    options = {
        name: value if isinstance(value, int | float) else encode_field(name, value)
        for name, value in call.options.items()
    }
    options["model"] = encode_field("model", (call.model or "")[:MAX_NAME_LENGTH])
    prompts = [encode_field("prompt", prompt) for prompt in call.prompts]
    return dataclasses.replace(call, prompts=prompts, options=options)


@dataclasses.dataclass
class FetchedVocabulary:
    """The bytes of the tokens fetched so far from one engine."""

    engine_id: str
    pieces: list[bytes] = dataclasses.field(default_factory=list)
    fetch_lock: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)


class CallSubmitter:
    """Turns each call into one engine request for each of its prompts."""

    def __init__(self, engine: EngineApi) -> None:
        self.engine = engine  # A client whose requests count against no caller's quota.
        self.pacer = LoopPacer()  # Makes long loops take turns with the other tasks of the event loop.
        self._vocabularies: dict[str, FetchedVocabulary] = {}  # The keys are model names.

    @contextlib.asynccontextmanager
    async def open(self, call: ApiCall, engine: EngineApi, memory: CallMemory) -> AsyncIterator[Exchange]:
        """Submits the prompts through `engine`, the caller's own client, and yields the object that reads the output.

        Raises RequestError, before any output, if a prompt is refused. Leaving the block aborts all the prompts.
        """
        response_id = secrets.token_hex(8)
        reservation: AbstractAsyncContextManager[None] = contextlib.nullcontext()
        info = None
        task = call_sizes.task_of(call)
        needs_info = len(call.prompts) > 1 or call.needs_vocabulary or call.needs_max_model_len
        if needs_info or (task != "generate" and not call.model):
            info = await engine.info(call.model, task)
            # A reload can replace the engine at any moment, so the option `run` pins the call to this engine's id.
            call = dataclasses.replace(call, options=call.options | {"run": encode_field("run", info.run)})
            if len(call.prompts) > 1:
                reservation = self._reserve_room(call, engine, info, response_id)
        vocabulary = await self._vocabulary_of(info) if info and call.needs_vocabulary else []
        streams: list[Events] = []
        try:
            async with reservation:
                reply = await self._submit(call, engine, memory, streams, response_id)
            reply.vocabulary = vocabulary
            reply.max_model_len = info.max_model_len if info else 0
            yield Exchange(call, reply, streams, memory, self.pacer)
        finally:
            async for stream in self.pacer.paced(streams):
                await stream.aclose()

    @contextlib.asynccontextmanager
    async def _reserve_room(
        self, call: ApiCall, engine: EngineApi, info: EngineInfo, response_id: str
    ) -> AsyncIterator[None]:
        """Holds room in the engine's queue for all the prompts, so that the call is admitted whole or not at all."""
        requests = call_sizes.count_choices(call, info)
        # A client that resumes a broken stream sends its earlier output back, which takes room as a prompt does.
        resumed_tokens = len(call.prompts) * call_sizes.resumed_tokens(call)
        prompt_tokens = call_sizes.max_prompt_tokens(call, info)
        if resumed_tokens + prompt_tokens > MAX_ESTIMATED_SHARE * info.max_tenant_tokens:
            prompt_tokens = await self._count_tokens(call, engine, info, limit=info.max_tenant_tokens - resumed_tokens)
        log_fields = {"model": info.model, "request_id": call.options.get("request_id", "")}
        try:
            await engine.reserve(response_id, requests, resumed_tokens + prompt_tokens, **log_fields)
            yield
        finally:
            with contextlib.suppress(RequestError):  # If the engine has gone, its reservations have too.
                await engine.reserve(response_id, requests=0, tokens=0)

    async def _count_tokens(self, call: ApiCall, engine: EngineApi, info: EngineInfo, limit: int) -> int:
        """Raises RequestError as soon as the prompts have more than `limit` tokens."""

        async def count(prompt: Any) -> int:
            try:
                length = len((await engine.tokenize(prompt, **call.options)).token_ids)
            except RequestError as error:
                if error.code != "too_large":
                    raise
                length = info.max_model_len  # Too long for `tokenize`, but it may be valid once truncated.
            return min(length, info.max_model_len)

        tokens = 0
        async for lengths in self._map_prompts(call, count):
            tokens += sum(lengths)
            if tokens > limit:
                problem = f"together the prompts are over a tenant's limit of {info.max_tenant_tokens:,} queued tokens"
                raise RequestError.invalid("prompt", problem, "too_large")
        return tokens

    async def _map_prompts(self, call: ApiCall, function: Callable[[Any], Awaitable[T]]) -> AsyncGenerator[list[T]]:
        """Yields the results of `function` for one group of prompts at a time. Errors name the prompt's index."""

        async def apply_to_prompt(index: int) -> T:
            try:
                return await function(call.prompts[index])
            except RequestError as error:
                raise error if len(call.prompts) == 1 else with_prompt_index(error, index) from None

        for group in prompt_groups(call):
            if len(group) > 1:
                await self.pacer.wait()
            yield await gather_all(map(apply_to_prompt, group))

    async def _submit(
        self, call: ApiCall, engine: EngineApi, memory: CallMemory, streams: list[Events], response_id: str
    ) -> Reply:
        """Adds each prompt's stream to `streams`, and waits until all are accepted."""

        def submit(prompt: Any) -> Awaitable[Accepted]:
            # With `brief_accepted`, the `Accepted` event does not echo large options, such as tools and schemas.
            streams.append(engine.events(prompt, **call.options, response_id=response_id, brief_accepted=True))
            return cast(Awaitable[Accepted], anext(streams[-1]))

        memory.grow(PROMPT_OVERHEAD_BYTES * len(call.prompts))
        prompts: list[AcceptedPrompt] = []
        first_request_number = 0
        async for acceptances in self._map_prompts(call, submit):
            for accepted in acceptances:
                memory.add_prompt(call, accepted)
                if not prompts:
                    first_request_number = accepted.request
                prompts.append(AcceptedPrompt(array("i", accepted.prompt_token_ids)))
        return Reply(
            model=acceptances[0].model,
            request=first_request_number,
            id=f"{first_request_number}-{response_id}",
            created=int(time.time()),
            choices_per_prompt=call_sizes.choices_per_prompt(call),
            prompts=prompts,
        )

    async def _vocabulary_of(self, info: EngineInfo) -> list[bytes]:
        vocabulary = self._vocabularies.get(info.model)
        if vocabulary is None or vocabulary.engine_id != info.run:
            vocabulary = self._vocabularies[info.model] = FetchedVocabulary(info.run)
        async with vocabulary.fetch_lock:
            async for pieces in fetch_token_bytes(range(len(vocabulary.pieces), info.vocab_size), self.engine, info):
                vocabulary.pieces += pieces
        return vocabulary.pieces


async def fetch_token_bytes(ids: Sequence[int], engine: EngineApi, info: EngineInfo) -> AsyncGenerator[list[bytes]]:
    """Yields the bytes of each token, fetched from the engine in batches."""
    for start in range(0, len(ids), TOKENS_PER_FETCH):
        tokens = await engine.tokenize(list(ids[start : start + TOKENS_PER_FETCH]), model=info.model, run=info.run)
        yield tokens.pieces


def with_prompt_index(error: RequestError, index: int) -> RequestError:
    if error.field == "prompt":
        error.args = (str(error).replace("prompt", f"prompt[{index}]", 1),)
    return error


def prompt_groups(call: ApiCall) -> Iterator[range]:
    """The indexes of the prompts that are sent together."""
    common_bytes = call_sizes.options_bytes(call)
    start = 0
    size = 0
    for end, prompt in enumerate(call.prompts, start=1):
        size += common_bytes + len(prompt)
        if end - start == PROMPTS_AT_ONCE or size > BYTES_AT_ONCE or end == len(call.prompts):
            yield range(start, end)
            start = end
            size = 0


async def gather_all(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Runs the jobs concurrently. If any fail, waits for the rest and then raises the first error in order."""
    first, *others = jobs
    if not others:
        return [await first]
    outcomes = await asyncio.gather(first, *others, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return cast(list[T], outcomes)
