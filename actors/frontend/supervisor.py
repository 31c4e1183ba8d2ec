"""Starts the actors' processes, notices when one dies or hangs, and ends them all."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import psutil

from chairlift.actors.runtime.process import ActorConfig
from chairlift.actors.runtime.subprocesses import python_module

ACTORS = ("executor", "tokenizer", "scheduler", "detokenizer")  # The slowest to start goes first.
EXIT_SECONDS = 3.0
CHECKS = 10  # An actor hangs if this many in a row find it the same.
ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # Libraries' own thread pools would compete with the kernels for cores.
    "TOKENIZERS_PARALLELISM": "false",
    "TRITON_DEFAULT_FP_FUSION": "1",  # Its default differs between Triton's versions.
}


@dataclass
class Supervised:
    process: asyncio.subprocess.Process
    loaded: bool = False
    sign: bytes = b""
    silent_checks: int = 0

    def tell(self, line: bytes) -> None:
        if self.process.stdin and not self.process.stdin.is_closing():
            self.process.stdin.write(line + b"\n")

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()

    def is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
        return False


class Supervisor:
    def __init__(self, directory: str, http_socket: int | None, on_death: Callable[[str, Supervised], None]) -> None:
        self.sockets: dict[str, tuple[int, ...]] = dict.fromkeys(ACTORS, ()) | (
            {} if http_socket is None else {"gateway": (http_socket,)}
        )
        self.children: dict[str, Supervised] = {}
        self._directory, self._on_death = directory, on_death
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._needed = asyncio.Event()

    @property
    def responsive(self) -> bool:
        return not any(child.silent_checks > CHECKS // 2 or child.is_stopped() for child in self.children.values())

    async def start_missing(self) -> None:
        for name in [name for name in self.sockets if name not in self.children]:
            # A session of its own keeps Ctrl-C from it, so the frontend decides how things end.
            process = await asyncio.create_subprocess_exec(
                *python_module("chairlift.actors.runtime.process"), name, self._directory,
                stdin=asyncio.subprocess.PIPE, stdout=asyncio.subprocess.PIPE, pass_fds=self.sockets[name],
                env=os.environ | ENVIRONMENT, start_new_session=True,
            )  # fmt: skip
            self.children[name] = Supervised(process)
            self._watchers[name] = asyncio.create_task(self._watch(name, self.children[name]))

    async def discard(self, names: list[str]) -> None:
        """Kill these, without calling that a death."""
        for name in filter(self.children.__contains__, names):
            self._watchers[name].cancel()
            (child := self.children.pop(name)).kill()
            await child.process.wait()

    def order(self, orders: ActorConfig, only: str | None = None) -> None:
        for name, child in self.children.items():
            if only in (None, name):
                child.tell(msgspec.json.encode(msgspec.structs.replace(orders, rank=int(name.partition("-")[2] or 0))))

    def keep_watch(self) -> None:
        """Look for hangs for a while from now. An idle engine does not, so that it uses no CPU."""
        self._needed.set()

    async def replace_hung(self, hang_seconds: float, busy: Callable[[], bool]) -> None:
        """Loading can take any time, so until an actor has loaded, only being stopped counts against it."""
        while await self._needed.wait():
            self._needed.clear()
            for _ in range(CHECKS + 2):
                for child in self.children.values():
                    child.silent_checks = child.silent_checks + 1 if child.loaded or child.is_stopped() else 0
                    if child.silent_checks > CHECKS:
                        child.kill()
                    child.tell(b"")
                await asyncio.sleep(hang_seconds / CHECKS)
            if busy():
                self.keep_watch()

    async def stop(self) -> None:
        for watcher in self._watchers.values():
            watcher.cancel()
        for child in self.children.values():
            if child.process.stdin:
                child.process.stdin.close()
        await asyncio.gather(*map(self._reap, self.children.values()))

    async def _watch(self, name: str, child: Supervised) -> None:
        while child.process.stdout and (sign := await child.process.stdout.readline()):
            if sign != child.sign:
                child.sign, child.silent_checks = sign, 0
        await child.process.wait()
        del self.children[name]
        self._on_death(name, child)

    @staticmethod
    async def _reap(child: Supervised) -> None:
        try:
            await asyncio.wait_for(child.process.wait(), EXIT_SECONDS)
        except TimeoutError:
            child.kill()
            await child.process.wait()
