"""The clients: `AsyncClient`, and `Client`, which runs one on a thread of its own."""

import asyncio
import contextlib
import copy
import os
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterable, Mapping, Sequence
from queue import SimpleQueue
from typing import Any, Self, TypeVar, Unpack, cast

import uvloop

from chairlift.actors.client.connection import Connection, encode_request
from chairlift.actors.client.inbox import Inbox
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import (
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
    Tokenize,
    Tokens,
)
from chairlift.engine.requests.answers import Answer, Completion, GivenOptions
from chairlift.engine.settings import DEFAULT_ENDPOINT

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
T = TypeVar("T")

TIMEOUT_SECONDS = 10.0
MANY_AT_ONCE = 1024
OVERLOADED_PAUSE_SECONDS = 0.25


class AsyncClient:
    """Any number of streams share one socket. A request fails if the engine is silent for `timeout` seconds.

    The key, for an engine that needs one, comes from CHAIRLIFT_KEY unless it is given.
    """

    def __init__(
        self, endpoint: str = DEFAULT_ENDPOINT, timeout: float = TIMEOUT_SECONDS, key: str | None = None
    ) -> None:
        self.endpoint = endpoint
        if key is None and endpoint.startswith("tcp://"):
            key = os.environ.get("CHAIRLIFT_KEY")
        self._connection = Connection(endpoint, timeout, key)
        self._behalf = ("", "")

    def on_behalf_of(self, tenant: str = "", key: str = "") -> Self:
        """A view of this client for a gateway, whose requests count as those of its own caller."""
        view = copy.copy(self)
        view._behalf = tenant, key
        return view

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._connection.close()

    async def info(self) -> EngineInfo:
        """The model and the limits. It waits until the engine is ready."""
        return cast(EngineInfo, await self._ask(Describe(next(self._connection.ids))))

    async def health(self, metrics: bool = False) -> Health:
        """Whether the engine can serve right now."""
        return cast(Health, await self._ask(Check(next(self._connection.ids), metrics)))

    async def tokenize(self, prompt: Prompt, **options: Unpack[GivenOptions]) -> Tokens:
        """The ids that the prompt would be run as, and the bytes that each stands for."""
        return cast(Tokens, await self._ask(self._command(Tokenize, prompt, options)))

    async def events(self, prompt: Prompt, **options: Unpack[GivenOptions]) -> AsyncGenerator[Accepted | Delta]:
        """Like `stream`, but first comes the engine's acceptance, with the options and the prompt's ids."""
        command, inbox, answer = self._command(Generate, prompt, options), Inbox(), Answer(options)
        self._connection.send(command, inbox.put)
        try:
            while not answer.ended:
                yield answer.follow(inbox.events.popleft() if inbox.events else await inbox.get())
        finally:
            self._connection.abort(command.id)

    async def stream(self, prompt: Prompt, **options: Unpack[GivenOptions]) -> AsyncGenerator[Delta]:
        """The answer as it is generated. Leaving early aborts the request."""
        async with contextlib.aclosing(self.events(prompt, **options)) as events:
            async for event in events:
                if type(event) is Delta:
                    yield event

    async def generate(self, prompt: Prompt, **options: Unpack[GivenOptions]) -> Completion:
        async with contextlib.aclosing(self.events(prompt, **options)) as events:
            return await Completion.gather(events)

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

    def _command(self, kind: type[Tokenize], prompt: Prompt, options: GivenOptions) -> Tokenize:
        return kind(next(self._connection.ids), *encode_request(prompt, options), *self._behalf)

    async def _ask(self, command: Command) -> Event:
        inbox = Inbox()
        self._connection.send(command, inbox.put)
        if type(event := await inbox.get()) is Failure:
            raise RequestError.from_event(event)
        return event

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

    def __init__(
        self, endpoint: str = DEFAULT_ENDPOINT, timeout: float = TIMEOUT_SECONDS, key: str | None = None
    ) -> None:
        self.endpoint = endpoint
        self._client = AsyncClient(endpoint, timeout, key)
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

    def health(self, metrics: bool = False) -> Health:
        return self._wait(self._client.health(metrics))

    def tokenize(self, prompt: Prompt, **options: Unpack[GivenOptions]) -> Tokens:
        return self._wait(self._client.tokenize(prompt, **options))

    def stream(self, prompt: Prompt, **options: Unpack[GivenOptions]) -> Generator[Delta]:
        self._check_open()
        events: SimpleQueue[Event] = SimpleQueue()
        command, answer = self._client._command(Generate, prompt, options), Answer(options)
        connection = self._client._connection
        self._loop.call_soon_threadsafe(connection.send, command, events.put)
        try:
            while not answer.ended:
                if type(event := answer.follow(events.get())) is Delta:
                    yield event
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
