"""All the replicas, as one engine for the gateway. A stream whose replica dies is resumed on another."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field, replace
from typing import Any, cast

import msgspec
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from chairlift.actors.client.connection import encode_request
from chairlift.actors.cluster.replica import Requester
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import Accepted, Delta, EngineInfo, Event, Failure, Health, TaskName, Tokens
from chairlift.engine.requests.affinity import hash_prefixes
from chairlift.engine.requests.answers import Answer

# The pause before each attempt at a stream. After the last attempt, the stream fails. A new token resets the count.
RETRY_PAUSES_SECONDS = (0.0, 0.0, 0.5, 1.0, 1.5)

REPLY_TIMEOUT_SECONDS = 10.0
NO_REPLICA = "No replica could serve the request."
decode_events = msgspec.msgpack.Decoder(list[Event]).decode


@dataclass(frozen=True)
class RemoteEngine:
    replicas: DeploymentHandle[Any]
    caller: Requester = field(default_factory=Requester)

    def on_behalf_of(self, tenant: str = "", key: str = "") -> "RemoteEngine":
        return replace(self, caller=Requester(tenant, key))

    async def info(self, model: str | None = None, task: TaskName | None = None) -> EngineInfo:
        """Clears `run`, the id that pins later requests to one engine, because any replica may serve them."""
        return msgspec.structs.replace(cast(EngineInfo, await self._ask("info", model, task)), run="")

    async def reserve(self, response_id: str, requests: int, tokens: int, **log_fields: Any) -> None:
        """Does nothing: the prompts of one HTTP call may go to different replicas, so no single queue holds them."""

    async def health(self, metrics: bool = False) -> Health:
        return cast(Health, await self._ask("health", metrics))

    async def tokenize(self, prompt: Any, **options: Any) -> Tokens:
        encode_request(prompt, options)  # Raises for a request that cannot be encoded, before Ray carries it.
        return cast(Tokens, await self._ask("tokenize", prompt, **options))

    async def events(self, prompt: Any, **options: Any) -> AsyncGenerator[Accepted | Delta]:
        encoded_prompt, _ = encode_request(prompt, options)
        prefix_hashes = hash_prefixes(self.caller.key, bytes(encoded_prompt))
        answer = Answer(cast(Any, options))
        has_yielded_accepted = False
        attempts = 0  # Attempts since the last token.
        while not answer.ended:
            if attempts == len(RETRY_PAUSES_SECONDS):
                raise RequestError(NO_REPLICA, "unavailable")
            await asyncio.sleep(RETRY_PAUSES_SECONDS[attempts])
            attempts += 1
            streaming_handle = self.replicas.options(stream=True)
            stream: Any = streaming_handle.events.remote(prefix_hashes, self.caller, prompt, answer.resume)
            try:
                async for batch in stream:
                    for event in map(answer.record, decode_events(batch)):
                        if isinstance(event, Delta):
                            attempts = 0
                            yield event
                        elif not has_yielded_accepted:  # Each attempt sends an `Accepted`.
                            has_yielded_accepted = True
                            yield event
            except RequestError as error:
                if error.code != "unavailable":
                    raise
            except (RayError, RayServeException):
                pass  # The replica has gone.
            finally:
                if not answer.ended:
                    stream.cancel()

    async def _ask(self, method: str, *arguments: Any, **options: Any) -> Event:
        no_prefix_hashes: list[int] = []
        try:
            async with asyncio.timeout(REPLY_TIMEOUT_SECONDS):
                reply = await self.replicas.ask.remote(no_prefix_hashes, self.caller, method, *arguments, **options)
        except (RayError, RayServeException, TimeoutError):
            raise RequestError(NO_REPLICA, "unavailable") from None
        (event,) = decode_events(reply)
        if isinstance(event, Failure):
            raise RequestError.from_event(event)
        return event
