"""Finds out what a chat template can render, by giving it small conversations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from chairlift.engine.text.syntaxes import CALL_SYNTAXES
from chairlift.engine.text.tool_calls.interface import Call

Message = dict[str, Any]
Render = Callable[[list[Message], list[dict[str, Any]] | None], str]

FIRST, SECOND = "Probe1x", "Probe2x"
CALL = Call("probe1234", "probe_tool", {"place": "summit"})
PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "Where."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": CALL.name, "description": "Probes.", "parameters": PARAMETERS}}]


@dataclass(frozen=True)
class Traits:
    """The defaults pass messages on as they are."""

    call_syntax: str | None = None  # If it renders both calls and their results.
    shows_tools: bool = False
    needs_tool_list: bool = False  # Even an empty one.
    parallel_calls: bool = True
    null_content: bool = False  # Beside calls.
    roles_with_parts: frozenset[str] = frozenset()
    system: bool = True
    several_systems: bool = True
    late_system: bool = True
    repeated_roles: bool = True


def say(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def call_for_template(call: Call) -> Message:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def tool_round(content: str | None = "", result: Any = FIRST, calls: int = 1) -> list[Message]:
    asked = say("assistant", content) | {"tool_calls": [call_for_template(CALL)] * calls}
    return [say("user", "Go"), asked, *[say("tool", result) | {"tool_call_id": CALL.id, "name": CALL.name}] * calls]


def without_space(text: str) -> str:
    return "".join(text.split())


def probe(render: Render) -> Traits:
    def text(messages: list[Message], with_tools: bool = False) -> str:
        try:
            return render(messages, TOOLS if with_tools else [] if needs_tool_list else None)
        except Exception:  # A template is a program, and can raise anything.
            return ""

    def shows_both(*messages: Message) -> bool:
        return FIRST in (rendered := text(list(messages))) and SECOND in rendered

    def takes_parts(role: str) -> bool:
        """A template that expects a string fails on a list, or prints it as Python or JSON does."""
        parts = [{"type": "text", "text": FIRST}, {"type": "text", "text": SECOND}]
        rendered = text(tool_round(result=parts) if role == "tool" else around[role](say(role, parts)))
        return FIRST in rendered and SECOND in rendered and "text" not in rendered.split(FIRST)[1].split(SECOND)[0]

    user, assistant = say("user", "Go"), say("assistant", "Gone")
    around: dict[str, Callable[[Message], list[Message]]] = {
        "system": lambda message: [message, user],
        "user": lambda message: [message],
        "assistant": lambda message: [user, message, user],
    }
    needs_tool_list = False
    if FIRST not in text([say("user", FIRST)]):
        needs_tool_list = True
        if FIRST not in text([say("user", FIRST)]):
            return Traits()
    history = text(tool_round(), with_tools=True)
    written = [
        name for name, each in CALL_SYNTAXES.items() if without_space(each.write([CALL])) in without_space(history)
    ]
    with_null = text(tool_round(content=None), with_tools=True)
    return Traits(
        call_syntax=written[0] if written and FIRST in history else None,
        needs_tool_list=needs_tool_list,
        shows_tools=CALL.name in text([user], with_tools=True),
        parallel_calls=text(tool_round(calls=2), with_tools=True).count("summit") == 2 * history.count("summit"),
        null_content=FIRST in with_null and with_null.count("None") == history.count("None"),
        roles_with_parts=frozenset(filter(takes_parts, (*around, "tool"))),
        system=shows_both(say("system", FIRST), say("user", SECOND)),
        several_systems=shows_both(say("system", FIRST), say("system", SECOND), user),
        late_system=shows_both(say("system", FIRST), user, assistant, say("system", SECOND), user),
        repeated_roles=shows_both(say("user", FIRST), say("user", SECOND)),
    )
