"""The frontend actor, and the engine's parent process. `RequestHandler` deals with requests, and this with epochs.

When an actor dies, a new epoch starts. Every actor drops its requests and joins fresh sockets, and then the ledger is
submitted again. The first start is the same thing with an empty ledger.
"""

import asyncio
import contextlib
import gc
import os
import secrets
import signal
import tempfile
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import structs

from chairlift.actors.frontend.addresses import listen_http
from chairlift.actors.frontend.request_handler import RequestHandler
from chairlift.actors.frontend.supervisor import Supervised, Supervisor
from chairlift.actors.runtime.downloads import find_model_in_background
from chairlift.actors.runtime.keys import Keys
from chairlift.actors.runtime.logfile import LogFile, prepare_log
from chairlift.actors.runtime.process import ActorConfig
from chairlift.actors.runtime.subprocesses import describe_exit
from chairlift.actors.runtime.transport import Mailbox
from chairlift.engine.errors import RequestError, StartError
from chairlift.engine.messages import AnyMessage, CannotStart, Capacity, Ready, Texts
from chairlift.engine.model.splitting import split_config
from chairlift.engine.protocol import EngineInfo
from chairlift.engine.settings import Settings
from chairlift.engine.tracing.events import LOG_FORMAT
from chairlift.engine.weights.checkpoint import fingerprint, read_checkpoint

MOST_RESTARTS = 10  # In a row, with no token in between. Singling out one bad request can take six.
LONGEST_TEMP_PATH = 60  # A socket's whole path holds about a hundred characters.


class Addresses(NamedTuple):
    private: str
    public: str
    url: str | None


async def serve(settings: Settings, on_ready: Callable[[Addresses, EngineInfo], None]) -> None:
    """Run an engine until a signal stops it. Raises StartError if it cannot start, or cannot go on."""
    temp = tempfile.gettempdir() if len(tempfile.gettempdir()) <= LONGEST_TEMP_PATH else "/tmp"
    with tempfile.TemporaryDirectory(prefix="chairlift-", dir=temp, ignore_cleanup_errors=True) as directory:
        await Frontend(settings, directory, on_ready).run()


