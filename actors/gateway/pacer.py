"""Shares the event loop between long jobs and everything else."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterable
from typing import TypeVar

from chairlift.actors.runtime.transport import TURN_SECONDS

T = TypeVar("T")


class LoopPacer:
    """Long jobs queue for short turns on the event loop, so a stream waits for one turn however many jobs run."""

    def __init__(self) -> None:
        self._queue = asyncio.Lock()

    async def wait(self) -> None:
        """Waits in line, and lets the event loop run its other tasks once."""
        async with self._queue:
            await asyncio.sleep(0)

    async def paced(self, items: Iterable[T]) -> AsyncGenerator[T]:
        """Yields the items, and queues again after each turn. A turn includes the consumer's time."""
        end_of_turn = time.perf_counter() + TURN_SECONDS
        for item in items:
            yield item
            if time.perf_counter() > end_of_turn:
                await self.wait()
                end_of_turn = time.perf_counter() + TURN_SECONDS

    async def run(self, steps: Iterable[None]) -> None:
        async for _ in self.paced(steps):
            pass
