"""One engine, inside a Ray Serve replica. Events leave it as msgpack, as they would over ZeroMQ."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import msgspec
import psutil
import ray
from ray._common.network_utils import build_address  # type: ignore[attr-defined]
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica as ray_replica

from chairlift.actors.client.clients import AsyncClient
from chairlift.actors.client.launch import launch
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import Event, is_final

EVERY_INTERFACE = "[::]:"


class Requester(NamedTuple):
    """Who sent a request, as the gateway has authenticated them."""

    tenant: str = ""
    key: str = ""  # The key's name.


class Replica:
    """`events` and `ask` ignore `prefix_hashes`. Only the request router reads that argument, to pick a replica."""

    def __init__(self, settings: dict[str, Any]) -> None:
        bind_replica_port_to_node_address()
        self._engine = launch(**settings)
        self._client = AsyncClient(self._engine.endpoint)

    async def events(
        self, prefix_hashes: list[int], caller: Requester, prompt: Any, options: Any
    ) -> AsyncIterator[bytes]:
        """Each Ray message has a high fixed cost, so it carries all the events that are ready."""
        ready: asyncio.Queue[Event] = asyncio.Queue()

        async def read() -> None:
            try:
                async with contextlib.aclosing(self._client_for(caller).events(prompt, **options)) as events:
                    async for event in events:
                        ready.put_nowait(event)
            except RequestError as error:
                ready.put_nowait(error.as_event(0))

        reader_task = asyncio.create_task(read())
        try:
            while True:
                batch = [await ready.get()]
                while not ready.empty():
                    batch.append(ready.get_nowait())
                yield msgspec.msgpack.encode(batch)
                if is_final(batch[-1]):
                    return
        finally:
            reader_task.cancel()

    async def ask(self, prefix_hashes: list[int], caller: Requester, method: str, *args: Any, **options: Any) -> bytes:
        """Calls an `AsyncClient` method that returns one event, such as `info` or `health`."""
        try:
            event = await getattr(self._client_for(caller), method)(*args, **options)
        except RequestError as error:
            event = error.as_event(0)
        return msgspec.msgpack.encode([event])

    async def check_health(self) -> None:
        """Ray's health check. An engine restarts its crashed processes, so this raises only if the engine gave up."""
        has_exited = psutil.Process(self._engine.pid).status() == psutil.STATUS_ZOMBIE
        if has_exited or (await self._client.health()).state == "failed":
            raise RuntimeError("The engine has stopped.")

    def _client_for(self, caller: Requester) -> AsyncClient:
        return self._client.on_behalf_of(tenant=caller.tenant, key=caller.key)


def bind_replica_port_to_node_address() -> None:
    """Keeps a replica's gRPC port off other interfaces. Call this in a deployment's constructor, before Ray binds.

    Ray binds `[::]:0` and has no setting for the address, so this patches Ray's binding function. Other replicas
    reach the port at the node's address, which on one machine is 127.0.0.1.
    """
    ray_replica.add_port_to_grpc_server = add_port_at_node_address  # type: ignore[attr-defined]


def add_port_at_node_address(server: Any, address: str) -> Any:
    if address.startswith(EVERY_INTERFACE):
        port = address.removeprefix(EVERY_INTERFACE)
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        address = build_address(host, port)
    return add_port_to_grpc_server(server, address)  # type: ignore[no-untyped-call]
