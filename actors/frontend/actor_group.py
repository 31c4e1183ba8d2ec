"""Keeps one model's processes (actors) running. The dispatcher, which sends them requests, is told of each restart.

An epoch lasts until the scheduler or an executor dies. A new epoch then starts: every actor drops its requests and
joins fresh sockets, and the unfinished requests, which the ledger records, are sent again. The first start also
begins an epoch. Any other actor is replaced within the epoch, so the batch and the prefix cache are not touched.
"""

import asyncio
import shutil
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec import structs

from chairlift.actors.frontend.engine_log import EngineLog
from chairlift.actors.frontend.plan import EnginePlan
from chairlift.actors.frontend.supervisor import MAX_RESTARTS, Child, Supervisor
from chairlift.actors.runtime.process import ActorConfig
from chairlift.actors.runtime.shared_numbers import BusyEngines
from chairlift.actors.runtime.subprocesses import describe_exit
from chairlift.actors.runtime.transport import Mailbox
from chairlift.actors.runtime.work_marker import MARKING_ACTORS, WorkMarker
from chairlift.engine.disk_cache.location import cache_location
from chairlift.engine.errors import StartError
from chairlift.engine.messages import AnyMessage, CannotStart, Capacity, Ready, Report, Running, Texts
from chairlift.engine.protocol import EngineInfo, State
from chairlift.engine.requests.dispatcher import Adapter, Dispatcher, FindAdapter
from chairlift.engine.requests.ledger import Ledger
from chairlift.engine.text.chat.template_files import find_sources

ACTORS = ("executor", "tokenizer", "scheduler", "detokenizer")  # The slowest to start goes first.
TEXT_ACTORS = ("tokenizer", "detokenizer")
# A new epoch takes requests once all actors are ready and the executor's `Capacity` (its cache size) has arrived.
CAPACITY = "capacity"
ACKNOWLEDGE_SECONDS = 0.1  # How often the scheduler is told which of its tokens clients have been sent.


class EngineLostError(StartError):
    """The engine's processes cannot be restarted. The message names no file, so it may be shown to clients."""


def weights_overwritten_error() -> EngineLostError:
    return EngineLostError("The model's files have changed on disk, so its weights cannot load. Reload the server.")


