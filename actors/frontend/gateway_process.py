"""Keeps the gateway (the HTTP server) running. It belongs to no engine, so it answers during loads and reloads."""

import asyncio

from msgspec import structs

from chairlift.actors.frontend.engines import Engines
from chairlift.actors.frontend.supervisor import MAX_RESTARTS, Child, Supervisor
from chairlift.actors.runtime.process import GatewayConfig
from chairlift.actors.runtime.subprocesses import describe_exit
from chairlift.actors.runtime.transport import Mailbox
from chairlift.engine.errors import StartError
from chairlift.engine.messages import AnyMessage


class GatewayProcess:
    """The gateway's log lines carry the run id (a random id) of the first model's engine, which a reload can replace.

    The gateway then gets a new config. Configs are numbered by `epoch`, and each has its own mailbox (ZeroMQ socket).
    """

    def __init__(self, config: GatewayConfig, engines: Engines) -> None:
        self.started = asyncio.Event()
        self.supervisor = Supervisor(config.directory, {"gateway": [config.http_socket]}, self._notice_death)
        self._config = config
        self._engines = engines
        self._deaths: asyncio.Queue[int] = asyncio.Queue()  # The exit status of each dead gateway.
        self._restarts_in_a_row = 0
        self._open_mailbox()

    async def run(self) -> None:
        """Raises StartError if the gateway cannot start, or cannot go on."""
        while True:
            await self.supervisor.start_missing()
            self.supervisor.configure(self._config)
            self.supervisor.watch()
            cause = f"The gateway {describe_exit(await self._deaths.get())}"
            if not self.started.is_set():
                raise StartError(f"{cause} while starting.")
            self._restarts_in_a_row += 1
            if self._restarts_in_a_row > MAX_RESTARTS:
                raise StartError(f"{cause}, and {MAX_RESTARTS} restarts in a row have not helped.")

    def update_run_id(self) -> None:
        if self._config.run == self._engines.first.run_id:
            return
        self.mailbox.close()
        self._open_mailbox()
        self.supervisor.configure(self._config)

    async def stop(self) -> None:
        self.mailbox.close()
        await self.supervisor.stop()

    def _open_mailbox(self) -> None:
        self._config = structs.replace(self._config, epoch=self._config.epoch + 1, run=self._engines.first.run_id)
        self.mailbox = Mailbox(self._config.directory, self._config.epoch, "frontend")
        self.mailbox.listen(self._handle_ready)

    def _handle_ready(self, message: AnyMessage) -> None:
        for child in self.supervisor.children.values():
            child.has_started = True
        self._restarts_in_a_row = 0
        self.started.set()

    def _notice_death(self, name: str, child: Child) -> None:
        status = child.process.returncode or 0
        self._engines.first.log("gateway_died", name=name, status=status)
        self._deaths.put_nowait(status)
