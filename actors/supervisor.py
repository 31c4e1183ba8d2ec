"""Starts the four actors' processes, notices when one dies, and ends them all."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Callable

import msgspec

from chairlift.actors.child import Orders

ACTORS = ("executor", "tokenizer", "scheduler", "detokenizer")  # The slowest to start goes first.
EXIT_SECONDS = 3.0
ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # Libraries' own thread pools would compete with the kernels for cores.
    "TOKENIZERS_PARALLELISM": "false",
    "TRITON_DEFAULT_FP_FUSION": "1",  # Its default differs between Triton's versions.
}


def python_module(name: str) -> list[str]:
    """-P keeps the user's working directory off the import path."""
    return [sys.executable, "-P", "-m", name]


def describe_exit(status: int) -> str:
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


class Supervisor:
    def __init__(self, directory: str, on_death: Callable[[str, int], None]) -> None:
        self._directory, self._on_death = directory, on_death
        self._processes: dict[str, asyncio.subprocess.Process] = {}
        self._watchers: dict[str, asyncio.Task[None]] = {}

    async def start_missing(self) -> None:
        for name in ACTORS:
            if name not in self._processes:
                # A session of its own keeps Ctrl-C from it, so the frontend decides how things end.
                self._processes[name] = await asyncio.create_subprocess_exec(
                    *python_module("chairlift.actors.child"), name, self._directory,
                    stdin=asyncio.subprocess.PIPE, stdout=asyncio.subprocess.DEVNULL,
                    env=os.environ | ENVIRONMENT, start_new_session=True,
                )  # fmt: skip
                self._watchers[name] = asyncio.create_task(self._watch(name))

    def order(self, orders: Orders) -> None:
        for process in self._processes.values():
            if process.stdin and not process.stdin.is_closing():
                process.stdin.write(msgspec.json.encode(orders) + b"\n")

    async def stop(self) -> None:
        for watcher in self._watchers.values():
            watcher.cancel()
        for process in self._processes.values():
            if process.stdin:
                process.stdin.close()
        await asyncio.gather(*map(self._reap, self._processes.values()))

    async def _watch(self, name: str) -> None:
        status = await self._processes[name].wait()
        del self._processes[name]
        self._on_death(name, status)

    @staticmethod
    async def _reap(process: asyncio.subprocess.Process) -> None:
        try:
            await asyncio.wait_for(process.wait(), EXIT_SECONDS)
        except TimeoutError:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
