"""Keeps compiled kernels on disk. The cache only saves time, so a faulty cache must never stop the engine.

Numba's own cache does not fit. It misses changes outside a function's own file, keys a closure by values that differ
between runs, raises on a damaged file or a full disk, and imports the whole compiler before it reads anything.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import shutil
import sys
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import serialize
from numba.core.compiler import CompileResult

MAX_FOLDERS = 8  # Each version of the kernels' source has a folder, of a few megabytes.
HASH_DIGITS = 16
CHECKSUM_BYTES = hashlib.sha256().digest_size


def short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:HASH_DIGITS]


@functools.cache
def source_hash() -> str:
    """A hash of every file whose code or constants can end up in a kernel."""
    kernels = Path(__file__).parents[2]
    files = sorted([*kernels.glob("*.py"), *kernels.glob("cpu/**/*.py")])
    return short_hash(b"".join(path.read_bytes() for path in files))


def remove_old_folders(parent: Path, keep: int) -> None:
    folders = parent.glob("[0-9a-f]" * HASH_DIGITS)
    newest_first = sorted(folders, key=lambda folder: folder.stat().st_mtime, reverse=True)
    for folder in newest_first[keep:]:
        shutil.rmtree(folder, ignore_errors=True)


def write_atomically(path: Path, contents: bytes) -> None:
    """Write through a temporary file, because another process may be reading or writing the same path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        temporary.write_bytes(contents)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


class CacheFolder:
    """The compiled kernels for this version of the source. Each file starts with a checksum."""

    def __init__(self) -> None:
        """If the folder is new, the least recently used folders are deleted to make room."""
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.path = cache_home / "chairlift" / "numba" / source_hash()
        self._has_warned = False
        with contextlib.suppress(OSError):  # A folder that cannot be written is reported by `write`.
            if self.path.exists():
                os.utime(self.path)
            else:
                remove_old_folders(self.path.parent, keep=MAX_FOLDERS - 1)
                self.path.mkdir(parents=True, exist_ok=True)

    def read(self, name: str) -> bytes | None:
        """The file's payload, or None if the file is missing or damaged."""
        try:
            contents = (self.path / name).read_bytes()
        except OSError:
            return None
        checksum = contents[:CHECKSUM_BYTES]
        payload = contents[CHECKSUM_BYTES:]
        return payload if hashlib.sha256(payload).digest() == checksum else None

    def write(self, name: str, payload: bytes) -> None:
        """Save a file if possible. Only the first failure gives a warning."""
        try:
            write_atomically(self.path / name, hashlib.sha256(payload).digest() + payload)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                problem = f"Compiled kernels cannot be saved in {self.path}: {error.strerror}."
                warnings.warn(f"{problem} Each start will compile them again.", stacklevel=1)


class FunctionCache:
    """One function's machine code. Numba calls the two public methods."""

    def __init__(self, folder: CacheFolder, function: Callable[..., None]) -> None:
        self._folder = folder
        self._name = f"{function.__module__.rpartition('.')[2]}.{function.__qualname__}"

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Returns None for a missing or damaged file. Numba then compiles the function and saves it anew."""
        payload = self._folder.read(self._file_name(target_context.codegen()))
        return None if payload is None else CompileResult._rebuild(target_context, *pickle.loads(payload))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:  # The code holds addresses that are valid only in this process.
            return
        self._folder.write(self._file_name(compiled.codegen), serialize.dumps(compiled._reduce()))

    def _file_name(self, codegen: Any) -> str:
        """The code is only valid for one kind of processor, and one version of each compiler."""
        target = (codegen.magic_tuple(), numba.__version__, llvmlite.__version__, sys.implementation.cache_tag)
        return f"{self._name}.{short_hash(repr(target).encode())}.kernel"
