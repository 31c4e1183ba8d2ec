"""The log that all actors append to. It is also the trace: `docs/tracing.md` gives its format."""

import contextlib
import fcntl
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import psutil
import structlog

from chairlift.engine.errors import StartError
from chairlift.engine.tracing.events import LOG_FORMAT

ROTATE_BYTES = 256 << 20
KEPT_LOGS = 10
DEFAULT_NAME = re.compile(r"\d{8}-\d{6}-(?P<pid>\d+)\.jsonl(\.1)?")
FLUSH_SECONDS = 0.25
MOST_UNWRITTEN = 50_000
PATIENCE_SECONDS = 0.5


def prepare_log(given: str | None) -> str:
    """Check that the log can be written. Without a name it goes in the user's state folder, among the last few."""
    folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "chairlift"
    path = Path(given).absolute() if given else folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.jsonl"
    try:
        if not given:
            folder.mkdir(parents=True, exist_ok=True)
            for old in sorted(folder.glob("[0-9]*-*.jsonl*"))[:-KEPT_LOGS]:
                name = DEFAULT_NAME.fullmatch(old.name)
                if name and not psutil.pid_exists(int(name["pid"])):  # A running engine keeps its log.
                    old.unlink(missing_ok=True)
        if not path.exists() or path.is_file() or path.is_dir():  # Opening a pipe would wait for its reader.
            with path.open("a+b") as file:
                file.seek(max(0, file.tell() - 1))
                if file.read() not in (b"", b"\n"):  # A killed run left half a line.
                    file.write(b"\n")
    except OSError as error:
        raise StartError(f"Cannot write the log {path}: {error.strerror}. Choose another with --log.") from None
    return str(path)


class LogFile:
    """Lines are written in batches by a thread, so a slow or full disk loses lines and holds up no stream."""

    def __init__(self, path: str, run: str, actor: str) -> None:
        self._path = Path(path)
        self._lines: deque[bytes] = deque(maxlen=MOST_UNWRITTEN)
        self._pending, self._writing = threading.Event(), threading.Lock()
        processors: list[Any] = [
            structlog.processors.TimeStamper(key="ts"),
            lambda _, __, event: msgspec.json.encode(event),
        ]
        wrapper = structlog.make_filtering_bound_logger(0)
        logger = structlog.wrap_logger(self, processors, wrapper).bind(run=run, actor=actor)
        self.log: Callable[..., object] = logger.info
        threading.Thread(target=self._write_forever, daemon=True).start()

    def info(self, line: bytes) -> None:
        """Called by structlog with each rendered event."""
        self._lines.append(line)
        if not self._pending.is_set():
            self._pending.set()

    def flush(self) -> None:
        """Write now, and wait for it unless the log is blocked."""
        writer = threading.Thread(target=self._write, daemon=True)
        writer.start()
        writer.join(PATIENCE_SECONDS)

    def _write(self) -> None:
        with self._writing, contextlib.suppress(OSError):
            if lines := [self._lines.popleft() for _ in range(len(self._lines))]:
                self._append(b"\n".join(lines) + b"\n")

    def _append(self, data: bytes) -> None:
        with self._path.open("ab", buffering=0) as file:
            file.write(data)
            if self._path.is_file() and file.tell() > ROTATE_BYTES:
                fcntl.flock(file, fcntl.LOCK_EX)
                if os.path.samestat(os.fstat(file.fileno()), self._path.stat()):  # No other actor has just done it.
                    self._path.replace(f"{self._path}.1")
                    self.log("log_rotated", format=LOG_FORMAT)

    def _write_forever(self) -> None:
        while self._pending.wait():
            time.sleep(FLUSH_SECONDS)
            self._pending.clear()
            self._write()
