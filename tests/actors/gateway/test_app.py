"""The OpenAI API, mostly through the real `openai` package."""

import asyncio
import http.client
import json
import math
import os
import signal
import socket
import time
from typing import Literal

import openai
import pydantic
import pytest
from prometheus_client.parser import text_string_to_metric_families

from chairlift import launch
from chairlift.engine.settings import DEFAULT_MODEL
from tests.support.http import connect, fetch
from tests.support.processes import eventually, logged, pid_of

CHAT = [{"role": "user", "content": "Hi"}]
SEEDED = {"max_tokens": 20, "seed": 1}


@pytest.fixture
def api(client):
    with openai.OpenAI(base_url=f"{client.url}/v1", api_key="none", max_retries=0) as api:
        yield api


def test_a_chat_gives_what_the_zeromq_client_gives_whole_and_streamed(api, client):
    options = SEEDED | {"n": 3, "logprobs": True, "top_logprobs": 2, "frequency_penalty": 0.5, "logit_bias": {"97": 3}}
    expected = client.generate(CHAT, **options)
    whole = api.chat.completions.create(model="tiny", messages=CHAT, **options)
    assert [choice.message.content for choice in whole.choices] == [choice.text for choice in expected.choices]
    assert len({choice.text for choice in expected.choices}) == 3
    listed = whole.choices[0].logprobs.content
    assert [token.logprob for token in listed] == expected.logprobs
    assert [top.logprob for top in listed[0].top_logprobs] == [value for _, value in expected.top_logprobs[0]]
    assert whole.usage.total_tokens == expected.usage.prompt_tokens + sum(len(c.token_ids) for c in expected.choices)

    usage = {"include_usage": True}
    *chunks, last = api.chat.completions.create(
        model="tiny", messages=CHAT, stream=True, stream_options=usage, **options
    )
    assert (last.choices, {chunk.object for chunk in chunks}) == ([], {"chat.completion.chunk"})
    drafts = {"completion_tokens_details"}  # They depend on timing.
    assert last.usage.model_dump(exclude=drafts) == whole.usage.model_dump(exclude=drafts)
    for index, choice in enumerate(expected.choices):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert (own[0].delta.role, "".join(each.delta.content for each in own)) == ("assistant", choice.text)
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]


@pytest.mark.parametrize("stream", [False, True])
def test_the_usage_counts_the_drafted_tokens_that_were_accepted_and_rejected(api, client, stream):
    asked = {"model": "tiny", "prompt": "ab" * 40, "max_tokens": 300, "seed": 1, "logit_bias": {"97": 100, "98": 97}}
    for _ in range(10):  # On a busy machine, the scheduler's timings can say for a while that drafts do not pay.
        began = time.time()
        if stream:
            *_, reply = api.completions.create(**asked, stream=True, stream_options={"include_usage": True})
        else:
            reply = api.completions.create(**asked)
        details = reply.usage.completion_tokens_details
        if details.accepted_prediction_tokens:
            break
    accepted, rejected = details.accepted_prediction_tokens, details.rejected_prediction_tokens
    assert 0 < accepted < reply.usage.completion_tokens
    assert rejected > 0

    def logged_counts():
        steps = [step for step in logged(client.info().log, "step") if step["ts"] > began and step.get("drafted")]
        return sum(sum(step["accepted"]) for step in steps), sum(step["drafted"] for step in steps)

    eventually(lambda: logged_counts() == (accepted, accepted + rejected))


async def test_the_async_client_runs_many_streams_at_once(client):
    async def text(seed):
        stream = await api.completions.create(model="tiny", prompt="Hi", max_tokens=30, seed=seed, stream=True)
        return "".join([chunk.choices[0].text async for chunk in stream])

    async with openai.AsyncOpenAI(base_url=f"{client.url}/v1", api_key="none") as api:
        texts = await asyncio.gather(*map(text, range(40)))
    assert texts == [client.generate("Hi", max_tokens=30, seed=seed).text for seed in range(40)]


def test_a_pydantic_model_is_parsed(real_client):
    class Capital(pydantic.BaseModel):
        city: str
        continent: Literal["Europe", "Asia"]

    question = [{"role": "user", "content": "Give the capital of France as JSON."}]
    with openai.OpenAI(base_url=f"{real_client.url}/v1", api_key="none") as api:
        reply = api.chat.completions.parse(
            model=DEFAULT_MODEL, messages=question, response_format=Capital, temperature=0
        )
    assert reply.choices[0].message.parsed == Capital(city="Paris", continent="Europe")


