"""The gateway's limits and its seam for dialects. It runs in the test's process here, with limits that are small."""

import asyncio
import contextlib
import http.client
import itertools
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import uvloop

from chairlift import RequestError
from chairlift.actors.gateway import http_protocol
from chairlift.actors.gateway.actor import make_server
from chairlift.actors.gateway.app import Gateway
from chairlift.actors.gateway.engine_client import GatewayClient
from chairlift.actors.gateway.memory import MemoryBudget
from chairlift.actors.gateway.pacer import LoopPacer
from chairlift.actors.runtime.keys import Keys, add_key
from chairlift.engine.api.dialect import ApiCall, Dialect
from chairlift.engine.api.routes import DIALECTS
from tests.support.http import address_of, chunks_of, fetch, healthy_neighbour, named_events, raw_request
from tests.support.processes import eventually, logged

MEGABYTE = 1 << 20


@pytest.fixture
def gateway(client):
    """Gives a function that serves a gateway on a thread, and returns what `fetch` takes."""

    @contextlib.contextmanager
    def gateway(keys=None, budget=None, max_connections=100, max_backlog_bytes=MEGABYTE):
        async def serve():
            async with GatewayClient(client.endpoint, max_backlog_bytes) as engine:
                server = make_server(Gateway(engine, keys, budget), max_connections)
                serving = asyncio.create_task(server.serve([listener]))
                await asyncio.to_thread(finished.wait)
                serving.cancel()
                for connection in list(server.server_state.connections):
                    connection.transport.abort()
                await asyncio.gather(*server.server_state.tasks)
                server.servers[0].close()

        finished = threading.Event()
        with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16 << 10)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            running = thread.submit(uvloop.run, serve())
            try:
                yield SimpleNamespace(url=url, info=client.info)
            finally:
                finished.set()
            running.result()

    return gateway


@pytest.fixture
def keys(tmp_path):
    """The keys of the tenants `noisy` and `quiet`."""
    given = {name: add_key(tmp_path / "keys.json", name) for name in ("noisy", "quiet")}
    return SimpleNamespace(known=Keys.read(tmp_path / "keys.json"), **given)


def open_socket(server):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 << 10)
    connection.settimeout(30)
    connection.connect(address_of(server.url))
    return connection


def test_a_reply_that_grows_past_the_limit_gets_413_and_its_memory_is_given_back(gateway):
    budget = MemoryBudget(per_call=100_000)
    body = {"prompt": "a", "max_tokens": 30_000, "logprobs": 20, "ignore_eos": True, "stop": "never said"}
    with gateway(budget=budget) as server, healthy_neighbour(server):
        assert fetch(server, "/v1/completions", body)[0] == 413
    assert budget.held == 0


def test_a_streamed_response_counts_the_output_that_it_holds_for_its_last_event(gateway):
    budget = MemoryBudget(per_call=18_000)
    with gateway(budget=budget) as server:
        _, text = fetch(server, "/v1/responses", {"input": "a", "ignore_eos": True, "stream": True})
    *_, error, failed = named_events(text)
    assert (error["code"], failed["type"]) == ("too_large", "response.failed")


def test_stalled_uploads_count_against_their_own_tenant(gateway, keys):
    budget = MemoryBudget(per_tenant=MEGABYTE)
    noisy = {"Authorization": f"Bearer {keys.noisy}"}
    head = f"POST /tokenize HTTP/1.1\r\nAuthorization: Bearer {keys.noisy}\r\nContent-Length: 400000\r\n\r\n"
    body = {"prompt": "a", "user": "a" * 60_000}
    with gateway(keys.known, budget) as server, healthy_neighbour(server, Authorization=f"Bearer {keys.quiet}"):
        with open_socket(server) as upload:
            upload.sendall(head.encode() + b" " * 300_000)
            eventually(lambda: budget.held >= 900_000)
            assert fetch(server, "/v1/completions", body, **noisy)[0] == 429
            assert fetch(server, "/v1/completions", body, Authorization=f"Bearer {keys.quiet}")[0] == 200
        eventually(lambda: budget.held < 100_000)
        assert fetch(server, "/v1/completions", body, **noisy)[0] == 200


def test_all_tenants_together_are_held_to_the_total():
    budget = MemoryBudget(per_call=10, per_tenant=10, total=15)
    with budget.reservation("a") as first, budget.reservation("b") as second:
        first.grow(10)
        with pytest.raises(RequestError, match="The gateway is at its limit") as caught:
            second.grow(6)
        second.grow(5)
    assert (caught.value.code, budget.held) == ("overloaded", 0)


