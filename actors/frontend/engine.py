"""One engine: a model's actors (its worker processes) and their requests. A server can hold several engines."""

import asyncio
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from chairlift.actors.frontend.actor_group import ActorGroup, EngineLostError
from chairlift.actors.frontend.engine_log import EngineLog
from chairlift.actors.frontend.model_files import encode_requests_alike
from chairlift.actors.frontend.plan import EnginePlan
from chairlift.actors.runtime.console import Console
from chairlift.actors.runtime.logfile import LogFile
from chairlift.actors.runtime.shared_numbers import BusyEngines
from chairlift.engine.encoded import PackedRequest
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import EngineInfo, State, TaskName
from chairlift.engine.requests.entry import Entry, Outbox
from chairlift.engine.requests.ledger import Ledger
from chairlift.engine.requests.quotas import Quotas
from chairlift.engine.settings import Settings
from chairlift.engine.tracing.events import LOG_FORMAT
from chairlift.engine.tracing.metrics import Metrics
from chairlift.engine.tracing.monitor import Monitor


@dataclass(frozen=True, kw_only=True)
class ServerResources:
    """What the engines of one server have in common."""

    directory: str  # Each engine's actors get a folder in this directory.
    log_path: str
    logfile: LogFile
    console: Console
    metrics: Metrics
    quotas: Quotas
    outbox: Outbox  # The clients that have unsent events.
    request_numbers: Iterator[int]
    busy_engines: BusyEngines  # Counts the busy CPU engines, so that they can divide the cores.
    flush: Callable[[], None]  # Sends what is ready, to clients and to actors.
    on_failure: Callable[["Engine", BaseException], None]  # Called when a started engine cannot go on.


