"""A model can forget to close its thinking. Tool calls at the very end of such thinking are taken as real calls."""

from chairlift.engine.text.scanner import Emit, Scanner
from chairlift.engine.text.structured.schemas import Schema
from chairlift.engine.text.syntaxes import CallSyntax
from chairlift.engine.text.tool_calls.interface import CallSink, ParsedCall
from chairlift.engine.text.tool_calls.parser import parse_answer


class CallsInThinking:
    """Passes thinking on, but holds back calls. If text follows a call, the call was only thinking.

    This is a `CallSink`: the tool call parser reports what it finds by calling `text`, `call` and `arguments`.
    """

    is_truncated = False  # Required by `CallSink`. Truncated thinking never reaches `end_with_calls`.

    def __init__(self, syntax: CallSyntax, tools: dict[str, Schema], emit_thinking: Emit) -> None:
        self.tools = tools
        self._emit_thinking = emit_thinking
        self._scanner = Scanner()
        self._parse_generator = parse_answer(syntax, self._scanner, self)
        self._calls: list[ParsedCall] = []  # The calls since the last plain text.
        self._held: list[str] = []  # The text that has been fed and not yet emitted.
        self._emitted_length = 0  # The count of characters that have been emitted as thinking.
        self._thinking_length = 0  # The count of characters that are known to be thinking, emitted or not.

    def feed(self, text: str, ended: bool = False) -> None:
        self._held.append(text)
        self._scanner.feed(text, ended)
        next(self._parse_generator, None)
        if self._thinking_length > self._emitted_length:
            held = "".join(self._held)
            count = self._thinking_length - self._emitted_length
            self._emit_thinking(held[:count])
            self._held = [held[count:]]
            self._emitted_length = self._thinking_length

    def end_as_thinking(self) -> None:
        self._emit_thinking("".join(self._held))

    def end_with_calls(self, sink: CallSink) -> None:
        self.feed("", ended=True)
        for call in self._calls:
            sink.call(call.name)
            sink.arguments(call.arguments)

    def text(self, text: str) -> None:
        if text.strip():
            self._calls.clear()
        if not self._calls:
            self._thinking_length = self._scanner.taken_count

    def call(self, name: str) -> None:
        self._calls.append(ParsedCall(name))

    def arguments(self, text: str) -> None:
        self._calls[-1].pieces.append(text)
