"""Splits a choice's text, as it comes, into its thinking, its answer and its tool calls."""

import hashlib

from chairlift.engine.messages import Encoded, Thinking
from chairlift.engine.protocol import Delta, FinishReason, ToolCall
from chairlift.engine.text.scanner import Scan, Scanner
from chairlift.engine.text.structured.schemas import Schema
from chairlift.engine.text.syntaxes import CALL_SYNTAXES, THINKING_SYNTAXES
from chairlift.engine.text.tool_calls.interface import as_json
from chairlift.engine.text.tool_calls.parser import parse_answer
from chairlift.engine.text.tool_calls.tools import read_tools


class SpaceHolder:
    """Holds back trailing white space. Templates put some before each marker, and that is no part of the message."""

    def __init__(self) -> None:
        self.held = ""

    def release(self, text: str) -> str:
        kept = text.rstrip()
        if not kept:
            self.held += text
            return ""
        released, self.held = self.held + kept, text[len(kept) :]
        return released


class OutputParser:
    def __init__(self, request: Encoded, choice: int) -> None:
        rules, options = request.rules, request.options
        self._syntax = CALL_SYNTAXES[rules.tool_format] if rules.tool_format else None
        self.tools = {
            tool.name: tool.schema if tool.name in rules.checked_tools else Schema({})  # Its own may be faulty.
            for tool in (read_tools(options.tools) if self._syntax else ())
        }
        self.markers = self._syntax.markers if self._syntax else []  # They must reach it, even as special tokens.
        if rules.thinking:
            syntax = THINKING_SYNTAXES[rules.thinking.syntax]
            self.markers += [syntax.start, syntax.end]
        self.calls: list[ToolCall] = []  # Each as far as it has come.
        self._name = f"{options.seed} {len(request.prompt)} {choice}"  # So that a replay gives the same ids.
        self._parallel = options.parallel_tool_calls
        self._dropping = False
        self._finish_reason: FinishReason | None = None
        self._answer_space = SpaceHolder()
        self._thinking_space = SpaceHolder()
        self._scanner = Scanner()
        self._delta = Delta(0, "", [])
        self._parsing = self._parse(rules.thinking)

    def split(self, delta: Delta) -> None:
        """Move what is not the answer out of the delta's text."""
        self._scanner.text += delta.text
        self._scanner.ended = delta.finish_reason is not None
        self._finish_reason = delta.finish_reason
        self._delta = delta
        delta.text = ""
        next(self._parsing, None)
        if delta.finish_reason:
            delta.text += self._answer_space.held
        if delta.finish_reason == "stop" and self.calls and as_json(self.calls[-1].arguments):
            delta.finish_reason = "tool_calls"

    def text(self, text: str) -> None:
        self._delta.text += self._answer_space.release(text) if self._syntax else text

    def call(self, name: str) -> None:
        self._answer_space.held = ""
        self._dropping = bool(self.calls) and not self._parallel
        if not self._dropping:
            digest = hashlib.sha256(f"{self._name} {len(self.calls) + 1}".encode()).hexdigest()
            id = digest[:9] if self._syntax and self._syntax.short_ids else f"call_{digest[:24]}"
            self.calls.append(ToolCall(len(self.calls), id, name))
            self._add(ToolCall(len(self.calls) - 1, id, name))

    def arguments(self, text: str) -> None:
        if text and not self._dropping:
            text = text.encode(errors="backslashreplace").decode()  # JSON can spell a lone surrogate.
            self.calls[-1].arguments += text
            self._add(ToolCall(len(self.calls) - 1, arguments=text))

    def _add(self, piece: ToolCall) -> None:
        self._delta.extend(Delta(0, "", [], tool_calls=[piece], finish_reason=self._delta.finish_reason))

    def _reason(self, text: str) -> None:
        self._delta.reasoning += self._thinking_space.release(text)

    def _parse(self, thinking: Thinking | None) -> Scan[None]:
        if thinking:
            yield from self._parse_thinking(thinking)
        if self._syntax:
            yield from parse_answer(self._syntax, self._scanner, self)
        else:
            yield from self._scanner.rest(self.text)

    def _parse_thinking(self, thinking: Thinking) -> Scan[None]:
        scanner, syntax = self._scanner, THINKING_SYNTAXES[thinking.syntax]
        if thinking.state == "possible":
            if not (yield from scanner.sees(syntax.start)):
                return
            yield from scanner.accept(syntax.start)
            yield from scanner.accept(syntax.label)
        yield from scanner.skip_space()
        markers = [syntax.end, *(self._syntax.triggers if self._syntax else ())]
        while (marker := (yield from scanner.until(markers, self._reason))) not in (syntax.end, None):
            if (yield from self._ends_in_calls(syntax.end)):
                return
            self._reason(scanner.take(len(marker or "")))
        yield from scanner.accept(syntax.end)
        yield from scanner.skip_space()

    def _ends_in_calls(self, end_of_thinking: str) -> Scan[bool]:
        """A model can forget to close its thinking. A call in there counts if the output ends with it."""
        assert self._syntax
        trial, sink = Scanner(), Rehearsal(self.tools)
        parsing, fed = parse_answer(self._syntax, trial, sink), 0
        while True:
            trial.text += self._scanner.text[fed:]
            trial.ended, fed = self._scanner.ended, len(self._scanner.text)
            next(parsing, None)
            if sink.has_text or end_of_thinking in self._scanner.text:
                return False
            if trial.ended:
                return self._finish_reason == "stop"
            yield


class Rehearsal:
    """A sink that only notes whether anything but calls has come."""

    def __init__(self, tools: dict[str, Schema]) -> None:
        self.tools = tools
        self.has_text = False

    def text(self, text: str) -> None:
        self.has_text = self.has_text or bool(text.strip())

    def call(self, name: str) -> None:
        pass

    def arguments(self, text: str) -> None:
        pass
