"""Valid requests, spoilt at random: in their values, and in their bytes."""

import contextlib
import copy
import json
import math
import random
import re
from collections import Counter, defaultdict

import msgpack
import pytest
import zmq

from chairlift import Options, launch
from tests.soak.conftest import slow_unless_soaking
from tests.support.http import connect, fetch
from tests.support.pooling import save_pooling_model
from tests.support.processes import logged

SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "enum": ["x"]}}, "required": ["a"]}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]}, {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "ok"},
]  # fmt: skip
OPTIONS = [
    {"temperature": 0.5, "top_k": 3, "seed": 1, "stop": ["a"], "logit_bias": {"3": 1}, "n": 2, "stop_token_ids": [1]},
    {"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}], "tool_choice": "required"},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}, "logprobs": True},
    {"structured_outputs": {"choice": ["a", "b"]}, "chat_template_kwargs": {"a": 1}, "resume": [97]},
    {"structured_outputs": {"regex": "a+"}, "deadline_seconds": 5, "cache_salt": "s", "repetition_penalty": 1.1},
]
TEXT = {"type": "text", "text": "Hi"}
FUNCTION = {"type": "function", "name": "f", "parameters": SCHEMA}
CUSTOM = {"type": "custom", "name": "g", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
RESPONSES_BODY = {
    "instructions": "Be",
    "input": [
        {"role": "user", "content": [TEXT | {"type": "input_text"}]},
        {"type": "reasoning", "summary": [TEXT], "content": [TEXT]},
        {"type": "function_call", "call_id": "c", "name": "f", "namespace": "n", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "d", "name": "g", "input": "a"},
        {"type": "function_call_output", "call_id": "c", "output": [TEXT]},
    ],
    "tools": [CUSTOM, {"type": "namespace", "name": "n", "description": "N", "tools": [FUNCTION]}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "g"}]},
    "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
    "reasoning": {"effort": "low"},
    "metadata": {"a": "b"},
}
REFERENCE = {"type": "tool_reference", "tool_name": "f"}
ADDITION = {"type": "tool_addition", "tool": {"definition": {"name": "g", "input_schema": SCHEMA}}}
MESSAGES_BODY = {
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, TEXT]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": "x"}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [TEXT, REFERENCE]}]},
        {"role": "system", "content": [ADDITION]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA, "defer_loading": True}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled", "budget_tokens": 1},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    "stop_sequences": ["a"],
}
EMBEDDINGS_BODY = {"encoding_format": "base64", "dimensions": 8, "instruction": "a", "truncate_prompt_tokens": 9}
RERANK_BODY = {"query": "Hi", "documents": ["a", {"text": "f"}], "top_n": 1, "return_documents": True}
ODD = [None, True, 0, -1, 1, 300, 2**31, 2**63, 2**64 - 1, 1e-300, 1e308, math.nan, -math.inf, "", "\0",
       "山" * 300, [], {},
       [[]], [None], {"": None}, [1, "a"], {"$ref": "#"}, "null"]  # fmt: skip
NAMES = [*Options.__struct_fields__, "resume", "echo", "stream", "type", "id", "prompt", "content", "tenant"]


def spoil(value, dice):
    """Change, add or drop something, at any depth."""
    value = node = copy.deepcopy(value)
    while True:
        key = dice.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and dice.random() < 0.8):
            break
        node = node[key]
    action = dice.random()
    if action < 0.15:
        del node[key]
    else:
        node[dice.choice(NAMES) if action < 0.4 and isinstance(node, dict) else key] = dice.choice(ODD)
    return value


def spoil_bytes(data, dice):
    if dice.random() < 0.7:
        return data
    place = dice.randrange(len(data))
    return data[:place] + dice.choice([b"", dice.randbytes(dice.randint(1, 3)) + data[place + 1 :], b"[\x91" * 3000])


@contextlib.contextmanager
def without_deaths(models):
    with launch(models, device="cpu", http="127.0.0.1:0", max_model_len=64) as client:
        yield client
        log = client.info().log
    assert logged(log, "actor_died") + logged(log, "gateway_died") == []


@pytest.fixture(scope="module")
def engine(tiny):
    with without_deaths(tiny) as client:
        yield client
        assert len(client.generate("Hi", max_tokens=2, ignore_eos=True).token_ids) == 2


