"""The gateway's process: the HTTP app on uvicorn. It reaches the engine over ZeroMQ, as any Python client does."""

import asyncio
import contextlib
import functools
import socket
import time
from collections.abc import Generator
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from chairlift.actors.gateway.app import Gateway
from chairlift.actors.gateway.engine_client import GatewayClient
from chairlift.actors.gateway.http_protocol import ConnectionTable, HttpConnection, enable_tcp_keep_alive
from chairlift.actors.runtime.connections import SPARE_DESCRIPTORS, raise_descriptor_limit
from chairlift.actors.runtime.console import Console
from chairlift.actors.runtime.process import Actor, GatewayConfig, Log, ProcessConfig

FINISH_RESPONSES_SECONDS = 2.0  # At shutdown, responses in progress get this long to end.
MAX_CONNECTIONS = 20_000
# In each turn of the event loop, libuv accepts only one connection from each listening socket. Copies of the socket let
# a busy loop accept more.
LISTENER_COPIES = 16
# This is longer than clients' own idle timeouts, so that we do not close a connection that is about to be reused.
IDLE_CONNECTION_SECONDS = 75


class HttpServer(uvicorn.Server):
    """The server ends with its process, so we turn off uvicorn's signal handlers and uvicorn's polling for exit."""

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        yield

    async def main_loop(self) -> None:
        await asyncio.Event().wait()


def under_prefix(app: ASGIApp, prefix: str) -> ASGIApp:
    """Some proxies strip the prefix and others pass it on, so the routes answer both with it and without it."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].startswith(f"{prefix}/"):
            scope["path"] = scope["path"].removeprefix(prefix)
        await app(scope, receive, send)

    return answer


def make_server(app: Gateway, max_connections: int, root_path: str | None = None, **uvicorn_options: Any) -> HttpServer:
    config = uvicorn.Config(
        under_prefix(app, root_path.rstrip("/")) if root_path else app,
        http=cast(Any, functools.partial(HttpConnection, ConnectionTable(max_connections), app.access_log)),
        ws="none",
        lifespan="off",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        backlog=4096,
        timeout_keep_alive=IDLE_CONNECTION_SECONDS,
        **uvicorn_options,
    )
    return HttpServer(config)


def start(config: GatewayConfig, log: Log) -> Actor:
    max_connections = min(MAX_CONNECTIONS, raise_descriptor_limit() - SPARE_DESCRIPTORS)
    settings = config.settings
    console = Console(settings.log_requests)
    run_id = config.run

    def log_and_print(event: str, **fields: Any) -> None:
        log(event, run=run_id, **fields)
        console.print(event, **fields)

    engine = GatewayClient(config.private_endpoint)
    gateway = Gateway(
        engine,
        config.keys,
        bulk_engine=engine.on_another_connection(),
        allowed_origins=settings.allowed_origins,
        allow_keyless=settings.allow_keyless,
        log=log_and_print,
    )
    tls_files = {"ssl_certfile": settings.ssl_certfile, "ssl_keyfile": settings.ssl_keyfile}
    server = make_server(gateway, max_connections, settings.root_path, **tls_files)
    listener = socket.socket(fileno=config.http_socket)
    enable_tcp_keep_alive(listener)
    listeners = [listener.dup() for _ in range(LISTENER_COPIES)]
    server_task = asyncio.create_task(server.serve(listeners))
    server_task.add_done_callback(lambda task: task.result())  # Raises the error if the server fails.

    def finish_responses() -> None:
        deadline = time.monotonic() + FINISH_RESPONSES_SECONDS
        while server.server_state.tasks and time.monotonic() < deadline:
            time.sleep(0.02)
        console.flush()

    def attach_mailbox(mailbox: object) -> object:
        return server_task  # The gateway gets no messages. This only keeps the task from being garbage collected.

    def update_run_id(new_config: ProcessConfig) -> None:  # The run id names an engine in the log. Reloads change it.
        nonlocal run_id
        run_id = new_config.run

    return Actor(attach_mailbox=attach_mailbox, wind_down=finish_responses, on_new_config=update_run_id)
