"""Splits a choice's text, as it comes, into its thinking, its answer and its tool calls."""

import hashlib
from typing import Any

from chairlift.engine.messages import Encoded
from chairlift.engine.protocol import Delta, ToolCall
from chairlift.engine.text.rules import END_THINK, THINK
from chairlift.engine.text.scanner import Scan, Scanner
from chairlift.engine.text.tool_formats import CLOSE, OPEN, TOOL_FORMATS

MARKERS = (THINK, END_THINK, OPEN, CLOSE)  # These reach the parser even where they are special tokens.


class OutputParser:
    def __init__(self, request: Encoded, choice: int) -> None:
        functions = [tool["function"] for tool in request.options.tools]
        self.tools: dict[str, dict[str, Any]] = {each["name"]: each.get("parameters") or {} for each in functions}
        self._name = f"{request.options.seed} {len(request.prompt)} {choice}"  # So that a replay gives the same ids.
        self._calls, self._most_calls = 0, None if request.options.parallel_tool_calls else 1
        self._scanner, self._delta = Scanner(), Delta(0, "", [])
        self._parsing = self._parse(request)

    def split(self, delta: Delta) -> None:
        """Move what is not the answer out of the delta's text."""
        self._scanner.text += delta.text
        self._scanner.ended, self._delta, delta.text = delta.finish_reason is not None, delta, ""
        next(self._parsing, None)
        if self._calls and delta.finish_reason == "stop":
            delta.finish_reason = "tool_calls"

    def text(self, text: str) -> None:
        self._delta.text += text

    def call(self, name: str) -> None:
        self._calls += 1
        id = "call_" + hashlib.sha256(f"{self._name} {self._calls}".encode()).hexdigest()[:24]
        self._add(ToolCall(self._calls - 1, id, name))

    def arguments(self, text: str) -> None:
        if text:  # JSON that a model wrote can spell a lone surrogate, which stays an escape.
            self._add(ToolCall(self._calls - 1, arguments=text.encode(errors="backslashreplace").decode()))

    def _add(self, piece: ToolCall) -> None:
        if self._calls <= (self._most_calls or self._calls):
            self._delta.extend(Delta(0, "", [], tool_calls=[piece], finish_reason=self._delta.finish_reason))

    def _reason(self, text: str) -> None:
        self._delta.reasoning += text

    def _parse(self, request: Encoded) -> Scan[None]:
        scanner, thinking = self._scanner, request.rules.thinking
        if thinking and (thinking.state == "open" or (yield from scanner.sees(THINK))):
            if thinking.state != "open":
                yield from scanner.until(THINK, str.strip)
            yield from scanner.skip_space()
            yield from scanner.until(END_THINK, self._reason)
            yield from scanner.skip_space()
        if request.rules.tool_format:
            yield from TOOL_FORMATS[request.rules.tool_format].parse(scanner, self)
        yield from scanner.rest(self.text)
