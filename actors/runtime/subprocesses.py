"""Child processes: the command that starts one, stopping it when its parent exits, and describing its exit status."""

import os
import signal
import sys


def python_module(name: str) -> list[str]:
    """-P keeps the user's working directory off the import path."""
    return [sys.executable, "-P", "-m", name]


def interrupt_when_input_ends() -> None:
    """Runs on a thread of the child. The child's stdin closes when the parent dies, or wants the child to stop."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGINT)


def describe_exit(status: int) -> str:
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
