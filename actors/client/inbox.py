"""One stream's events, on their way from the socket to its reader."""

import asyncio
from collections import deque
from typing import cast

from chairlift.engine.protocol import Event
from chairlift.engine.requests.backlog import Backlog

DEFAULT_MAX_UNMERGED = 16  # Once this many events are unread, further deltas (pieces of the answer) are merged.
MIN_REPORTED_BYTES = 4096  # `put` calls `_on_backlog_resized` only for a backlog that is larger than this.


class Inbox:
    """Up to `max_unmerged` unread events wait unchanged. Later events go to a backlog, where deltas are merged."""

    def __init__(self, max_unmerged: int = DEFAULT_MAX_UNMERGED) -> None:
        self.unmerged: deque[Event] = deque()
        self._max_unmerged = max_unmerged
        self._backlog: Backlog | None = None  # None when it would be empty.
        self._waiter: asyncio.Future[None] | None = None

    def put(self, event: Event) -> None:
        if self._backlog is None and len(self.unmerged) < self._max_unmerged:
            self.unmerged.append(event)
        else:
            if self._backlog is None:
                self._backlog = Backlog()
            self._backlog.put(event)
            if self._backlog.bytes > MIN_REPORTED_BYTES:
                self._on_backlog_resized(self._backlog.bytes)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def get(self) -> Event:
        if not self.unmerged and self._backlog is None:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self.unmerged:
            return self.unmerged.popleft()
        backlog = cast(Backlog, self._backlog)
        event = backlog.pop()
        if backlog:
            self._on_backlog_resized(backlog.bytes)
        else:
            self.drop_backlog()
        return cast(Event, event)

    def drop_backlog(self) -> None:
        if self._backlog is not None:
            self._backlog = None
            self._on_backlog_resized(0)

    def _on_backlog_resized(self, size: int) -> None:
        """Called with each new size of the backlog, in bytes. The gateway overrides this to enforce its limit."""
