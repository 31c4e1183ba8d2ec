"""The frontend actor, which is the server's parent process. It starts the engines, and handles signals.

An actor is a process with one job. An engine is the actors that serve one model. The gateway is the HTTP server.
"""

import asyncio
import contextlib
import errno
import gc
import itertools
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from chairlift.actors.frontend.addresses import check_certificate, listen_http, require_keys_beyond_loopback
from chairlift.actors.frontend.engine import Engine, ServerResources
from chairlift.actors.frontend.engines import POLL_SECONDS, Engines
from chairlift.actors.frontend.gateway_process import GatewayProcess
from chairlift.actors.frontend.kept_files import KeptFiles
from chairlift.actors.frontend.model_list import each_model
from chairlift.actors.frontend.plan import make_plans
from chairlift.actors.frontend.reload import ReadSettings, Reloader
from chairlift.actors.frontend.request_handler import RequestHandler
from chairlift.actors.frontend.server_folder import server_folder
from chairlift.actors.runtime.console import Console
from chairlift.actors.runtime.keys import Keys, read_keys
from chairlift.actors.runtime.logfile import LogFile, prepare_log
from chairlift.actors.runtime.process import GatewayConfig
from chairlift.actors.runtime.shared_numbers import BusyEngines
from chairlift.engine.protocol import EngineInfo
from chairlift.engine.requests.entry import Outbox
from chairlift.engine.requests.quotas import Quotas
from chairlift.engine.settings import AllSettings
from chairlift.engine.tracing.metrics import Metrics

KEY_FILE_POLL_SECONDS = 2.0


class Addresses(NamedTuple):
    private: str  # The ZeroMQ address that needs no API key. It is a socket file in the server's private folder.
    public: str  # The ZeroMQ address for clients.
    url: str | None


OnReady = Callable[[Addresses, list[EngineInfo]], None]


async def serve(settings: AllSettings, read_settings: ReadSettings, on_ready: OnReady) -> None:
    """Run a server until a signal stops it. Raises StartError if it cannot start, or cannot go on."""
    with server_folder() as directory:
        await Frontend(settings, read_settings, directory).run(on_ready)


