"""The Python clients: `AsyncClient`, and the blocking `Client`, which runs an `AsyncClient` on a background thread."""

import asyncio
import contextlib
import copy
import os
import sys
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Self, TypeVar, Unpack, cast

import uvloop

from chairlift.actors.client.bulk import (
    EmbedOptions,
    RerankOptions,
    embed_or_score_each,
    progress_bar,
    retry_while_overloaded,
)
from chairlift.actors.client.connection import CLOSED, Connection, encode_field, encode_options, encode_request
from chairlift.actors.client.decoding import EventDecoder
from chairlift.actors.client.images import with_encoded_images
from chairlift.actors.client.inbox import Inbox
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import (
    MAX_NAME_LENGTH,
    Accepted,
    Check,
    Command,
    Delta,
    Describe,
    EngineInfo,
    Event,
    Failure,
    Generate,
    Health,
    RequestId,
    Reserve,
    TaskName,
    Tokenize,
    Tokens,
)
from chairlift.engine.requests.answers import Answer, Completion, GivenOptions
from chairlift.engine.settings import DEFAULT_ENDPOINT

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
T = TypeVar("T")

TIMEOUT_SECONDS = 10.0
# These keywords are sent as fields of the ZeroMQ message, and not among its options. Many requests then have
# identical options, which the engine stores only once.
COMMAND_FIELDS = ("model", "run", "request_id", "response_id")  # `run` is the id of one engine instance.
MAX_LIVE_REQUESTS = 1024  # One `generate_many` has at most this many requests in flight.
MAX_LIVE_OPTION_BYTES = 32 << 20  # For all those requests together, since the engine sends each one's options back.


