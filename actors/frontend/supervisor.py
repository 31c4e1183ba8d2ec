"""Starts the actors (worker processes, such as the scheduler), notices when one dies or hangs, and ends them all."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import psutil

from chairlift.actors.runtime.process import STOP_LINE, ProcessConfig
from chairlift.actors.runtime.subprocesses import python_module

MAX_RESTARTS = 10  # We give up after this many restarts in a row with no progress and no request found at fault.
EXIT_TIMEOUT_SECONDS = 3.0
# An actor has hung if this many checks in a row find no progress. We count checks and not seconds, because a pause of
# the whole server would otherwise look like a hang.
MAX_SILENT_CHECKS = 10
ACTOR_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # Libraries' own thread pools would compete with the kernels for cores.
    "TOKENIZERS_PARALLELISM": "false",
    "TRITON_DEFAULT_FP_FUSION": "1",  # The default differs between Triton's versions.
}


@dataclass
class Child:
    process: asyncio.subprocess.Process
    epoch: int = 0  # The last epoch that the actor was told to join. Each restart after a crash begins a new epoch.
    has_started: bool = False
    sign_of_life: bytes = b""  # The actor's last reply to a check. It holds counters that change as the actor works.
    silent_checks: int = 0

    def write(self, line: bytes) -> None:
        if self.process.stdin and not self.process.stdin.is_closing():
            self.process.stdin.write(line + b"\n")

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()

    def is_suspended(self) -> bool:
        with contextlib.suppress(psutil.Error, OSError):
            return psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
        return False


class Supervisor:
    def __init__(self, directory: str, wanted: dict[str, list[int]], on_death: Callable[[str, Child], None]) -> None:
        self.wanted = wanted  # The actors that should run, each with the descriptors that it inherits.
        self.children: dict[str, Child] = {}
        self._directory = directory
        self._on_death = on_death
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._checks_requested = asyncio.Event()

    @property
    def responsive(self) -> bool:
        children = self.children.values()
        return not any(child.silent_checks > MAX_SILENT_CHECKS // 2 or child.is_suspended() for child in children)

    async def start_missing(self) -> None:
        for name, descriptors in self.wanted.items():
            if name in self.children:
                continue
            process = await asyncio.create_subprocess_exec(
                *python_module("chairlift.actors.runtime.process"),
                name,
                self._directory,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                pass_fds=descriptors,
                env=os.environ | ACTOR_ENVIRONMENT,
                start_new_session=True,  # Ctrl-C then reaches only this process, which stops the actors.
            )
            self.children[name] = Child(process)
            self._watchers[name] = asyncio.create_task(self._watch_child(name, self.children[name]))

    async def discard(self, names: list[str]) -> None:
        """Kills these actors, without reporting their deaths."""
        for name in names:
            if child := self.children.pop(name, None):
                self._watchers[name].cancel()
                child.kill()
                await child.process.wait()

    def configure(self, config: ProcessConfig) -> None:
        """Tell each actor that is not yet in this epoch to join it."""
        for name, child in self.children.items():
            if child.epoch != config.epoch:
                child.epoch = config.epoch
                _, _, rank = name.partition("-")  # As in "executor-1".
                child.write(msgspec.json.encode(msgspec.structs.replace(config, rank=int(rank)) if rank else config))

    def watch(self) -> None:
        """Has `kill_hung` check the actors for a while. An idle engine is not checked, so that its actors can sleep."""
        self._checks_requested.set()

    async def kill_hung(self, hang_seconds: float, is_busy: Callable[[], bool]) -> None:
        while await self._checks_requested.wait():
            self._checks_requested.clear()
            for _ in range(MAX_SILENT_CHECKS + 2):
                for child in self.children.values():
                    self._check_for_hang(child)
                await asyncio.sleep(hang_seconds / MAX_SILENT_CHECKS)
            if is_busy():
                self.watch()

    async def stop(self) -> None:
        for watcher in self._watchers.values():
            watcher.cancel()
        for child in self.children.values():
            child.write(STOP_LINE)
            if child.process.stdin:
                child.process.stdin.close()
        await asyncio.gather(*map(self._reap, self.children.values()))

    @staticmethod
    def _check_for_hang(child: Child) -> None:
        """Loading can take any time, so a starting actor counts as hung only if it is suspended, as by SIGSTOP."""
        if child.has_started or child.is_suspended():
            child.silent_checks += 1
        else:
            child.silent_checks = 0
        if child.silent_checks > MAX_SILENT_CHECKS:
            child.kill()
        child.write(b"")  # An empty line asks for a sign of life.

    async def _watch_child(self, name: str, child: Child) -> None:
        assert child.process.stdout
        async for sign_of_life in child.process.stdout:
            if sign_of_life != child.sign_of_life:
                child.sign_of_life = sign_of_life
                child.silent_checks = 0
        await child.process.wait()
        del self.children[name]
        self._on_death(name, child)

    @staticmethod
    async def _reap(child: Child) -> None:
        try:
            await asyncio.wait_for(child.process.wait(), EXIT_TIMEOUT_SECONDS)
        except TimeoutError:
            child.kill()
            await child.process.wait()
