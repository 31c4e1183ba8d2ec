"""The ways in which models write tool calls and thinking. Parsers, grammars and detection all follow from these."""

from dataclasses import dataclass
from typing import Literal

from chairlift.engine.text.tool_calls.bodies import JSON, JsonBody, NamedBody
from chairlift.engine.text.tool_calls.gemma_arguments import GemmaArguments
from chairlift.engine.text.tool_calls.interface import Call
from chairlift.engine.text.tool_calls.xml_arguments import XmlArguments


@dataclass(frozen=True)
class CallSyntax:
    parsers: tuple[str, ...]  # The values of `--tool-call-parser` that mean it, as in vLLM.
    start: str
    body: JsonBody | NamedBody
    end: str = ""
    padding: str = ""  # Inside the markers, and between one call's end and the next one's start.
    forms: tuple[Literal["single", "list"], ...] = ("single",)  # What the markers may hold. The first is written.
    start_is_optional: bool = False  # The body's opening alone begins a call too.
    whole_answer: bool = False  # A call can only be the whole of an answer, so there is only one.
    short_ids: bool = False  # The template takes only ids of nine letters and digits.

    @property
    def triggers(self) -> list[str]:
        """What begins a call in the middle of a text."""
        if self.whole_answer:
            return []
        return list(filter(None, [self.start, self.body.opening if self.start_is_optional else ""]))

    @property
    def markers(self) -> list[str]:
        return list(filter(None, [self.start, self.end, *self.body.markers]))

    def write(self, calls: list[Call]) -> str:
        bodies = list(map(self.body.write, calls))
        if self.forms[0] == "list":
            bodies = [f"[{', '.join(bodies)}]"]
        start = "" if self.whole_answer else self.start
        return self.padding.join(f"{start}{self.padding}{body}{self.padding}{self.end}" for body in bodies)


MISTRAL_START = "[TOOL_CALLS]"
CALL_SYNTAXES = {  # A template has the first one that it writes a call in.
    "hermes": CallSyntax(("hermes",), "<tool_call>", JsonBody("arguments"), "</tool_call>", "\n", ("single", "list")),
    "hermes_list": CallSyntax(
        ("hermes",), "<tool_call>", JsonBody("arguments"), "</tool_call>", "", ("list", "single")
    ),
    "xml": CallSyntax(
        ("qwen3_xml", "qwen3_coder"),
        "<tool_call>",
        NamedBody("<function=", ">", XmlArguments()),
        "</tool_call>",
        padding="\n",
        start_is_optional=True,
    ),
    "gemma4": CallSyntax(("gemma4",), "<|tool_call>", NamedBody("call:", "", GemmaArguments()), "<tool_call|>"),
    "mistral": CallSyntax(("mistral",), MISTRAL_START, NamedBody("", "[ARGS]", JSON), short_ids=True),
    "mistral_ids": CallSyntax(
        ("mistral",), MISTRAL_START, NamedBody("", "[ARGS]", JSON, id_marker="[CALL_ID]"), short_ids=True
    ),
    "mistral_list": CallSyntax(
        ("mistral",), MISTRAL_START, JsonBody("arguments", has_id=True), forms=("list",), short_ids=True
    ),
    "functionary": CallSyntax(
        ("functionary",), "", NamedBody("<function=", ">", JSON, closing="</function>"), start_is_optional=True
    ),
    "llama": CallSyntax(
        ("llama3_json",), "<|python_tag|>", JsonBody("parameters"), start_is_optional=True, whole_answer=True
    ),
}
PLAIN_SYNTAX = "hermes_list"  # For a template that writes no calls. Small models know this one best.


@dataclass(frozen=True)
class ThinkingSyntax:
    parsers: tuple[str, ...]  # The values of `--reasoning-parser` that mean it, as in vLLM.
    start: str  # Each marker is one token.
    end: str
    label: str = ""  # What follows the start, and is not thinking.


THINKING_SYNTAXES = {
    "think": ThinkingSyntax(("qwen3", "deepseek_r1"), "<think>", "</think>"),
    "gemma4": ThinkingSyntax(("gemma4",), "<|channel>", "<channel|>", label="thought\n"),
    "mistral": ThinkingSyntax(("mistral",), "[THINK]", "[/THINK]"),
}