class Frontend:
    def __init__(self, settings: Settings, directory: str, on_ready: Callable[[Addresses, EngineInfo], None]) -> None:
        self._settings, self._directory, self._on_ready = settings, directory, on_ready
        keys = Keys.read(Path(settings.keys)) if settings.keys else None
        self._log_path, self._run = prepare_log(settings.log), secrets.token_hex(4)
        self._logfile = LogFile(self._log_path, self._run, "frontend")
        listening: tuple[int | None, str | None] = listen_http(settings.http, keys) if settings.http else (None, None)
        self._http, url = listening
        self._supervisor = Supervisor(directory, self._http, self._notice_death)
        self._desk = RequestHandler(settings, self._logfile.log, self._check_health)
        self._desk.on_request = self._supervisor.keep_watch
        private = self._desk.public.bind(f"ipc://{directory}/public")
        self._addresses = Addresses(
            private, self._desk.public.bind(settings.bind, keys) if settings.bind else private, url
        )
        self._deaths: asyncio.Queue[tuple[str, str]] = asyncio.Queue()
        self._outcome: asyncio.Future[BaseException | None] = asyncio.get_running_loop().create_future()
        self._tasks: list[asyncio.Task[None]] = []
        self._post = Mailbox(directory, 0, "frontend")
        self._awaited = {"capacity"}  # What this epoch still lacks.
        self._started, self._restarts = False, 0

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, lambda: self._start(self._drain()))
        for number in (signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, self._stop, None)
        loop.set_exception_handler(lambda _, context: self._stop(context.get("exception") or RuntimeError(context)))
        self._desk.log("engine_started", format=LOG_FORMAT, model=self._settings.model, policy=self._settings.policy)
        self._desk.log("actor_started", pid=os.getpid())
        self._start(self._run_epochs())
        self._start(self._supervisor.replace_hung(self._settings.hang_seconds, self._is_busy))
        error = await self._outcome
        for task in self._tasks:
            task.cancel()
        self._post.close()
        self._desk.ledger.fail_all(RequestError(f"The engine has stopped. {error or ''}".strip(), "unavailable"))
        self._desk.public.close()
        await self._supervisor.stop()
        self._desk.log("engine_stopped", failed=error is not None)
        self._logfile.flush()
        if error:
            raise error

    async def _run_epochs(self) -> None:
        await self._supervisor.start_missing()
        folder = await find_model_in_background(self._settings.model, self._settings.revision)
        self._checkpoint = read_checkpoint(folder, self._settings.max_model_len)
        self._files, executors = fingerprint(self._checkpoint), self._settings.executors
        split_config(self._checkpoint.config, len(executors))
        self._supervisor.sockets |= dict.fromkeys(executors, ())
        await self._supervisor.start_missing()
        orders = ActorConfig(
            0, self._settings, self._checkpoint, self._log_path, self._run, self._addresses.private,
            self._http, self._directory,
        )  # fmt: skip
        dead: set[str] = set()
        while True:
            if dead == {"gateway"}:  # Its death ends only its own streams.
                self._supervisor.order(orders, only="gateway")
            else:
                orders = structs.replace(orders, epoch=orders.epoch + 1)
                self._post.close()
                self._post = Mailbox(self._directory, orders.epoch, "frontend")
                self._post.connect("tokenizer", "scheduler", "executor")
                self._post.listen(self._handle_message, self._desk.flush)
                self._awaited = {*self._supervisor.sockets, "capacity"}
                self._supervisor.order(orders)
            self._supervisor.keep_watch()
            deaths = dict([await self._deaths.get()])
            if len(executors) > 1 and self._post.closed:  # Ranks that outlive an epoch could be a step apart.
                await self._supervisor.discard(executors)
            deaths |= [self._deaths.get_nowait() for _ in range(self._deaths.qsize())]
            self._check_restart("The " + ", and the ".join(deaths.values()))
            dead = set(deaths)
            await self._supervisor.start_missing()

    def _check_restart(self, cause: str) -> None:
        if not self._started:
            raise StartError(f"{cause} while starting." + " The machine may be out of memory." * ("KILL" in cause))
        if self._restarts > MOST_RESTARTS:
            raise StartError(f"{cause}, and {MOST_RESTARTS} restarts in a row have not helped.")
        if fingerprint(self._checkpoint) != self._files:
            raise StartError(f"{cause}, and the engine cannot go on: the model's files have changed.")

    def _notice_death(self, actor: str, child: Supervised) -> None:
        status = child.process.returncode or 0
        self._desk.log("actor_died" if actor != "gateway" else "gateway_died", name=actor, status=status)
        self._restarts += not (self._awaited and child.loaded)  # That is not a restart that has failed.
        if actor != "gateway":
            self._post.close()
            self._awaited = {"capacity"}
            self._desk.pause()
        self._deaths.put_nowait((actor, f"{actor} {describe_exit(status)}"))

    def _handle_message(self, message: AnyMessage) -> None:
        match message:
            case Capacity():
                self._capacity = message
                self._acknowledge("capacity")
            case Ready(actor) if actor in self._supervisor.children:
                self._supervisor.children[actor].loaded = True
                self._acknowledge(actor)
            case CannotStart(reason):
                self._stop(StartError(reason))
            case _:
                self._restarts *= not isinstance(message, Texts)
                self._desk.handle_message(message)

    def _acknowledge(self, name: str) -> None:
        completes = self._awaited == {name}
        self._awaited.discard(name)
        if not self._is_busy():
            self._restarts = 0
        if not completes:
            return
        if self._started:  # The files could have changed while they were being loaded.
            self._check_restart("An actor was restarted")
        capacity = self._capacity
        info = EngineInfo(
            0, self._settings.served_model_name or self._settings.model, capacity.device,
            self._checkpoint.config.vocab_size, capacity.longest_sequence, capacity.max_num_seqs,
            capacity.blocks * capacity.block_size, self._log_path, capacity.kernels,
        )  # fmt: skip
        self._desk.log("engine_ready", **structs.asdict(capacity) | {"groups": msgspec.to_builtins(capacity.groups)})
        self._desk.open(self._post, info)
        if not self._started:
            self._started = True
            gc.freeze()
            self._logfile.flush()
            self._on_ready(self._addresses, info)

    async def _drain(self) -> None:
        """Admit nothing more, and let live requests finish. A second signal does not wait."""
        again, self._desk.draining = self._desk.draining, True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0 if again else self._settings.drain_seconds):
                while self._desk.ledger.entries or any(each.backlog for each in self._desk.public.callers.values()):
                    await asyncio.sleep(0.05)
        self._stop(None)

    def _is_busy(self) -> bool:
        return bool(self._awaited or self._desk.ledger.entries)

    def _check_health(self) -> bool:
        self._supervisor.keep_watch()
        return self._supervisor.responsive

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        def check(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and task.exception():
                self._stop(task.exception())

        self._tasks.append(asyncio.create_task(work))
        self._tasks[-1].add_done_callback(check)

    def _stop(self, error: BaseException | None) -> None:
        if not self._outcome.done():
            self._outcome.set_result(error)
