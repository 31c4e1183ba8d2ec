"""Harmony, the syntax of gpt-oss, in which thinking, the answer and a tool call are each a message with a header.

    <|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>
    <|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>

The prompt ends with the first `<|start|>assistant`. The channel "analysis" is thinking, and "final" is the answer.
"commentary" is a call if its header names a recipient (`to=`), and otherwise text for the user.
"""

import re
from typing import NamedTuple

from chairlift.engine.protocol import Delta, Options
from chairlift.engine.text.scanner import Emit, Scan, Scanner, ignore
from chairlift.engine.text.structured.lark import ANY_TEXT, LarkWriter, either, literal
from chairlift.engine.text.structured.schemas import Schema
from chairlift.engine.text.tool_calls.interface import CallSink
from chairlift.engine.text.tool_calls.json_arguments import JsonArguments
from chairlift.engine.text.vocabulary import Vocabulary

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
CALL = "<|call|>"
RETURN = "<|return|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)
TURN_ENDS = (CALL, RETURN)
TO_FUNCTION = " to=functions."

HEADER_OPENINGS = (START, CHANNEL, "to=")
RECIPIENT = re.compile(r"\bto=(?:functions\.)?([\w.-]+)")
ANY_NAME = "/[A-Za-z0-9_.-]+/"  # Any tool's name, as a Lark expression.
MESSAGE_SEPARATOR = "\n"  # Joins two messages of thinking, or two messages for the user.


def parse_messages(scanner: Scanner, sink: CallSink, emit_thinking: Emit) -> Scan[None]:
    """Parse a whole turn. Text without a header is for the user, as when the model continues the last message."""
    emitters_used: set[Emit] = set()
    while scanner.unread_count or not scanner.ended:
        pieces: list[str] = []
        if (yield from sees_header(scanner)) and not (yield from scanner.through(MESSAGE, pieces.append)):
            return
        header = "".join(pieces)
        recipient = RECIPIENT.search(header)
        if recipient and recipient[1] in sink.tools:
            sink.call(recipient[1])
            yield from JsonArguments().parse(scanner, sink.tools[recipient[1]], sink.arguments)
            yield from parse_content(scanner, ignore)
            continue
        emit = emit_thinking if "analysis" in header else sink.text
        if emit in emitters_used:
            emit(MESSAGE_SEPARATOR)
        emitters_used.add(emit)
        yield from parse_content(scanner, emit)


def sees_header(scanner: Scanner) -> Scan[bool]:
    """Whether a header comes next. Like any `Scan`, this is a generator that yields while it needs more text."""
    for opening in HEADER_OPENINGS:
        if (yield from scanner.sees(opening)):
            return True
    return False


def parse_content(scanner: Scanner, emit: Emit) -> Scan[None]:
    """Emit a message's content. An end marker that is followed by plain text is only being quoted, and is kept."""
    ends = (END, *TURN_ENDS)
    while (yield from scanner.until(ends, emit)):
        marker = next(end for end in ends if scanner.peek(len(end)) == end)
        scanner.take(len(marker))
        if (yield from sees_header(scanner)) or not scanner.unread_count:
            return
        emit(marker)


class AnalysisCounter:
    """Counts an output's tokens of thinking: those from each `<|channel|>analysis` to its `<|end|>`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._previous_piece = b""
        self._is_thinking = False
        self._thinking_tokens = 0

    def count(self, delta: Delta) -> None:
        """Count the delta's tokens. The output's last delta gets the total in `reasoning_tokens`."""
        for token in delta.token_ids:
            piece = self._vocabulary[token]
            if self._previous_piece == CHANNEL.encode() and b"analysis".startswith(piece):
                self._is_thinking = True
                self._thinking_tokens += 1  # The `<|channel|>` before this token counts too.
            if self._is_thinking:
                self._thinking_tokens += 1
                self._is_thinking = piece != END.encode()
            self._previous_piece = piece
        if delta.finish_reason:
            delta.reasoning_tokens = self._thinking_tokens


class HarmonyChannels(NamedTuple):
    """The limits that a request's options put on the thinking and answer channels."""

    thinking_budget: int | None
    continues_answer: bool  # The prompt ends inside a message of the "final" channel.

    @classmethod
    def of(cls, options: Options) -> "HarmonyChannels":
        return cls(
            thinking_budget=0 if options.reasoning_effort == "none" else options.thinking_token_budget,
            continues_answer=bool(options.continue_final_message),
        )

    @property
    def limits_thinking(self) -> bool:
        return self.thinking_budget is not None and not self.continues_answer


