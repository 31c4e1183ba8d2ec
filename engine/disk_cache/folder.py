"""A private folder of files that stays within a size, and that several processes can share.

There is no index to load or to repair. A file's modification time says when the file was last used. The only other
state is the small `usage` file, which is also the lock that writers take. A writer adds a file's size to `usage` before
creating the file, so a killed writer leaves the total too high and never too low. Each eviction adds up the sizes anew.
"""

import contextlib
import fcntl
import mmap
import os
import shutil
import stat
import struct
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

GB = 10**9
SUFFIX = ".kv"  # Only files with this suffix are ever counted or deleted.
INCOMING = "incoming" + SUFFIX  # A file has this name until it is complete.
PAGE_BYTES = 4096  # A file takes a whole number of pages on the disk.
FILL_AFTER_EVICTION = 0.9  # Evicting lists the whole folder, so each eviction makes room for many files.

# The folder leaves the smaller of these two amounts free on its disk.
RESERVED_BYTES = 10 * GB
RESERVED_FRACTION = 0.1

# To bound the wear on an SSD, writes draw on a budget. A full budget is the folder's size, but at least this much.
MIN_WRITE_BUDGET = 10 * GB
BUDGET_REFILL_SECONDS = 3 * 3600  # An empty budget fills in this time.

USAGE_FIELDS = struct.Struct("<qdd")
CHECKSUM_BYTES = 4


@dataclass
class Usage:
    stored_bytes: int  # At least the size of all files. It is -1 if the size is unknown.
    spent_bytes: float  # How much of the write budget was used up at the time `updated`.
    updated: float

    def encode(self) -> bytes:
        fields = USAGE_FIELDS.pack(self.stored_bytes, self.spent_bytes, self.updated)
        return fields + zlib.crc32(fields).to_bytes(CHECKSUM_BYTES)

    @classmethod
    def decode(cls, data: bytes) -> "Usage":
        """A new or damaged file gives an unknown size and a full write budget."""
        fields, checksum = data[:-CHECKSUM_BYTES], data[-CHECKSUM_BYTES:]
        if len(fields) == USAGE_FIELDS.size and zlib.crc32(fields) == int.from_bytes(checksum):
            return cls(*USAGE_FIELDS.unpack(fields))
        return cls(stored_bytes=-1, spent_bytes=0.0, updated=0.0)


