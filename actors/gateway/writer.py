"""Sends an HTTP response. A long one is encoded bit by bit as its client reads, so other tasks can run in between."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Awaitable, Iterable, Iterator

from starlette.types import Send

from chairlift.actors.gateway.pacer import LoopPacer
from chairlift.engine.api.json_pieces import Json, Pieces, encode_json

Headers = list[tuple[bytes, bytes]]
JSON_HEADERS = [(b"content-type", b"application/json")]
SSE_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
RETRY_HEADERS = [(b"retry-after", b"1")]
KEEP_ALIVE_SECONDS = 3.0
WRITE_BYTES = 32 << 10
LARGE_EVENT_BYTES = 16 << 10


class ResponseWriter:
    def __init__(self, send: Send, pacer: LoopPacer) -> None:
        self.has_started = False
        self._send = send
        self._pacer = pacer
        self._sent_since_last_check = False  # `_keep_alive` checks this periodically.
        self._event_lock = asyncio.Lock()  # No keep-alive may come between the pieces of an event.

    async def send_bytes(self, body: bytes, headers: Headers, status: int = 200) -> None:
        retry = RETRY_HEADERS if status in (429, 503) else []
        await self._start(status, [*headers, *retry, (b"content-length", b"%d" % len(body))])
        await self.end(body)

    async def send_json_with_status(self, status: int, body: Json) -> None:
        """Encodes with `json`, because an error message can quote a lone surrogate, which msgspec refuses."""
        await self.send_bytes(json.dumps(body).encode(), JSON_HEADERS, status)

    async def send_json(self, body: Json) -> None:
        """A short body is sent with a Content-Length, and a long one with chunked encoding."""
        async with contextlib.aclosing(self._chunks(encode_json(body))) as chunks:
            first = await anext(chunks)
            if len(first) < WRITE_BYTES:
                await self.send_bytes(first, JSON_HEADERS)
                return
            await self._start(200, JSON_HEADERS)
            await self._write(first)
            async for data in chunks:
                await self._write(data)
        await self.end(b"")

    async def send_events(self, events: AsyncGenerator[Pieces], keep_alive: bytes) -> None:
        """Streams the events. The caller must then call `end`."""
        await self._start(200, SSE_HEADERS)
        keep_alive_task = asyncio.create_task(self._keep_alive(keep_alive))
        try:
            async for event in events:
                if not event:  # An empty event sends nothing, so it must not postpone the keep-alive.
                    continue
                self._sent_since_last_check = True
                if type(event) is bytes and len(event) < LARGE_EVENT_BYTES:
                    await self._write(event)
                else:
                    await self._write_large_event(event)
        finally:
            keep_alive_task.cancel()
            await events.aclose()

    async def end(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data})

    async def _start(self, status: int, headers: Headers) -> None:
        self.has_started = True
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    def _write(self, data: bytes) -> Awaitable[None]:
        """Awaiting the result blocks while the client is slow to read."""
        return self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def _write_large_event(self, event: Pieces) -> None:
        written = 0
        async with self._event_lock:
            async for data in self._chunks(event):
                written += len(data)
                await self._write(data)
        if written >= LARGE_EVENT_BYTES:
            await self._pacer.wait()

    async def _chunks(self, pieces: Pieces) -> AsyncGenerator[bytes]:
        """Regroups the pieces into chunks of WRITE_BYTES. The last chunk is shorter."""
        pending = bytearray()
        async for piece in self._pacer.paced(split_long_pieces([pieces] if isinstance(pieces, bytes) else pieces)):
            pending += piece
            if len(pending) >= WRITE_BYTES:
                yield bytes(pending[:WRITE_BYTES])
                del pending[:WRITE_BYTES]
        yield bytes(pending)

    async def _keep_alive(self, line: bytes) -> None:
        """Proxies close a silent response, and a request is silent while it waits in the engine's queue."""
        with contextlib.suppress(OSError, RuntimeError):  # The connection has closed, and the stream is about to end.
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                if not self._sent_since_last_check:
                    async with self._event_lock:
                        await self._write(line)
                self._sent_since_last_check = False


def split_long_pieces(pieces: Iterable[bytes]) -> Iterator[bytes]:
    for piece in pieces:
        for start in range(0, len(piece), WRITE_BYTES):
            yield piece[start : start + WRITE_BYTES]
