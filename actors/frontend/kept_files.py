"""Snapshots the files of models and adapters, so that a restarted actor (child process) reads the same contents.

Small files are copied to the server's private folder. Weights are too large, so this process holds them open and
links to them through /proc. The weights then survive being deleted or replaced, but not being overwritten in place.
"""

import asyncio
import contextlib
import itertools
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from chairlift.engine.errors import StartError

OWN_DESCRIPTORS = Path("/proc/self/fd")
SETTLE_SECONDS = 1.0  # If nothing writes to the weights for this long, we assume that their copying has finished.


class FileVersion(NamedTuple):
    """Tells whether a file has changed. Size and mtime are not enough, since a copy of other weights can match both."""

    name: str
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


class KeptFolder:
    """A snapshot of the operator's folder `source`. The actors read the snapshot, at `path`.

    `mmproj` is the absolute path of a GGUF model's vision tower, which may lie outside `source`. It gets a subfolder.
    """

    def __init__(self, source: Path, path: Path, mmproj: Path | None = None) -> None:
        self.source = source
        self.path = path
        self.mmproj = path / "mmproj" / mmproj.name if mmproj else None  # Where the actors read that file.
        self._source_mmproj = str(mmproj)
        self._open_files: dict[FileVersion, BinaryIO] = {}

    @property
    def is_overwritten(self) -> bool:
        """Whether one of the files that are held open has been written to."""
        try:
            statuses = {version: os.fstat(file.fileno()) for version, file in self._open_files.items()}
        except OSError:  # On NFS, a file that another machine deletes is gone even if it is open.
            return True
        return any((now.st_size, now.st_mtime_ns) != (was.size, was.mtime_ns) for was, now in statuses.items())

    def with_source_paths(self, message: str) -> str:
        """Puts the operator's folder in place of the snapshot's path in an error message."""
        if self.mmproj:
            message = message.replace(str(self.mmproj), self._source_mmproj)
        return message.replace(str(self.path), str(self.source))

    @contextlib.contextmanager
    def source_paths_in_errors(self) -> Iterator[None]:
        try:
            yield
        except StartError as error:
            raise StartError(self.with_source_paths(str(error))) from None

    def copy(self, version: FileVersion) -> None:
        shutil.copyfile(self.source / version.name, self._make_path_for(version.name))

    def hold_open(self, version: FileVersion) -> None:
        file = self._open_files[version] = (self.source / version.name).open("rb", buffering=0)
        # Other processes cannot follow the link if the system hides our descriptors, as it does after `setcap`.
        is_visible = OWN_DESCRIPTORS.is_dir() and OWN_DESCRIPTORS.stat().st_uid == os.geteuid()
        target = OWN_DESCRIPTORS.resolve() / str(file.fileno()) if is_visible else self.source / version.name
        self._make_path_for(version.name).symlink_to(target)

    def delete(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        for file in self._open_files.values():
            file.close()
        self._open_files.clear()

    def _make_path_for(self, name: str) -> Path:
        if self.mmproj and name == self._source_mmproj:
            name = str(self.mmproj.relative_to(self.path))
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise StartError(f"{self.source} names the file {name}, which is outside that folder.")
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        return self.path / name


class KeptFiles:
    def __init__(self, server_folder: str) -> None:
        self._fresh_paths = (Path(server_folder, f"files-{number}.kept") for number in itertools.count())
        self._folders: dict[tuple[Path, tuple[FileVersion, ...]], KeptFolder] = {}

    def keep(
        self, source: Path, copied: Collection[str], held: Collection[str] = (), mmproj: Path | None = None
    ) -> KeptFolder:
        """Copies the files `copied` and holds the files `held` open, if they exist. An equal snapshot is reused."""
        if mmproj:
            held = [*held, str(mmproj)]
        versions = versions_of(source, [*copied, *held])
        if existing := self._folders.get((source, versions)):
            return existing
        folder = KeptFolder(source, next(self._fresh_paths), mmproj)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(folder.delete)
            try:
                folder.path.mkdir()
                for version in versions:
                    (folder.hold_open if version.name in held else folder.copy)(version)
            except OSError as error:
                raise StartError(f"Cannot keep the files of {source} in the server's folder: {error}") from None
            if versions_of(source, [*copied, *held]) != versions:
                raise still_changing(source)
            on_failure.pop_all()
        self._folders[source, versions] = folder
        return folder

    @property
    def paths(self) -> set[str]:
        return {str(folder.path) for folder in self._folders.values()}

    def delete(self, paths: Collection[str]) -> None:
        """Call this on a thread, since closing a large file that has been deleted can take seconds."""
        for key, folder in list(self._folders.items()):
            if str(folder.path) in paths:
                self._folders.pop(key).delete()


def versions_of(folder: Path, names: Collection[str]) -> tuple[FileVersion, ...]:
    versions = []
    for name in sorted(set(names)):
        with contextlib.suppress(OSError):
            if (folder / name).is_file():
                stat = (folder / name).stat()
                versions.append(FileVersion(name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return tuple(versions)


async def check_not_being_written(folder: KeptFolder) -> None:
    """Catches a download that has set a file's size and is still filling it, which no other check notices."""
    await asyncio.sleep(SETTLE_SECONDS)
    if folder.is_overwritten:
        raise still_changing(folder.source)


def still_changing(source: Path) -> StartError:
    return StartError(f"The files in {source} changed while they were being read. Are they still being copied?")