class AsyncClient:
    """Any number of streams share one socket. A request fails if the engine is silent for `timeout` seconds.

    The key, for an engine that needs one, comes from CHAIRLIFT_KEY unless it is given.
    """

    _decoder_type = EventDecoder

    def __init__(
        self, endpoint: str = DEFAULT_ENDPOINT, timeout: float = TIMEOUT_SECONDS, key: str | None = None
    ) -> None:
        self.endpoint = endpoint
        if key is None and endpoint.startswith("tcp://"):
            key = os.environ.get("CHAIRLIFT_KEY")
        self._connection = Connection(endpoint, timeout, key, self._decoder_type())
        self._tenant = ""
        self._key_name = ""

    def on_behalf_of(self, tenant: str = "", key: str = "") -> Self:
        """For an HTTP server: a client on the same socket, whose requests use this tenant's or key's quota."""
        client = copy.copy(self)
        client._tenant = tenant
        client._key_name = key
        return client

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._connection.close()

    async def info(self, model: str | None = None, task: TaskName | None = None) -> EngineInfo:
        """A model and its limits, once it is ready. The default is the first model, or the first for `task`."""
        name: Any = encode_field("model", (model or "")[:MAX_NAME_LENGTH])
        return cast(EngineInfo, await self._ask(Describe(self._new_id(), name, task)))

    async def reserve(self, response_id: str, requests: int, tokens: int, **log_fields: Any) -> None:
        """Holds queue room for the requests of one HTTP call, which share `response_id`. Counts of 0 release it."""
        command = Reserve(self._new_id(), response_id, requests, tokens, self._tenant, self._key_name, **log_fields)
        await self._ask(command)

    async def health(self, metrics: bool = False) -> Health:
        """Whether the engine can serve right now."""
        return cast(Health, await self._ask(Check(self._new_id(), metrics)))

    async def tokenize(self, prompt: Prompt, **options: Unpack[GivenOptions]) -> Tokens:
        """The token ids that the model would get for this prompt, and the bytes of each token."""
        prompt = await with_encoded_images(prompt)
        return cast(Tokens, await self._ask(self._command(Tokenize, self._new_id(), prompt, options)))

    def events(self, prompt: Prompt, **options: Unpack[GivenOptions]) -> AsyncGenerator[Accepted | Delta]:
        """Like `stream`, but first yields an `Accepted` event, which has the options and the prompt's token ids."""
        return self._events(prompt, options, Answer(options))

    async def stream(self, prompt: Prompt, **options: Unpack[GivenOptions]) -> AsyncGenerator[Delta]:
        """The answer as it is generated. Closing the generator early aborts the request."""
        async with contextlib.aclosing(self.events(prompt, **options)) as events:
            async for event in events:
                if type(event) is Delta:
                    yield event

    async def generate(self, prompt: Prompt, **options: Unpack[GivenOptions]) -> Completion:
        return await self._generate(prompt, options, encoded={})

    async def generate_many(
        self,
        prompts: Iterable[Prompt],
        each: Sequence[GivenOptions] | None = None,
        *,
        progress: bool = True,
        **options: Unpack[GivenOptions],
    ) -> list[Completion | RequestError]:
        """Results in input order. A prompt that fails has its error in its place.

        `each` gives options for each prompt, which override the common ones. Progress is shown on a terminal.
        """
        if isinstance(prompts, str):
            raise RequestError.invalid("prompts", "it is one string, not a list of prompts")
        prompts = list(prompts)
        if prompts and all(isinstance(part, Mapping | int) for part in prompts):
            raise RequestError.invalid("prompts", "it is one prompt, not a list of prompts. Pass it to generate.")
        if each is not None and len(each) != len(prompts):
            raise RequestError.invalid("each", f"it has {len(each)} entries for {len(prompts)} prompts")
        encoded_common = {}
        with contextlib.suppress(RequestError):  # Bad options fail again below, as each prompt's result.
            encoded_common = encode_options(options)
        results: dict[int, Completion | RequestError] = {}

        async def generate(prompt: Prompt, overrides: GivenOptions) -> Completion | RequestError:
            encoded = {name: value for name, value in encoded_common.items() if name not in overrides}
            try:
                return await retry_while_overloaded(lambda: self._generate(prompt, options | overrides, encoded))
            except RequestError as error:
                return error

        async def worker(pending: Iterator[tuple[int, Prompt]]) -> None:
            for index, prompt in pending:
                results[index] = await generate(prompt, each[index] if each else {})
                advance()

        common_bytes = 1 + sum(map(len, encoded_common.values()))
        workers = min(len(prompts), MAX_LIVE_REQUESTS, 1 + MAX_LIVE_OPTION_BYTES // common_bytes)
        pending = enumerate(prompts)
        with progress_bar(total=len(prompts), is_enabled=progress) as advance:
            await asyncio.gather(*(worker(pending) for _ in range(workers)))
        return [results[index] for index in range(len(prompts))]

    async def embed(self, texts: Iterable[str | Sequence[int]], **options: Unpack[EmbedOptions]) -> list[list[float]]:
        """An embedding for each text, or for each list of token ids."""
        return await embed_or_score_each(self.events, "texts", texts, {"task": "embed", **options})

    async def rerank(self, query: str, documents: Iterable[str], **options: Unpack[RerankOptions]) -> list[float]:
        """A score for each document, in their order. A higher score means more relevant."""
        scores = await embed_or_score_each(
            self.events, "documents", documents, {"task": "rerank", "query": query, **options}
        )
        return [score for (score,) in scores]

    async def _generate(self, prompt: Prompt, options: GivenOptions, encoded: Mapping[str, Any]) -> Completion:
        """`encoded` has msgpack for some of the options, so that many prompts need not encode them again."""
        async with contextlib.aclosing(self._events(prompt, {**options, **encoded}, Answer(options))) as events:
            return await Completion.gather(events)

    async def _events(
        self, prompt: Prompt, options: Mapping[str, Any], answer: Answer
    ) -> AsyncGenerator[Accepted | Delta]:
        prompt = await with_encoded_images(prompt)
        id = self._new_id()
        inbox = self._new_inbox(id)
        self._connection.send(self._command(Generate, id, prompt, options), inbox.put)
        try:
            while not answer.ended:
                yield answer.record(inbox.unmerged.popleft() if inbox.unmerged else await inbox.get())
        finally:
            self._connection.abort(id)
            inbox.drop_backlog()

    def _new_id(self) -> RequestId:
        return next(self._connection.ids)

    def _new_inbox(self, id: RequestId) -> Inbox:
        return Inbox()

    def _command(self, kind: type[Tokenize], id: RequestId, prompt: Prompt, options: Mapping[str, Any]) -> Tokenize:
        is_list_of_prompts = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], str | list | tuple)
        if is_list_of_prompts and "task" not in options:  # A reranker's prompt may be a pair of texts.
            raise RequestError.invalid("prompt", "it is a list of prompts. Pass such a list to generate_many.")
        options = dict(options)
        fields: dict[str, Any] = {name: encode_field(name, options.pop(name, None) or "") for name in COMMAND_FIELDS}
        fields |= {name: options.pop(name) for name in ("arrived", "brief_accepted") if name in options}
        encoded_prompt, encoded_options = encode_request(prompt, options)
        return kind(id, encoded_prompt, encoded_options, tenant=self._tenant, key=self._key_name, **fields)

    async def _ask(self, command: Command) -> Event:
        inbox = Inbox()
        self._connection.send(command, inbox.put)
        try:
            event = await inbox.get()
        finally:
            self._connection.abort(command.id)
        if type(event) is Failure:
            raise RequestError.from_event(event)
        return event


