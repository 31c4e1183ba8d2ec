"""The ways in which models write tool calls and thinking.

Each syntax is described once, here. The output parser, the grammar and the probing of chat templates all use it.
A marker is a fixed string of a syntax, such as `<tool_call>`, and is often a single special token.
To add a syntax, add its entry, and its flag's value to `ToolCallParser` or `ReasoningParser` in `settings.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from chairlift.engine.text import harmony
from chairlift.engine.text.scanner import Emit, Scan, Scanner
from chairlift.engine.text.tool_calls.bodies import JsonBody, NamedBody
from chairlift.engine.text.tool_calls.gemma_arguments import GemmaArguments
from chairlift.engine.text.tool_calls.interface import CallSink, HistoryCall
from chairlift.engine.text.tool_calls.json_arguments import JsonArguments
from chairlift.engine.text.tool_calls.xml_arguments import XmlArguments

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # The values of `reasoning_effort`, in order.


@dataclass(frozen=True, kw_only=True)
class TurnSyntax:
    """For a model, such as gpt-oss, that writes its thinking, answer and calls as separate messages with headers."""

    markers: tuple[str, ...]  # All the special tokens of the headers and of the messages' ends.
    end_markers: tuple[str, ...]  # These end the turn, even if the model's configuration does not list them.
    parse: Callable[[Scanner, CallSink, Emit], Scan[None]]  # The third argument receives the thinking.
    thinking_counter: type[harmony.AnalysisCounter]


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    parsers: tuple[str, ...]  # The values of `--tool-call-parser` that select this syntax, as in vLLM.
    start: str = ""
    body: JsonBody | NamedBody  # The tool's name and arguments, which lie between the markers `start` and `end`.
    end: str = ""
    padding: str = ""  # The white space inside the markers, and between two calls.
    # What may lie between the markers: one call, or a JSON list of calls. `write` uses the first form.
    forms: tuple[Literal["single", "list"], ...] = ("single",)
    start_is_optional: bool = False  # A call may omit `start`, and begin at the text before the tool's name.
    call_is_whole_answer: bool = False  # A call must be the whole answer, with no text and no other call.
    needs_short_ids: bool = False  # The template takes only tool-call ids of nine letters and digits.
    # If set, `turn` parses the output, and the fields above serve only to recognise the syntax in a template.
    # THINKING_SYNTAXES must then have an entry under the same key.
    turn: TurnSyntax | None = None

    @property
    def triggers(self) -> tuple[str, ...]:
        """The strings that begin a call in the middle of a text."""
        if self.call_is_whole_answer:
            return ()
        triggers = [self.start]
        if self.start_is_optional:
            triggers.append(self.body.opening)
        return tuple(filter(None, triggers))

    @property
    def markers(self) -> list[str]:
        """The parts of the syntax that may be special tokens."""
        if self.turn:
            return list(self.turn.markers)
        return list(filter(None, [self.start, self.end, *self.body.markers]))

    def write(self, calls: list[HistoryCall]) -> str:
        bodies = [self.body.write(call) for call in calls]
        if self.forms[0] == "list":
            bodies = [f"[{', '.join(bodies)}]"]
        start = "" if self.call_is_whole_answer else self.start
        return self.padding.join(f"{start}{self.padding}{body}{self.padding}{self.end}" for body in bodies)


CALL_SYNTAXES = {  # The order matters: a template gets the first syntax that matches how it renders a test call.
    "hermes": CallSyntax(
        parsers=("hermes",),
        start="<tool_call>",
        body=JsonBody(arguments_key="arguments"),
        end="</tool_call>",
        padding="\n",
        forms=("single", "list"),
    ),
    "hermes_list": CallSyntax(
        parsers=("hermes",),
        start="<tool_call>",
        body=JsonBody(arguments_key="arguments"),
        end="</tool_call>",
        forms=("list", "single"),
    ),
    "xml": CallSyntax(
        parsers=("qwen3_xml", "qwen3_coder"),
        start="<tool_call>",
        body=NamedBody(opening="<function=", after_name=">", arguments=XmlArguments()),
        end="</tool_call>",
        padding="\n",
        start_is_optional=True,
    ),
    "gemma4": CallSyntax(
        parsers=("gemma4",),
        start="<|tool_call>",
        body=NamedBody(opening="call:", after_name="", arguments=GemmaArguments()),
        end="<tool_call|>",
    ),
    "mistral": CallSyntax(
        parsers=("mistral",),
        start="[TOOL_CALLS]",
        body=NamedBody(opening="", after_name="[ARGS]", arguments=JsonArguments()),
        needs_short_ids=True,
    ),
    "mistral_ids": CallSyntax(
        parsers=("mistral",),
        start="[TOOL_CALLS]",
        body=NamedBody(opening="", id_marker="[CALL_ID]", after_name="[ARGS]", arguments=JsonArguments()),
        needs_short_ids=True,
    ),
    "mistral_list": CallSyntax(
        parsers=("mistral",),
        start="[TOOL_CALLS]",
        body=JsonBody(arguments_key="arguments", has_id=True),
        forms=("list",),
        needs_short_ids=True,
    ),
    "harmony": CallSyntax(
        parsers=("openai",),
        start=harmony.TO_FUNCTION,
        body=NamedBody(
            opening="", after_name=f"{harmony.CHANNEL}commentary json{harmony.MESSAGE}", arguments=JsonArguments()
        ),
        end=harmony.CALL,
        turn=TurnSyntax(
            markers=harmony.MARKERS,
            end_markers=harmony.TURN_ENDS,
            parse=harmony.parse_messages,
            thinking_counter=harmony.AnalysisCounter,
        ),
    ),
    "functionary": CallSyntax(
        parsers=("functionary",),
        body=NamedBody(opening="<function=", after_name=">", arguments=JsonArguments(), closing="</function>"),
        start_is_optional=True,
    ),
    "llama": CallSyntax(
        parsers=("llama3_json",),
        start="<|python_tag|>",
        body=JsonBody(arguments_key="parameters"),
        start_is_optional=True,
        call_is_whole_answer=True,
    ),
}
FALLBACK_SYNTAX = "hermes_list"  # For a template that writes no calls. Small models follow this syntax best.


def turn_syntax(name: str | None) -> TurnSyntax | None:
    syntax = CALL_SYNTAXES.get(name or "")
    return syntax.turn if syntax else None


@dataclass(frozen=True, kw_only=True)
class ThinkingSyntax:
    parsers: tuple[str, ...]  # The values of `--reasoning-parser` that select this syntax, as in vLLM.
    start: str  # Each marker is one token.
    end: str
    label: str = ""  # Fixed text after `start`, which is not part of the thinking.
    efforts: tuple[str, ...] = EFFORTS  # The `reasoning_effort` values that the model was trained on.


THINKING_SYNTAXES = {
    "think": ThinkingSyntax(parsers=("qwen3", "deepseek_r1"), start="<think>", end="</think>"),
    "gemma4": ThinkingSyntax(parsers=("gemma4",), start="<|channel>", end="<channel|>", label="thought\n"),
    "mistral": ThinkingSyntax(parsers=("mistral",), start="[THINK]", end="[/THINK]"),
    "harmony": ThinkingSyntax(
        parsers=("openai_gptoss",),
        start=harmony.CHANNEL,  # These two markers only identify harmony in a template. Its `turn` does the parsing.
        end=harmony.MESSAGE,
        efforts=("low", "medium", "high"),
    ),
}
