"""All the replicas, as one engine for the gateway. A stream whose replica dies goes on at another."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace
from typing import Any, cast

import msgspec
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from chairlift.actors.client.connection import encode_request
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import Accepted, Delta, EngineInfo, Event, Failure, Health, Tokens
from chairlift.engine.requests.affinity import prefix_marks
from chairlift.engine.requests.answers import Answer

MOST_ATTEMPTS = 5  # In a row, with no token in between.
PAUSE_SECONDS = 0.5
ANSWER_SECONDS = 10.0
NO_REPLICA = "No replica could serve the request."
decode_events = msgspec.msgpack.Decoder(list[Event]).decode


@dataclass(frozen=True)
class RemoteEngine:
    replicas: DeploymentHandle[Any]
    behalf: tuple[str, str] = ("", "")

    def on_behalf_of(self, tenant: str = "", key: str = "") -> "RemoteEngine":
        return replace(self, behalf=(tenant, key))

    async def info(self) -> EngineInfo:
        return cast(EngineInfo, await self._ask("info"))

    async def health(self, metrics: bool = False) -> Health:
        return cast(Health, await self._ask("health", metrics))

    async def tokenize(self, prompt: Any, **options: Any) -> Tokens:
        encode_request(prompt, options)
        return cast(Tokens, await self._ask("tokenize", prompt, **options))

    async def events(self, prompt: Any, **options: Any) -> AsyncGenerator[Accepted | Delta]:
        marks, accepted, attempts = prefix_marks(self.behalf[1], bytes(encode_request(prompt, options)[0])), False, 0
        answer = Answer(cast(Any, options))
        while not answer.ended:
            if (attempts := attempts + 1) > MOST_ATTEMPTS:
                raise RequestError(NO_REPLICA, "unavailable")
            await asyncio.sleep(PAUSE_SECONDS * max(0, attempts - 2))
            stream: Any = self.replicas.options(stream=True).events.remote(marks, self.behalf, prompt, answer.resume)
            try:
                async for batch in stream:
                    for event in map(answer.follow, decode_events(batch)):
                        attempts *= isinstance(event, Accepted)
                        if isinstance(event, Delta) or not accepted:
                            accepted = True
                            yield event
            except RequestError as error:
                if error.code != "unavailable":
                    raise
            except (RayError, RayServeException):
                pass  # The replica has gone.
            finally:
                if not answer.ended:
                    stream.cancel()

    async def _ask(self, call: str, *arguments: Any, **options: Any) -> Event:
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                (event,) = decode_events(await self.replicas.ask.remote([], self.behalf, call, *arguments, **options))
        except (RayError, RayServeException, TimeoutError):
            raise RequestError(NO_REPLICA, "unavailable") from None
        if isinstance(event, Failure):
            raise RequestError.from_event(event)
        return event
