"""What SIGHUP does: read the settings again, and add, remove or replace the engines of the models that have changed.

An engine is the processes that serve one model. Its plan is what it should serve: settings, checkpoint and adapters.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import Struct

from chairlift.actors.frontend.engine import Engine
from chairlift.actors.frontend.engines import Engines
from chairlift.actors.frontend.kept_files import KeptFiles
from chairlift.actors.frontend.plan import EnginePlan, make_plans
from chairlift.engine.settings import AllSettings, ServerSettings, flag_of

ReadSettings = Callable[[], AllSettings]
CLEAN_UP_SECONDS = 2.0


class Changes(NamedTuple):
    removed: list[Engine]
    replaced: list[tuple[Engine, EnginePlan]]
    added: list[EnginePlan]


class Reloader:
    def __init__(
        self, engines: Engines, server_settings: ServerSettings, read_settings: ReadSettings, kept_files: KeptFiles
    ) -> None:
        self.server_settings = server_settings  # A reload changes only the limits here, such as the queue's size.
        self._engines = engines
        self._read_settings = read_settings
        self._kept_files = kept_files
        self._is_requested = asyncio.Event()
        self._is_reloading = False

    @property
    def is_busy(self) -> bool:
        return self._is_reloading or self._is_requested.is_set()

    def request(self) -> None:
        """Ask for a reload. All requests made during startup or during a reload lead to one more reload afterwards."""
        self._is_requested.set()

    async def run(self) -> None:
        """Unused copies of model files are deleted only between reloads, since a reload's new copies look unused."""
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_requested.wait(), CLEAN_UP_SECONDS)
            if self._is_requested.is_set():
                self._is_requested.clear()
                self._is_reloading = True
                try:
                    await self._reload()
                except Exception as error:  # Whatever is wrong with the new settings, the old ones still work.
                    self._log("reload_failed", f"The reload has failed, and the old settings stay. {error}")
                self._is_reloading = False
            await self._engines.delete_unused(self._kept_files)

    async def _reload(self) -> None:
        settings = self._read_settings()
        plans = await make_plans(settings, self._kept_files)
        has_new_limits = self._apply_server_settings(settings.server)
        names = [plan.name for plan in plans]
        changes = find_changes(self._engines.serving, plans)
        if not has_new_limits and not any(changes) and names == [engine.name for engine in self._engines.serving]:
            self._log("reload_unchanged", "The engine's settings and the model's files have not changed.")
            return
        problems = await self._apply(changes)
        self._engines.sort_by_names(names)
        if problems:
            self._log("reload_failed", " ".join(problems))
        else:
            self._log("reload_done", f"Serving {', '.join(names)}.", model=plans[0].settings.model)

    async def _apply(self, changes: Changes) -> list[str]:
        """Returns a message for each failure. If one model cannot start, the other changes are still made."""
        for old in changes.removed:
            self._log("reload_started", f"Removing {old.name}, which finishes its live requests.", model=old.name)
            self._engines.remove(old)
        problems = []
        for old, plan in changes.replaced:
            try:
                await self._replace(old, plan)
            except Exception as error:
                problems.append(f"The reload has failed, and the old settings of {old.name} stay. {error}")
        for plan in changes.added:
            try:
                self._log("reload_started", f"Adding {plan.name}.", model=plan.name)
                await self._engines.add(plan)
            except Exception as error:
                problems.append(f"The reload has failed to add {plan.name}. {error}")
        return problems

    def _apply_server_settings(self, requested: ServerSettings) -> bool:
        """Applies the new limits, and logs the changes that need a restart. Returns whether a limit has changed."""
        old = self.server_settings
        new = self.server_settings = old.with_limits_of(requested)
        self._engines.set_queue_limits(new.max_queued_requests, new.max_queued_tokens)
        if ignored := changed_fields(new, requested):
            self._log("reload_needs_restart", f"Only a restart can change {as_flags(ignored)}.", settings=ignored)
        if changed := changed_fields(old, new):
            self._log("reload_started", f"The server takes a change of {as_flags(changed)}.", changed=changed)
        return bool(changed)

    async def _replace(self, old: Engine, plan: EnginePlan) -> None:
        changed = changed_fields(old.settings, plan.settings)
        if old.can_switch_in_place(plan):
            change = as_flags(changed) or "the adapters' files"
            message = f"The engine of {old.name} keeps running, with a change of {change}."
            self._log("reload_started", message, model=plan.name, changed=changed)
            old.switch_in_place(plan)
            return
        change = as_flags(changed) or "the model's files"
        cause = "in place of the one that has failed" if old.error else f"for a change of {change}"
        self._log("reload_started", f"Starting a new engine, {cause}.", model=plan.name, changed=changed)
        await self._engines.replace(old, plan)

    def _log(self, event: str, message: str, **fields: Any) -> None:
        self._engines.first.log(event, message=message, **fields)


def find_changes(engines: list[Engine], plans: list[EnginePlan]) -> Changes:
    """Matches engines to plans by their first served name. Those left over on both sides are paired in order."""
    by_name = {engine.name: engine for engine in engines}
    pairs = [(by_name[plan.name], plan) for plan in plans if plan.name in by_name]
    unmatched_engines = [engine for engine in engines if all(plan.name != engine.name for plan in plans)]
    unmatched_plans = [plan for plan in plans if plan.name not in by_name]
    pairs += zip(unmatched_engines, unmatched_plans, strict=False)
    return Changes(
        removed=unmatched_engines[len(unmatched_plans) :],
        replaced=[(engine, plan) for engine, plan in pairs if engine.error or engine.plan != plan],
        added=unmatched_plans[len(unmatched_engines) :],
    )


def changed_fields(old: Struct, new: Struct) -> list[str]:
    return [name for name in old.__struct_fields__ if getattr(old, name) != getattr(new, name)]


def as_flags(settings: list[str]) -> str:
    return ", ".join(map(flag_of, settings))
