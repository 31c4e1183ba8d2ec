"""Receives a request's body within the limits, and parses it without holding up the event loop."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request

from chairlift.actors.gateway.memory import CallMemory
from chairlift.engine.api.bodies import read_body, read_large_body
from chairlift.engine.api.json_pieces import Json
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import MAX_MESSAGE_BYTES, MAX_TEXT_REQUEST_BYTES

LARGE_BODY_BYTES = 32 << 10
T = TypeVar("T")


class BodyReader:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)  # One at a time, since parsing takes many times a body's size in memory.

    async def read(self, request: Request, memory: CallMemory, parse: Callable[[Json], T], takes_images: bool) -> T:
        """`parse` turns the body's JSON into the route's own type, and may run on a thread.

        Its result should be compact, since it lives until the response ends.
        """
        limit = MAX_MESSAGE_BYTES if takes_images else MAX_TEXT_REQUEST_BYTES
        check_size(int(request.headers.get("content-length", 0)), limit)
        body = bytearray()
        async for part in request.stream():
            check_size(len(body) + len(part), limit)
            memory.add_body(len(part))
            body += part
        if len(body) < LARGE_BODY_BYTES:
            return parse(read_body(body))
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, lambda: parse(read_large_body(body, release_gil)))


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RequestError(f"The body is over the limit of {limit >> 20} MiB.", "too_large")


def release_gil() -> None:
    time.sleep(0)
