"""One stream's events, on their way from the socket to its reader."""

import asyncio
from collections import deque

from chairlift.engine.protocol import Delta, Event

MERGE_PAST = 32


class Inbox:
    """Once its reader is far behind, new deltas join those that are waiting, and so take little memory."""

    __slots__ = ("_tails", "_waiter", "events")

    def __init__(self) -> None:
        self.events: deque[Event] = deque()
        self._tails: dict[int, Delta] = {}
        self._waiter: asyncio.Future[None] | None = None

    def put(self, event: Event) -> None:
        if len(self.events) < MERGE_PAST + len(self._tails):
            self._tails.clear()
        elif type(event) is Delta and event.usage is None:
            if tail := self._tails.get(event.index):
                return tail.extend(event)
            self._tails[event.index] = event
        self.events.append(event)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
        return None

    async def get(self) -> Event:
        if not self.events:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        return self.events.popleft()
