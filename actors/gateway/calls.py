"""Runs an OpenAI call on an engine. The gateway and `chairlift batch` both do it this way."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, Protocol, cast

from chairlift.engine.api.openai.requests import Call
from chairlift.engine.api.openai.responses import Json, Responder
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import Accepted, Delta, EngineInfo, Health, Tokens

Events = AsyncGenerator[Accepted | Delta]


class Engine(Protocol):
    """The part of `AsyncClient` that is used here."""

    def on_behalf_of(self, tenant: str = "", key: str = "") -> "Engine": ...

    async def info(self) -> EngineInfo: ...

    async def health(self, metrics: bool = False) -> Health: ...

    async def tokenize(self, prompt: Any, **options: Any) -> Tokens: ...

    def events(self, prompt: Any, **options: Any) -> Events: ...


class Exchange:
    """A call whose prompts have all been accepted."""

    def __init__(self, responder: Responder, streams: list[Events], call: Call) -> None:
        self._responder, self._streams, self._call = responder, streams, call

    async def chunks(self) -> AsyncIterator[Json]:
        async with contextlib.aclosing(self._deltas()) as deltas:
            async for prompt, delta in deltas:
                yield self._responder.chunk(prompt, delta)
        if self._call.include_usage:
            yield self._responder.usage_chunk()

    async def whole(self) -> Json:
        choices: dict[tuple[int, int], Delta] = {}
        async with contextlib.aclosing(self._deltas()) as deltas:
            async for prompt, delta in deltas:
                if (whole := choices.setdefault((prompt, delta.index), delta)) is not delta:
                    whole.extend(delta)
        return self._responder.whole(choices)

    async def _deltas(self) -> AsyncGenerator[tuple[int, Delta]]:
        """The streams all run at once and each keeps its own backlog, so they can be read one after another."""
        for prompt, stream in enumerate(self._streams):
            early: list[Delta] = []  # Every choice echoes the scores of the prompt, and those come with the first.
            scored = not self._call.options.get("prompt_logprobs") or "resume" in self._call.options
            async for delta in cast(AsyncIterator[Delta], stream):
                self._responder.note(prompt, delta)
                early.append(delta)
                if scored := scored or delta.index == 0:
                    while early:
                        yield prompt, early.pop(0)


class Translator:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._info: EngineInfo | None = None
        self._pieces: list[bytes] = []
        self._fetching = asyncio.Lock()

    async def info(self) -> EngineInfo:
        self._info = self._info or await self.engine.info()
        return self._info

    async def check_model(self, name: object) -> EngineInfo:
        info = await self.info()
        if name and name != info.model:
            message = f"model: {str(name)[:200]!r} is not served here. The model is {info.model!r}."
            raise RequestError(message, field="model", reason="model_not_found")
        return info

    @contextlib.asynccontextmanager
    async def open(self, call: Call, engine: Engine) -> AsyncIterator[Exchange]:
        """Raises RequestError before anything has been generated if any prompt is refused. Leaving aborts them all."""
        info = await self.check_model(call.model)
        if call.echo or call.options.get("logprobs"):
            async with self._fetching:
                self._pieces = self._pieces or (await self.engine.tokenize(list(range(info.vocab_size)))).pieces
        async with contextlib.AsyncExitStack() as stack:
            streams, accepted = [engine.events(prompt, **call.options) for prompt in call.prompts], []
            for stream in streams:
                stack.push_async_callback(stream.aclose)
                accepted.append(cast(Accepted, await anext(stream)))
            id = f"{'chatcmpl' if call.chat else 'cmpl'}-{accepted[0].request}-{secrets.token_hex(8)}"
            header = {"id": id, "created": int(time.time()), "model": info.model}
            yield Exchange(Responder(call, accepted, self._pieces, header), streams, call)
