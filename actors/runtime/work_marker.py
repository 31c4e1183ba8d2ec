"""A number in shared memory that outlives an actor: the request that it was working on when it died."""

import functools
import mmap
import tempfile
from collections.abc import Callable

SIZE = 8


class WorkMarker:
    """The parent's side. The child inherits the descriptor."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._file.truncate(SIZE)
        self.descriptor = self._file.fileno()
        self._number = shared_number(self.descriptor)

    def take(self) -> int:
        """Zero if the actor was not working on a request."""
        number = self._number[0]
        self._number[0] = 0
        return number


def marker_setter(descriptor: int) -> Callable[[int], None]:
    return functools.partial(shared_number(descriptor).__setitem__, 0)


def shared_number(descriptor: int) -> "memoryview[int]":
    return memoryview(mmap.mmap(descriptor, SIZE)).cast("q")
