"""Shares the event loop between long jobs and everything else."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterable
from typing import TypeVar

from chairlift.actors.runtime.transport import TURN_SECONDS

T = TypeVar("T")


class LoopPacer:
    """Runs long jobs in time slices, one job at a time. However many jobs run, a token stream waits only one slice."""

    def __init__(self) -> None:
        self._turn_lock = asyncio.Lock()

    async def wait(self) -> None:
        """Waits in line, and lets the event loop run its other tasks once."""
        async with self._turn_lock:
            await asyncio.sleep(0)

    async def paced(self, items: Iterable[T]) -> AsyncGenerator[T]:
        """Yields the items, and calls `wait` after each time slice. The consumer's work counts towards the slice."""
        end_of_slice = time.perf_counter() + TURN_SECONDS
        for item in items:
            yield item
            if time.perf_counter() > end_of_slice:
                await self.wait()
                end_of_slice = time.perf_counter() + TURN_SECONDS
