"""Talks to the engine as `docs/protocol.md` says, with nothing of ours."""

import re
from pathlib import Path

import msgpack
import pytest
import zmq

from tests.support.processes import eventually, logged

ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}


class Bare:
    def __init__(self, endpoint, **options):
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        for name, value in ({"rcvtimeo": 20_000, "linger": 0} | options).items():
            setattr(self.socket, name, value)
        self.socket.connect(endpoint)
        self._events = []

    def send(self, **command):
        self.socket.send(msgpack.packb(command))

    def event(self):
        while not self._events:
            self._events = msgpack.unpackb(self.socket.recv())
        return self._events.pop(0)

    def until_final(self):
        events = [self.event()]
        while events[-1]["type"] != "error" and "finish_reason" not in events[-1]:
            events.append(self.event())
        return events


@pytest.fixture
def connect(client):
    opened = []
    yield lambda **options: opened.append(Bare(client.endpoint, **options)) or opened[-1]
    for bare in opened:
        bare.socket.close()


def tokens_of(events):
    return [token for event in events for token in event.get("token_ids", [])]


def test_the_example_in_the_docs_runs(client, capsys):
    page = (Path(__file__).parents[3] / "docs" / "protocol.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1].replace("tcp://127.0.0.1:5555", client.endpoint), {})
    assert capsys.readouterr().out == client.generate("Once upon a time", max_tokens=32, seed=1).text


def test_a_request_is_accepted_then_streamed_then_finished(connect, client):
    bare = connect()
    bare.send(type="describe", id=0)
    assert bare.event()["vocab_size"] == 300
    bare.send(type="generate", id="a", prompt=[1, 2], options={"max_tokens": 5, "seed": 2, "ignore_eos": True})
    accepted, *deltas = bare.until_final()
    assert (accepted["type"], accepted["prompt_token_ids"], accepted["options"]["seed"]) == ("accepted", [1, 2], 2)
    assert tokens_of(deltas) == client.generate([1, 2], max_tokens=5, seed=2, ignore_eos=True).token_ids
    drafts = {"accepted_draft_tokens": 0, "rejected_draft_tokens": 0}
    hits = {"cached_tokens": 0, "disk_cached_tokens": 0}
    assert deltas[-1]["usage"] == {"prompt_tokens": 2, "completion_tokens": 5} | hits | drafts


def test_two_clients_can_use_one_id_and_an_id_is_free_just_after_its_abort(connect, client):
    one, other, options = connect(), connect(), {"max_tokens": 200, "seed": 2, "ignore_eos": True}
    other.send(type="generate", id=7, prompt="b", options=options)
    one.send(type="generate", id=7, prompt="a", options=ENDLESS)
    one.send(type="abort", id=7)
    one.send(type="generate", id=7, prompt="c", options=options)
    assert one.until_final()[-1]["finish_reason"] == "abort"
    assert tokens_of(one.until_final()) == client.generate("c", **options).token_ids
    assert tokens_of(other.until_final()) == client.generate("b", **options).token_ids


@pytest.mark.parametrize(("frames", "id"), [
    ([b"\xc1"], None), ([b""], None), ([b"", msgpack.packb({"type": "describe", "id": 1})], 1),
    ([msgpack.packb({"type": "dance", "id": 2})], 2), ([msgpack.packb({"type": "generate", "id": 3})], 3),
    ([b"\x83\xa4type\xa8generate\xa2id\x04\xa6prompt" + b"\x91" * 100_000 + b"\x01"], None),
], ids=lambda value: str(value)[:24])  # fmt: skip
def test_a_broken_message_gets_an_error_and_the_connection_goes_on(connect, frames, id):
    bare = connect()
    bare.socket.send_multipart(frames)
    error = bare.event()
    assert (error["type"], error["code"], error["id"]) == ("error", "invalid_request", id)
    bare.send(type="generate", id=9, prompt="a", options={"max_tokens": 1})
    assert len(tokens_of(bare.until_final())) == 1


def test_a_client_that_vanishes_has_its_work_stopped(connect, client):
    bare = connect()
    bare.send(type="generate", id=1, prompt="a", options=ENDLESS)
    request = bare.event()["request"]
    bare.socket.close()
    assert eventually(lambda: logged(client.info().log, "request_finished", request=request, reason="abort"))


def test_a_reader_that_pauses_gets_everything_in_order_and_holds_nobody_up(connect, client):
    bare, options = connect(rcvhwm=1, rcvbuf=32 << 10), {"max_tokens": 3000, "seed": 4, "ignore_eos": True}
    for id in range(16):
        bare.send(type="generate", id=id, prompt="a", options=options | {"logprobs": True})
    expected = client.generate("a", **options)
    events = [event for _ in range(16) for event in bare.until_final()]
    for id in range(16):
        assert tokens_of(event for event in events if event["id"] == id) == expected.token_ids
        assert "".join(event.get("text", "") for event in events if event["id"] == id) == expected.text
