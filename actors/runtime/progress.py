"""Tells the user, on standard error, which stage a slow start-up has reached."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

QUIET_SECONDS = 2.0  # Nothing is reported until start-up has taken this long.
TERMINAL_INTERVAL_SECONDS = 0.2  # Between two reports on a terminal.
LOG_INTERVAL_SECONDS = 5.0  # Between two reports in a file or a pipe.
CLEAR_LINE = "\r\x1b[K"


@contextlib.contextmanager
def show_progress() -> Iterator[Callable[[str], None]]:
    """Yields a function that names the current stage. On a terminal, each report overwrites the previous one."""
    began = time.monotonic()
    on_terminal = sys.stderr.isatty()
    finished = threading.Event()
    stage = "Starting"

    def set_stage(text: str) -> None:
        nonlocal stage
        stage = text

    def report() -> None:
        if finished.wait(QUIET_SECONDS):
            return
        while not finished.is_set():
            line = f"{stage} ({time.monotonic() - began:.0f} s)"
            if on_terminal:
                write(CLEAR_LINE + line)
                finished.wait(TERMINAL_INTERVAL_SECONDS)
            else:
                write(line + "\n")
                finished.wait(LOG_INTERVAL_SECONDS)
        if on_terminal:
            write(CLEAR_LINE)

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield set_stage
    finally:
        finished.set()
        reporter.join()


def write(text: str) -> None:
    with contextlib.suppress(OSError):  # The reader may have closed the pipe.
        print(text, end="", file=sys.stderr, flush=True)
