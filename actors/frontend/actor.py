"""The frontend actor, which is the engine's parent process: from the start to the signal that ends it."""

import asyncio
import contextlib
import os
import secrets
import signal
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, NamedTuple

from chairlift.actors.frontend.actor_group import ActorGroup
from chairlift.actors.frontend.addresses import listen_http
from chairlift.actors.frontend.request_handler import RequestHandler
from chairlift.actors.frontend.socket_folder import socket_folder
from chairlift.actors.runtime.downloads import find_model_in_background
from chairlift.actors.runtime.keys import Keys
from chairlift.actors.runtime.logfile import LogFile, prepare_log
from chairlift.actors.runtime.process import ActorConfig
from chairlift.engine.errors import RequestError
from chairlift.engine.model.tensor_parallel import split_config
from chairlift.engine.protocol import EngineInfo
from chairlift.engine.settings import Settings
from chairlift.engine.tracing.events import LOG_FORMAT
from chairlift.engine.weights.checkpoint import read_checkpoint

SOCKET_CHECK_SECONDS = 2.0


class Addresses(NamedTuple):
    private: str
    public: str
    url: str | None


OnReady = Callable[[Addresses, EngineInfo], None]


async def serve(settings: Settings, on_ready: OnReady) -> None:
    """Run an engine until a signal stops it. Raises StartError if it cannot start, or cannot go on."""
    with socket_folder() as directory:
        await Frontend(settings, directory, on_ready).run()


class Frontend:
    def __init__(self, settings: Settings, directory: str, on_ready: OnReady) -> None:
        self._settings = settings
        self._directory = directory
        self._on_ready = on_ready
        self._keys = Keys.read(Path(settings.keys)) if settings.keys else None
        self._log_path = prepare_log(settings.log)
        self._run_id = secrets.token_hex(4)
        self._logfile = LogFile(self._log_path, self._run_id, "frontend")
        self._http_socket: int | None = None
        url = None
        if settings.http:
            self._http_socket, url = listen_http(settings.http, self._keys)
        private = f"ipc://{directory}/public"
        self._actors = ActorGroup(directory, self._http_socket, self._announce)
        self._handler = RequestHandler(settings, self._keys, private, self._actors, self._logfile.log)
        self._actors.attach(self._handler)
        public = self._handler.socket.bind(settings.bind) if settings.bind else private
        self._addresses = Addresses(private, public, url)
        self._outcome: asyncio.Future[BaseException | None] = asyncio.get_running_loop().create_future()
        self._tasks: list[asyncio.Task[None]] = []

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, lambda: self._start(self._drain()))
        for number in (signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, self._stop, None)
        loop.set_exception_handler(lambda _, context: self._stop(context.get("exception") or RuntimeError(context)))
        log = self._handler.log
        log("engine_started", format=LOG_FORMAT, model=self._settings.model, policy=self._settings.policy)
        log("actor_started", pid=os.getpid())
        self._start(self._run_actors())
        self._start(self._actors.supervisor.kill_hung(self._settings.hang_seconds, self._is_busy))
        self._start(self._keep_sockets())
        error = await self._outcome

        for task in self._tasks:
            task.cancel()
        self._actors.mailbox.close()
        self._handler.ledger.fail_all(RequestError(f"The engine has stopped. {error or ''}".strip(), "unavailable"))
        self._handler.socket.close()
        await self._actors.supervisor.stop()
        log("engine_stopped", failed=error is not None)
        self._logfile.flush()
        if error:
            raise error

    async def _run_actors(self) -> None:
        settings = self._settings
        await self._actors.supervisor.start_missing()  # They import their modules while the model is found.
        folder = await find_model_in_background(settings.model, settings.revision)
        checkpoint = read_checkpoint(folder, settings.max_model_len, settings.chat_template)
        split_config(checkpoint.config, settings.tensor_parallel_size)  # Refuses a size that does not fit.
        config = ActorConfig(
            settings=settings,
            checkpoint=checkpoint,
            keys=self._keys,
            log=self._log_path,
            run=self._run_id,
            directory=self._directory,
            private_endpoint=self._addresses.private,
            http_socket=self._http_socket,
            work_marker=self._actors.work_marker.descriptor,
        )
        await self._actors.run(config)

    async def _keep_sockets(self) -> None:
        while True:
            await asyncio.sleep(SOCKET_CHECK_SECONDS)
            self._actors.restore_sockets()

    def _announce(self, info: EngineInfo) -> None:
        self._logfile.flush()
        self._on_ready(self._addresses, info)

    async def _drain(self) -> None:
        """Admit nothing more, and let live requests finish. A second signal does not wait."""
        seconds = 0 if self._handler.draining else self._settings.drain_seconds
        self._handler.draining = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._handler.ledger.entries or self._handler.socket.has_backlog:
                    await asyncio.sleep(0.05)
        self._stop(None)

    def _is_busy(self) -> bool:
        return self._actors.is_starting or bool(self._handler.ledger.entries)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        def stop_if_failed(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and task.exception():
                self._stop(task.exception())

        task = asyncio.create_task(work)
        task.add_done_callback(stop_if_failed)
        self._tasks.append(task)

    def _stop(self, error: BaseException | None) -> None:
        if not self._outcome.done():
            self._outcome.set_result(error)