class ActorGroup:
    # Set by `run`, or in the first epoch.
    _plan: EnginePlan
    _config: ActorConfig
    _capacity: Capacity

    def __init__(
        self,
        server_directory: str,
        ledger: Ledger,
        engine_log: EngineLog,
        flush: Callable[[], None],
        busy_engines: BusyEngines,
        find_adapter: FindAdapter,
    ) -> None:
        self._directory = f"{server_directory}/{engine_log.run_id}"
        self._ledger = ledger
        self._engine_log = engine_log
        self._flush = flush
        self._busy_engines_descriptor = busy_engines.descriptor
        self._loop = asyncio.get_running_loop()
        self.started: asyncio.Future[EngineInfo] = self._loop.create_future()
        self.info: EngineInfo | None = None  # None until the engine has started.
        self.dispatcher = Dispatcher(ledger, lambda name, message: self.mailbox.send(name, message), find_adapter)
        # An actor's death normally fails the first start. Set this if no other engine is left to serve the model.
        self.retries_failed_start = False
        Path(self._directory).mkdir()
        self._work_marker = WorkMarker(server_directory)  # Shows which request an actor was handling when it died.
        descriptors = {name: [self._work_marker.descriptor] if name in MARKING_ACTORS else [] for name in ACTORS}
        descriptors["executor"] = [self._busy_engines_descriptor]
        self.supervisor = Supervisor(server_directory, descriptors, self._notice_death)
        self.mailbox = Mailbox(self._directory, 0, "frontend")
        self.mailbox.close()  # No epoch has begun.
        self._not_ready = {CAPACITY}  # The actors that are not ready yet, plus `CAPACITY` until it arrives.
        self._restarts_in_a_row = 0
        self._deaths: list[str] = []  # Descriptions of the deaths that have not been handled yet.
        self._fatal_error: StartError | None = None
        self._needs_attention = asyncio.Event()
        self._acknowledge_timer: asyncio.TimerHandle | None = None

    @property
    def state(self) -> State:
        if not self.info:
            return "loading"
        return "ready" if not self._not_ready and self.supervisor.responsive else "recovering"

    async def run(self, plan: EnginePlan, log_path: str) -> None:
        """Raises StartError if the engine cannot start, or cannot go on."""
        self._plan = plan
        self._config = ActorConfig(
            settings=plan.actor_settings,
            checkpoint=plan.checkpoint,
            log=log_path,
            run=self._engine_log.run_id,
            directory=self._directory,
            work_marker=self._work_marker.descriptor,
            busy_engines=self._busy_engines_descriptor,
        )
        hang_check = asyncio.create_task(self.supervisor.kill_hung(plan.settings.hang_seconds, self._is_busy))
        try:
            await self._keep_running(plan.settings.executors)
        finally:
            hang_check.cancel()
            self.mailbox.close()

    def has_lora_slots_for(self, adapters: dict[str, Adapter]) -> bool:
        settings = self._config.settings
        max_rank = settings.max_lora_rank or 0
        return all(settings.enable_lora and adapter.rank <= max_rank for adapter in adapters.values())

    async def stop(self) -> None:
        await self.supervisor.stop()
        self._work_marker.close()
        shutil.rmtree(self._directory, ignore_errors=True)

    async def _keep_running(self, executors: list[str]) -> None:
        self.supervisor.wanted |= {name: [self._busy_engines_descriptor] for name in executors}
        while not self._fatal_error:
            self._needs_attention.clear()
            if self._deaths:
                self._raise_unless_restartable("The " + ", and the ".join(self._deaths))
                self._deaths.clear()
                if self.mailbox.closed and len(executors) > 1:  # Surviving ranks could be at different steps.
                    await self.supervisor.discard(executors)
            if any(name not in self.supervisor.children for name in executors):
                if self._plan.files.is_overwritten:
                    raise weights_overwritten_error()
                self._drop_overwritten_draft()
            await self.supervisor.start_missing()
            if self._deaths:
                continue
            if self.mailbox.closed:
                self._begin_epoch()
            self.supervisor.configure(self._config)
            self.supervisor.watch()
            await self._needs_attention.wait()
        raise self._fatal_error

    @property
    def _may_restart(self) -> bool:
        return self.info is not None or self.retries_failed_start

    def _is_busy(self) -> bool:
        return bool(self._not_ready or self._ledger.entries)

    def _begin_epoch(self) -> None:
        self._config = structs.replace(self._config, epoch=self._config.epoch + 1)
        self.mailbox = Mailbox(self._directory, self._config.epoch, "frontend")
        self.mailbox.connect("tokenizer", "scheduler")
        self.mailbox.listen(self._handle_message, self._flush)
        self._not_ready = {*self.supervisor.wanted, CAPACITY}

    def _raise_unless_restartable(self, cause: str) -> None:
        if not self._may_restart:
            hint = " The machine may be out of memory." if "SIGKILL" in cause else ""
            raise EngineLostError(f"{cause} while starting.{hint}")
        if self._restarts_in_a_row > MAX_RESTARTS:
            raise EngineLostError(f"{cause}, and {MAX_RESTARTS} restarts in a row have not helped.")
        if not Path(self._directory).exists():
            raise EngineLostError(f"{cause}, and cannot be restarted, because the server's folder has been deleted.")

    def _drop_overwritten_draft(self) -> bool:
        """Drops the draft model if its files were overwritten, and returns whether it did. Answers are unaffected."""
        draft_files = self._plan.draft_files
        if not (self._config.settings.draft_model and draft_files and draft_files.is_overwritten):
            return False
        self._drop_draft("The draft model's weights have been written over, so it is not used until the next reload.")
        return True

    def _drop_default_head(self, reason: str) -> bool:
        """Drops a draft head that was only found beside the model, and returns whether the engine had such a head."""
        if self._plan.settings.draft_model or not self._config.settings.draft_model:
            return False
        self._drop_draft(f"Starting again without the model's mtp- file. {self._plan.with_source_paths(reason)}")
        self.retries_failed_start = True
        return True

    def _drop_draft(self, message: str) -> None:
        settings = structs.replace(self._config.settings, draft_model=None)
        self._config = structs.replace(self._config, settings=settings)
        self._engine_log.log("draft_model_dropped", message=message)

    def _notice_death(self, name: str, child: Child) -> None:
        self.mailbox.handle_arrived_messages()  # The last messages tell which requests ran, and may hold tokens.
        status = child.process.returncode or 0
        epoch_continues = name in TEXT_ACTORS
        self._engine_log.log("actor_died", name=name, status=status, contained=epoch_continues)
        is_during_restart = bool(self._not_ready) and child.has_started
        has_suspect = self._recover_from(name)
        # A death that a request may have caused does not count toward MAX_RESTARTS, as that request will be dropped.
        if not has_suspect and not is_during_restart:
            self._restarts_in_a_row += 1
        self._not_ready.add(name)
        self._deaths.append(f"{name} {describe_exit(status)}")
        self._needs_attention.set()
        self._flush()

    def _recover_from(self, name: str) -> bool:
        """Returns whether a request may have caused this actor's death."""
        match name:
            case "tokenizer":
                if not self.mailbox.closed:
                    self.mailbox.connect("tokenizer")
                return self.dispatcher.tokenizer_lost()
            case "detokenizer":
                return self.dispatcher.detokenizer_lost(self._work_marker.take(name))
            case _:
                if name == "scheduler":
                    self.dispatcher.note_running(self._work_marker.take(name))
                self.mailbox.close()
                return self.dispatcher.epoch_lost()

    def _handle_message(self, message: AnyMessage) -> None:
        match message:
            case Capacity():
                self._capacity = message
                self._mark_ready(CAPACITY)
            case Ready(name):
                if name in self.supervisor.children:
                    self._handle_ready(name)
            case CannotStart(reason):
                self._note_cannot_start(reason)
            case Report():
                self._engine_log.observe(message)
            case Running():
                self._engine_log.observe(message)
                self.dispatcher.handle(message)
            case _:
                if isinstance(message, Texts) and message.deltas:
                    self._restarts_in_a_row = 0
                self.dispatcher.handle(message)
                if self._acknowledge_timer is None:
                    self._acknowledge_timer = self._loop.call_later(ACKNOWLEDGE_SECONDS, self._acknowledge)

    def _acknowledge(self) -> None:
        self._acknowledge_timer = None
        self.dispatcher.acknowledge()

    def _handle_ready(self, name: str) -> None:
        child = self.supervisor.children[name]
        has_loaded_weights = name in self._plan.settings.executors and not child.has_started
        if has_loaded_weights and self._plan.files.is_overwritten:
            self._give_up(weights_overwritten_error())
            return
        child.has_started = True
        self._mark_ready(name)

    def _note_cannot_start(self, reason: str) -> None:
        if self._plan.files.is_overwritten:
            self._give_up(weights_overwritten_error())
        elif (self._may_restart and self._drop_overwritten_draft()) or self._drop_default_head(reason):
            for name in self.supervisor.children.keys() & self._plan.settings.executors:
                self.supervisor.children[name].kill()  # Its replacement starts without the draft model.
        else:
            self._give_up(StartError(self._plan.with_source_paths(reason)))

    def _give_up(self, error: StartError) -> None:
        self._fatal_error = error
        self.mailbox.close()
        self._needs_attention.set()

    def _mark_ready(self, name: str) -> None:
        self._not_ready.discard(name)
        if not self._not_ready and not self._ledger.entries:
            self._restarts_in_a_row = 0
        if not self.dispatcher.epoch_is_open:
            if not self._not_ready:
                self._open_epoch()
        elif name == "tokenizer":
            self.dispatcher.tokenizer_ready()
        elif name == "detokenizer":
            self.dispatcher.detokenizer_ready()

    def _open_epoch(self) -> None:
        capacity = self._capacity
        disk_cache = cache_location(self._config.settings, self._config.checkpoint)
        self.info = EngineInfo(
            id=0,
            disk_cache=disk_cache.describe() if disk_cache else "",
            model=self._plan.name,
            run=self._engine_log.run_id,
            device=capacity.device,
            vocab_size=self._config.checkpoint.config.vocab_size,
            max_model_len=capacity.longest_sequence,
            max_num_seqs=capacity.max_num_seqs,
            kv_cache_tokens=0 if capacity.bidirectional else capacity.blocks * capacity.block_size,
            log=self._config.log,
            kernels=capacity.kernels,
            task=self._config.checkpoint.task,
            special_tokens=self._config.checkpoint.special_tokens,
            chat_template=find_sources(self._config.checkpoint).get("default"),
        )
        self._engine_log.log("engine_ready", **msgspec.to_builtins(structs.asdict(capacity)))
        self.dispatcher.open_epoch(self.info.max_model_len)
        if not self.started.done():
            self.started.set_result(self.info)
        self._flush()
