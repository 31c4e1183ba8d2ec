"""Finds out what a chat template can render, by rendering small test conversations, called probes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from chairlift.engine.text.syntaxes import CALL_SYNTAXES
from chairlift.engine.text.tool_calls.interface import HistoryCall

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None
Render = Callable[[list[Message], Tools], str]
PlaceThinking = Callable[[Message, str], Message]  # Adds thinking to a message, where one kind of template reads it.

# Probes hold these texts, which no template writes by itself. Finding one in the output shows that it was rendered.
FIRST_PROBE_TEXT = "Probe1x"
SECOND_PROBE_TEXT = "Probe2x"
PROBE_THINKING = "Probe3x"
PROBE_ARGUMENT = "summit"

PROBE_CALL = HistoryCall(id="probe1234", name="probe_tool", arguments={"place": PROBE_ARGUMENT})
PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "Where."}}, "required": []}
PROBE_TOOLS = [
    {"type": "function", "function": {"name": PROBE_CALL.name, "description": "Probes.", "parameters": PARAMETERS}}
]
UNDESCRIBED_TOOLS = [{"type": "function", "function": {"name": PROBE_CALL.name, "parameters": PARAMETERS}}]
ROLES = ("system", "user", "assistant", "tool")


def as_reasoning_content(message: Message, thinking: str) -> Message:
    return message | {"reasoning_content": thinking}


def as_thinking_field(message: Message, thinking: str) -> Message:
    return message | {"thinking": thinking}  # For gpt-oss's template.


def as_content_part(message: Message, thinking: str) -> Message:
    """Mistral's template reads thinking as the first part of the content."""
    parts = message["content"] or []
    if isinstance(parts, str):
        parts = [{"type": "text", "text": parts}]
    return message | {"content": [{"type": "thinking", "thinking": thinking}, *parts]}


THINKING_PLACEMENTS = (as_reasoning_content, as_thinking_field, as_content_part)


@dataclass(frozen=True)
class TemplateTraits:
    """What a template can render. True means that it accepts the case described. The defaults rewrite no message."""

    call_syntax: str | None = None  # A key of `CALL_SYNTAXES`. None unless tool calls and their results render.
    shows_tools: bool = False  # The template prints the tools' definitions.
    needs_tool_list: bool = False  # The template fails unless `tools` is a list, even an empty list.
    needs_descriptions: bool = False  # The template fails on a tool that has no `description` key.
    parallel_calls: bool = True  # Several calls in one message.
    takes_null_content: bool = False  # The content of a message with calls may be None.
    roles_with_parts: frozenset[str] = frozenset()  # The roles whose content may be a list, not only a string.
    system: bool = True  # A system message at the start.
    takes_system_if_result_is_last: bool = True  # A system message, in a conversation that ends with a tool's result.
    takes_several_systems: bool = True  # Two system messages in a row.
    takes_late_system: bool = True  # A system message after other messages.
    takes_repeated_roles: bool = True  # Two user messages in a row.
    takes_user_after_result: bool = True  # A user message directly after a tool's result.
    place_thinking: PlaceThinking = as_reasoning_content
    takes_orphan_results: bool = True  # A tool's result that follows no call.
    shows_current_call_text: bool = True  # Text and calls in one message, after the user's last message.
    shows_past_call_text: bool = True  # Text and calls in one message, before the user's last message.


