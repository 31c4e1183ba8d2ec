"""Rewrites a conversation to suit its chat template. `TemplateTraits` says what the template can render.

A turn is one message, a call is a tool call, and a result is a tool's output. An orphan result follows no call.
`traits.call_syntax` names the template's own syntax for calls, if any, and `syntax` is the one that the server uses.
"""

import hashlib
import re
from collections import deque
from dataclasses import replace
from typing import Any

from chairlift.engine.text.chat.messages import ChatTurn, merge_turns
from chairlift.engine.text.chat.plain_tools import describe_tools, write_out_calls
from chairlift.engine.text.chat.results import pair_results
from chairlift.engine.text.chat.traits import Message, TemplateTraits, call_for_template
from chairlift.engine.text.syntaxes import CallSyntax
from chairlift.engine.text.tool_calls.interface import SHORT_ID, SHORT_ID_LENGTH


def fit_conversation(
    turns: list[ChatTurn], traits: TemplateTraits, syntax: CallSyntax, tools_to_describe: list[dict[str, Any]]
) -> list[Message]:
    """`tools_to_describe` are the tools that the template will not print, so the system message must describe them."""
    turns = pair_results(turns, takes_orphan_results=traits.takes_orphan_results or not traits.call_syntax)
    if not traits.call_syntax:  # The template cannot render calls, so they become plain text.
        turns = write_out_calls(turns, syntax, tools_to_describe)
    elif not traits.parallel_calls:
        turns = one_call_at_a_time(turns)
    if syntax.needs_short_ids:
        turns = [with_short_call_ids(turn) for turn in turns]
    if tools_to_describe:
        turns = describe_tools(turns, tools_to_describe, syntax)
    turns = merge_repeated_roles(demote_system_turns(turns, traits), traits)
    turns = move_text_away_from_calls(turns, traits)
    if not traits.takes_user_after_result:
        turns = insert_replies_to_results(turns)
    return [for_template(turn, traits) for turn in turns]


def one_call_at_a_time(turns: list[ChatTurn]) -> list[ChatTurn]:
    """Give each call its own turn, followed by its result. The results must already be in the calls' order."""
    pending = deque(turns)
    fitted = []
    while pending:
        turn = pending.popleft()
        if len(turn.calls) < 2:
            fitted.append(turn)
            continue
        for index, call in enumerate(turn.calls):
            fitted.append(ChatTurn(turn.role, "", [call]) if index else replace(turn, calls=[call]))
            if pending and pending[0].extras.get("tool_call_id") == call.id:
                fitted.append(pending.popleft())
    return fitted


def shorten_id(id: str) -> str:
    if re.fullmatch(SHORT_ID, id):
        return id
    return hashlib.sha256(id.encode()).hexdigest()[:SHORT_ID_LENGTH]


def with_short_call_ids(turn: ChatTurn) -> ChatTurn:
    calls = [call._replace(id=shorten_id(call.id)) for call in turn.calls]
    extras = dict(turn.extras)
    if turn.role == "tool":
        extras["tool_call_id"] = shorten_id(extras.get("tool_call_id", ""))
    return replace(turn, calls=calls, extras=extras)


def demote_system_turns(turns: list[ChatTurn], traits: TemplateTraits) -> list[ChatTurn]:
    """A system message that the template would refuse or drop becomes a user message."""
    fitted = []
    takes_system = traits.system and (traits.takes_system_if_result_is_last or turns[-1].role != "tool")
    for turn in turns:
        if turn.role != "system":
            takes_system = traits.takes_late_system
        elif not takes_system:
            turn = replace(turn, role="user")
        fitted.append(turn)
    return fitted


def merge_repeated_roles(turns: list[ChatTurn], traits: TemplateTraits) -> list[ChatTurn]:
    """Merge consecutive messages of one role, unless the template accepts repeated roles."""
    groups: list[list[ChatTurn]] = []
    previous = None
    for turn in turns:
        if previous and previous.role == turn.role and not previous.calls and not may_repeat(turn.role, traits):
            groups[-1].append(turn)
        else:
            groups.append([turn])
        previous = turn
    return [merge_turns(group) for group in groups]


def may_repeat(role: str, traits: TemplateTraits) -> bool:
    if role == "system":
        return traits.takes_several_systems
    return role == "tool" or traits.takes_repeated_roles


def move_text_away_from_calls(turns: list[ChatTurn], traits: TemplateTraits) -> list[ChatTurn]:
    """Some templates drop the text of a message that also has calls. This moves such text to where it is rendered."""
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    past, current = turns[: last_user + 1], turns[last_user + 1 :]
    if not traits.shows_past_call_text:
        past = with_text_after_results(past)
    if not traits.shows_current_call_text:
        current = [with_text_as_thinking(turn) if turn.calls and turn.text else turn for turn in current]
    return past + current


def with_text_after_results(turns: list[ChatTurn]) -> list[ChatTurn]:
    """Move the text of a message with calls to the start of the next assistant answer. If there is none, add one."""
    fitted = []
    moved_texts: list[ChatTurn] = []
    for turn in turns:
        if turn.calls and turn.text:
            moved_texts.append(ChatTurn("assistant", turn.text))
            turn = replace(turn, content="")
        elif moved_texts and turn.role == "assistant" and not turn.calls:
            turn = merge_turns([*moved_texts, turn])
            moved_texts = []
        elif moved_texts and turn.role == "user":
            fitted.append(merge_turns(moved_texts))
            moved_texts = []
        fitted.append(turn)
    return fitted


def with_text_as_thinking(turn: ChatTurn) -> ChatTurn:
    thinking = f"{turn.extras.get('reasoning_content', '')}\n{turn.text}".lstrip()
    return replace(turn, content="", extras=turn.extras | {"reasoning_content": thinking})


def insert_replies_to_results(turns: list[ChatTurn]) -> list[ChatTurn]:
    """Insert a short assistant message wherever a user message directly follows a tool's result."""
    fitted: list[ChatTurn] = []
    for turn in turns:
        if turn.role == "user" and fitted and fitted[-1].role == "tool":
            fitted.append(ChatTurn("assistant", "Done."))
        fitted.append(turn)
    return fitted


def for_template(turn: ChatTurn, traits: TemplateTraits) -> Message:
    content: Any = turn.text
    if isinstance(turn.content, list) and turn.role in traits.roles_with_parts:
        content = [{"type": "text", "text": text} for text in turn.content]
    elif turn.content is None and turn.calls and traits.takes_null_content:
        content = None
    message = {"role": turn.role, "content": content, **turn.extras}
    if turn.calls:
        message["tool_calls"] = [call_for_template(call) for call in turn.calls]
    thinking = message.pop("reasoning_content", "")
    return traits.place_thinking(message, thinking) if thinking else message
