"""Splits the streamed text of a choice (one of a request's `n` outputs) into thinking, answer and tool calls."""

import hashlib

from chairlift.engine.encoded import Encoded, Thinking
from chairlift.engine.protocol import Delta, ToolCall
from chairlift.engine.text.scanner import Scan, Scanner
from chairlift.engine.text.structured.schemas import Schema
from chairlift.engine.text.syntaxes import CALL_SYNTAXES, THINKING_SYNTAXES
from chairlift.engine.text.tool_calls.in_thinking import CallsInThinking
from chairlift.engine.text.tool_calls.interface import SHORT_ID_LENGTH, ParsedCall, read_json
from chairlift.engine.text.tool_calls.parser import parse_answer


class TrailingSpace:
    """Holds back trailing white space. The space before a marker such as `</think>` is not part of the message."""

    def __init__(self) -> None:
        self._held: list[str] = []

    def release(self, text: str) -> str:
        """Add `text` to the held white space, and return all of it but the trailing white space, which is held."""
        kept = text.rstrip()
        released = self.take_held() + kept if kept else ""
        if len(kept) < len(text):
            self._held.append(text[len(kept) :])
        return released

    def take_held(self) -> str:
        held = "".join(self._held)
        self._held.clear()
        return held


class OutputParser:
    """Parses one choice. The tool call parser reports what it finds by calling `text`, `call` and `arguments`."""

    def __init__(self, request: Encoded, choice: int, tools: dict[str, Schema]) -> None:
        rules = request.rules
        self.tools = {} if request.options.tool_choice == "none" else tools  # Each callable tool's schema, by name.
        self.calls: list[ParsedCall] = []
        self.is_truncated = False  # The output ended at a limit, such as `max_tokens`.
        self._call_syntax = CALL_SYNTAXES[rules.tool_format] if rules.tool_format else None
        # Call ids are derived from this text, so a restarted detokenizer gives the calls the same ids.
        self._id_seed = f"{request.options.seed} {len(request.prompt)} {choice}"
        self._allows_several_calls = request.options.parallel_tool_calls
        self._must_call = rules.must_call
        self._is_dropping_extra_calls = False
        self._answer_trailing_space = TrailingSpace()
        self._thinking_trailing_space = TrailingSpace()
        self._scanner = Scanner()
        self._current_delta = Delta(0, "", [])  # The delta that `split` is filling in.
        # A parser is a generator that yields when it needs more text. gpt-oss's syntax has its own for a whole turn.
        if self._call_syntax and self._call_syntax.turn:
            self._parse_generator = self._call_syntax.turn.parse(self._scanner, self, self._emit_thinking)
        else:
            self._parse_generator = self._parse(rules.thinking)

    def split(self, delta: Delta) -> None:
        """Move thinking and tool calls from `delta.text` to their own fields."""
        self._scanner.feed(delta.text, ended=delta.finish_reason is not None)
        self.is_truncated = delta.finish_reason not in (None, "stop")
        self._current_delta = delta
        delta.text = ""
        next(self._parse_generator, None)
        if delta.finish_reason:
            delta.text += self._answer_trailing_space.take_held()
        if delta.finish_reason == "stop" and self.calls and read_json(self.calls[-1].arguments):
            delta.finish_reason = "tool_calls"

    def text(self, text: str) -> None:
        if self._must_call:  # The grammar allows only calls, so this text must be a truncated call.
            return
        self._current_delta.text += self._answer_trailing_space.release(text) if self._call_syntax else text

    def call(self, name: str) -> None:
        self._answer_trailing_space.take_held()
        if self.calls and not self._allows_several_calls:
            self._is_dropping_extra_calls = True
            return
        self.calls.append(ParsedCall(name))
        if self._current_delta.tool_calls is None:
            self._current_delta.tool_calls = []
        self._current_delta.tool_calls.append(ToolCall(len(self.calls) - 1, self._latest_call_id(), name))

    def arguments(self, text: str) -> None:
        if not text or self._is_dropping_extra_calls:
            return
        text = text.encode(errors="backslashreplace").decode()  # Escapes lone surrogates, which UTF-8 cannot hold.
        self.calls[-1].pieces.append(text)
        if self._current_delta.tool_calls:
            self._current_delta.tool_calls[-1].arguments += text
        else:
            self._current_delta.tool_calls = [ToolCall(len(self.calls) - 1, arguments=text)]

    def _latest_call_id(self) -> str:
        digest = hashlib.sha256(f"{self._id_seed} {len(self.calls)}".encode()).hexdigest()
        if self._call_syntax and self._call_syntax.needs_short_ids:
            return digest[:SHORT_ID_LENGTH]
        return f"call_{digest[:24]}"

    def _emit_thinking(self, text: str) -> None:
        self._current_delta.reasoning += self._thinking_trailing_space.release(text)

    def _parse(self, thinking: Thinking | None) -> Scan[None]:
        if thinking:
            yield from self._parse_thinking(thinking)
        if self._call_syntax:
            yield from parse_answer(self._call_syntax, self._scanner, self)
        else:
            yield from self._scanner.rest(self.text)

    def _parse_thinking(self, thinking: Thinking) -> Scan[None]:
        scanner = self._scanner
        syntax = THINKING_SYNTAXES[thinking.syntax]
        if thinking.state == "possible":  # The prompt did not open the thinking, but the model may.
            if not (yield from scanner.sees(syntax.start)):
                return
            yield from scanner.accept(syntax.start)
            yield from scanner.accept(syntax.label)
        yield from scanner.skip_space()
        if self._call_syntax and self._call_syntax.triggers:  # Triggers are strings that begin a call in mid-text.
            calls_in_thinking = CallsInThinking(self._call_syntax, self.tools, self._emit_thinking)
            was_closed = yield from scanner.through(syntax.end, calls_in_thinking.feed)
            if not was_closed and not self.is_truncated:
                # The output ended inside the thinking, so calls found there count.
                calls_in_thinking.end_with_calls(self)
            else:
                calls_in_thinking.end_as_thinking()
        else:
            yield from scanner.through(syntax.end, self._emit_thinking)
        yield from scanner.skip_space()
