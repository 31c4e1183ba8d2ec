"""Keeps the actors running, and tells the request handler when they are not.

The scheduler and the executor share an epoch. When either dies a new one starts: every actor drops its requests and
joins fresh sockets, and then the ledger is submitted again. The first start is the same thing with an empty ledger.
Any other actor is replaced within the epoch, so the batch and the prefix cache are not touched.
"""

import asyncio
import gc
from collections.abc import Callable

import msgspec
from msgspec import structs

from chairlift.actors.frontend.request_handler import RequestHandler
from chairlift.actors.frontend.socket_folder import restore_folder
from chairlift.actors.frontend.supervisor import Child, Supervisor
from chairlift.actors.runtime.process import ActorConfig
from chairlift.actors.runtime.subprocesses import describe_exit
from chairlift.actors.runtime.transport import Mailbox
from chairlift.actors.runtime.work_marker import MARKING_ACTORS, WorkMarker
from chairlift.engine.errors import StartError
from chairlift.engine.messages import AnyMessage, CannotStart, Capacity, Ready, Texts
from chairlift.engine.protocol import EngineInfo
from chairlift.engine.weights.checkpoint import fingerprint

MOST_RESTARTS = 10  # In a row, with no token in between and no request to suspect.
TEXT_ACTORS = ("tokenizer", "detokenizer")
CAPACITY = "capacity"  # An epoch awaits this as well as each actor.


