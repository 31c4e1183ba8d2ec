"""Integers that the frontend process shares with its child processes, the actors, through an inherited mapped file."""

import mmap
import tempfile
from collections.abc import Callable

NUMBER_BYTES = 8


class SharedNumbers:
    """The frontend's side of the shared memory. The numbers start at zero."""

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


class BusyEngines(SharedNumbers):
    """The count of busy CPU engines. They must divide the cores, since a compute thread spins while it waits."""

    def __init__(self, directory: str) -> None:
        super().__init__(count=1, directory=directory)

    def set(self, count: int) -> None:
        self._numbers[0] = count


def thread_limit(descriptor: int, cores: int) -> Callable[[], int]:
    """An executor's side of `BusyEngines`. The returned function tells how many threads it may use right now."""
    busy_engines = map_numbers(descriptor)
    return lambda: max(1, cores // max(1, busy_engines[0]))
