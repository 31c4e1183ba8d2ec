"""The frontend actor, and the engine's parent process: it admits requests, keeps their ledger, and supervises.

When an actor dies, a new epoch starts. Every actor drops its requests and joins fresh sockets, and then the ledger is
submitted again. The first start is the same thing with an empty ledger.
"""

import asyncio
import gc
import os
import secrets
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from msgspec import structs

from chairlift.actors.child import Orders
from chairlift.actors.hub import find_model
from chairlift.actors.logfile import LogFile, prepare_log
from chairlift.actors.public_socket import PublicSocket
from chairlift.actors.supervisor import ACTORS, Supervisor, describe_exit
from chairlift.actors.transport import Post
from chairlift.engine.errors import RequestError, StartError
from chairlift.engine.ledger import Caller, Entry, Ledger
from chairlift.engine.messages import Abort, AnyMessage, CannotStart, Capacity, Encoded, Failed, Ready, Texts
from chairlift.engine.model.checkpoint import Checkpoint, fingerprint, read_checkpoint
from chairlift.engine.protocol import MAX_LIVE_REQUESTS, Cancel, Command, Describe, EngineInfo, Generate
from chairlift.engine.settings import Settings
from chairlift.engine.tracing.events import LOG_FORMAT

MOST_RESTARTS = 3  # In a row, with no token in between.
LONGEST_TEMP_PATH = 60  # A socket's whole path holds about a hundred characters.


async def serve(settings: Settings, on_ready: Callable[[str, EngineInfo], None]) -> None:
    """Run an engine until SIGINT, SIGTERM or SIGHUP. `on_ready` gets its address. Raises StartError if it fails."""
    temp = tempfile.gettempdir()
    directory = tempfile.mkdtemp(prefix="chairlift-", dir=temp if len(temp) <= LONGEST_TEMP_PATH else "/tmp")
    try:
        await Frontend(settings, directory, on_ready).run()
    finally:
        shutil.rmtree(directory, ignore_errors=True)


