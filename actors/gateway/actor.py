"""The gateway's process: the HTTP app on uvicorn, as one more client of the engine. It takes no part in epochs."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Generator

import uvicorn

from chairlift.actors.client.clients import AsyncClient
from chairlift.actors.gateway.app import Gateway
from chairlift.actors.gateway.http_protocol import NoUpgradeProtocol
from chairlift.actors.runtime.connections import raise_descriptor_limit
from chairlift.actors.runtime.process import Actor, ActorConfig, Log

LAST_WORDS_SECONDS = 2.0
IDLE_CONNECTION_SECONDS = 75  # Longer than clients keep theirs, so that none is closed under a new request.


class Server(uvicorn.Server):
    """It ends with its process, so it needs neither uvicorn's signal handlers nor its ten wake-ups a second."""

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        yield

    async def main_loop(self) -> None:
        await asyncio.Event().wait()


def start(orders: ActorConfig, log: Log) -> Actor:
    raise_descriptor_limit()
    app = Gateway(AsyncClient(orders.private_endpoint, timeout=60), orders.keys)  # type: ignore[arg-type]
    config = uvicorn.Config(
        app, lifespan="off", ws="none", log_level="error", access_log=False, proxy_headers=False, backlog=4096,
        timeout_keep_alive=IDLE_CONNECTION_SECONDS, http=NoUpgradeProtocol,
    )  # fmt: skip
    server = Server(config)
    serving = asyncio.create_task(server.serve([socket.socket(fileno=orders.http_socket)]))
    serving.add_done_callback(lambda task: task.result())

    def finish_responses() -> None:
        deadline = time.monotonic() + LAST_WORDS_SECONDS
        while server.server_state.tasks and time.monotonic() < deadline:
            time.sleep(0.02)

    return Actor(lambda post: serving, wind_down=finish_responses)
