"""The log that all actors (the server's processes) append to, and `chairlift trace` reads. See `docs/tracing.md`."""

import contextlib
import fcntl
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import psutil
import structlog
from msgspec.json import encode

from chairlift.engine.errors import StartError
from chairlift.engine.tracing.events import LOG_FORMAT

ROTATE_BYTES = 256 << 20
KEPT_LOGS = 10  # Only this many logs with default names are kept.
DEFAULT_NAME = re.compile(r"\d{8}-\d{6}-(?P<pid>\d+)\.jsonl(\.1)?")
BATCH_SECONDS = 0.25  # Lines are collected for this long, and then written together.
MAX_UNWRITTEN_LINES = 50_000  # Past this many, the oldest lines are dropped.
FLUSH_TIMEOUT_SECONDS = 0.5


def prepare_log(given_path: str | None) -> str:
    """Check that the log can be written, and return its path. By default it goes in the user's state folder."""
    default_name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.jsonl"
    path = Path(given_path).absolute() if given_path else default_folder() / default_name
    try:
        if not given_path:
            path.parent.mkdir(parents=True, exist_ok=True)
            remove_old_logs(path.parent)
        is_pipe_or_device = path.exists() and not path.is_file() and not path.is_dir()
        if not is_pipe_or_device:  # Opening a pipe would wait for its reader.
            end_last_line(path)
    except OSError as error:
        raise StartError(f"Cannot write the log {path}: {error.strerror}. Choose another with --log.") from None
    return str(path)


def default_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "chairlift"


def default_logs() -> list[Path]:
    """The logs with default names, newest first."""
    logs = [path for path in default_folder().glob("*.jsonl") if DEFAULT_NAME.fullmatch(path.name)]
    return sorted(logs, key=lambda path: path.stat().st_mtime, reverse=True)


def remove_old_logs(folder: Path) -> None:
    oldest_first = sorted(folder.glob("[0-9]*-*.jsonl*"))
    for path in oldest_first[:-KEPT_LOGS]:
        name = DEFAULT_NAME.fullmatch(path.name)
        if name and not is_in_use(path, int(name["pid"])):  # A running engine keeps its log.
            path.unlink(missing_ok=True)


def is_in_use(log: Path, pid: int) -> bool:
    """Whether the log's writer still runs. A process newer than the log's last line has merely reused its pid."""
    try:
        return psutil.Process(pid).create_time() <= log.stat().st_mtime
    except (psutil.NoSuchProcess, FileNotFoundError):
        return False


def end_last_line(path: Path) -> None:
    """Adds a newline if a killed server has left half a line. Creates the file if it is missing."""
    with path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        if file.read() not in (b"", b"\n"):
            file.write(b"\n")


class LineBuffer:
    """Lines are written in batches by a thread, so a slow disk or pipe may lose lines but delays no request."""

    def __init__(self, write: Callable[[list[bytes]], None]) -> None:
        self._write = write
        self._lines: deque[bytes] = deque(maxlen=MAX_UNWRITTEN_LINES)
        self._has_lines = threading.Event()
        self._write_lock = threading.Lock()
        threading.Thread(target=self._write_forever, daemon=True).start()

    @property
    def is_full(self) -> bool:
        return len(self._lines) == self._lines.maxlen

    def append(self, line: bytes) -> None:
        self._lines.append(line)
        if not self._has_lines.is_set():  # `is_set` is cheaper than `set`, which takes a lock.
            self._has_lines.set()

    def flush(self) -> None:
        """Write now. It is done on a thread, so that a blocked disk or pipe holds the caller up only briefly."""
        writer = threading.Thread(target=self._write_batch, daemon=True)
        writer.start()
        writer.join(FLUSH_TIMEOUT_SECONDS)

    def _write_forever(self) -> None:
        while self._has_lines.wait():
            time.sleep(BATCH_SECONDS)
            self._has_lines.clear()
            self._write_batch()

    def _write_batch(self) -> None:
        with self._write_lock, contextlib.suppress(OSError):
            if lines := [self._lines.popleft() for _ in range(len(self._lines))]:
                self._write(lines)


class LogFile:
    def __init__(self, path: str, run: str, actor: str) -> None:
        """Each line is marked with `run`, the id of an engine, and with the name of the actor."""
        self._path = Path(path)
        buffer = LineBuffer(self._write)
        self.flush = buffer.flush
        self.info = buffer.append  # structlog calls this with each rendered event.
        logger = structlog.wrap_logger(
            self,
            processors=[structlog.processors.TimeStamper(key="ts"), lambda _logger, _method, event: encode(event)],
            wrapper_class=structlog.make_filtering_bound_logger(0),
        )
        self.log: Callable[..., object] = logger.bind(run=run, actor=actor).info

    def _write(self, lines: list[bytes]) -> None:
        with self._path.open("ab", buffering=0) as file:
            file.write(b"\n".join(lines) + b"\n")
            if self._path.is_file() and file.tell() > ROTATE_BYTES:
                self._rotate(file.fileno())

    def _rotate(self, descriptor: int) -> None:
        """Several actors may find the file too large at once. Only the first to get the lock renames it."""
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        if os.path.samestat(os.fstat(descriptor), self._path.stat()):
            self._path.replace(f"{self._path}.1")
            self.log("log_rotated", format=LOG_FORMAT)
