"""The server's console: a line on standard error for each request and each restart."""

import json
import os
import re
import select
from datetime import datetime
from typing import Any

from chairlift.actors.runtime.logfile import LineBuffer

STANDARD_ERROR = 2
REQUEST_EVENTS = ("request", "request_refused")
PLAIN_WORD = re.compile(r"[\w./:-]+", re.ASCII)


class Console:
    """Writes `name=value` pairs to a terminal, and otherwise JSON. Drops lines while its output is blocked."""

    def __init__(self, with_requests: bool, descriptor: int = STANDARD_ERROR) -> None:
        self._prints_requests = with_requests
        self._descriptor = descriptor
        self._render = as_pairs if os.isatty(descriptor) else as_json
        self._buffer = LineBuffer(self._write)
        self.flush = self._buffer.flush
        self._dropped_lines = 0

    def print(self, event: str, **fields: Any) -> None:
        if event in REQUEST_EVENTS and not self._prints_requests:
            return
        if self._buffer.is_full:
            self._dropped_lines += 1
            return
        if self._dropped_lines:
            self._buffer.append(self._render("lines_dropped", {"count": self._dropped_lines}))
            self._dropped_lines = 0
        self._buffer.append(self._render(event, fields))

    def _write(self, lines: list[bytes]) -> None:
        """Writes one line at a time, so that another process's output cannot land in the middle of a line.

        `poll` waits while a pipe is nearly full, which leaves a little room for a crashing actor's traceback.
        """
        writable = select.poll()
        writable.register(self._descriptor, select.POLLOUT)
        for line in lines:
            writable.poll()
            os.write(self._descriptor, line + b"\n")


def as_json(event: str, fields: dict[str, Any]) -> bytes:
    time = datetime.now().astimezone().isoformat(timespec="milliseconds")
    return json.dumps({"time": time, "event": event, **fields}).encode()


def as_pairs(event: str, fields: dict[str, Any]) -> bytes:
    pairs = " ".join(f"{name}={quoted(value)}" for name, value in fields.items())
    return f"{datetime.now():%H:%M:%S} {event} {pairs}".encode()


def quoted(value: Any) -> str:
    """JSON's escapes keep a client's text, such as a request id, from adding newlines or terminal control codes."""
    return value if isinstance(value, str) and PLAIN_WORD.fullmatch(value) else json.dumps(value)
