"""The clients: `AsyncClient`, and `Client`, which runs one on a thread of its own."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Self, TypedDict, TypeVar, Unpack, cast

import uvloop

from chairlift.actors.connection import Connection
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import Accepted, Delta, EngineInfo, Event, Failure, FinishReason, Options, Usage
from chairlift.engine.settings import DEFAULT_ENDPOINT

Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]
T = TypeVar("T")

TIMEOUT_SECONDS = 10.0
MANY_AT_ONCE = 1024
OVERLOADED_PAUSE_SECONDS = 0.25


class GivenOptions(TypedDict, total=False):
    """The keywords of a request. `docs/usage.md` explains each."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    logprobs: bool | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    priority: int | None
    cache_salt: str | None


@dataclass(frozen=True)
class Completion:
    """A whole answer."""

    text: str
    token_ids: list[int]
    logprobs: list[float] | None
    finish_reason: FinishReason
    usage: Usage
    options: Options  # As they were used, the seed included.
    prompt_token_ids: list[int]
    request: int  # Its number in the engine's log.


def checked(event: Event) -> Event:
    if type(event) is Failure:
        raise RequestError(event.message, event.code, event.field)
    return event


class AsyncClient:
    """Any number of streams share one socket. A request fails if the engine is silent for `timeout` seconds."""

    def __init__(self, endpoint: str = DEFAULT_ENDPOINT, timeout: float = TIMEOUT_SECONDS) -> None:
        self.endpoint = endpoint
        self._connection = Connection(endpoint, timeout)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._connection.close()

    async def info(self) -> EngineInfo:
        """The model and the limits. It waits until the engine is ready."""
        events: asyncio.Queue[Event] = asyncio.Queue()
        self._connection.send(self._connection.describe(), events.put_nowait)
        return cast(EngineInfo, checked(await events.get()))

    async def stream(self, prompt: Prompt, **options: Unpack[GivenOptions]) -> AsyncGenerator[Delta]:
        """The answer as it is generated. Leaving early aborts the request."""
        events: asyncio.Queue[Event] = asyncio.Queue()
        command = self._connection.generate(prompt, options)
        self._connection.send(command, events.put_nowait)
        try:
            while True:
                if type(event := checked(await events.get())) is Delta:
                    yield event
                    if event.finish_reason:
                        return
        finally:
            self._connection.abort(command.id)

    async def generate(self, prompt: Prompt, **options: Unpack[GivenOptions]) -> Completion:
        command = self._connection.generate(prompt, options)
        whole, others, ended = Delta(command.id, "", []), [], asyncio.Event()

        def collect(event: Event) -> None:
            if type(event) is Delta:
                whole.extend(event)
            else:
                others.append(event)
            if whole.finish_reason or type(event) is Failure:
                ended.set()

        self._connection.send(command, collect)
        try:
            await ended.wait()
        finally:
            self._connection.abort(command.id)
        accepted = cast(Accepted, checked(others[-1]))
        return Completion(
            whole.text, whole.token_ids, whole.logprobs, cast(FinishReason, whole.finish_reason),
            cast(Usage, whole.usage), accepted.options, accepted.prompt_token_ids, accepted.request,
        )  # fmt: skip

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
        from rich.console import Console  # Slow to import, and nothing else here needs it.
        from rich.progress import MofNCompleteColumn, Progress

        if isinstance(prompts, str):
            raise RequestError.invalid("prompts", "it is one string, not a list of prompts")
        prompts = list(prompts)
        if each is not None and len(each) != len(prompts):
            raise RequestError.invalid("each", f"it has {len(each)} entries for {len(prompts)} prompts")
        results: dict[int, Completion | RequestError] = {}
        pending, console = enumerate(prompts), Console(stderr=True)
        columns = *Progress.get_default_columns(), MofNCompleteColumn()

        async def work() -> None:
            for index, prompt in pending:
                results[index] = await self._generate_patiently(prompt, options | (each[index] if each else {}))
                bar.advance(task)

        with Progress(*columns, console=console, disable=not (progress and console.is_terminal)) as bar:
            task = bar.add_task("Generating", total=len(prompts))
            await asyncio.gather(*(work() for _ in range(min(MANY_AT_ONCE, len(prompts)))))
        return [results[index] for index in range(len(prompts))]

    async def _generate_patiently(self, prompt: Prompt, options: GivenOptions) -> Completion | RequestError:
        while True:
            try:
                return await self.generate(prompt, **options)
            except RequestError as error:
                if error.code != "overloaded":
                    return error
            await asyncio.sleep(OVERLOADED_PAUSE_SECONDS)


class Client:
    """The calls of `AsyncClient`, blocking. Threads may share one."""

    def __init__(self, endpoint: str = DEFAULT_ENDPOINT, timeout: float = TIMEOUT_SECONDS) -> None:
        self.endpoint = endpoint
        self._client = AsyncClient(endpoint, timeout)
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            asyncio.run_coroutine_threadsafe(self._wind_down(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def info(self) -> EngineInfo:
        return self._wait(self._client.info())

    def stream(self, prompt: Prompt, **options: Unpack[GivenOptions]) -> Generator[Delta]:
        self._check_open()
        events: SimpleQueue[Event] = SimpleQueue()
        connection = self._client._connection
        command = connection.generate(prompt, options)
        self._loop.call_soon_threadsafe(connection.send, command, events.put)
        try:
            while True:
                if type(event := checked(events.get())) is Delta:
                    yield event
                    if event.finish_reason:
                        return
        finally:
            if not self._closed:
                self._loop.call_soon_threadsafe(connection.abort, command.id)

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

    def _wait(self, call: Coroutine[Any, Any, T]) -> T:
        if self._closed:
            call.close()
        self._check_open()
        future = asyncio.run_coroutine_threadsafe(call, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # On Ctrl-C, this aborts the request.

    def _check_open(self) -> None:
        if self._closed:
            raise RequestError("The client is closed.", "unavailable")

    async def _wind_down(self) -> None:
        """Other threads' calls get their errors before the loop stops."""
        await self._client.close()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
