"""Runs a batch's lines on an engine, and writes their results in input order."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from chairlift.actors.client.clients import OVERLOADED_PAUSE_SECONDS
from chairlift.actors.gateway.calls import Engine, Translator
from chairlift.engine.api.batch_files import ROUTES, Line, read_request, route_and_body
from chairlift.engine.api.batch_results import result_line
from chairlift.engine.api.openai.requests import read_call
from chairlift.engine.api.openai.responses import Json, error_response
from chairlift.engine.errors import RequestError

WINDOW_LINES, WINDOW_CHARACTERS = 4096, 64 << 20  # Started, and not yet written.


class BatchRun:
    def __init__(self, engine: Engine, plain_route: str | None, defaults: dict[str, Any]) -> None:
        """Lines are prompts for `plain_route`, or else whole requests. `defaults` fill in what a body leaves out."""
        self._translator, self._plain_route, self._defaults = Translator(engine), plain_route, defaults

    async def run(self, lines: Iterable[Line], write: Callable[[Line, bytes], None]) -> None:
        """Raises RequestError if the engine goes away: that is no result, and the next run will try again."""
        slots = asyncio.Semaphore(2 * (await self._translator.info()).max_num_seqs)
        window: deque[tuple[asyncio.Task[bytes], Line]] = deque()
        characters = 0
        try:
            for line in lines:
                await slots.acquire()
                window.append((asyncio.create_task(self._result(line)), line))
                window[-1][0].add_done_callback(lambda _: slots.release())
                characters += len(line.text)
                while window and (window[0][0].done() or len(window) > WINDOW_LINES or characters > WINDOW_CHARACTERS):
                    write(window[0][1], await window[0][0])
                    characters -= len(window.popleft()[1].text)
            while window:
                write(window[0][1], await window[0][0])
                window.popleft()
        finally:
            for task, _ in window:
                task.cancel()
            await asyncio.gather(*(task for task, _ in window), return_exceptions=True)

    async def _result(self, line: Line) -> bytes:
        custom_id: Any = f"line-{line.number}"
        chat = False
        try:
            if route := self._plain_route:
                message = {"role": "user", "content": line.text}
                body: Json = {"messages": [message]} if ROUTES[route] else {"prompt": line.text}
            else:
                request = read_request(line)
                custom_id = request.get("custom_id")
                route, body = route_and_body(request)
            chat = ROUTES[route]
            return result_line(line, custom_id, 200, await self._answer(self._defaults | body, chat))
        except RequestError as error:
            if error.code in ("unavailable", "denied"):
                raise
            return result_line(line, custom_id, *error_response(error, chat))

    async def _answer(self, body: Json, chat: bool) -> Json:
        if (call := read_call(body, chat)).stream:
            raise RequestError.invalid("stream", "a batch cannot stream")
        while True:
            try:
                async with self._translator.open(call, self._translator.engine) as exchange:
                    return await exchange.whole()
            except RequestError as error:
                if error.code != "overloaded":
                    raise
            await asyncio.sleep(OVERLOADED_PAUSE_SECONDS)