class Frontend:
    def __init__(self, settings: Settings, directory: str, on_ready: Callable[[str, EngineInfo], None]) -> None:
        self._settings, self._directory, self._on_ready = settings, directory, on_ready
        self._log_path, self._run = prepare_log(settings.log), secrets.token_hex(4)
        self._logfile = LogFile(self._log_path, self._run, "frontend")
        self._log = self._logfile.log
        self._ledger = Ledger(self._log)
        endpoint = settings.bind or f"ipc://{directory}/public"
        self._public = PublicSocket(endpoint, self._ledger, self._handle_command, self._abort_all)
        self._deaths: asyncio.Queue[str] = asyncio.Queue()
        self._supervisor = Supervisor(directory, self._notice_death)
        self._outcome: asyncio.Future[BaseException | None] = asyncio.get_running_loop().create_future()
        self._post = Post(directory, 0, "frontend")
        self._awaited = {*ACTORS, "capacity"}  # Requests wait in the ledger until this is empty.
        self._info: EngineInfo | None = None
        self._restarts = 0

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            loop.add_signal_handler(number, self._stop, None)
        loop.set_exception_handler(self._crash)
        self._log("engine_started", format=LOG_FORMAT, model=self._settings.model, policy=self._settings.policy)
        self._log("actor_started", pid=os.getpid())
        epochs = asyncio.create_task(self._run_epochs())
        epochs.add_done_callback(lambda task: task.cancelled() or self._stop(task.exception()))
        error = await self._outcome
        epochs.cancel()
        self._post.close()
        self._ledger.fail_all(RequestError(f"The engine has stopped. {error or ''}".strip(), "unavailable"))
        self._public.close()
        await self._supervisor.stop()
        self._log("engine_stopped", failed=error is not None)
        self._logfile.flush()
        if error:
            raise error

    async def _run_epochs(self) -> None:
        await self._supervisor.start_missing()
        self._checkpoint = await self._find_checkpoint()
        files, epoch = fingerprint(self._checkpoint), 0
        while True:
            epoch += 1
            self._post.close()
            self._post = Post(self._directory, epoch, "frontend")
            self._post.connect("tokenizer", "scheduler")
            self._post.listen(self._handle_message, self._public.flush)
            self._awaited = {*ACTORS, "capacity"}
            self._supervisor.order(Orders(epoch, self._settings, self._checkpoint, self._log_path, self._run))

            death = await self._deaths.get()
            self._restarts += 1
            if self._info is None:
                raise StartError(f"{death} while starting." + " The machine may be out of memory." * ("KILL" in death))
            if self._restarts > MOST_RESTARTS:
                raise StartError(f"{death}, and {MOST_RESTARTS} restarts in a row have not helped.")
            if fingerprint(self._checkpoint) != files:
                raise StartError(f"{death}, and cannot be restarted: the model's files have changed.")
            while not self._deaths.empty():
                self._deaths.get_nowait()
            await self._supervisor.start_missing()

    async def _find_checkpoint(self) -> Checkpoint:
        """On a daemon thread, so that Ctrl-C need not wait for a download."""
        found: Future[Path] = Future()
        found.set_running_or_notify_cancel()

        def find() -> None:
            try:
                found.set_result(find_model(self._settings.model, self._settings.revision))
            except Exception as error:
                found.set_exception(error)

        threading.Thread(target=find, daemon=True).start()
        return read_checkpoint(await asyncio.wrap_future(found), self._settings.max_model_len)

    def _handle_command(self, caller: Caller, command: Command) -> None:
        match command:
            case Generate(id) if id in caller.live:  # The answer cannot carry the id: that would end the live one.
                self._ledger.post(caller, RequestError.invalid("id", f"{id!r} is in use").as_event(None))
            case Generate(id) if len(self._ledger.entries) + len(caller.backlog) >= MAX_LIVE_REQUESTS:
                error = RequestError(f"The engine is at its limit of {MAX_LIVE_REQUESTS} requests.", "overloaded")
                self._ledger.post(caller, error.as_event(id))
            case Generate():
                submit = self._ledger.open(caller, command, secrets.randbits(63))
                if not self._awaited:
                    self._post.send("tokenizer", submit)
            case Cancel(id) if id in caller.live:
                self._abort(caller.live[id])
            case Describe(id) if self._info:
                self._ledger.post(caller, structs.replace(self._info, id=id))
            case Describe(id):
                caller.questions.append(id)

    def _handle_message(self, message: AnyMessage) -> None:
        match message:
            case Texts():
                self._restarts = 0
                self._ledger.deliver(message)
            case Encoded(request) if not self._ledger.accept(message):
                self._post.send("scheduler", Abort(request, "abort"))
            case Failed():
                self._ledger.fail(message)
            case Capacity():
                self._capacity = message
                self._acknowledge("capacity")
            case Ready(actor):
                self._acknowledge(actor)
            case CannotStart(reason):
                self._stop(StartError(reason))

    def _acknowledge(self, name: str) -> None:
        self._awaited.discard(name)
        if self._awaited:
            return
        self._log("engine_ready", **structs.asdict(self._capacity))
        for message in self._ledger.resubmissions():
            self._post.send("scheduler" if isinstance(message, Encoded) else "tokenizer", message)
        if not self._ledger.entries:
            self._restarts = 0
        if self._info is None:
            self._announce(self._capacity)

    def _announce(self, capacity: Capacity) -> None:
        self._info = EngineInfo(
            0, self._settings.served_model_name or self._settings.model, capacity.device,
            self._checkpoint.config.vocab_size, capacity.longest_sequence, capacity.max_num_seqs,
            capacity.blocks * capacity.block_size, self._log_path,
        )  # fmt: skip
        for caller in self._ledger.callers.values():
            while caller.questions:
                self._handle_command(caller, Describe(caller.questions.pop()))
        gc.freeze()
        self._logfile.flush()
        self._on_ready(self._public.endpoint, self._info)

    def _abort(self, entry: Entry) -> None:
        """A request that the scheduler may not have yet is aborted when its `Encoded` comes round."""
        if isinstance(entry.message, Encoded) and not self._awaited:
            self._post.send("scheduler", Abort(entry.message.request, "abort"))
        self._ledger.abort(entry)

    def _abort_all(self, caller: Caller) -> None:
        for entry in list(caller.live.values()):
            self._abort(entry)

    def _notice_death(self, actor: str, status: int) -> None:
        self._log("actor_died", name=actor, status=status)
        self._deaths.put_nowait(f"The {actor} {describe_exit(status)}")

    def _stop(self, error: BaseException | None) -> None:
        if not self._outcome.done():
            self._outcome.set_result(error)

    def _crash(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        self._stop(context.get("exception") or RuntimeError(context["message"]))
