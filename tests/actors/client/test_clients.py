import asyncio
import functools
import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from chairlift import AsyncClient, Client, Completion, RequestError
from tests.support.checkpoints import END
from tests.support.processes import eventually, logged

SEEDED = {"max_tokens": 40, "seed": 1, "ignore_eos": True, "logprobs": True}
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}


def test_a_stream_joins_to_the_whole_answer(client):
    deltas, whole = list(client.stream("Hello", **SEEDED)), client.generate("Hello", **SEEDED)
    assert "".join(delta.text for delta in deltas) == whole.text
    assert [token for delta in deltas for token in delta.token_ids] == whole.token_ids
    assert [value for delta in deltas for value in delta.logprobs] == whole.logprobs
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + ["length"]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (6, 40)


def test_a_result_reports_the_seed_that_reproduces_it_and_resumes_it(client):
    first, second = (client.generate("Hello", max_tokens=30, ignore_eos=True) for _ in range(2))
    assert first.token_ids != second.token_ids
    resumed = first.prompt_token_ids + first.token_ids[:10]
    assert (
        client.generate(resumed, max_tokens=20, ignore_eos=True, seed=first.options.seed).token_ids
        == first.token_ids[10:]
    )


def test_an_end_token_a_stop_id_and_a_stop_string_each_end_a_request(client):
    whole = client.generate("Hello", seed=1, max_tokens=3000, ignore_eos=True)
    letter = next(token for token in whole.token_ids[5:] if chr(token).isalpha() and token < 128)
    for options, last in (({}, END), ({"stop_token_ids": [letter]}, letter), ({"stop": chr(letter)}, letter)):
        result = client.generate("Hello", seed=1, ignore_eos=bool(options), **options)
        assert (result.token_ids, result.finish_reason) == (whole.token_ids[: whole.token_ids.index(last) + 1], "stop")
        assert last == END or result.text == whole.text.partition(chr(letter))[0]


@pytest.mark.parametrize(("field", "value"), [
    ("seed", 2**64), ("temperature", math.nan), ("temperature", math.inf), ("temperature", -1), ("top_p", -0.1),
    ("top_p", math.nan), ("min_p", 2), ("top_k", 1.5), ("max_tokens", 0), ("max_tokens", "5"), ("stop", [1]),
    ("stop", "\ud800"), ("stop_token_ids", [-1]), ("stop_token_ids", [300]), ("temprature", 1), ("priority", object()),
    ("prompt", ""), ("prompt", []), ("prompt", "\ud800"), ("prompt", [-1]), ("prompt", [300]), ("prompt", None),
    ("prompt", [1, {"role": "user", "content": "a"}]), ("prompt", [{"role": "user"}]), ("prompt", [1] * 32_768),
    ("prompt", "a" * (17 << 20)), ("prompt", "a" * (9 << 20)), ("repetition_penalty", 0), ("n", 129), ("n", "2"),
    ("presence_penalty", math.nan), ("logit_bias", {300: 1}), ("logit_bias", {1: math.inf}), ("top_logprobs", 2),
    ("min_tokens", 10**6), ("deadline_seconds", -1), ("resume", [300]), ("tools", [{"name": "f"}]),
    ("tool_choice", "required"), ("response_format", {"type": "yaml"}), ("structured_outputs", {"regex": "("}),
    ("structured_outputs", {"json": {"type": "wrong"}}), ("structured_outputs", {"json": {"enum": list(range(10**5))}}),
    ("chat_template_kwargs", functools.reduce(lambda inner, _: {"a": inner}, range(70), {})),
    ("prompt", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]),
], ids=lambda value: ascii(value)[:20])  # fmt: skip
def test_an_invalid_request_names_its_field_and_its_neighbour_is_unchanged(client, field, value):
    expected, stream = client.generate("Hello", **SEEDED), client.stream("Hello", **SEEDED)
    first = next(stream)
    with pytest.raises(RequestError, match=f"^{field}: ") as caught:
        client.generate(**{"prompt": "Hi", field: value})
    code = (
        "too_large"
        if (field != "prompt" and len(ascii(value)) > 1 << 18) or len(ascii(value)) > 16 << 20
        else "invalid_request"
    )
    assert (caught.value.field, caught.value.code, caught.value.retry) == (field, code, False)
    assert [token for delta in (first, *stream) for token in delta.token_ids] == expected.token_ids


def test_generate_many_keeps_the_order_and_the_other_results(client):
    prompts = ["a", "", np.array([1, 2, 3]), [{"role": "user", "content": "Hi"}]]
    results = client.generate_many(prompts, [{}, {}, {"max_tokens": 5}, {}], max_tokens=2, ignore_eos=True)
    assert [len(each.token_ids) if isinstance(each, Completion) else each.field for each in results] == [
        2,
        "prompt",
        5,
        2,
    ]


def test_threads_share_a_client(client):
    def ask(seed):
        return [token for delta in client.stream("Hi", max_tokens=20, seed=seed % 2) for token in delta.token_ids]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(16))) == [ask(0), ask(1)] * 8


def aborts(client):
    return len(logged(client.info().log, "request_finished", reason="abort"))


def test_leaving_a_stream_aborts_its_request(client):
    before = aborts(client)
    for _ in client.stream("Hi", **ENDLESS):
        break
    assert eventually(lambda: aborts(client) > before)


async def test_a_cancelled_call_aborts_its_request(client):
    before = aborts(client)
    async with AsyncClient(client.endpoint) as other:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(other.generate("Hi", **ENDLESS), 0.3)
        assert eventually(lambda: aborts(client) > before)


async def test_three_thousand_streams_share_one_socket(client):
    async def count(number):
        stream = other.stream([number % 256], max_tokens=1 + number % 5, ignore_eos=True)
        return sum([len(delta.token_ids) async for delta in stream])

    async with AsyncClient(client.endpoint) as other:
        assert await asyncio.gather(*map(count, range(3000))) == [1 + number % 5 for number in range(3000)]


def test_with_no_engine_or_after_closing_a_call_fails_clearly(tmp_path):
    with Client(f"ipc://{tmp_path}/nobody", timeout=0.2) as client, pytest.raises(RequestError, match="No engine"):
        client.generate("Hi")
    with pytest.raises(RequestError, match="closed"):
        next(client.stream("Hi"))


def test_the_log_holds_no_text(client):
    result = client.generate("my secret prompt", stop="my secret stop", max_tokens=3)
    eventually(lambda: logged(client.info().log, "request_ended", request=result.request))
    with open(client.info().log) as log:  # noqa: PTH123
        assert "secret" not in log.read()


def test_the_client_and_the_command_line_import_no_torch():
    code = "import sys, chairlift.bin.main; print({'torch', 'numba', 'tokenizers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "set()\n"


def test_the_engine_says_which_kernels_it_chose(client):
    assert re.fullmatch(r".+ on \d+ threads, products in float32 \(\w+\)", client.info().kernels)