class Frontend:
    def __init__(self, settings: AllSettings, read_settings: ReadSettings, directory: str) -> None:
        server = settings.server
        require_keys_beyond_loopback(server)
        models = each_model(settings)
        self._settings = settings
        self._keys = read_keys(server.keys, server.api_key)
        log_path = prepare_log(server.log)
        self._shared = ServerResources(
            directory=directory,
            log_path=log_path,
            logfile=LogFile(log_path, run="", actor="frontend"),
            console=Console(server.log_requests),
            metrics=Metrics(),
            quotas=Quotas(server.max_queued_requests, server.max_queued_tokens),
            outbox=Outbox(),
            request_numbers=itertools.count(1),
            busy_engines=BusyEngines(directory),
            flush=lambda: self._handler.flush(),
            on_failure=self._handle_engine_failure,
        )
        self._engines = Engines(self._shared, models, on_switch=self._handle_engine_switch)
        self._kept_files = KeptFiles(directory)
        self._reloader = Reloader(self._engines, server, read_settings, self._kept_files)
        private_endpoint = f"ipc://{directory}/public"
        self._handler = RequestHandler(self._engines, self._shared, self._keys, private_endpoint, self._watch_gateway)
        self._gateway: GatewayProcess | None = None
        url = None if server.port is None else self._set_up_gateway(server.host, server.port, private_endpoint)
        public = self._handler.socket.bind(server.bind) if server.bind else private_endpoint
        self._addresses = Addresses(private_endpoint, public, url)
        self._stop_reason: asyncio.Future[BaseException | None] = asyncio.get_running_loop().create_future()
        self._tasks: list[asyncio.Task[None]] = []

    async def run(self, on_ready: OnReady) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, lambda: self._start_task(self._drain()))
        loop.add_signal_handler(signal.SIGINT, self._stop, None)
        loop.add_signal_handler(signal.SIGHUP, self._handle_sighup)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])  # Blocked until now, when it has a handler.
        loop.set_exception_handler(lambda _, context: self._stop(context.get("exception") or RuntimeError(context)))
        self._start_task(self._run_engines(on_ready))
        if self._keys:
            self._start_task(self._watch_key_file(self._keys))
        if self._gateway:
            hang_seconds = self._settings.common.hang_seconds
            self._start_task(self._gateway.run())
            self._start_task(self._gateway.supervisor.kill_hung(hang_seconds, lambda: self._engines.have_requests))
        error = await self._stop_reason

        for task in self._tasks:
            task.cancel()
        for engine in self._engines.all:
            engine.close(error)
        self._handler.socket.close()
        await asyncio.gather(*(each.stop() for each in (self._engines, self._gateway) if each))
        self._shared.logfile.flush()
        self._shared.console.flush()
        if error:
            raise error

    def _set_up_gateway(self, host: str, port: int, private_endpoint: str) -> str:
        """Returns the gateway's URL."""
        server = self._settings.server
        if certfile := server.ssl_certfile:
            check_certificate(certfile, server.ssl_keyfile)
        http_socket, url = listen_http(host, port, "https" if certfile else "http")
        config = GatewayConfig(
            settings=server,
            log=self._shared.log_path,
            run=self._engines.first.run_id,
            directory=self._shared.directory,
            keys=self._keys,
            private_endpoint=private_endpoint,
            http_socket=http_socket,
        )
        self._gateway = GatewayProcess(config, self._engines)
        return url

    async def _run_engines(self, on_ready: OnReady) -> None:
        for engine in self._engines.serving:
            await engine.actors.supervisor.start_missing()  # Actors import their modules while models download.
        infos = await self._engines.start(await make_plans(self._settings, self._kept_files))
        if self._gateway:
            await self._gateway.started.wait()
        gc.freeze()
        self._shared.logfile.flush()
        on_ready(self._addresses, infos)
        await self._reloader.run()

    async def _watch_key_file(self, keys: Keys) -> None:
        logged_problem = ""
        while True:
            await asyncio.sleep(KEY_FILE_POLL_SECONDS)
            keys.refresh()
            self._handler.socket.rebind_if_secret_changed()
            if keys.problem not in ("", logged_problem):
                message = f"{keys.problem} The keys that it last held still count."
                self._engines.first.log("keys_unreadable", message=message)
            logged_problem = keys.problem

    async def _drain(self) -> None:
        """Admit nothing more, and let live requests finish. A second SIGTERM stops the server at once."""
        seconds = 0 if self._handler.draining else self._reloader.server_settings.drain_seconds
        self._handler.draining = True
        self._engines.first.log("draining", message=f"Stopping. Live requests have {seconds:g} s to finish.")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._engines.have_requests or self._handler.socket.has_backlog:
                    await asyncio.sleep(POLL_SECONDS)
        self._stop(None)

    def _handle_sighup(self) -> None:
        """SIGHUP asks for a reload. A terminal also sends SIGHUP when it closes, and in that case the server stops."""
        if terminal_has_closed():
            self._stop(None)
        elif not self._handler.draining:
            self._reloader.request()

    def _handle_engine_switch(self) -> None:
        """A reload may have replaced the first model's engine, whose id the gateway puts in its log lines."""
        if self._gateway:
            self._gateway.update_run_id()

    def _handle_engine_failure(self, engine: Engine, error: BaseException) -> None:
        """Stops the server if its last engine has failed, unless a reload is under way or could repair that engine."""
        # An engine whose weights were overwritten on disk cannot restart, but a reload can load the new weights.
        awaits_reload = self._reloader.is_busy or engine.plan.files.is_overwritten
        if self._engines.is_last_working(engine) and not awaits_reload:
            self._stop(error)
        else:
            self._engines.give_up(engine, error)
            self._handler.flush()

    def _watch_gateway(self) -> None:
        if self._gateway:
            self._gateway.supervisor.watch()

    def _start_task(self, work: Coroutine[Any, Any, None]) -> None:
        def stop_if_failed(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and task.exception():
                self._stop(task.exception())

        task = asyncio.create_task(work)
        task.add_done_callback(stop_if_failed)
        self._tasks.append(task)

    def _stop(self, error: BaseException | None) -> None:
        if not self._stop_reason.done():
            self._stop_reason.set_result(error)


def terminal_has_closed() -> bool:
    """Asking for the size of a closed terminal fails with EIO. For a file or a pipe, the error is different."""
    try:
        os.get_terminal_size(sys.stderr.fileno())
    except OSError as error:
        return error.errno == errno.EIO
    return False
