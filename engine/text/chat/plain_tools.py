"""Writes tools, calls and results into a conversation as text, for a template that cannot render them.

A model that was not trained on results either stops after one call or calls for ever. So each result ends by saying
what can come next. That depends only on earlier messages, so a longer conversation keeps its cached prefix.
"""

import json
from dataclasses import replace
from typing import Any

from chairlift.engine.text.chat.messages import Turn, joined
from chairlift.engine.text.syntaxes import CallSyntax
from chairlift.engine.text.tool_calls.interface import Call
from chairlift.engine.text.tool_calls.tools import read_tools

EXAMPLE = Call("a1b2c3d4e", "function_name", {"argument_name": "value"})
DESCRIPTION = """\
You can call functions to get what you need for the user's request. These are the functions:
<tools>{tools}</tools>

To call a function, reply with exactly this form and no other text:
{example}

Call one function at a time, and wait for its result. \
When you have all that you need, or no function fits, answer the user in plain words."""
CALL_OR_ANSWER = "If my request also needs {}, call it now. If not, answer me in plain words."
ANSWER = "Now answer my request in a plain sentence, unless you must call a function with new arguments."
MOST_NAMED = 3


def describe_tools(turns: list[Turn], tools: list[dict[str, Any]], syntax: CallSyntax) -> list[Turn]:
    listed = json.dumps(tools, ensure_ascii=False, default=str)
    description = Turn("system", DESCRIPTION.format(tools=listed, example=syntax.write([EXAMPLE])))
    return [joined(turns[0], description), *turns[1:]] if turns[0].role == "system" else [description, *turns]


def write_out_calls(turns: list[Turn], syntax: CallSyntax, tools: list[dict[str, Any]]) -> list[Turn]:
    """Calls become the assistant's text, and each round's results one message of the user's."""
    names = [function.name for function in read_tools(tools)]
    written: list[Turn] = []
    called: dict[str, str] = {}  # Names by id, since the user last spoke.
    results: list[str] = []
    for turn, following in zip(turns, [*turns[1:], None], strict=True):
        if turn.calls:
            called |= {call.id or call.name: call.name for call in turn.calls}
            written.append(joined(turn, replace(turn, content=syntax.write(turn.calls), calls=[]), "\n"))
        elif turn.role == "tool":
            name = called.get(turn.extras.get("tool_call_id", "")) or turn.extras.get("name", "the call")
            results.append(f"Result of {name}: {turn.text}")
            if not (following and following.role == "tool"):
                unused = [name for name in names if name not in called.values()]
                written.append(Turn("user", "\n\n".join([*results, next_step(unused)] if names else results)))
                results = []
        else:
            called = {} if turn.role == "user" else called
            written.append(turn)
    return written


def next_step(unused: list[str]) -> str:
    if not unused:
        return ANSWER
    return CALL_OR_ANSWER.format(" or ".join(unused) if len(unused) <= MOST_NAMED else "another function")