class HarmonyGrammar:
    """The grammar of a whole turn, with its headers and its thinking. Each method gives a Lark expression."""

    def __init__(self, lark: LarkWriter, channels: HarmonyChannels) -> None:
        self._lark = lark
        self._channels = channels

    def turn(self, answer: str | None, tools: dict[str, Schema], must_call: bool) -> str:
        """Optional thinking, and then the answer or one call. `answer` is a Lark expression, or None for any text."""
        alternatives = []
        if not must_call:
            header = "" if self._channels.continues_answer else self._header("final")
            alternatives.append(f"{header} {answer or ANY_TEXT}")
        if tools:
            arguments = {literal(name): JsonArguments().grammar(schema, self._lark) for name, schema in tools.items()}
            alternatives.append(
                f"{self._text_before_call(allows_text=not (answer or must_call))} {self._call(arguments)}"
            )
        return f"{self._thinking()} {either(alternatives)}"

    def endless_turn(self, end_token_ids: list[int], may_call: bool) -> str:
        """Optional thinking, and then any number of answers and calls. This serves `min_tokens` and `ignore_eos`.

        A completed grammar allows only an end token, which those options ban or ignore, so this grammar has no end.
        """
        messages = [f"{self._header(channel)} {ANY_TEXT}" for channel in ("final", "commentary")]
        if may_call:
            messages.append(self._call({ANY_NAME: ANY_TEXT}))
        ends = [self._lark.text(END), *(f"<[{token}]>" for token in end_token_ids)]
        loop = self._lark.reserve()
        self._lark.define(loop, f"{either(messages)} {either(ends)} {self._lark.text(f'{START}assistant')} {loop}")
        return f"{self._thinking()} {loop}"

    def _thinking(self) -> str:
        budget = self._channels.thinking_budget
        if self._channels.continues_answer or budget == 0:
            return ""
        limit = "" if budget is None else f"[max_tokens={budget}]"
        return f"({self._header('analysis')} {self._lark.rule(ANY_TEXT, attributes=limit)} {self._next_message()})?"

    def _text_before_call(self, allows_text: bool) -> str:
        if self._channels.continues_answer:
            return f"{ANY_TEXT if allows_text else ''} {self._next_message()}"
        return f"({self._header('commentary')} {ANY_TEXT} {self._next_message()})?" if allows_text else ""

    def _call(self, arguments_by_name: dict[str, str]) -> str:
        """A call may also use the analysis channel, because the model was trained to call its built-in tools there."""
        channel = f'{self._lark.text(CHANNEL)} ("commentary" | "analysis")'
        content_start = self._lark.rule(self._content_start())
        recipient_first = []
        channel_first = []
        for name, arguments in arguments_by_name.items():
            content = self._lark.rule(f"{content_start} {arguments}")
            recipient_first.append(f"{name} {channel} {content}")
            channel_first.append(f"{name} {content}")
        recipient_prefix = literal(TO_FUNCTION)
        return f"({recipient_prefix} {either(recipient_first)} | {channel} {recipient_prefix} {either(channel_first)})"

    def _header(self, channel: str) -> str:
        content_start = self._content_start() if channel == "final" else self._lark.text(MESSAGE)
        return f"{self._lark.text(CHANNEL)} {literal(channel)} {content_start}"

    def _content_start(self) -> str:
        """The end of a header, which may say that the content is JSON."""
        return f'(" "? {self._lark.text(CONSTRAIN)} "json" | " json")? {self._lark.text(MESSAGE)}'

    def _next_message(self) -> str:
        return self._lark.text(f"{END}{START}assistant")
