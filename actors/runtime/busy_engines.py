"""How many of a server's CPU engines have requests. The frontend writes it to shared memory, and executors read it.

The threads of the CPU kernels spin while they wait for each other, so busy engines must divide the cores.
"""

from collections.abc import Callable

from chairlift.actors.runtime.shared_numbers import SharedNumbers, map_numbers


class BusyEngines(SharedNumbers):
    def __init__(self, directory: str) -> None:
        super().__init__(count=1, directory=directory)

    def set(self, count: int) -> None:
        self._numbers[0] = count


def thread_limit(descriptor: int, cores: int) -> Callable[[], int]:
    """The function gives the threads that an executor may use at that moment, out of the cores that it has alone."""
    busy_engines = map_numbers(descriptor)
    return lambda: max(1, cores // max(1, busy_engines[0]))
