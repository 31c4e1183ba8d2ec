"""Recovery, aborts, limits, keys and keep-alives hold for Responses and Messages as they do for chat completions."""

import contextlib
import json
import os
import signal

import anthropic
import openai
import pytest

from chairlift import launch
from chairlift.actors.runtime.keys import add_key
from tests.support.http import connect, fetch, named_events
from tests.support.processes import eventually, logged, pid_of

BODIES = {
    "/v1/responses": {"input": "Hi", "ignore_eos": True, "seed": 1},
    "/v1/messages": {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True, "seed": 1},
}
each_route = pytest.mark.parametrize("route", BODIES)


@contextlib.contextmanager
def requesting(client, route, **fields):
    with contextlib.closing(connect(client)) as connection:
        connection.request("POST", route, json.dumps(BODIES[route] | fields))
        yield connection


def streamed_text(events):
    deltas = [event["delta"] for event in events if event["type"].endswith(("output_text.delta", "block_delta"))]
    return "".join(delta if isinstance(delta, str) else delta["text"] for delta in deltas)


@pytest.fixture(scope="module")
def breakable(tiny):
    # Drafts from an earlier twin could end a stream before the kill.
    with launch(tiny, device="cpu", http="127.0.0.1:0", share_outputs="none") as client:
        yield client


@each_route
@pytest.mark.parametrize("stream", [False, True])
def test_a_closed_connection_aborts_its_request(client, route, stream):
    log = client.info().log
    length = 21_000 + 2 * len(route) + int(stream)  # It marks this request in the log that all tests share.
    with requesting(client, route, max_tokens=length, stream=stream):
        (encoded,) = eventually(lambda: logged(log, "request_encoded", max_tokens=length))
    assert eventually(lambda: logged(log, "request_finished", request=encoded["request"], reason="abort"))


@pytest.mark.parametrize("route", [*BODIES, "/v1/messages/count_tokens"])
def test_a_body_over_the_limit_gets_413(client, route):
    status, body = fetch(client, route, b"", **{"Content-Length": str(65 << 20)})
    assert (status, body["error"]["type"]) == (413, "invalid_request_error")


@each_route
def test_a_deadline_ends_a_stream_with_an_error_event(client, route):
    _, text = fetch(client, route, BODIES[route] | {"deadline_seconds": 0.3, "stream": True})
    (error,) = [event for event in named_events(text) if event["type"] == "error"]
    assert error["error"]["type"] == "timeout_error"


@pytest.mark.slow
@pytest.mark.parametrize(("route", "actor"), [("/v1/responses", "executor"), ("/v1/messages", "detokenizer")])
def test_a_stream_goes_on_unchanged_when_an_actor_dies(breakable, route, actor):
    fields = {"max_tokens": 3000, "stream": True}
    _, expected = fetch(breakable, route, BODIES[route] | fields)
    log = breakable.info().log
    with requesting(breakable, route, **fields) as connection:
        response = connection.getresponse()
        start = response.read(3000)
        os.kill(pid_of(log, actor), signal.SIGKILL)
        events = named_events((start + response.read()).decode())
    (died,) = eventually(lambda: logged(log, "actor_died", name=actor))
    eventually(lambda: logged(log, "request_ended")[-1]["ts"] > died["ts"])
    assert streamed_text(events) == streamed_text(named_events(expected))
    assert events[-1]["type"] in ("response.incomplete", "message_stop")


@pytest.mark.slow
@pytest.mark.parametrize(("route", "sign"), [("/v1/responses", b": waiting\n"), ("/v1/messages", b"event: ping\n")])
def test_a_stream_that_waits_is_kept_alive(breakable, route, sign):
    executor = pid_of(breakable.info().log, "executor")
    os.kill(executor, signal.SIGSTOP)
    with requesting(breakable, route, max_tokens=1, stream=True) as connection:
        try:
            assert sign in iter(connection.getresponse().readline, b"")
        finally:
            os.kill(executor, signal.SIGCONT)


@pytest.mark.slow
def test_each_package_is_let_in_by_its_key_and_keys_share_no_cache(tiny, tmp_path):
    one, other = (add_key(tmp_path / "keys.json", name) for name in ("one", "other"))
    messages = [{"role": "user", "content": "Hello. " * 20}]

    def cached_by_messages(**credentials):
        with anthropic.Anthropic(base_url=client.url, **credentials) as api:
            return api.messages.create(model="m", messages=messages, max_tokens=1).usage.cache_read_input_tokens

    def cached_by_responses(key):
        with openai.OpenAI(base_url=f"{client.url}/v1", api_key=key) as api:
            usage = api.responses.create(model="m", input=messages, max_output_tokens=1).usage
        return usage.input_tokens_details.cached_tokens

    with launch(tiny, device="none", http="127.0.0.1:0", served_model_name="m", keys=tmp_path / "keys.json") as client:
        assert cached_by_messages(api_key=one) == cached_by_responses(other) == 0
        assert cached_by_messages(auth_token=other) == cached_by_responses(one) > 0
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            cached_by_messages(api_key="wrong")
        with pytest.raises(openai.AuthenticationError):
            cached_by_responses("wrong")
        assert fetch(client, "/v1/messages/count_tokens", {"messages": messages})[0] == 401
