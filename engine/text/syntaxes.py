"""The ways in which models write tool calls and thinking.

Each is described once, here. Its parser, its grammar and its detection in a chat template follow from the description.
To add one, add its entry, and its flag's value to `ToolCallParser` or `ReasoningParser` in `settings.py`.
In harmony, thinking and calls are not marked off within a text. Its entries only serve to recognise it, and
`harmony.py` has its parser and its grammar.
"""

from dataclasses import dataclass
from typing import Literal

from chairlift.engine.text import harmony
from chairlift.engine.text.tool_calls.bodies import JsonBody, NamedBody
from chairlift.engine.text.tool_calls.gemma_arguments import GemmaArguments
from chairlift.engine.text.tool_calls.interface import Call
from chairlift.engine.text.tool_calls.json_arguments import JsonArguments
from chairlift.engine.text.tool_calls.xml_arguments import XmlArguments

HARMONY = "harmony"
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # The values of `reasoning_effort`, in order.


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    parsers: tuple[str, ...]  # The values of `--tool-call-parser` that mean it, as in vLLM.
    start: str = ""
    body: JsonBody | NamedBody
    end: str = ""
    padding: str = ""  # Inside the markers, and between one call's end and the next one's start.
    forms: tuple[Literal["single", "list"], ...] = ("single",)  # What the markers may hold. The first is written.
    start_is_optional: bool = False  # The body's opening alone begins a call too.
    whole_answer: bool = False  # A call can only be the whole of an answer, so there is only one.
    short_ids: bool = False  # The template takes only ids of nine letters and digits.

    @property
    def triggers(self) -> tuple[str, ...]:
        """What begins a call in the middle of a text."""
        if self.whole_answer:
            return ()
        triggers = [self.start]
        if self.start_is_optional:
            triggers.append(self.body.opening)
        return tuple(filter(None, triggers))

    @property
    def markers(self) -> list[str]:
        """Those of its parts that may be special tokens."""
        return list(filter(None, [self.start, self.end, *self.body.markers]))

    def write(self, calls: list[Call]) -> str:
        bodies = [self.body.write(call) for call in calls]
        if self.forms[0] == "list":
            bodies = [f"[{', '.join(bodies)}]"]
        start = "" if self.whole_answer else self.start
        return self.padding.join(f"{start}{self.padding}{body}{self.padding}{self.end}" for body in bodies)


CALL_SYNTAXES = {  # A template has the first one that it writes a call in.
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
        short_ids=True,
    ),
    "mistral_ids": CallSyntax(
        parsers=("mistral",),
        start="[TOOL_CALLS]",
        body=NamedBody(opening="", id_marker="[CALL_ID]", after_name="[ARGS]", arguments=JsonArguments()),
        short_ids=True,
    ),
    "mistral_list": CallSyntax(
        parsers=("mistral",),
        start="[TOOL_CALLS]",
        body=JsonBody(arguments_key="arguments", has_id=True),
        forms=("list",),
        short_ids=True,
    ),
    HARMONY: CallSyntax(
        parsers=("openai",),
        start=harmony.TO_FUNCTION,
        body=NamedBody(
            opening="", after_name=f"{harmony.CHANNEL}commentary json{harmony.MESSAGE}", arguments=JsonArguments()
        ),
        end=harmony.CALL,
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
        whole_answer=True,
    ),
}
PLAIN_SYNTAX = "hermes_list"  # For a template that writes no calls. Small models know this one best.


@dataclass(frozen=True, kw_only=True)
class ThinkingSyntax:
    parsers: tuple[str, ...]  # The values of `--reasoning-parser` that mean it, as in vLLM.
    start: str  # Each marker is one token.
    end: str
    label: str = ""  # What follows the start, and is not thinking.
    efforts: tuple[str, ...] = EFFORTS  # Those that the model knows, although its template may print any.


THINKING_SYNTAXES = {
    "think": ThinkingSyntax(parsers=("qwen3", "deepseek_r1"), start="<think>", end="</think>"),
    "gemma4": ThinkingSyntax(parsers=("gemma4",), start="<|channel>", end="<channel|>", label="thought\n"),
    "mistral": ThinkingSyntax(parsers=("mistral",), start="[THINK]", end="[/THINK]"),
    HARMONY: ThinkingSyntax(
        parsers=("openai_gptoss",),
        start=harmony.CHANNEL,
        end=harmony.MESSAGE,
        efforts=("low", "medium", "high"),
    ),
}
