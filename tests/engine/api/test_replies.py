"""A long answer is held packed, and written in pieces."""

import json
from array import array

import pytest
from msgspec import Raw, msgpack

from chairlift import Delta
from chairlift.engine.api.json_pieces import LongList, LongText, encode_json, materialized
from chairlift.engine.api.replies import AcceptedPrompt, BufferedChoice, Reply
from chairlift.engine.api.routes import DIALECTS

TOP = [(token, -0.1 * token) for token in range(20)]
VOCABULARY = [bytes([token]) for token in range(256)]


def responder(route, body, prompt):
    reply = Reply(
        model="m", request=1, id="1", created=0, choices_per_prompt=1, prompts=[prompt], vocabulary=VOCABULARY
    )
    return DIALECTS[route].read_call(body).make_responder(reply)


def test_long_parts_encode_as_their_plain_values_do():
    def value():
        inner = {"text": LongText(["a\0", "", '"b']), "none": LongList([])}
        return {"a": "\0", "list": LongList([[], [1, 2], [], [inner]]), "z": Raw(b"1")}

    expected = {"a": "\0", "list": [1, 2, {"text": 'a\0"b', "none": []}], "z": 1}
    assert json.loads(b"".join(encode_json(value()))) == materialized(value()) == expected


def test_a_choice_with_top_logprobs_is_held_in_few_bytes_and_written_in_small_pieces():
    choice = BufferedChoice(prompt=0, index=0)
    counted = 0
    for position in range(1000):
        reason = "length" if position == 999 else None
        counted += choice.add(Delta(0, "a", [97], logprobs=[-position], top_logprobs=[TOP], finish_reason=reason))
    assert choice.runs.bytes < counted < 300 * 1000

    chat = responder("/v1/chat/completions", {"messages": [{}]}, AcceptedPrompt(array("i", [1])))
    pieces = list(encode_json(chat.whole([choice])))
    (written,) = json.loads(b"".join(pieces))["choices"]
    assert max(map(len, pieces)) < 32 << 10
    assert written["message"]["content"] == "a" * 1000
    assert [token["logprob"] for token in written["logprobs"]["content"]] == list(range(0, -1000, -1))
    assert [top["logprob"] for top in written["logprobs"]["content"][-1]["top_logprobs"]] == [each for _, each in TOP]


@pytest.mark.parametrize("is_encoded", [False, True])
def test_a_long_prompts_logprobs_are_echoed_in_small_pieces(is_encoded):
    tops = Raw(msgpack.encode([TOP] * 999)) if is_encoded else [TOP] * 999
    delta = Delta(0, "b", [98], logprobs=[-2.0], top_logprobs=[TOP], prompt_logprobs=[-1.0] * 999)
    delta.prompt_top_logprobs = tops
    prompt = AcceptedPrompt(array("i", [97] * 1000))
    assert len(list(prompt.pack_logprobs(delta))) > 50

    body = {"prompt": [97] * 1000, "echo": True, "logprobs": 20, "stream": True}
    pieces = list(responder("/v1/completions", body, prompt).events(0, delta))
    (written,) = json.loads(b"".join(pieces).removeprefix(b"data: "))["choices"]
    assert max(map(len, pieces)) < 32 << 10
    assert written["text"] == "".join(written["logprobs"]["tokens"]) == "a" * 1000 + "b"
    assert written["logprobs"]["token_logprobs"] == [None, *[-1.0] * 999, -2.0]
    assert written["logprobs"]["text_offset"] == list(range(1001))
    assert [top and len(top) for top in written["logprobs"]["top_logprobs"]] == [None, *[21] * 1000]


@pytest.mark.parametrize(("include_reasoning", "shown"), [(None, "Hmm"), (True, "Hmm"), (False, None)])
def test_a_chat_can_leave_out_its_thinking(include_reasoning, shown):
    choice = BufferedChoice(prompt=0, index=0)
    choice.add(Delta(0, "Yes", [97], reasoning="Hmm", finish_reason="stop"))
    body = {"messages": [{}], "include_reasoning": include_reasoning}
    chat = responder("/v1/chat/completions", body, AcceptedPrompt(array("i", [1])))
    message = materialized(chat.whole([choice]))["choices"][0]["message"]
    assert (message["content"], message.get("reasoning"), message.get("reasoning_content")) == ("Yes", shown, shown)
