"""A server's engines. An engine is the processes that serve one model.

In a reload, an old engine and its replacement can both run. The old one "retires": it stops once its requests end.
"""

import asyncio
import time
from collections.abc import Callable

from chairlift.actors.frontend.engine import Engine, ServerResources
from chairlift.actors.frontend.kept_files import KeptFiles, check_not_being_written
from chairlift.actors.frontend.plan import EnginePlan, naming_model_in_errors
from chairlift.engine.errors import RequestError, StartError
from chairlift.engine.protocol import EngineInfo, State, TaskName
from chairlift.engine.requests.entry import Entry
from chairlift.engine.settings import Settings

POLL_SECONDS = 0.05
LAST_REPORT_SECONDS = 0.5  # Long enough for an idle scheduler to send its last report for the metrics.
# One HTTP call can make several engine requests, which all name one engine by its run id (a random id of that engine).
# After an engine has been replaced, it still accepts such requests for up to this long.
FOLLOW_UP_SECONDS = 30.0


class Engines:
    def __init__(self, shared: ServerResources, models: list[Settings], on_switch: Callable[[], None]) -> None:
        self._shared = shared
        self._on_switch = on_switch  # Called when `self.first` may have changed.
        self.all: list[Engine] = []  # Every engine that has processes.
        self._by_run_id: dict[str, Engine] = {}  # The engines that a request may ask for by their run id.
        self.serving = [self._create(settings) for settings in models]  # One for each model, even if it has failed.
        self._retiring: dict[Engine, asyncio.Task[None]] = {}
        self._successors: dict[Engine, Engine] = {}  # Maps an engine that is being replaced to its replacement.
        self._have_started = False

    @property
    def first(self) -> Engine:
        """The first model's engine. It also logs the events that belong to no model."""
        return self.serving[0]

    @property
    def have_requests(self) -> bool:
        return any(engine.ledger.entries for engine in self.all)  # A ledger has an entry for each live request.

    @property
    def state(self) -> State:
        states = {engine.state for engine in self.serving}
        if len(states) == 1:
            return states.pop()
        if "ready" in states and self._have_started:
            return "degraded"
        return "loading" if "loading" in states else "recovering"

    def route(self, model: str, run_id: str = "", task: TaskName | None = None) -> Engine:
        """The engine for a new request, even if it has failed. With no `model`, the first engine for `task`."""
        if run_id and run_id not in self._by_run_id:
            raise RequestError("The engine that this request was for has stopped, or been replaced.", "unavailable")
        candidates = [self._by_run_id[run_id]] if run_id else self.serving
        if task and not model:
            candidates = [engine for engine in candidates if engine.task == task] or candidates
        for engine in candidates:
            if engine.name_for(model):
                engine.has_new_requests = True
                return engine
        raise RequestError.not_served(model, [engine.name for engine in self.serving])

    def end_early(self, entry: Entry, error: RequestError | None = None) -> None:
        """Ends a live request. Without an error it counts as aborted by its client, and not as failed."""
        next(engine for engine in self.all if entry.request in engine.ledger.entries).end_early(entry, error)

    def dispatch(self) -> bool:
        """Sends some waiting requests to the engines' processes. Returns whether more could be sent right away."""
        busy = [engine for engine in self.all if engine.ledger.entries and engine.runs_on("cpu")]
        self._shared.busy_engines.set(len(busy))  # The busy engines' executors divide the cores.
        has_more = [engine.dispatch() for engine in self.all]
        return any(has_more)

    def set_queue_limits(self, requests: int, tokens: int) -> None:
        self._shared.quotas.set_limits(requests, tokens)

    def have_memory_for(self, plan: EnginePlan) -> bool:
        """Whether a new engine can be loaded beside these."""
        on_gpu = [engine.plan for engine in self.all if engine.runs_on("cuda")]
        if on_gpu and plan.settings.device in ("auto", "cuda"):
            return sum(each.actor_settings.gpu_memory_utilization for each in (*on_gpu, plan)) <= 1
        return plan.fits_in_host_memory()

    async def start(self, plans: list[EnginePlan]) -> list[EngineInfo]:
        """Starts the engines one at a time, largest first, since each sizes its KV cache from the free memory."""
        pairs = list(zip(self.serving, plans, strict=True))
        for engine, plan in pairs:
            engine.set_plan(plan)
        infos = {}
        for engine, plan in sorted(pairs, key=lambda pair: pair[1].weight_bytes, reverse=True):
            with naming_model_in_errors(plan.settings, model_count=len(plans)):
                infos[engine] = await engine.start(plan)
        self._have_started = True
        return [infos[engine] for engine in self.serving]

    async def add(self, plan: EnginePlan) -> None:
        """Starts an engine for a new model. Clients cannot ask for the model until it is ready."""
        if not self.have_memory_for(plan):
            await asyncio.gather(*self._retiring.values())
        if not self.have_memory_for(plan):
            raise StartError("It does not fit in memory beside the running models. A restart divides the memory anew.")
        new = self._create(plan.settings)
        try:
            await new.start(plan)
        except Exception as error:
            await self._discard(new, error)
            raise
        self.serving.append(new)

    def remove(self, old: Engine) -> None:
        """The engine gets no new requests, and stops when its live requests have finished."""
        self.serving.remove(old)
        self._retire(old)
        self._on_switch()

    def sort_by_names(self, names: list[str]) -> None:
        positions = {name: position for position, name in enumerate(names)}
        self.serving.sort(key=lambda engine: positions.get(engine.name, len(positions)))
        self._on_switch()

    async def replace(self, old: Engine, plan: EnginePlan) -> None:
        """The old engine serves until the new one is ready. If loading fails, the old engine goes on or is restarted.

        If both do not fit in memory, new requests wait while the old engine finishes and the new one loads.
        """
        must_stop_old_first = not self.have_memory_for(plan)
        new = self._create(plan.settings)
        new.set_plan(plan)
        if old in self.all:
            self._successors[old] = new
        try:
            if must_stop_old_first and plan.files is not old.plan.files:
                await check_not_being_written(plan.files)
            if (must_stop_old_first or old.error) and old in self.serving:
                self._queue_requests_at(new, instead_of=old)
            if must_stop_old_first:
                message = "Two engines do not fit in memory, so new requests wait for the new one."
                new.log("reload_waiting", message=message)
                await asyncio.gather(*self._retiring.values())
            await new.start(plan)
        except Exception as error:
            if new in self.serving:
                await self._roll_back(new, old.plan)
            else:
                self._successors.pop(old, None)  # The entry is missing if the old engine has already ended.
                await self._discard(new, error)
            raise
        if old in self.serving:
            self._switch(old, new)

    def is_last_working(self, engine: Engine) -> bool:
        """Whether the server has no other model that works."""
        return [each for each in self.serving if not each.error] == [engine]

    def give_up(self, engine: Engine, error: BaseException) -> None:
        """Ends one engine's processes. Its requests fail, unless they can move to the engine that replaces it."""
        if successor := self._successors.get(engine):
            if engine in self.serving:
                engine.log("reload_waiting", message=f"{error} Requests wait for the new engine.")
                self._queue_requests_at(successor, instead_of=engine)
            if successor in self.serving and not successor.error:
                engine.pass_requests_to(successor)
        engine.close(error)
        if engine in self.serving:
            engine.log("model_failed", model=engine.name, message=f"{error} A reload starts it again.")
            self._retire(engine)

    async def delete_unused(self, kept_files: KeptFiles) -> None:
        """Deletes the snapshots of model and adapter files that no engine or request uses any more."""
        unused = kept_files.paths.difference(*(engine.plan.kept_folders for engine in self.all + self.serving))
        if unused:  # Live requests may still have the adapters that they began with.
            unused.difference_update(*(engine.ledger.adapter_paths for engine in self.all))
            await asyncio.to_thread(kept_files.delete, unused)

    async def stop(self) -> None:
        for task in self._retiring.values():
            task.cancel()
        await asyncio.gather(*(engine.stop() for engine in self.all))

    def _create(self, settings: Settings) -> Engine:
        engine = Engine(self._shared, settings)
        self.all.append(engine)
        self._by_run_id[engine.run_id] = engine
        return engine

    async def _discard(self, new: Engine, error: Exception) -> None:
        """Removes an engine that could not start, and that no request waits for."""
        del self._by_run_id[new.run_id]
        await self._destroy(new, error)

    def _queue_requests_at(self, new: Engine, instead_of: Engine) -> None:
        """Sends new requests to an engine that has yet to start, where they wait."""
        # If the old weights were overwritten on disk, there is no rollback, so a crash while starting must be retried.
        new.actors.retries_failed_start = instead_of.plan.files.is_overwritten
        self._switch(instead_of, new)

    async def _roll_back(self, engine: Engine, plan: EnginePlan) -> None:
        try:
            await engine.restart_with(plan)
        except Exception as error:
            self.give_up(engine, error)
            self._shared.flush()
        self._on_switch()

    def _switch(self, old: Engine, new: Engine) -> None:
        self.serving[self.serving.index(old)] = new
        self._retire(old)
        self._on_switch()

    def _retire(self, engine: Engine) -> None:
        if engine in self.all and engine not in self._retiring:
            self._retiring[engine] = asyncio.create_task(self._destroy_when_idle(engine))
            self._retiring[engine].add_done_callback(lambda _: self._retiring.pop(engine))

    async def _destroy_when_idle(self, engine: Engine) -> None:
        deadline = time.monotonic() + FOLLOW_UP_SECONDS
        while (engine.has_new_requests or engine.ledger.entries) and not engine.error and time.monotonic() < deadline:
            engine.has_new_requests = False
            await asyncio.sleep(LAST_REPORT_SECONDS)
        del self._by_run_id[engine.run_id]
        while engine.ledger.entries:
            await asyncio.sleep(POLL_SECONDS)
        await asyncio.sleep(LAST_REPORT_SECONDS)
        await self._destroy(engine)

    async def _destroy(self, engine: Engine, error: Exception | None = None) -> None:
        engine.close(error)
        await engine.stop()
        self.all.remove(engine)
        self._successors.pop(engine, None)
