"""One engine, inside a Ray Serve replica. Events leave it as msgpack, as they would over ZeroMQ."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import msgspec
import psutil

from chairlift.actors.client.clients import AsyncClient
from chairlift.actors.client.launch import launch
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import Event, is_final


class Replica:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._engine = launch(**settings)
        self._client = AsyncClient(self._engine.endpoint)

    async def events(
        self, marks: list[int], behalf: tuple[str, str], prompt: Any, options: Any
    ) -> AsyncIterator[bytes]:
        """`marks` is for the router. A message through Ray costs far more than a token, so each takes all there is."""
        ready: asyncio.Queue[Event] = asyncio.Queue()

        async def read() -> None:
            try:
                async with contextlib.aclosing(self._client.on_behalf_of(*behalf).events(prompt, **options)) as events:
                    async for event in events:
                        ready.put_nowait(event)
            except RequestError as error:
                ready.put_nowait(error.as_event(0))

        reading, batch = asyncio.create_task(read()), list[Event]()
        try:
            while not (batch and is_final(batch[-1])):
                batch = [await ready.get(), *(ready.get_nowait() for _ in range(ready.qsize()))]
                yield msgspec.msgpack.encode(batch)
        finally:
            reading.cancel()

    async def ask(self, marks: list[int], behalf: tuple[str, str], call: str, *arguments: Any, **options: Any) -> bytes:
        try:
            event = await getattr(self._client.on_behalf_of(*behalf), call)(*arguments, **options)
        except RequestError as error:
            event = error.as_event(0)
        return msgspec.msgpack.encode([event])

    def check_health(self) -> None:
        """The engine replaces its own actors, so Ray need only replace an engine that has given up."""
        if psutil.Process(self._engine.pid).status() == psutil.STATUS_ZOMBIE:
            raise RuntimeError("The engine has stopped.")