def test_what_real_clients_send_is_accepted(api, client):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "Be kind."}, {"role": "user", "content": parts}]
    reply = api.chat.completions.create(
        model="tiny", messages=messages, max_completion_tokens=5, stop="zzz", temperature=None, tools=None, user="me",
        seed=1, extra_body={"ignore_eos": True, "return_token_ids": True, "chat_template_kwargs": {}, "best_of": 1},
    )  # fmt: skip
    plain = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "a\nb"}]
    expected = client.generate(plain, max_tokens=5, seed=1, ignore_eos=True)
    assert (reply.prompt_token_ids, reply.choices[0].token_ids) == (expected.prompt_token_ids, expected.token_ids)
    assert [model.id for model in api.models.list()] == [api.models.retrieve("tiny").id] == ["tiny"]


@pytest.mark.parametrize("prompts", [["a", "bc"], [[1, 2], [3]]])
def test_a_list_of_prompts_has_its_choices_in_order(api, client, prompts):
    reply = api.completions.create(model="tiny", prompt=prompts, n=2, **SEEDED)
    expected = [choice.text for each in prompts for choice in client.generate(each, n=2, **SEEDED).choices]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))


def test_choices_share_one_prompt_and_usage_reports_cached_tokens(api, client):
    replies = [api.completions.create(model="tiny", prompt=[77] * 100, n=4, **SEEDED) for _ in range(2)]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 96]
    last_choice = int(replies[0].id.split("-")[1]) + 3
    assert eventually(lambda: logged(client.info().log, "request_admitted", request=last_choice, cached_tokens=96))


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt_for_every_choice(api, client, max_tokens):
    reply = api.completions.create(
        model="tiny", prompt=[97, 98, 99], echo=True, logprobs=1, max_tokens=max_tokens, n=2, seed=1
    )
    expected = client.generate([97, 98, 99], prompt_logprobs=True, max_tokens=1).prompt_logprobs
    for choice in reply.choices:
        assert (choice.text[:3], choice.logprobs.tokens[:3]) == ("abc", ["a", "b", "c"])
        assert choice.logprobs.token_logprobs[:3] == [None, *expected]
        assert len(choice.logprobs.top_logprobs) == len(choice.logprobs.text_offset) == 3 + max_tokens


def test_a_stream_ends_with_done(client):
    status, text = fetch(client, "/v1/completions", {"prompt": "Hi", "stream": True, **SEEDED})
    *chunks, done, nothing = text.split("\n\n")
    assert (status, done, nothing) == (200, "data: [DONE]", "")
    assert {json.loads(chunk.removeprefix("data: "))["object"] for chunk in chunks} == {"text_completion"}


@pytest.mark.parametrize(("fields", "status", "param"), [
    ({"temperature": math.nan}, 400, "temperature"), ({"seed": 2**64}, 400, "seed"),
    ({"messages": []}, 400, "messages"),
    ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "messages"), ({"best_of": 2}, 400, "best_of"),
    ({"reasoning_effort": "vast"}, 400, "reasoning_effort"), ({"bad_words": [""]}, 400, "bad_words"),
    ({"prompt_logprobs": 1}, 400, "prompt_logprobs"), ({"allowed_token_ids": [1 << 20]}, 400, "allowed_token_ids"),
    ({"allowed_token_ids": []}, 400, "allowed_token_ids"),
    ({"logprobs": True, "top_logprobs": 101}, 400, "top_logprobs"),
    ({"model": "x"}, 404, "model"),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "dict"}}}}, 400, "response_format"),
    ({"messages": [{"role": "user", "content": "a" * (3 << 20)}]}, 400, "messages"),
], ids=lambda value: ascii(value)[:30])  # fmt: skip
def test_an_invalid_streamed_request_gets_an_error_status_that_names_the_field(client, fields, status, param):
    actual, body = fetch(client, "/v1/chat/completions", {"messages": CHAT, "stream": True} | fields)
    assert (actual, body["error"]["param"], body["error"]["type"]) == (status, param, "invalid_request_error")


def test_a_body_over_the_limit_is_refused_before_it_is_sent(client):
    assert fetch(client, "/v1/completions", b"", **{"Content-Length": str(17 << 20)})[0] == 413


