"""How to start one of our modules as a process, and how to describe its end."""

import signal
import sys


def python_module(name: str) -> list[str]:
    """-P keeps the user's working directory off the import path."""
    return [sys.executable, "-P", "-m", name]


def describe_exit(status: int) -> str:
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