def test_each_malformed_message_gets_one_final_event(engine, size):
    dice, outcomes = random.Random(0), Counter()
    with zmq.Context.instance().socket(zmq.DEALER) as socket:
        socket.rcvtimeo, socket.linger = 20_000, 0
        socket.connect(engine.endpoint)
        for id in range(size(1500, 50_000)):
            command = {
                "type": dice.choice(["generate"] * 9 + ["tokenize"]),
                "id": id,
                "prompt": dice.choice(["Hi", [1], MESSAGES]),
            }
            command["options"] = dice.choice(OPTIONS) | {"max_tokens": 2}
            socket.send(spoil_bytes(msgpack.packb(spoil(command, dice)), dice))
            finals = []
            while not finals:
                events = msgpack.unpackb(socket.recv(), strict_map_key=False)
                finals = [event for event in events if event["type"] in ("error", "tokens") or "usage" in event]
            (final,) = finals
            outcomes[final.get("code", "served")] += 1
    print(f"\nZeroMQ messages: {dict(outcomes)}")
    assert set(outcomes) - {"deadline", "too_large"} == {"served", "invalid_request"}


def completion_body(dice):
    routes = {
        "/v1/chat/completions": {"messages": MESSAGES, "stream": True, "stream_options": {"include_usage": True}},
        "/v1/completions": {"prompt": [[1, 2], [3]], "echo": True, "logprobs": 1},
    }
    if dice.random() < 0.1:
        tokenize = {"messages": MESSAGES, "tools": OPTIONS[1]["tools"]}
        return dice.choice([("/tokenize", tokenize), ("/detokenize", {"tokens": [1]})])
    path, body = dice.choice(list(routes.items()))
    return path, body | dice.choice(OPTIONS) | {"max_tokens": 2, "truncate_prompt_tokens": 50}


def agent_body(dice):
    routes = {
        "/v1/responses": RESPONSES_BODY,
        "/v1/messages": MESSAGES_BODY,
        "/v1/messages/count_tokens": MESSAGES_BODY,
    }
    path, body = dice.choice(list(routes.items()))
    return path, body | {"max_tokens": 2, "truncate_prompt_tokens": 50, "stream": dice.random() < 0.5}


def pooling_body(dice):
    if dice.random() < 0.2:
        return "/score", {
            "model": "bert-cross",
            "queries": ["Hi", "a"],
            "documents": ["a", "f"],
            "max_tokens_per_query": 1,
        }
    if dice.random() < 0.2:
        return "/v2/embed", {"texts": ["Hi"], "input_type": "query", "embedding_types": ["binary"], "truncate": "START"}
    if dice.random() < 0.5:
        texts = dice.choice(["Hi", ["Hi", "a"], [1, 2], [[1, 2], [3]]])
        return "/v1/embeddings", EMBEDDINGS_BODY | {"model": "bert-mean", "input": texts}
    truncation = dice.choice([{}, {"truncation": True}, {"max_tokens_per_doc": 9}])
    return "/v1/rerank", RERANK_BODY | truncation | {"model": dice.choice(["bert-cross", "qwen3-yes-no"])}


def check_spoilt_bodies(engine, valid_body, count):
    dice = random.Random(0)
    statuses = defaultdict(Counter)
    connection = connect(engine)
    for _ in range(count):
        path, body = valid_body(dice)
        text = json.dumps(spoil(body, dice))
        if dice.random() < 0.05:
            text = text.replace(dice.choice(['"Hi"', '"f"', '"a"', '"type"', '"low"']), '"\\ud800"', 1)
        connection.request("POST", path, data := spoil_bytes(text.encode(), dice))
        response = connection.getresponse()
        assert (response.status < 500, re.search(rb'"(server|api)_error"', response.read())) == (True, None), data
        statuses[path][response.status] += 1
    connection.close()
    for path, counts in statuses.items():
        print(f"\n{path}: {dict(counts)}", end="")
        assert counts[200] > 0 < counts[400], path
    assert fetch(engine, "/health")[0] == 200


@pytest.mark.parametrize(("valid_body", "count"), [(completion_body, 1500), (agent_body, 500)])
def test_no_malformed_body_gets_a_server_error(engine, size, valid_body, count):
    check_spoilt_bodies(engine, valid_body, size(count, 50_000))


@slow_unless_soaking
def test_no_malformed_body_for_an_embedder_or_a_reranker_gets_a_server_error(tmp_path, size):
    names = ("bert-mean", "bert-cross", "qwen3-yes-no")
    models = [{"model": save_pooling_model(name, tmp_path / name), "served_model_name": name} for name in names]
    with without_deaths(models) as engine:
        check_spoilt_bodies(engine, pooling_body, size(1500, 50_000))
