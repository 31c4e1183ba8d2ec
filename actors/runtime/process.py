"""Runs one actor, such as the scheduler, as a process: `python -m chairlift.actors.runtime.process NAME DIRECTORY`.

The supervisor writes lines to standard input. A `ProcessConfig` starts an epoch: the actor keeps what it has loaded,
but gets a new mailbox and drops its requests. An empty line asks for a sign of life, which is a line on standard
output. When the input closes, the process ends. If no `STOP_LINE` came first, the supervisor's process (the frontend)
must have been killed, so this process removes the server's DIRECTORY.
"""

import asyncio
import contextlib
import gc
import importlib
import os
import shutil
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import NamedTuple, NoReturn

import msgspec
import uvloop

from chairlift.actors.runtime.keys import Keys
from chairlift.actors.runtime.logfile import LogFile
from chairlift.actors.runtime.transport import Mailbox
from chairlift.engine.errors import StartError, print_failure
from chairlift.engine.messages import CannotStart, Ready
from chairlift.engine.settings import ServerSettings, Settings
from chairlift.engine.weights.checkpoint import Checkpoint

Log = Callable[..., object]
STOP_LINE = b"stop"


class ProcessConfig(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """What an actor is started with. A restarted actor gets the same config, even if the files have changed."""

    log: str
    run: str  # The engine's id in the log.
    directory: str  # Where the mailboxes' sockets are. A mailbox is an actor's sockets to the other actors.
    epoch: int = 0


class ActorConfig(ProcessConfig, frozen=True, kw_only=True):
    settings: Settings
    checkpoint: Checkpoint
    work_marker: int  # The inherited descriptor of a `WorkMarker`, where the actor notes its current request.
    busy_engines: int  # The inherited descriptor of `BusyEngines`, the count of engines that divide the CPU cores.
    rank: int = 0


class GatewayConfig(ProcessConfig, frozen=True, kw_only=True):
    settings: ServerSettings
    keys: Keys | None
    private_endpoint: str
    http_socket: int  # An inherited descriptor.


class Actor(NamedTuple):
    attach_mailbox: Callable[[Mailbox], object]  # Called for each epoch. The actor forgets earlier requests.
    progress: Callable[[], int] = lambda: 0  # A counter that grows during work that blocks the event loop.
    wind_down: Callable[[], None] = lambda: None  # Called from another thread, just before the process exits.
    on_new_config: Callable[[ProcessConfig], None] = lambda config: None  # Called with each later epoch's config.


class ActorProcess:
    def __init__(self, name: str, directory: str) -> None:
        self._name = name
        self._directory = directory
        self._configs: SimpleQueue[ProcessConfig] = SimpleQueue()
        self._logfile: LogFile | None = None
        self._actor = Actor(attach_mailbox=lambda mailbox: None)
        self._is_starting = True
        self._loop_turns = 0
        self._sign_of_life_descriptor = os.dup(sys.stdout.fileno())
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a library prints must not pass for a sign of life.

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, context: self.crash(context.get("exception")))
        threading.Thread(target=self._read_input, args=[loop], daemon=True).start()
        role, _, _ = self._name.partition("-")
        # The import runs while the frontend finds the model. The module's `start(config, log)` returns an `Actor`.
        module = importlib.import_module("chairlift.actors." + ("gateway.actor" if role == "gateway" else role))
        config = self._configs.get()
        self._logfile = LogFile(config.log, config.run, self._name)
        log = self._logfile.log
        log("actor_started", pid=os.getpid())
        self._logfile.flush()
        start_outcome: Ready | CannotStart = Ready(self._name)
        try:
            self._actor = module.start(config, log)
        except StartError as error:
            start_outcome = CannotStart(str(error))
        self._is_starting = False
        gc.freeze()  # What was loaded stays for good, so the collector need not look at it again.
        gc.enable()
        while True:
            mailbox = Mailbox(config.directory, config.epoch, self._name)
            mailbox.connect("frontend")
            self._actor.attach_mailbox(mailbox)
            mailbox.send("frontend", start_outcome)
            log("actor_ready", run=config.run, epoch=config.epoch)
            config = await asyncio.to_thread(self._configs.get)
            mailbox.close()
            self._actor.on_new_config(config)

    def crash(self, error: BaseException | None) -> NoReturn:
        """Exits after a fault outside any one request's handling, since the actor's state can no longer be trusted."""
        detail = f": {error}" if self._is_starting else ""  # Later, the error's text could quote a prompt.
        print_failure(f"The {self._name} failed", error, detail)
        self._exit(1)

    def _exit(self, status: int) -> NoReturn:
        if self._logfile:
            self._logfile.flush()
        os._exit(status)

    def _read_input(self, loop: asyncio.AbstractEventLoop) -> None:
        was_told_to_stop = False
        with contextlib.suppress(BrokenPipeError):
            for line in sys.stdin.buffer:
                if line.strip() == STOP_LINE:
                    was_told_to_stop = True
                elif line.strip():
                    self._configs.put(msgspec.json.decode(line, type=ActorConfig | GatewayConfig))
                else:
                    loop.call_soon_threadsafe(self._count_loop_turn)
                    os.write(self._sign_of_life_descriptor, f"{self._loop_turns} {self._actor.progress()}\n".encode())
        self._actor.wind_down()
        if not was_told_to_stop:
            shutil.rmtree(self._directory, ignore_errors=True)
        self._exit(0)

    def _count_loop_turn(self) -> None:
        self._loop_turns += 1


if __name__ == "__main__":
    gc.disable()
    process = ActorProcess(*sys.argv[1:])
    try:
        uvloop.new_event_loop().run_until_complete(process.run())
    except Exception as error:
        process.crash(error)