@pytest.mark.parametrize(("max_tokens", "is_dropped"), [(200, False), (20_000, True)])
def test_a_reader_that_pauses_loses_its_stream_only_when_the_backlog_is_full(gateway, client, max_tokens, is_dropped):
    log = client.info().log
    body = {"prompt": "a", "max_tokens": max_tokens, "ignore_eos": True, "logprobs": 20, "stream": True}
    body["priority"] = 37  # It marks this request in the log that all tests share.
    with gateway() as server, healthy_neighbour(server), open_socket(server) as connection:
        connection.sendall(raw_request("/v1/completions", body))
        (encoded,) = eventually(lambda: logged(log, "request_encoded", max_tokens=max_tokens, priority=37))
        (ended,) = eventually(lambda: logged(log, "request_ended", request=encoded["request"]))
        response = http.client.HTTPResponse(connection)
        response.begin()
        chunks = chunks_of(response.read().decode())
    if is_dropped:
        assert (ended["reason"], chunks[-1]["error"]["code"]) == ("abort", "overloaded")
    else:
        assert sum(len(chunk["choices"][0]["logprobs"]["tokens"]) for chunk in chunks) == max_tokens


def test_at_the_limit_of_connections_the_longest_idle_is_closed(gateway):
    """The oldest connection is busy throughout. A neighbour that sent several requests would be idle between them."""
    body = {"prompt": "a", "max_tokens": 2000, "logprobs": 1, "ignore_eos": True, "stream": True}
    with gateway(max_connections=8) as server, contextlib.ExitStack() as stack:
        busy = stack.enter_context(open_socket(server))
        busy.sendall(raw_request("/v1/completions", body))
        stream = stack.enter_context(busy.makefile("rb"))
        assert stream.readline().startswith(b"HTTP/1.1 200")
        idle = [stack.enter_context(open_socket(server)) for _ in range(12)]
        assert idle[0].recv(1) == b""
        idle[-1].sendall(raw_request("/tokenize", {"prompt": "a"}))
        assert idle[-1].recv(1000).startswith(b"HTTP/1.1 200")
        assert any(b"data: [DONE]" in line for line in stream)


@pytest.mark.parametrize("sent", [b"", b"GET /health HT", b"POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"])
def test_a_request_that_never_all_comes_has_its_connection_closed(gateway, monkeypatch, sent):
    monkeypatch.setattr(http_protocol, "CHECK_SECONDS", 0.05)
    with gateway() as server, open_socket(server) as connection:
        connection.sendall(sent)
        assert connection.recv(1) == b""


async def test_however_many_long_jobs_there_are_one_takes_its_turn_at_a_time():
    pacer = LoopPacer()
    order = []

    async def long_job():
        for _ in range(3):
            await pacer.wait()
            order.append("job")

    jobs = asyncio.gather(*(long_job() for _ in range(20)))
    while not jobs.done():
        order.append("stream")
        await asyncio.sleep(0)
    assert order.count("job") == 60
    assert ("job", "job") not in itertools.pairwise(order)


class Lines:
    """The responder of a dialect that streams plain lines. It has a fault, which the prompt `fault` brings out."""

    keep_alive = b"\n"

    def __init__(self, body, reply):
        self._divisor = 0 if body["input"] == "fault" else 1
        self._reply = reply

    def whole(self, choices):
        return {"output": choices[0].delta.text, "tokens": self._reply.usage.completion_tokens // self._divisor}

    def first_events(self):
        return b"start\n"

    def events(self, prompt, delta):
        return b"%d\n" % (len(delta.token_ids) // self._divisor)

    def last_events(self):
        return b"end"

    def error_events(self, error):
        return error.code.encode()


LINES = Dialect(
    read_call=lambda body: ApiCall(
        model=None,
        prompts=[body["input"]],
        options={"max_tokens": 1, "seed": 1},
        stream=body.get("lines", False),
        make_responder=lambda reply: Lines(body, reply),
    ),
    error_body=lambda error: {"problem": error.code},
)


def test_a_new_dialect_takes_one_line_in_the_routes(gateway, client, keys, monkeypatch):
    monkeypatch.setitem(DIALECTS, "/lines", LINES)
    key = {"x-api-key": keys.quiet}
    expected = {"output": client.generate("Hi", max_tokens=1, seed=1).text, "tokens": 1}
    with gateway(keys.known) as server:
        assert fetch(server, "/lines", {"input": "Hi"}, **key) == (200, expected)
        assert fetch(server, "/lines", {"input": "Hi", "lines": True}, **key) == (200, "start\n1\nend")
        assert fetch(server, "/lines", {"input": ""}, **key) == (400, {"problem": "invalid_request"})
        assert fetch(server, "/lines", {"input": "Hi"}) == (401, {"problem": "denied"})


def test_a_fault_in_handling_one_request_fails_only_that_request(gateway, monkeypatch):
    monkeypatch.setitem(DIALECTS, "/lines", LINES)
    with gateway() as server, healthy_neighbour(server):
        assert fetch(server, "/lines", {}) == (500, {"problem": "internal"})
        assert fetch(server, "/lines", {"input": "fault"}) == (500, {"problem": "internal"})
        assert fetch(server, "/lines", {"input": "fault", "lines": True}) == (200, "start\ninternal")