class Engine:
    """An engine takes requests from the moment that it is created. They wait until it has started."""

    plan: EnginePlan  # What the engine serves: the settings, the checkpoint and the adapters. Set by `set_plan`.
    actors: ActorGroup

    def __init__(self, shared: ServerResources, settings: Settings) -> None:
        self._shared = shared
        self._engine_log = EngineLog(shared.logfile, Monitor(shared.metrics, shared.console.print))
        self.run_id = self._engine_log.run_id  # Identifies this engine in the log.
        self.log = self._engine_log.log
        self.ledger = Ledger(
            shared.quotas, shared.outbox, shared.request_numbers, self.log, self._engine_log.count_delivered
        )
        self._actors_task: asyncio.Task[None] | None = None
        self.error: BaseException | None = None  # Why the engine has stopped for good.
        self.task: TaskName | None = None  # None until the model's files have been read.
        self.has_new_requests = False  # `Engines` sets and clears this, to see when a replaced engine is idle.
        self._create_actor_group(settings)

    @property
    def name(self) -> str:
        return self.settings.model_names[0]

    @property
    def state(self) -> State:
        return "failed" if self.error else self.actors.state

    @property
    def info(self) -> EngineInfo | None:
        """None until the engine has started."""
        if self.actors.info is None:
            return None
        limit = self._shared.quotas.tenant_limit
        return structs.replace(
            self.actors.info,
            model=self.name,
            aliases=self.settings.model_names[1:],
            max_tenant_requests=limit.requests,
            max_tenant_tokens=limit.tokens,
            adapters=tuple(self.settings.adapter_paths),
            digests=self.plan.digests,
        )

    def runs_on(self, device: str) -> bool:
        return self.actors.info is not None and self.actors.info.device == device

    def check_alive(self) -> None:
        if self.error:
            reason = reason_for_clients(self.error)
            raise RequestError(f"The engine of {self.name} has stopped. {reason}", "unavailable")

    def name_for(self, asked_name: str) -> str | None:
        """The model or adapter name to put in responses, or None if this engine does not serve `asked_name`.

        Case does not matter, because OpenAI's Agents SDK puts its default model's name in lower case.
        """
        if asked_name in self.settings.adapter_paths:
            return asked_name
        if not asked_name or asked_name.lower() in map(str.lower, self.settings.model_names):
            return self.name
        return next((name for name in self.settings.adapter_paths if name.lower() == asked_name.lower()), None)

    def add_request(self, entry: Entry) -> None:
        """Hands the actors a request that is already in this engine's ledger, its record of live requests."""
        name = self.name_for(entry.asked_model)
        if name is None:  # The request named a reload's new model, which failed to start, so the old model is back.
            self.ledger.fail(entry, RequestError.not_served(entry.asked_model, [self.name]).as_event(None))
            return
        entry.model = name
        entry.adapter_name = "" if name == self.name else name
        self.actors.dispatcher.add(entry)

    def dispatch(self) -> bool:
        """Sends some waiting requests to the actors. Returns whether more could be sent right away."""
        self.actors.dispatcher.dispatch()
        return self.actors.dispatcher.can_dispatch

    def end_early(self, entry: Entry, error: RequestError | None) -> None:
        """Fails a live request with the error, or aborts it if there is none."""
        if error:
            self.actors.dispatcher.fail(entry, error.as_event(None))
        else:
            self.actors.dispatcher.abort(entry)

    def watch_for_hangs(self) -> None:
        self.actors.supervisor.watch()

    async def start(self, plan: EnginePlan) -> EngineInfo:
        """Returns when the engine is ready. Raises StartError if it cannot start."""
        self.set_plan(plan)
        if keys := plan.checkpoint.unapplied_defaults:
            self._shared.console.print("sampling_defaults_not_applied", model=plan.name, keys=keys)
        if reason := plan.checkpoint.unused_tower_reason:
            self._shared.console.print("vision_tower_not_loaded", model=plan.name, reason=reason)
        self._actors_task = asyncio.create_task(self.actors.run(plan, self._shared.log_path))
        outcomes: list[asyncio.Future[Any]] = [self.actors.started, self._actors_task]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if not self.actors.started.done():
            await self._actors_task
        self._actors_task.add_done_callback(self._report_failure)
        return self.actors.started.result()

    async def restart_with(self, plan: EnginePlan) -> None:
        """After a failed start, starts from another plan. The waiting requests are kept."""
        await self.actors.stop()
        self._create_actor_group(plan.settings)
        self.actors.retries_failed_start = True  # No other engine can take over, so an actor that dies is restarted.
        for entry in list(self.ledger.entries.values()):
            self.add_request(entry)
        await self.start(plan)

    def set_plan(self, plan: EnginePlan) -> None:
        """From now on, new requests get the plan's names and adapters. Live requests keep theirs."""
        self.plan = plan
        self.settings = plan.settings
        self.task = plan.checkpoint.task

    def can_switch_in_place(self, plan: EnginePlan) -> bool:
        """Whether the running actors can serve this plan."""
        return not self.error and self.plan.has_same_actors_as(plan) and self.actors.has_lora_slots_for(plan.adapters)

    def switch_in_place(self, plan: EnginePlan) -> None:
        if plan.name != self.name:
            self.log("engine_renamed", served_name=plan.name)
        self.set_plan(replace(plan, memory_shares=self.plan.memory_shares))

    def pass_requests_to(self, successor: "Engine") -> None:
        """Moves a failed engine's requests to `successor`, unless they have output: an answer has one model."""
        if not encode_requests_alike(self.plan.checkpoint, successor.plan.checkpoint):
            return
        adapter_folders = ("", *(adapter.folder for adapter in successor.plan.adapters.values()))  # "" is no adapter.
        for entry in list(self.ledger.entries.values()):
            lacks_adapter = (
                isinstance(entry.message, PackedRequest) and entry.message.adapter_path not in adapter_folders
            )
            if not entry.generated and not lacks_adapter:
                self.ledger.move(entry, successor.ledger)
                successor.add_request(entry)

    def close(self, error: BaseException | None = None) -> None:
        """Fails the requests that are still live. Call `stop` afterwards."""
        if self._actors_task:
            self._actors_task.cancel()
        self.error = self.error or error
        self.actors.mailbox.close()
        message = f"The engine has stopped. {reason_for_clients(error)}" if error else "The engine has stopped."
        self.ledger.fail_all(RequestError(message, "unavailable"))

    async def stop(self) -> None:
        await self.actors.stop()
        self.log("engine_stopped", failed=self.error is not None)

    def _create_actor_group(self, settings: Settings) -> None:
        self.settings = settings
        shared = self._shared
        self.actors = ActorGroup(
            shared.directory,
            self.ledger,
            self._engine_log,
            shared.flush,
            shared.busy_engines,
            lambda name: self.plan.adapters.get(name),
        )
        names = {"model": settings.model, "served_name": self.name}
        self.log("engine_started", format=LOG_FORMAT, policy=settings.policy, max_loras=settings.max_loras, **names)
        self.log("actor_started", pid=os.getpid())

    def _report_failure(self, actors_task: asyncio.Task[None]) -> None:
        if not actors_task.cancelled() and (error := actors_task.exception()):
            self._shared.on_failure(self, error)


def reason_for_clients(error: BaseException) -> str:
    """Only an `EngineLostError` is passed on, because other errors can name the server's files."""
    return str(error) if isinstance(error, EngineLostError) else "The server's console has the reason."
