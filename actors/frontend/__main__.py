"""The frontend process of `client/launch.py`. It reads settings from stdin, and prints its addresses or an error."""

import os
import signal
import sys
import threading

import msgspec
import uvloop

from chairlift.actors.frontend.actor import serve
from chairlift.actors.runtime.subprocesses import interrupt_when_input_ends
from chairlift.engine.errors import StartError
from chairlift.engine.settings import AllSettings


def reply(**fields: str | None) -> None:
    try:
        os.write(sys.stdout.fileno(), msgspec.json.encode(fields) + b"\n")
    except BrokenPipeError:  # The launcher reads only the first reply, so a later failure goes to standard error.
        print(*fields.values(), file=sys.stderr)


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Unblock signals: the parent may have blocked SIGINT for us too.
    settings = msgspec.json.decode(sys.stdin.buffer.readline(), type=AllSettings)
    threading.Thread(target=interrupt_when_input_ends, daemon=True).start()
    try:
        uvloop.run(serve(settings, lambda: settings, lambda addresses, _: reply(**addresses._asdict())))
    except StartError as error:
        reply(error=str(error))
        sys.exit(1)
