"""Numbers in shared memory that outlive an actor: the request that it was working on when it died."""

import functools
from collections.abc import Callable

from chairlift.actors.runtime.shared_numbers import SharedNumbers, map_numbers

MARKING_ACTORS = ("scheduler", "detokenizer")  # Each has a number of its own.


class WorkMarker(SharedNumbers):
    def __init__(self, directory: str) -> None:
        super().__init__(len(MARKING_ACTORS), directory)

    def take(self, actor: str) -> int:
        """Zero if the actor was not working on a request."""
        index = MARKING_ACTORS.index(actor)
        number = self._numbers[index]
        self._numbers[index] = 0
        return number


def marker_setter(descriptor: int, actor: str) -> Callable[[int], None]:
    return functools.partial(map_numbers(descriptor).__setitem__, MARKING_ACTORS.index(actor))