@pytest.mark.parametrize("stream", [False, True])
def test_a_closed_connection_aborts_its_request(client, stream):
    log, connection, length = client.info().log, connect(client), 20_000 + stream
    connection.request(
        "POST",
        "/v1/completions",
        json.dumps({"prompt": "a", "max_tokens": length, "ignore_eos": True, "stream": stream}),
    )
    (encoded,) = eventually(lambda: logged(log, "request_encoded", max_tokens=length))
    connection.close()
    assert eventually(lambda: logged(log, "request_finished", request=encoded["request"], reason="abort"))


@pytest.mark.parametrize(
    "headers", [{"Origin": "https://example.org"}, {"Host": "rebound.example.org:8000"}, {"Origin": "null"}]
)
def test_a_web_page_cannot_drive_the_gateway(client, headers):
    assert fetch(client, "/v1/completions", {"prompt": "Hi"}, **headers)[0] == 403


def test_tokenize_and_detokenize_are_inverses(client):
    tokens = fetch(client, "/tokenize", {"prompt": "山 🚡"})[1]["tokens"]
    assert fetch(client, "/detokenize", {"tokens": tokens[1:]}) == (200, {"prompt": "山 🚡"})
    assert (
        fetch(client, "/tokenize", {"messages": CHAT})[1]["tokens"]
        == client.generate(CHAT, max_tokens=1).prompt_token_ids
    )


def test_health_and_metrics_report_on_the_engine(client):
    def metrics():
        families = text_string_to_metric_families(fetch(client, "/metrics")[1])
        return {sample.name: sample.value for family in families for sample in family.samples}

    assert fetch(client, "/health") == (200, {"healthy": True, "state": "ready"})
    before = metrics()
    client.generate("Hello", max_tokens=7, ignore_eos=True)
    assert metrics()["vllm:prompt_tokens_total"] == before["vllm:prompt_tokens_total"] + 6
    assert metrics()["vllm:time_to_first_token_seconds_count"] == before["vllm:time_to_first_token_seconds_count"] + 1
    eventually(lambda: metrics()["vllm:generation_tokens_total"] >= before["vllm:generation_tokens_total"] + 7)
    eventually(lambda: metrics()["chairlift_kv_cache_held_tokens"] == metrics()["vllm:num_requests_running"] == 0)


def test_hints_that_cannot_change_the_answer_are_ignored(client):
    hints = {
        "request_id": "r", "keep_alive": "5m", "cache_prompt": True, "verbosity": "low", "length_penalty": 1.0,
        "n": 1.0,
        "prediction": {"type": "content", "content": "Hi"}, "bad_words": [], "reasoning_effort": "low", "stop": "",
    }  # fmt: skip
    status, body = fetch(client, "/v1/chat/completions", {"messages": CHAT} | SEEDED | hints)
    assert (status, body["choices"][0]["message"]["content"]) == (200, client.generate(CHAT, **SEEDED).text)


def test_a_prompt_past_the_context_has_openais_error_code(api):
    with pytest.raises(openai.BadRequestError, match=r"prompt is too long.*maximum context length is") as caught:
        api.chat.completions.create(model="tiny", messages=[{"role": "user", "content": "a" * 40_000}])
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("piece", [7, 10_000])
def test_an_offer_to_upgrade_to_http2_is_declined_and_the_request_answered(client, chunked, piece):
    body = json.dumps({"prompt": "Hi"})
    head = "POST /tokenize HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n"
    if chunked:
        request = f"{head}Transfer-Encoding: chunked\r\n\r\n{len(body):x}\r\n{body}\r\n0\r\n\r\n".encode()
    else:
        request = f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()
    host, port = client.url.removeprefix("http://").split(":")
    with socket.create_connection((host, int(port)), timeout=30) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for _ in range(2):
            for start in range(0, len(request), piece):
                connection.sendall(request[start : start + piece])
            (response := http.client.HTTPResponse(connection)).begin()
            assert (response.status, json.loads(response.read())["count"]) == (200, 3)


def test_a_stream_that_waits_is_sent_comments(tiny):
    with launch(tiny, device="cpu", http="127.0.0.1:0") as client:
        executor, connection = pid_of(client.info().log, "executor"), connect(client)
        os.kill(executor, signal.SIGSTOP)
        connection.request("POST", "/v1/completions", json.dumps({"prompt": "Hi", "stream": True}))
        response = connection.getresponse()
        first = response.readline()
        os.kill(executor, signal.SIGCONT)
        assert (first, response.read().endswith(b"data: [DONE]\n\n")) == (b": waiting\n", True)
        connection.close()
