"""The process around each of the four actors: `python -m chairlift.actors.child NAME DIRECTORY`.

Orders come from the supervisor as lines on standard input. When that closes, for whatever reason, the process ends.
"""

import asyncio
import gc
import importlib
import os
import shutil
import sys
import threading
import traceback
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NoReturn

import msgspec
import uvloop

from chairlift.actors.logfile import LogFile
from chairlift.actors.transport import Post
from chairlift.engine.errors import StartError
from chairlift.engine.messages import CannotStart, Ready
from chairlift.engine.model.checkpoint import Checkpoint
from chairlift.engine.settings import Settings

Log = Callable[..., object]
Joiner = Callable[[Post], object]
"""What an actor's module returns from `load(orders, log)`. Given each epoch's post, it starts afresh on it."""


class Orders(msgspec.Struct, frozen=True):
    epoch: int
    settings: Settings
    checkpoint: Checkpoint
    log: str
    run: str


class Child:
    def __init__(self, name: str, directory: str) -> None:
        self._name, self._directory = name, directory
        self._orders: SimpleQueue[Orders] = SimpleQueue()
        self._logfile: LogFile | None = None

    async def run(self) -> None:
        asyncio.get_running_loop().set_exception_handler(self._crash)
        threading.Thread(target=self._read_orders, daemon=True).start()
        module = importlib.import_module(f"chairlift.actors.{self._name}")  # While the frontend finds the model.
        orders = self._orders.get()
        self._logfile = LogFile(orders.log, orders.run, self._name)
        log = self._logfile.log
        log("actor_started", pid=os.getpid())
        self._logfile.flush()
        join: Joiner | StartError
        try:
            join = module.load(orders, log)
        except StartError as error:
            join = error
        gc.freeze()  # What was loaded stays for good, so the collector need not look at it again.
        gc.enable()
        while True:
            post = Post(self._directory, orders.epoch, self._name)
            post.connect("frontend")
            if isinstance(join, StartError):
                post.send("frontend", CannotStart(str(join)))
            else:
                join(post)
                post.send("frontend", Ready(self._name))
                log("actor_ready", epoch=orders.epoch)
            orders = await asyncio.to_thread(self._orders.get)
            post.close()

    def exit(self, status: int) -> NoReturn:
        if self._logfile:
            self._logfile.flush()
        os._exit(status)

    def _read_orders(self) -> None:
        for line in sys.stdin.buffer:
            self._orders.put(msgspec.json.decode(line, type=Orders))
        shutil.rmtree(self._directory, ignore_errors=True)  # The frontend may have been killed before it could.
        self.exit(0)

    def _crash(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """After an unexpected error the state is not to be trusted. A new epoch rebuilds it."""
        traceback.print_exception(context.get("exception") or RuntimeError(context["message"]))
        self.exit(1)


if __name__ == "__main__":
    gc.disable()
    child = Child(*sys.argv[1:])
    try:
        uvloop.new_event_loop().run_until_complete(child.run())
    except Exception:
        traceback.print_exc()
        child.exit(1)
