"""The server's private folder, which holds its processes' Unix sockets and its snapshots of the models' files.

A server runs for months, so the folder is not in /tmp, which gets cleaned, or in XDG_RUNTIME_DIR, which logout deletes.
"""

import contextlib
import fcntl
import os
import shutil
import socket
import stat
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from chairlift.actors.runtime.logfile import default_folder
from chairlift.engine.errors import StartError

# A socket's path is limited to about 100 bytes, so we test a folder with a name as long as our longest.
LONGEST_SOCKET_NAME = "run-name/9999999-detokenizer"
MIN_ABANDONED_SECONDS = 60  # A younger folder is never removed, as its server may not have locked it yet.


@contextlib.contextmanager
def server_folder() -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        problems = []
        for parent in possible_parents():
            try:
                folder = stack.enter_context(locked_folder_in(parent))
                break
            except OSError as error:
                problems.append(f"{parent}: {error.strerror or error}.")
        else:
            raise StartError(f"No folder can hold the server's sockets. {' '.join(problems)} Set XDG_STATE_HOME.")
        yield folder


def possible_parents() -> Iterator[Path]:
    """The fallbacks are for a home that is read-only, has too long a path, or cannot hold sockets."""
    with contextlib.suppress(RuntimeError):  # The user has no home.
        yield default_folder().absolute()
    yield from map(Path, ("/var/tmp", os.environ.get("TMPDIR") or "/tmp", "/dev/shm"))


@contextlib.contextmanager
def locked_folder_in(parent: Path) -> Iterator[str]:
    """Raises OSError if `parent` cannot hold a private folder with sockets."""
    # Machines that share a home do not see each other's locks, so each machine looks only at its own folders.
    prefix = f"chairlift-{zlib.crc32(socket.gethostname().encode()):08x}-"
    parent.mkdir(parents=True, exist_ok=True)
    for other in parent.glob(f"{prefix}*"):
        remove_if_abandoned(other)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as folder, locked(folder):
        check_usable(Path(folder))
        yield folder


@contextlib.contextmanager
def locked(folder: str | Path) -> Iterator[None]:
    """The lock shows that a server uses the folder. systemd's cleaner of temporary files respects it too."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def remove_if_abandoned(folder: Path) -> None:
    """A folder is left behind if all of a server's processes are killed at once."""
    with contextlib.suppress(OSError):
        if time.time() - folder.stat().st_mtime > MIN_ABANDONED_SECONDS:
            with locked(folder):
                shutil.rmtree(folder)


def check_usable(folder: Path) -> None:
    if stat.S_IMODE(folder.stat().st_mode) & 0o777 != stat.S_IRWXU:
        raise OSError("its file system cannot keep a folder private")
    path = folder / ("x" * len(LONGEST_SOCKET_NAME))
    with socket.socket(socket.AF_UNIX) as probe:
        probe.bind(str(path))
    path.unlink()
