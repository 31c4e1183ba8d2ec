"""Fits a conversation to what its template can render."""

import hashlib
import re
from dataclasses import replace
from typing import Any

from chairlift.engine.text.chat.messages import Turn, joined
from chairlift.engine.text.chat.plain_tools import describe_tools, write_out_calls
from chairlift.engine.text.chat.traits import Message, Traits, call_for_template
from chairlift.engine.text.syntaxes import CallSyntax
from chairlift.engine.text.tool_calls.bodies import SHORT_ID


def fit_conversation(
    turns: list[Turn], traits: Traits, syntax: CallSyntax, tools_to_describe: list[dict[str, Any]]
) -> list[Message]:
    if not traits.call_syntax:
        turns = write_out_calls(turns, syntax, tools_to_describe)
    elif not traits.parallel_calls:
        turns = one_call_at_a_time(turns)
    if syntax.short_ids:
        turns = list(map(with_short_ids, turns))
    if tools_to_describe:
        turns = describe_tools(turns, tools_to_describe, syntax)
    return [for_template(turn, traits) for turn in fit_roles(turns, traits)]


def one_call_at_a_time(turns: list[Turn]) -> list[Turn]:
    """Each call gets a turn of its own, with its result straight after."""
    pending, split = turns[::-1], []
    while pending:
        turn, results = pending.pop(), []
        if len(turn.calls) < 2:
            split.append(turn)
            continue
        while pending and pending[-1].role == "tool":
            results.append(pending.pop())
        for index, call in enumerate(turn.calls):
            split.append(Turn(turn.role, "", [call]) if index else replace(turn, calls=[call]))
            if own := [result for result in results if result.extras.get("tool_call_id", call.id) == call.id]:
                results.remove(own[0])
                split.append(own[0])
        split += results
    return split


def with_short_ids(turn: Turn) -> Turn:
    def shorten(id: str) -> str:
        return id if re.fullmatch(SHORT_ID, id) else hashlib.sha256(id.encode()).hexdigest()[:9]

    extras = {"tool_call_id": shorten(turn.extras.get("tool_call_id", ""))} if turn.role == "tool" else {}
    return replace(turn, calls=[call._replace(id=shorten(call.id)) for call in turn.calls], extras=turn.extras | extras)


def fit_roles(turns: list[Turn], traits: Traits) -> list[Turn]:
    """A system message that the template would refuse or drop joins the one before it, or becomes the user's."""
    fitted: list[Turn] = []
    leading = True
    for turn in turns:
        leading = leading and turn.role == "system"
        if turn.role == "system" and not (traits.system if leading else traits.late_system):
            turn = replace(turn, role="user")
        may_repeat = traits.several_systems if turn.role == "system" else traits.repeated_roles or turn.role == "tool"
        if fitted and fitted[-1].role == turn.role and not (may_repeat or fitted[-1].calls):
            turn = joined(fitted.pop(), turn)
        fitted.append(turn)
    return fitted


def for_template(turn: Turn, traits: Traits) -> Message:
    content: Any = turn.text
    if isinstance(turn.content, list) and turn.role in traits.roles_with_parts:
        content = [{"type": "text", "text": text} for text in turn.content]
    elif turn.content is None and turn.calls and traits.null_content:
        content = None
    calls = {"tool_calls": list(map(call_for_template, turn.calls))} if turn.calls else {}
    return {"role": turn.role, "content": content, **turn.extras, **calls}