class ThreadClient(AsyncClient):
    """The `AsyncClient` inside a `Client`. Each delta goes straight to the caller's thread, so none are merged."""

    def _new_inbox(self, id: RequestId) -> Inbox:
        return Inbox(max_unmerged=sys.maxsize)


class Client:
    """A blocking form of `AsyncClient`. Threads may share a client, but a forked child must make its own."""

    def __init__(
        self, endpoint: str = DEFAULT_ENDPOINT, timeout: float = TIMEOUT_SECONDS, key: str | None = None
    ) -> None:
        self.endpoint = endpoint
        self._client = ThreadClient(endpoint, timeout, key)
        self._connection = self._client._connection
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._closed or self._connection.is_in_forked_child:
            return
        self._closed = True
        asyncio.run_coroutine_threadsafe(self._wind_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def info(self, model: str | None = None, task: TaskName | None = None) -> EngineInfo:
        return self._wait(self._client.info(model, task))

    def health(self, metrics: bool = False) -> Health:
        return self._wait(self._client.health(metrics))

    def tokenize(self, prompt: Prompt, **options: Unpack[GivenOptions]) -> Tokens:
        return self._wait(self._client.tokenize(prompt, **options))

    def stream(self, prompt: Prompt, **options: Unpack[GivenOptions]) -> Generator[Delta]:
        queue: SimpleQueue[Delta | Future[None]] = SimpleQueue()  # The deltas, and then the finished future.

        async def forward_deltas() -> None:
            async for delta in self._client.stream(prompt, **options):
                queue.put(delta)

        with self._running(forward_deltas()) as outcome:
            outcome.add_done_callback(queue.put)
            while isinstance(item := queue.get(), Delta):
                yield item
                if queue.empty():  # A forked child lacks the client's thread, so it would wait forever.
                    self._connection.raise_if_forked()
            outcome.result()

    def generate(self, prompt: Prompt, **options: Unpack[GivenOptions]) -> Completion:
        return self._wait(self._client.generate(prompt, **options))

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        each: Sequence[GivenOptions] | None = None,
        *,
        progress: bool = True,
        **options: Unpack[GivenOptions],
    ) -> list[Completion | RequestError]:
        return self._wait(self._client.generate_many(prompts, each, progress=progress, **options))

    def embed(self, texts: Iterable[str | Sequence[int]], **options: Unpack[EmbedOptions]) -> list[list[float]]:
        return self._wait(self._client.embed(texts, **options))

    def rerank(self, query: str, documents: Iterable[str], **options: Unpack[RerankOptions]) -> list[float]:
        return self._wait(self._client.rerank(query, documents, **options))

    def _wait(self, call: Coroutine[Any, Any, T]) -> T:
        with self._running(call) as outcome:
            return outcome.result()

    @contextlib.contextmanager
    def _running(self, call: Coroutine[Any, Any, T]) -> Iterator[Future[T]]:
        """Runs the call on the client's thread. Leaving early, as on Ctrl-C, aborts its requests."""
        if self._closed or self._connection.is_in_forked_child:
            call.close()
            self._connection.raise_if_forked()
            raise RequestError(CLOSED, "unavailable")
        outcome = asyncio.run_coroutine_threadsafe(call, self._loop)
        try:
            yield outcome
        finally:
            if not self._connection.is_in_forked_child:
                outcome.cancel()

    async def _wind_down(self) -> None:
        """Closes the connection, and waits until other threads' calls have received their errors."""
        await self._client.close()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
