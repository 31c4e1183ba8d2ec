"""An actor (a worker process) marks its current request's number in shared memory, so a crash can be blamed on it."""

import functools
from collections.abc import Callable

from chairlift.actors.runtime.shared_numbers import SharedNumbers, map_numbers

MARKING_ACTORS = ("scheduler", "detokenizer")  # Each of these actors has its own mark.


class WorkMarker(SharedNumbers):
    def __init__(self, directory: str) -> None:
        super().__init__(len(MARKING_ACTORS), directory)

    def take(self, actor: str) -> int:
        """Return the actor's mark, and clear it. The mark is zero if the actor was not working on a request."""
        index = MARKING_ACTORS.index(actor)
        number = self._numbers[index]
        self._numbers[index] = 0
        return number


def marker_setter(descriptor: int, actor: str) -> Callable[[int], None]:
    """The actor's side of a `WorkMarker`: a function that takes a request's number."""
    return functools.partial(map_numbers(descriptor).__setitem__, MARKING_ACTORS.index(actor))
