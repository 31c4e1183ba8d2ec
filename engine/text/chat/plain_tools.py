"""Writes tools, tool calls and their results into a conversation as text, for a chat template that cannot render them.

A model that was not trained on tool results stops after one call, or calls for ever. So each result ends with a hint
on what to do next. That hint depends only on earlier messages, so a longer conversation keeps its cached prefix.
"""

import itertools
import json
from dataclasses import replace
from typing import Any

from chairlift.engine.text.chat.messages import ChatTurn, merge_turns
from chairlift.engine.text.syntaxes import CallSyntax
from chairlift.engine.text.tool_calls.interface import HistoryCall
from chairlift.engine.text.tool_calls.tools import MAX_NAME_LENGTH, read_tools

EXAMPLE_CALL = HistoryCall("a1b2c3d4e", "function_name", {"argument_name": "value"})
TOOLS_PROMPT = """\
You can call functions to get what you need for the user's request. These are the functions:
<tools>{tools}</tools>

To call a function, reply with exactly this form and no other text:
{example}

Call one function at a time, and wait for its result. \
When you have all that you need, or no function fits, answer the user in plain words."""
CALL_OR_ANSWER_HINT = "If my request also needs {}, call it now. If not, answer me in plain words."
ANSWER_HINT = "Now answer my request in a plain sentence, unless you must call a function with new arguments."
MAX_TOOLS_IN_HINT = 3  # A hint names the unused tools only if there are at most this many.


def describe_tools(turns: list[ChatTurn], tools: list[dict[str, Any]], syntax: CallSyntax) -> list[ChatTurn]:
    """Describe the tools in the system message, which is added if the chat has none."""
    listed = json.dumps(tools, ensure_ascii=False, default=str)
    description = ChatTurn("system", TOOLS_PROMPT.format(tools=listed, example=syntax.write([EXAMPLE_CALL])))
    first, *later = turns
    if first.role == "system":
        return [merge_turns([first, description]), *later]
    return [description, *turns]


def write_out_calls(turns: list[ChatTurn], syntax: CallSyntax, tools: list[dict[str, Any]]) -> list[ChatTurn]:
    """Calls become the assistant's text, and consecutive tool results become one user message."""
    recent_calls = CallsSinceUserMessage([function.name for function in read_tools(tools)])
    written: list[ChatTurn] = []
    for are_results, group in itertools.groupby(turns, key=lambda turn: turn.role == "tool" and not turn.calls):
        if are_results:
            written.append(recent_calls.write_results(list(group)))
            continue
        for turn in group:
            if turn.calls:
                recent_calls.add(turn.calls)
                text = "\n".join(filter(None, [turn.text, syntax.write(turn.calls)]))
                written.append(replace(turn, content=text, calls=[]))
            else:
                if turn.role == "user":
                    recent_calls.clear()
                written.append(turn)
    return written


class CallsSinceUserMessage:
    """The calls that have been made since the user last spoke."""

    def __init__(self, tool_names: list[str]) -> None:
        self._tool_names = tool_names
        self._names_by_id: dict[str, str] = {}
        self._called: set[str] = set()

    def add(self, calls: list[HistoryCall]) -> None:
        for call in calls:
            self._names_by_id[call.id] = call.name[:MAX_NAME_LENGTH]  # Truncated, as every result repeats the name.
            self._called.add(call.name)

    def clear(self) -> None:
        self._names_by_id.clear()
        self._called.clear()

    def write_results(self, results: list[ChatTurn]) -> ChatTurn:
        paragraphs = []
        for result in results:
            name = self._names_by_id.get(result.extras.get("tool_call_id", "")) or result.extras.get("name", "the call")
            paragraphs.append(f"Result of {name}: {result.text}")
        if self._tool_names:
            paragraphs.append(self._hint())
        return ChatTurn("user", "\n\n".join(paragraphs))

    def _hint(self) -> str:
        unused = [name for name in self._tool_names if name not in self._called]
        if not unused:
            return ANSWER_HINT
        return CALL_OR_ANSWER_HINT.format(
            " or ".join(unused) if len(unused) <= MAX_TOOLS_IN_HINT else "another function"
        )
