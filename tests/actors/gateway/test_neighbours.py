"""Heavy calls and mishaps at the gateway's own process, each beside another tenant's stream."""

import contextlib
import json
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from chairlift import Client, launch
from chairlift.actors.runtime.connections import raise_descriptor_limit
from tests.support.http import address_of, chunks_of, connect, fetch, healthy_neighbour, raw_request, streamed_ids
from tests.support.processes import eventually, logged, pid_of, serving

CHAT = [{"role": "user", "content": "Hi"}]
LOOPBACK = ("--bind", "tcp://127.0.0.1:*", "--http", "127.0.0.1:0")
ENDLESS = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def small(tiny):
    """An engine without a model, at which a tenant may have 1,000 choices and 10,000 prompt tokens."""
    limits = {"max_queued_requests": 2000, "max_queued_tokens": 20_000}
    with launch(tiny, device="none", http="127.0.0.1:0", **limits) as client:
        yield client


def peak_megabytes(client):
    with open(f"/proc/{pid_of(client.info().log, 'gateway')}/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) >> 10 for line in status if line.startswith(("VmHWM", "VmRSS")))


@pytest.mark.parametrize(("n", "tokens"), [(8, 50), pytest.param(128, 1000, marks=pytest.mark.slow)])
def test_a_large_unstreamed_reply_is_answered_in_little_memory(client, n, tokens):
    options = {"max_tokens": tokens, "ignore_eos": True, "seed": 1, "logprobs": True, "top_logprobs": 20}
    connection = connect(client)
    connection.timeout = 900
    with healthy_neighbour(client):
        before = peak_megabytes(client)
        connection.request("POST", "/v1/chat/completions", json.dumps({"messages": CHAT, "n": n} | options))
        response = connection.getresponse()
        text = response.read()
        assert peak_megabytes(client) - before < 100
    connection.close()
    assert response.status == 200
    assert text.count(b'"logprob":') == n * tokens * 21
    first, _ = json.JSONDecoder().raw_decode(text[text.index(b'{"index":0') :][: 4 << 20].decode(errors="ignore"))
    assert [token["logprob"] for token in first["logprobs"]["content"]] == client.generate(CHAT, **options).logprobs


def test_a_reply_that_is_sure_to_pass_the_limit_is_refused_before_it_is_generated(client):
    body = ENDLESS | {"n": 128, "logprobs": 20}
    with healthy_neighbour(client):
        status, answer = fetch(client, "/v1/completions", body)
    assert status == 413
    assert "limit of 128 MiB" in answer["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prompt_is_echoed_with_its_top_logprobs(client, stream):
    prompt = [97 + position % 26 for position in range(600)]
    body = {"prompt": prompt, "echo": True, "logprobs": 20, "max_tokens": 0, "n": 2, "stream": stream}
    with healthy_neighbour(client):
        _, answer = fetch(client, "/v1/completions", body)
    choices = [chunk["choices"][0] for chunk in chunks_of(answer)] if stream else answer["choices"]
    expected = client.generate(prompt, prompt_logprobs=True, top_logprobs=20, max_tokens=1)
    assert len(choices) == 2
    for choice in choices:
        assert choice["logprobs"]["token_logprobs"] == [None, *expected.prompt_logprobs]
        last = list(choice["logprobs"]["top_logprobs"][-1].values())
        assert last[0] == expected.prompt_top_logprobs[-1][0][1]


def test_a_long_text_is_tokenized_and_detokenized(small):
    text = "山 🚡" * 10_000
    with healthy_neighbour(small):
        tokens = fetch(small, "/tokenize", {"prompt": text})[1]["tokens"]
        assert fetch(small, "/detokenize", {"tokens": tokens[1:]}) == (200, {"prompt": text})
        assert fetch(small, "/detokenize", {"tokens": [1] * (2**20 + 1)})[0] == 413


@pytest.mark.parametrize("count", [20, pytest.param(500, marks=pytest.mark.slow)])
def test_many_prompts_with_one_large_schema_take_little_memory(client, count):
    schema = {"enum": [f"v{number}" for number in range(15_000)]}
    body = {"prompt": ["a"] * count, "max_tokens": 2, "structured_outputs": {"json": schema}}
    with healthy_neighbour(client):
        before = peak_megabytes(client)
        status, answer = fetch(client, "/v1/completions", body)
        assert peak_megabytes(client) - before < 30
    assert status == 200
    assert [choice["text"] for choice in answer["choices"]] == ['"v'] * count


@pytest.mark.parametrize("item", [b"1,", b"[],", b'"",'])
def test_a_body_of_tiny_items_is_refused_without_being_parsed(small, item):
    body = b'{"prompt": [' + item * ((15 << 20) // len(item)) + b"this is not JSON"
    with healthy_neighbour(small):
        status, answer = fetch(small, "/v1/completions", body)
    assert status == 413
    assert "JSON" in answer["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"prompt": ["a"] * 11, "n": 100}, 413),
        ({"prompt": ["a"] * 10, "n": 100}, 200),
        ({"prompt": ["a" * 1000] * 11}, 413),
        ({"prompt": [[200] * 1000] * 11}, 413),
        ({"prompt": [[200] * 1000] * 10}, 200),
        ({"prompt": ["a" * 1000] * 11, "truncate_prompt_tokens": 10}, 200),
        ({"prompt": ["a"] * 11, "resume": [97] * 1000, "max_tokens": 1001}, 413),
    ],
)
def test_a_call_that_could_never_fit_a_tenants_limits_gets_413(small, fields, status):
    with healthy_neighbour(small):
        assert fetch(small, "/v1/completions", {"max_tokens": 1} | fields)[0] == status


def test_one_bad_prompt_among_many_is_the_calls_error(small):
    with healthy_neighbour(small):
        status, answer = fetch(small, "/v1/completions", {"prompt": ["a"] * 100 + [""] + ["a"] * 100})
    assert (status, answer["error"]["message"]) == (400, "prompt[100]: it is empty")


@pytest.mark.parametrize("head", [b"X: " + b"a" * 80_000, b"X: a\r\n" * 300])
def test_too_large_a_head_is_refused(small, head):
    with healthy_neighbour(small), socket.create_connection(address_of(small.url), timeout=30) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\n" + head)
        assert connection.recv(1000).startswith(b"HTTP/1.1 400")


def test_a_request_with_another_pipelined_behind_it_is_still_aborted(client):
    log = client.info().log
    with socket.create_connection(address_of(client.url)) as connection:
        connection.sendall(raw_request("/v1/completions", ENDLESS | {"max_tokens": 29_001}) * 2)
        (encoded,) = eventually(lambda: logged(log, "request_encoded", max_tokens=29_001))
    assert eventually(lambda: logged(log, "request_finished", request=encoded["request"], reason="abort"))


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_eight_thousand_connections_that_close_at_once_are_all_aborted(tiny, stream):
    if raise_descriptor_limit() < 8500:
        pytest.skip("needs 8,500 descriptors")
    with launch(tiny, device="cpu", http="127.0.0.1:0", max_num_seqs=1) as client:
        log = client.info().log
        expected = client.generate("Hi", max_tokens=200, seed=1, ignore_eos=True).token_ids
        with ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as connections:
            for _ in range(8000):
                connection = connections.enter_context(socket.create_connection(address_of(client.url)))
                connection.sendall(raw_request("/v1/completions", ENDLESS | {"stream": stream}))
            eventually(lambda: len(logged(log, "request_encoded", max_tokens=30_000)) == 8000, seconds=120)
            neighbour = thread.submit(streamed_ids, client)  # It waits behind them.
            connections.close()
            assert neighbour.result() == expected
        eventually(lambda: len(logged(log, "request_ended")) == 8002)
        assert len(logged(log, "request_ended", reason="abort")) > 7990  # A few had the time to finish.
        assert len(logged(log, "actor_started", actor="gateway")) == 1


@pytest.mark.slow
def test_idle_connections_cannot_use_up_the_descriptors(tiny, tmp_path):
    def limit_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    log = tmp_path / "log"
    server = serving(tiny, "--device", "none", "--log", log, *LOOPBACK, preexec_fn=limit_descriptors)
    with server as (_, endpoint), Client(endpoint) as client, contextlib.ExitStack() as idle:
        client.url = url_of(psutil.Process(pid_of(log, "gateway")))
        with healthy_neighbour(client):
            for _ in range(600):
                idle.enter_context(socket.create_connection(address_of(client.url)))
            assert fetch(client, "/health") == (200, {"healthy": True, "state": "ready"})


def url_of(gateway):
    (listener,) = (each.laddr for each in gateway.net_connections() if each.status == psutil.CONN_LISTEN)
    return f"http://{listener.ip}:{listener.port}"


@pytest.mark.slow
def test_streams_go_on_after_the_whole_engine_is_stopped_for_a_minute(tiny):
    with launch(tiny, device="cpu", http="127.0.0.1:0") as client:
        log = client.info().log
        frontend = psutil.Process(client.pid)
        processes = [frontend, *frontend.children()]
        body = ENDLESS | {"max_tokens": 5000, "seed": 1}
        expected = fetch(client, "/v1/completions", body)[1]["choices"][0]["text"]
        connection = connect(client)
        connection.request("POST", "/v1/completions", json.dumps(body | {"stream": True}))
        response = connection.getresponse()
        for process in processes:
            process.suspend()
        time.sleep(65)
        assert len(logged(log, "request_ended")) <= 1  # The stream is unfinished.
        for process in reversed(processes):  # The gateway wakes before the frontend does.
            process.resume()
            time.sleep(0.1)
        chunks = chunks_of(response.read().decode())
        connection.close()
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected
        assert fetch(client, "/health")[0] == 200
        assert len(logged(log, "actor_started", actor="gateway")) == 1
