"""Integers in memory that the frontend shares with its actors. They reach it through an inherited descriptor."""

import mmap
import tempfile

NUMBER_BYTES = 8


class SharedNumbers:
    """The frontend's side. They start at zero."""

    def __init__(self, count: int, directory: str) -> None:
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        self._file.truncate(NUMBER_BYTES * count)
        self.descriptor = self._file.fileno()
        self._numbers = map_numbers(self.descriptor)

    def close(self) -> None:
        self._numbers.release()
        self._file.close()


def map_numbers(descriptor: int) -> "memoryview[int]":
    return memoryview(mmap.mmap(descriptor, 0)).cast("q")
