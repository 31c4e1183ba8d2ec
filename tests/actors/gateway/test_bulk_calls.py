"""A server with a model for each task, and calls with many prompts."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest
import zmq

from chairlift import launch
from chairlift.engine.tracing.phases import Phase
from tests.support.http import fetch
from tests.support.pooling import save_pooling_model
from tests.support.processes import chairlift, eventually, logged

pytestmark = pytest.mark.slow

KEY = {"Authorization": "Bearer secret"}
TENANT_REQUESTS = 1024
TENANT_TOKENS = 25_600


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folders = {
        "reranker": save_pooling_model("bert-cross", tmp_path_factory.mktemp("reranker")),
        "chat": tiny,
        "embedder": save_pooling_model("bert-mean", tmp_path_factory.mktemp("embedder")),
    }
    models = [{"model": str(folder), "served_model_name": name} for name, folder in folders.items()]
    limits = {"max_queued_requests": 2 * TENANT_REQUESTS, "max_queued_tokens": 2 * TENANT_TOKENS}
    with launch(models, device="cpu", port=0, api_key="secret", hang_seconds=600, **limits) as client:
        yield client


@contextlib.contextmanager
def embedder_paused(server):
    info = server.info("embedder")
    (executor,) = logged(info.log, "actor_started", actor="executor", run=info.run)
    os.kill(executor["pid"], signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(executor["pid"], signal.SIGCONT)


def test_a_request_that_names_no_model_goes_to_the_first_that_can_do_its_task(server):
    for route, body, model in [
        ("/v1/embeddings", {"input": "a"}, "embedder"),
        ("/v1/embeddings", {"input": ["a", "b"]}, "embedder"),
        ("/v1/completions", {"prompt": "a"}, "chat"),
        ("/v1/completions", {"prompt": ["a", "b"]}, "chat"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "reranker"),
    ]:
        assert fetch(server, route, body, **KEY)[1]["model"] == model
    assert server.embed(["a"]) == server.embed(["a"], model="embedder")
    assert server.generate("a", max_tokens=1).usage.completion_tokens == 1
    assert (server.info().model, server.info(task="embed").model) == ("reranker", "embedder")


@pytest.mark.parametrize(
    "texts",
    [["a"] * (TENANT_REQUESTS // 4), ["a" * 48] * (TENANT_TOKENS // 4 // 50)],
    ids=["limited by requests", "limited by tokens"],
)
def test_of_five_calls_of_which_four_fit_four_succeed_and_no_text_of_the_fifth_is_admitted(server, texts):
    log = server.info().log

    def call(number):
        return fetch(server, "/v1/embeddings", {"input": texts}, **KEY, **{"x-request-id": f"{len(texts)}-{number}"})[0]

    with ThreadPoolExecutor(5) as threads:
        with embedder_paused(server):
            calls = [threads.submit(call, number) for number in range(5)]
            eventually(lambda: any(each.done() for each in calls))
        statuses = [each.result() for each in calls]
    assert sorted(statuses) == [200, 200, 200, 200, 429]
    refused = f"{len(texts)}-{statuses.index(429)}"
    eventually(lambda: logged(log, "request_refused", request_id=refused))
    assert not logged(log, "request_received", request_id=refused)


def test_room_comes_back_after_a_bad_text_and_when_its_holder_vanishes(server):
    texts = ["a"] * TENANT_REQUESTS
    status, answer = fetch(server, "/v1/embeddings", {"input": [*texts[:70], "a" * 200, *texts[71:]]}, **KEY)
    assert (status, answer["error"]["param"]) == (400, "input")
    assert answer["error"]["message"].startswith("input[70]: it is too long")
    with zmq.Context.instance().socket(zmq.DEALER) as holder:
        holder.connect(server.endpoint)
        reserve = {"type": "reserve", "id": 1, "response_id": "r", "requests": TENANT_REQUESTS}
        for tenant in "xy":
            holder.send(msgpack.packb(reserve | {"tenant": tenant}))
            assert next(filter(None, map(msgpack.unpackb, iter(holder.recv, None)))) == [{"type": "reserved", "id": 1}]
        assert fetch(server, "/v1/embeddings", {"input": "a"}, **KEY)[0] == 429
    eventually(lambda: fetch(server, "/v1/embeddings", {"input": texts}, **KEY)[0] == 200)


def test_a_trace_shows_the_time_that_a_request_spent_in_the_gateway(server):
    log = server.info().log
    fetch(server, "/v1/completions", {"prompt": "a"}, **KEY, **{"x-request-id": "traced"})
    (received,) = eventually(lambda: logged(log, "request_received", request_id="traced"))
    assert received["gateway_seconds"] > 0
    assert Phase.GATEWAY.value in chairlift("trace", log, "--request", "traced").stdout