def said_by(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def call_for_template(call: HistoryCall) -> Message:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def tools_for_template(tools: list[dict[str, Any]], traits: TemplateTraits) -> list[dict[str, Any]]:
    if not traits.needs_descriptions:
        return tools
    functions = [tool["function"] for tool in tools]
    described = [function | {"description": function.get("description") or ""} for function in functions]
    return [{"type": "function", "function": function} for function in described]


def tool_round(content: str | None = "", result: Any = FIRST_PROBE_TEXT, calls: int = 1) -> list[Message]:
    """A user message, an assistant message with calls, and a result for each call."""
    call_message = said_by("assistant", content) | {"tool_calls": [call_for_template(PROBE_CALL)] * calls}
    result_message = said_by("tool", result) | {"tool_call_id": PROBE_CALL.id, "name": PROBE_CALL.name}
    return [said_by("user", "Go"), call_message, *[result_message] * calls]


def conversation_with(role: str, content: Any) -> list[Message]:
    """The shortest conversation in which this role has a message with this content."""
    user = said_by("user", "Go")
    match role:
        case "system":
            return [said_by(role, content), user]
        case "assistant":
            return [user, said_by(role, content), user]
        case "tool":
            return tool_round(result=content)
    return [said_by(role, content)]


def without_space(text: str) -> str:
    return "".join(text.split())


def drops_role(render: Render, role: str) -> bool:
    """Many templates silently drop a message whose role they do not know."""
    try:
        return FIRST_PROBE_TEXT not in render([said_by("user", "Go"), said_by(role, FIRST_PROBE_TEXT)], PROBE_TOOLS)
    except Exception:  # If the template refuses the role, the request's own rendering will say so.
        return False


def find_traits(render: Render) -> TemplateTraits:
    for needs_tool_list in (False, True):
        prober = TemplateProber(render, needs_tool_list)
        if prober.shows_user():
            return prober.traits()
    return TemplateTraits()


class TemplateProber:
    def __init__(self, render: Render, needs_tool_list: bool) -> None:
        self._render = render
        self._needs_tool_list = needs_tool_list

    def shows_user(self) -> bool:
        return FIRST_PROBE_TEXT in self._render_without_tools([said_by("user", FIRST_PROBE_TEXT)])

    def traits(self) -> TemplateTraits:
        user = said_by("user", "Go")
        assistant = said_by("assistant", "Gone")
        one_call = self._render_with_tools(tool_round())
        two_calls = self._render_with_tools(tool_round(calls=2))
        shows_results = FIRST_PROBE_TEXT in one_call
        with_system = self._render_with_tools([said_by("system", SECOND_PROBE_TEXT), *tool_round()])
        with_null = self._render_with_tools(tool_round(content=None))
        place_thinking = next(filter(self._shows_thinking, THINKING_PLACEMENTS), None)
        return TemplateTraits(
            call_syntax=syntax_written_in(one_call) if shows_results else None,
            needs_tool_list=self._needs_tool_list,
            needs_descriptions=not self._render_or_empty([user], UNDESCRIBED_TOOLS),
            shows_tools=PROBE_CALL.name in self._render_with_tools([user]),
            parallel_calls=two_calls.count(PROBE_ARGUMENT) == 2 * one_call.count(PROBE_ARGUMENT),
            takes_null_content=FIRST_PROBE_TEXT in with_null and with_null.count("None") == one_call.count("None"),
            roles_with_parts=frozenset(role for role in ROLES if self._takes_parts(role)),
            system=self._shows_both(said_by("system", FIRST_PROBE_TEXT), said_by("user", SECOND_PROBE_TEXT)),
            takes_system_if_result_is_last=not shows_results or SECOND_PROBE_TEXT in with_system,
            takes_several_systems=self._shows_both(
                said_by("system", FIRST_PROBE_TEXT), said_by("system", SECOND_PROBE_TEXT), user
            ),
            takes_late_system=self._shows_both(
                said_by("system", FIRST_PROBE_TEXT), user, assistant, said_by("system", SECOND_PROBE_TEXT), user
            ),
            takes_repeated_roles=self._shows_both(
                said_by("user", FIRST_PROBE_TEXT), said_by("user", SECOND_PROBE_TEXT)
            ),
            takes_user_after_result=SECOND_PROBE_TEXT
            in self._render_with_tools([*tool_round(), said_by("user", SECOND_PROBE_TEXT)]),
            place_thinking=place_thinking or as_reasoning_content,
            takes_orphan_results=FIRST_PROBE_TEXT in self._render_with_tools([user, assistant, tool_round()[-1]]),
            shows_current_call_text=place_thinking is None or self._takes_text_beside_calls(place_thinking),
            shows_past_call_text=not shows_results or self._keeps_past_text(place_thinking or as_reasoning_content),
        )

    def _shows_thinking(self, place_thinking: PlaceThinking) -> bool:
        """Whether the thinking is rendered. An extra word "type" in the output shows a list of parts printed raw."""
        text = self._round_with_thinking(place_thinking, content="")
        return PROBE_THINKING in text and text.count("type") == self._render_with_tools(tool_round()).count("type")

    def _takes_text_beside_calls(self, place_thinking: PlaceThinking) -> bool:
        """False if text beside thinking and calls fails to render (gpt-oss), or lands after the result (Gemma)."""
        _, result, after_result = self._round_with_thinking(place_thinking, content=SECOND_PROBE_TEXT).partition(
            FIRST_PROBE_TEXT
        )
        return bool(result) and SECOND_PROBE_TEXT not in after_result

    def _keeps_past_text(self, place_thinking: PlaceThinking) -> bool:
        later = [said_by("assistant", "Gone"), said_by("user", "Go")]
        return SECOND_PROBE_TEXT in self._round_with_thinking(place_thinking, SECOND_PROBE_TEXT, *later)

    def _round_with_thinking(self, place_thinking: PlaceThinking, content: str, *later: Message) -> str:
        """Put the thinking in a message with a call, because many templates drop the thinking of a finished answer."""
        user, call_message, result_message = tool_round(content)
        return self._render_with_tools([user, place_thinking(call_message, PROBE_THINKING), result_message, *later])

    def _shows_both(self, *messages: Message) -> bool:
        text = self._render_without_tools(list(messages))
        return FIRST_PROBE_TEXT in text and SECOND_PROBE_TEXT in text

    def _takes_parts(self, role: str) -> bool:
        """A template that expects a string fails on a list, or prints it as Python or JSON does."""
        parts = [{"type": "text", "text": FIRST_PROBE_TEXT}, {"type": "text", "text": SECOND_PROBE_TEXT}]
        text = self._render_without_tools(conversation_with(role, parts))
        _, _, after_first = text.partition(FIRST_PROBE_TEXT)
        between, second, _ = after_first.partition(SECOND_PROBE_TEXT)
        return bool(second) and "text" not in between

    def _render_with_tools(self, messages: list[Message]) -> str:
        return self._render_or_empty(messages, PROBE_TOOLS)

    def _render_without_tools(self, messages: list[Message]) -> str:
        return self._render_or_empty(messages, [] if self._needs_tool_list else None)

    def _render_or_empty(self, messages: list[Message], tools: Tools) -> str:
        try:
            return self._render(messages, tools)
        except Exception:  # A template is a program, and can raise anything.
            return ""


def syntax_written_in(text: str) -> str | None:
    for name, syntax in CALL_SYNTAXES.items():
        if without_space(syntax.write([PROBE_CALL])) in without_space(text):
            return name
    return None