class BoundedFolder:
    """Any method may block on the disk, so call them on a thread. `write` and `read_into` may raise OSError."""

    def __init__(self, parent: Path, max_bytes: int) -> None:
        # The parent may be a mounted volume that others can read, so the files go in a private folder inside it.
        self.path = parent / f"blocks-{os.getuid()}"
        self._max_bytes = max_bytes
        self._has_counted = False  # A power cut can lose updates of `usage`, so each process counts the files once.

    def contains(self, name: str) -> bool:
        return os.access(self._file(name), os.F_OK)

    def read_into(self, name: str, buffer: memoryview) -> bool:
        """Returns whether the file has exactly the buffer's size. The buffer must come from `page_buffer`."""
        with open(self._file(name), "rb", buffering=0, opener=open_direct) as file:
            return os.fstat(file.fileno()).st_size == len(buffer) == file.readinto(buffer)

    def mark_used(self, name: str, used_ns: int) -> bool:
        """Returns whether the file exists. A file's time of use never moves back."""
        path = self._file(name)
        try:
            if os.stat(path).st_mtime_ns < used_ns:  # noqa: PTH116
                os.utime(path, ns=(used_ns, used_ns))
        except OSError:
            return False
        return True

    def delete(self, name: str) -> None:
        with contextlib.suppress(OSError):
            Path(self._file(name)).unlink()

    def write(self, name: str, data: memoryview, used_ns: int) -> bool:
        """Evicts the least recently used files if necessary. Returns False if a limit leaves no room for the file.

        `data` must come from `page_buffer`.
        """
        size = size_on_disk(len(data))
        with self._locked_usage_file() as usage_file:
            usage = Usage.decode(os.pread(usage_file, PAGE_BYTES, 0))
            has_room = self._spend_budget(usage, size) and self._make_room(usage, size)
            os.pwrite(usage_file, usage.encode(), 0)
            if has_room:
                self._write_whole(name, data, used_ns)
            return has_room

    def _file(self, name: str) -> str:
        return f"{self.path}/{name}{SUFFIX}"  # A look-up makes thousands of paths, and a string is quicker than a Path.

    @contextlib.contextmanager
    def _locked_usage_file(self) -> Iterator[int]:
        """Creates the folder if it is missing, so a user may delete the folder at any time."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = self.path.lstat()
        if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
            raise PermissionError(f"{self.path} is a link, or belongs to another user")
        if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            self.path.chmod(0o700)
        descriptor = os.open(self.path / "usage", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if os.fstat(descriptor).st_size > USAGE_FIELDS.size + CHECKSUM_BYTES:
                os.ftruncate(descriptor, 0)
            yield descriptor
        finally:
            os.close(descriptor)

    def _spend_budget(self, usage: Usage, size: int) -> bool:
        budget = max(self._max_bytes, MIN_WRITE_BUDGET)
        now = time.time()
        refilled = budget * max(0.0, now - usage.updated) / BUDGET_REFILL_SECONDS
        usage.spent_bytes = max(0.0, usage.spent_bytes - refilled)
        usage.updated = now
        if usage.spent_bytes + size > budget:
            return False
        usage.spent_bytes += size
        return True

    def _make_room(self, usage: Usage, size: int) -> bool:
        if usage.stored_bytes < 0 or not self._has_counted:
            usage.stored_bytes = self._evict_down_to(self._max_bytes)
            self._has_counted = True
        disk = shutil.disk_usage(self.path)
        spare_bytes = disk.free - int(min(RESERVED_BYTES, RESERVED_FRACTION * disk.total))
        limit = min(self._max_bytes, usage.stored_bytes + spare_bytes)
        if usage.stored_bytes + size > limit:
            usage.stored_bytes = self._evict_down_to(int(FILL_AFTER_EVICTION * limit) - size)
        if usage.stored_bytes + size > limit:
            return False
        usage.stored_bytes += size
        return True

    def _evict_down_to(self, wanted_bytes: int) -> int:
        """Returns the size of the files that remain."""
        (self.path / INCOMING).unlink(missing_ok=True)  # A killed writer may have left this file.
        files = []
        with os.scandir(self.path) as entries:
            for entry in entries:
                if entry.name.endswith(SUFFIX):
                    with contextlib.suppress(FileNotFoundError):  # Readers delete damaged files without the lock.
                        status = entry.stat()
                        files.append((status.st_mtime_ns, entry.name, size_on_disk(status.st_size)))
        total = PAGE_BYTES + sum(size for _, _, size in files)  # The `usage` file takes one page.
        for _, name, size in sorted(files) if total > wanted_bytes else ():
            if total <= wanted_bytes:
                break
            (self.path / name).unlink(missing_ok=True)
            total -= size
        return total

    def _write_whole(self, name: str, data: memoryview, used_ns: int) -> None:
        """There is no fsync. A file that a power cut leaves incomplete fails its check when it is read."""
        incoming = self.path / INCOMING
        try:
            with open(incoming, "wb", buffering=0, opener=open_direct) as file:
                if file.write(data) < len(data):
                    raise OSError("the disk took only part of a file")
            os.utime(incoming, ns=(used_ns, used_ns))
            incoming.rename(self._file(name))
        except OSError:
            incoming.unlink(missing_ok=True)
            raise


def size_on_disk(size: int) -> int:
    return -(-size // PAGE_BYTES) * PAGE_BYTES


def page_buffer(min_bytes: int) -> memoryview:
    """Whole, aligned pages, as direct I/O needs. They take no memory until they are used."""
    return memoryview(mmap.mmap(-1, size_on_disk(min_bytes), flags=mmap.MAP_PRIVATE))


def open_direct(path: str, flags: int) -> int:
    """Opens a private file whose data bypasses the system's page cache, if its file system allows that.

    Filling the page cache takes processor time from the model: 0.5 s for 100 MB in a virtual machine, against 0.015 s.
    """
    descriptor = os.open(path, flags, 0o600)
    with contextlib.suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
    return descriptor
