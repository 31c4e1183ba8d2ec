"""Reorders a chat's messages, so that each tool result comes after the tool call that it answers.

Clients pair a result with its call by id, and send results in the order in which they finish. Most templates print no
id, so the model can pair them only by position.
"""

from collections import defaultdict, deque
from collections.abc import Container
from dataclasses import replace

from chairlift.engine.text.chat.messages import ChatTurn, merge_turns
from chairlift.engine.text.tool_calls.interface import HistoryCall, to_json
from chairlift.engine.text.tool_calls.tools import MAX_NAME_LENGTH

NO_RESULT = "This call has no result."
MAX_DESCRIBED_ARGUMENT_CHARACTERS = 200  # A result far from its call repeats this much of the call's arguments.


def pair_results(turns: list[ChatTurn], takes_orphan_results: bool) -> list[ChatTurn]:
    """Reorder the turns, so that each assistant message is followed by the results of its calls, in call order.

    A "lone" result answers no call of the assistant message before it, and is not moved. If the chat template would
    drop or refuse a lone result, the result becomes a user message.
    """
    paired: list[ChatTurn] = []
    call_descriptions: dict[str, str] = {}  # By id.
    for assistant, following in split_rounds(turns):
        results, others = match_results(assistant.calls if assistant else [], following, call_descriptions)
        if assistant:
            call_descriptions.update((call.id, describe_call(call)) for call in assistant.calls if call.id)
            paired += message_and_results(assistant, results)
        for turn in others:
            is_result = turn.role == "tool"
            paired.append(label_result(turn, call_descriptions, takes_orphan_results) if is_result else turn)
    return paired


def split_rounds(turns: list[ChatTurn]) -> list[tuple[ChatTurn | None, list[ChatTurn]]]:
    """Each assistant message, with the messages that follow it. The first round has None for its assistant message.

    Some clients send each of several parallel calls as a message of its own. Those messages are merged.
    """
    rounds: list[tuple[list[ChatTurn], list[ChatTurn]]] = [([], [])]
    for turn in turns:
        assistant, following = rounds[-1]
        if turn.role != "assistant":
            following.append(turn)
        elif turn.calls and assistant and assistant[-1].calls and not following:
            assistant.append(turn)
        else:
            rounds.append(([turn], []))
    return [(merge_turns(assistant) if assistant else None, following) for assistant, following in rounds]


def match_results(
    calls: list[HistoryCall], following: list[ChatTurn], earlier_ids: Container[str]
) -> tuple[dict[int, ChatTurn], list[ChatTurn]]:
    """The results by the index of their call, and the messages that remain.

    A result is matched by id. A result with an unknown id is matched by its tool's name and, failing that, by order.
    """
    remaining = dict(enumerate(following))
    results: dict[int, ChatTurn] = {}

    def match(call_keys: list[str], result_keys: dict[int, str | None]) -> None:
        """Give each remaining result to the first call that has the same key and no result yet."""
        waiting: defaultdict[str | None, deque[int]] = defaultdict(deque)
        for index, key in enumerate(call_keys):
            if index not in results:
                waiting[key].append(index)
        for position, result_key in result_keys.items():
            if position in remaining and waiting[result_key]:
                results[waiting[result_key].popleft()] = remaining.pop(position)

    call_ids = [call.id for call in calls]
    result_ids = {
        position: turn.extras.get("tool_call_id") for position, turn in remaining.items() if turn.role == "tool"
    }
    match(call_ids, result_ids)
    own_ids = set(call_ids)
    unmatched = [position for position, id in result_ids.items() if id not in own_ids and id not in earlier_ids]
    match([call.name for call in calls], {position: following[position].extras.get("name") for position in unmatched})
    match([""] * len(calls), dict.fromkeys(unmatched, ""))  # With equal keys, the rest are matched in order.
    return results, list(remaining.values())


def message_and_results(assistant: ChatTurn, results: dict[int, ChatTurn]) -> list[ChatTurn]:
    """The message, then its results. `NO_RESULT` stands in for a missing result, so later results keep their places.

    Some templates find a result's call by its id, so the calls get new ids if any id is missing or repeated.
    """
    calls = assistant.calls
    if len({call.id for call in calls} - {""}) < len(calls):
        calls = [call._replace(id=f"call_{index}") for index, call in enumerate(calls)]
    turns = [replace(assistant, calls=calls)]
    for index in range(max(results, default=-1) + 1):
        result = results.get(index) or ChatTurn("tool", NO_RESULT)
        turns.append(replace(result, extras=result.extras | {"tool_call_id": calls[index].id}))
    return turns


def describe_call(call: HistoryCall) -> str:
    arguments = to_json(call.arguments)[:MAX_DESCRIBED_ARGUMENT_CHARACTERS]
    return f"the earlier call {call.name[:MAX_NAME_LENGTH]} {arguments}"


def label_result(result: ChatTurn, call_descriptions: dict[str, str], takes_orphan_results: bool) -> ChatTurn:
    """Add the call's name to the text of a result that does not follow its call, so the model can pair them."""
    call = call_descriptions.get(result.extras.get("tool_call_id", ""))
    if takes_orphan_results and not call:
        return result
    text = f"Result of {call or result.extras.get('name', 'a call')}: {result.text}"
    return replace(result, content=text) if takes_orphan_results else ChatTurn("user", text)
