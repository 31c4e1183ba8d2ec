"""The process around each of the four actors: `python -m chairlift.actors.runtime.process NAME DIRECTORY`.

Orders come from the supervisor as lines on standard input. An empty line asks for a sign of life, which is a line on
standard output. When the input closes, for whatever reason, the process ends.
"""

import asyncio
import contextlib
import gc
import importlib
import os
import shutil
import sys
import threading
import traceback
from collections.abc import Callable
from queue import SimpleQueue
from typing import NamedTuple, NoReturn

import msgspec
import uvloop

from chairlift.actors.runtime.logfile import LogFile
from chairlift.actors.runtime.transport import Mailbox
from chairlift.engine.errors import RequestError, StartError
from chairlift.engine.messages import CannotStart, Failed, Ready
from chairlift.engine.settings import Settings
from chairlift.engine.weights.checkpoint import Checkpoint

Log = Callable[..., object]
MODULES = {"gateway": "gateway.actor"}


class ActorConfig(msgspec.Struct, frozen=True):
    epoch: int
    settings: Settings
    checkpoint: Checkpoint
    log: str
    run: str
    private_endpoint: str
    http_socket: int | None
    directory: str
    rank: int = 0


class Actor(NamedTuple):
    """What an actor's module returns from `load(orders, log)`."""

    join: Callable[[Mailbox], object]  # Given each epoch's post, it starts afresh on it.
    progress: Callable[[], int] = int  # Changes while it is busy with something that holds up its loop.
    wind_down: Callable[[], None] = lambda: None  # Called from another thread, just before the end.


def print_failure(heading: str, error: BaseException | None, detail: str = "") -> None:
    """Without the error's own message, which could quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__ if error else None))
    print(f"{heading}:\n{frames}{type(error).__name__}{detail}", file=sys.stderr, flush=True)


def unforeseen_failure(request: int, actor: str, error: Exception) -> Failed:
    """A fault of ours in handling one request ends that request, and no other."""
    print_failure(f"The {actor} failed on request {request}", error)
    failure = RequestError(f"The {actor} failed on this request, with a {type(error).__name__}.", "internal")
    return Failed(request, failure.as_event(None))


class ActorProcess:
    def __init__(self, name: str, directory: str) -> None:
        self._name, self._directory = name, directory
        self._orders: SimpleQueue[ActorConfig] = SimpleQueue()
        self._logfile: LogFile | None = None
        self._actor, self._turns = Actor(id), 0
        self._signs = os.dup(sys.stdout.fileno())
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A library may print.

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, context: self.crash(context.get("exception")))
        threading.Thread(target=self._read_orders, args=[loop], daemon=True).start()
        kind = self._name.partition("-")[0]
        # The import runs while the frontend finds the model.
        module = importlib.import_module(f"chairlift.actors.{MODULES.get(kind, kind)}")
        orders = self._orders.get()
        self._logfile = LogFile(orders.log, orders.run, self._name)
        log, refusal = self._logfile.log, None
        log("actor_started", pid=os.getpid())
        self._logfile.flush()
        try:
            self._actor = module.load(orders, log)
        except StartError as error:
            refusal = CannotStart(str(error))
        gc.freeze()  # What was loaded stays for good, so the collector need not look at it again.
        gc.enable()
        while True:
            post = Mailbox(self._directory, orders.epoch, self._name)
            post.connect("frontend")
            self._actor.join(post)
            post.send("frontend", refusal or Ready(self._name))
            log("actor_ready", epoch=orders.epoch)
            orders = await asyncio.to_thread(self._orders.get)
            post.close()

    def crash(self, error: BaseException | None) -> NoReturn:
        """The state is no longer to be trusted, and a new epoch rebuilds it."""
        detail = f": {error}" if self._actor.join is id else ""  # It was still loading.
        print_failure(f"The {self._name} failed", error, detail)
        self._exit(1)

    def _exit(self, status: int) -> NoReturn:
        if self._logfile:
            self._logfile.flush()
        os._exit(status)

    def _read_orders(self, loop: asyncio.AbstractEventLoop) -> None:
        with contextlib.suppress(BrokenPipeError):
            for line in sys.stdin.buffer:
                if line.strip():
                    self._orders.put(msgspec.json.decode(line, type=ActorConfig))
                else:
                    loop.call_soon_threadsafe(self._take_turn)
                    os.write(self._signs, f"{self._turns} {self._actor.progress()}\n".encode())
        self._actor.wind_down()
        shutil.rmtree(self._directory, ignore_errors=True)  # The frontend may have been killed before it could.
        self._exit(0)

    def _take_turn(self) -> None:
        self._turns += 1


if __name__ == "__main__":
    gc.disable()
    child = ActorProcess(*sys.argv[1:])
    try:
        uvloop.new_event_loop().run_until_complete(child.run())
    except Exception as error:
        child.crash(error)