class ActorGroup:
    # Set by `run`, or in the first epoch.
    _config: ActorConfig
    _handler: RequestHandler
    _capacity: Capacity

    def __init__(self, directory: str, http_socket: int | None, on_started: Callable[[EngineInfo], None]) -> None:
        self._directory = directory
        self._on_started = on_started
        self.work_marker = WorkMarker()
        self.supervisor = Supervisor(directory, self._notice_death)
        self.supervisor.wanted |= {name: [self.work_marker.descriptor] for name in MARKING_ACTORS}
        if http_socket is not None:
            self.supervisor.wanted["gateway"] = [http_socket]
        self.mailbox = Mailbox(directory, 0, "frontend")
        self.mailbox.close()  # No epoch has begun.
        self._awaited = {CAPACITY}  # What has yet to report.
        self._epoch_is_open = False
        self._has_started = False
        self._restarts = 0
        self._deaths: list[str] = []  # Those not yet dealt with, in words.
        self._death_noticed = asyncio.Event()

    @property
    def is_starting(self) -> bool:
        return bool(self._awaited)

    def send(self, name: str, message: AnyMessage) -> None:
        self.mailbox.send(name, message)

    def are_healthy(self) -> bool:
        self.watch()
        return self._epoch_is_open and self._awaited <= {"gateway"} and self.supervisor.responsive

    def watch(self) -> None:
        self.supervisor.watch()

    def attach(self, handler: RequestHandler) -> None:
        self._handler = handler

    def restore_sockets(self) -> None:
        """A cleaner of temporary files may delete them. Connections outlive that, but no new one could be made."""
        restore_folder(self._directory)
        self.mailbox.rebind()
        self._handler.socket.rebind()

    async def run(self, config: ActorConfig) -> None:
        """Raises StartError if the engine cannot start, or cannot go on."""
        self._config = config
        self._model_files = fingerprint(config.checkpoint)
        executors = config.settings.executors
        self.supervisor.wanted |= {name: [] for name in executors}
        while True:
            self._death_noticed.clear()
            if self._deaths:
                self._check_restart("The " + ", and the ".join(self._deaths))
                self._deaths.clear()
                if self.mailbox.closed and len(executors) > 1:  # Ranks that outlive an epoch could be a step apart.
                    await self.supervisor.discard(executors)
            await self.supervisor.start_missing()
            if self._deaths:
                continue
            self.restore_sockets()
            if self.mailbox.closed:
                self._begin_epoch()
            self.supervisor.configure(self._config)
            self.watch()
            await self._death_noticed.wait()

    def _begin_epoch(self) -> None:
        self._config = structs.replace(self._config, epoch=self._config.epoch + 1)
        self.mailbox = Mailbox(self._directory, self._config.epoch, "frontend")
        self.mailbox.connect("tokenizer", "scheduler")
        self.mailbox.listen(self._handle_message, self._handler.flush)
        self._awaited = {*self.supervisor.wanted, CAPACITY}

    def _check_restart(self, cause: str) -> None:
        if not self._has_started:
            hint = " The machine may be out of memory." if "SIGKILL" in cause else ""
            raise StartError(f"{cause} while starting.{hint}")
        if self._restarts > MOST_RESTARTS:
            raise StartError(f"{cause}, and {MOST_RESTARTS} restarts in a row have not helped.")
        if fingerprint(self._config.checkpoint) != self._model_files:
            raise StartError(f"{cause}, and the engine cannot go on: the model's files have changed.")

    def _notice_death(self, name: str, child: Child) -> None:
        self.mailbox.handle_waiting()  # They tell who was running, and may hold some last tokens.
        status = child.process.returncode or 0
        if name == "gateway":
            self._handler.log("gateway_died", name=name, status=status)
        else:
            self._handler.log("actor_died", name=name, status=status, contained=name in TEXT_ACTORS)
        during_another_restart = self.is_starting and child.has_started
        has_suspect = self._recover_from(name)
        if not has_suspect and not during_another_restart:  # Suspects are soon cleared or dropped, so that ends too.
            self._restarts += 1
        self._awaited.add(name)
        self._deaths.append(f"{name} {describe_exit(status)}")
        self._death_noticed.set()
        self._handler.flush()

    def _recover_from(self, name: str) -> bool:
        """Returns whether a request may have caused this actor's death."""
        dispatcher = self._handler.dispatcher
        match name:
            case "gateway":  # Its streams end with it, and no others.
                return False
            case "tokenizer":
                if not self.mailbox.closed:
                    self.mailbox.connect("tokenizer")
                return dispatcher.tokenizer_lost()
            case "detokenizer":
                return dispatcher.detokenizer_lost(self.work_marker.take(name))
            case _:
                if name == "scheduler":
                    dispatcher.note_running(self.work_marker.take(name))
                self.mailbox.close()
                self._epoch_is_open = False
                return dispatcher.epoch_lost()

    def _handle_message(self, message: AnyMessage) -> None:
        match message:
            case Capacity():
                self._capacity = message
                self._report(CAPACITY)
            case Ready(name):
                if name in self.supervisor.children:
                    self.supervisor.children[name].has_started = True
                    self._report(name)
            case CannotStart(reason):
                raise StartError(reason)
            case _:
                if isinstance(message, Texts) and message.deltas:
                    self._restarts = 0
                self._handler.handle_message(message)

    def _report(self, name: str) -> None:
        self._awaited.discard(name)
        if not self._awaited and not self._handler.ledger.entries:
            self._restarts = 0
        if self._has_started and name != CAPACITY:  # The files could have changed while they were being loaded.
            self._check_restart("An actor was restarted")
        if not self._epoch_is_open:
            if not self._awaited:
                self._open_epoch()
        elif name == "tokenizer":
            self._handler.dispatcher.tokenizer_ready()
        elif name == "detokenizer":
            self._handler.dispatcher.detokenizer_ready()

    def _open_epoch(self) -> None:
        self._epoch_is_open = True
        capacity = self._capacity
        settings = self._config.settings
        info = EngineInfo(
            id=0,
            model=settings.served_model_name or settings.model,
            device=capacity.device,
            vocab_size=self._config.checkpoint.config.vocab_size,
            max_model_len=capacity.longest_sequence,
            max_num_seqs=capacity.max_num_seqs,
            kv_cache_tokens=capacity.blocks * capacity.block_size,
            log=self._config.log,
            kernels=capacity.kernels,
        )
        self._handler.log("engine_ready", **structs.asdict(capacity) | {"groups": msgspec.to_builtins(capacity.groups)})
        self._handler.open(info)
        if not self._has_started:
            self._has_started = True
            gc.freeze()
            self._on_started(info)
