"""Waits for an engine whose queue is full."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from chairlift.engine.errors import RequestError

PAUSE_SECONDS = 0.25
T = TypeVar("T")


async def retry_while_overloaded(
    attempt: Callable[[], Awaitable[T]], on_refusal: Callable[[RequestError, float], None] | None = None
) -> T:
    """`on_refusal` is told of each refusal, and of the seconds spent waiting before it."""
    waited = 0.0
    while True:
        try:
            return await attempt()
        except RequestError as error:
            if error.code != "overloaded":
                raise
            if on_refusal:
                on_refusal(error, waited)
        await asyncio.sleep(PAUSE_SECONDS)
        waited += PAUSE_SECONDS
