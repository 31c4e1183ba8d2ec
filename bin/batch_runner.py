"""Runs the requests of a batch file, one on each line, on an engine, and writes their results in input order."""

import asyncio
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from chairlift.actors.client.bulk import retry_while_overloaded
from chairlift.actors.gateway.calls import CallSubmitter, EngineApi, in_msgpack
from chairlift.actors.gateway.memory import MemoryBudget
from chairlift.engine.api.batch_files import Line, default_custom_id, plain_request, read_request, route_and_body
from chairlift.engine.api.batch_results import answer_line, error_line
from chairlift.engine.api.dialect import ApiCall, Dialect, status_of
from chairlift.engine.api.fields import IgnoredFields
from chairlift.engine.api.json_pieces import Json, materialized
from chairlift.engine.api.routes import DEFAULT_DIALECT, DIALECTS
from chairlift.engine.errors import RequestError

# The window holds the lines that have started, but whose results have not been written yet.
MAX_WINDOW_LINES = 4096
MAX_WINDOW_CHARACTERS = 64 << 20
LONG_WAIT_SECONDS = 10.0  # The user is told about a line that an overloaded engine has refused for this long.
NOTICE_INTERVAL_SECONDS = 60.0


class StartedLine(NamedTuple):
    line: Line
    result: asyncio.Task[bytes]


class BatchRun:
    def __init__(
        self,
        engine: EngineApi,
        prompt_route: str | None,
        defaults: Json,
        digests: dict[str, str],
        say: Callable[[str], None],
    ) -> None:
        """With a `prompt_route`, each line is a bare prompt for that API route. Otherwise it is a whole request.

        `defaults` fill in what a request body leaves out. `digests` maps each served model's name to a hash of all
        that decides its answers. Each result records that hash, so that a resumed run notices a changed model.
        """
        self._digests = digests
        self._submitter = CallSubmitter(engine)
        self._prompt_route = prompt_route
        self._defaults = defaults
        self._say = say
        self._ignored_fields = IgnoredFields()
        self._budget = MemoryBudget(per_call=sys.maxsize, per_tenant=sys.maxsize, total=sys.maxsize)
        self._last_notice_time = -math.inf

    async def run(self, lines: Iterable[Line], write: Callable[[Line, bytes], None]) -> None:
        """Raises RequestError if the engine goes away. Unfinished lines get no result, so a rerun tries them again."""
        info = await self._submitter.engine.info()
        running_slots = asyncio.Semaphore(2 * info.max_num_seqs)
        window: deque[StartedLine] = deque()
        window_characters = 0

        async def write_oldest() -> None:
            nonlocal window_characters
            oldest = window[0]
            write(oldest.line, await oldest.result)
            window.popleft()
            window_characters -= len(oldest.line.text)

        def is_full() -> bool:
            return len(window) > MAX_WINDOW_LINES or window_characters > MAX_WINDOW_CHARACTERS

        try:
            for line in lines:
                await running_slots.acquire()
                result = asyncio.create_task(self._result(line))
                result.add_done_callback(lambda _: running_slots.release())
                window.append(StartedLine(line, result))
                window_characters += len(line.text)
                while window and (window[0].result.done() or is_full()):
                    await write_oldest()
            while window:
                await write_oldest()
        finally:
            for started in window:
                started.result.cancel()
            await asyncio.gather(*(started.result for started in window), return_exceptions=True)

    async def _result(self, line: Line) -> bytes:
        custom_id: Any = default_custom_id(line.number)
        dialect = DEFAULT_DIALECT  # A dialect reads and writes the JSON of one API route.
        try:
            request = plain_request(line, self._prompt_route) if self._prompt_route else read_request(line)
            custom_id = request.get("custom_id")
            route, body = route_and_body(request)
            dialect = DIALECTS[route]
            call = dialect.read_call(self._defaults_for(dialect) | body)
            for name in self._ignored_fields.take_unreported(call.ignored_fields):
                self._say(f"The field {name} is ignored. It first comes on line {line.number}.")
            if call.stream:
                raise RequestError.invalid("stream", "a batch cannot stream")
            call = in_msgpack(call)
            answer = await retry_while_overloaded(
                lambda: self._answer(call), lambda error, waited: self._note_wait(line, error, waited)
            )
            return answer_line(line, custom_id, answer, self._digests.get(answer.get("model", "")))
        except RequestError as error:
            if error.code in ("unavailable", "denied"):
                raise
            return error_line(line, custom_id, status_of(error), dialect.error_body(error), error)

    def _defaults_for(self, dialect: Dialect) -> Json:
        """Sampling flags apply only to the lines that generate text."""
        return self._defaults if dialect.generates else {"model": self._defaults.get("model")}

    async def _answer(self, call: ApiCall) -> Json:
        with self._budget.reservation(tenant="") as memory:
            async with self._submitter.open(call, self._submitter.engine, memory) as exchange:
                return materialized(await exchange.whole())

    def _note_wait(self, line: Line, error: RequestError, waited: float) -> None:
        now = time.monotonic()
        if waited >= LONG_WAIT_SECONDS and now - self._last_notice_time >= NOTICE_INTERVAL_SECONDS:
            self._last_notice_time = now
            self._say(f"Line {line.number} has waited {waited:.0f} s for room, and goes on trying. {error}")
