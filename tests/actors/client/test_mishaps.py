"""Clients that are forked, stopped, far behind or cancelled, and how a broken stream resumes."""

import asyncio
import signal
import subprocess
import sys
import time

import psutil
import pytest

from chairlift import Accepted, AsyncClient, Delta, Options, RequestError, Usage, launch
from chairlift.actors.client.inbox import DEFAULT_MAX_UNMERGED, Inbox
from chairlift.engine.api.dialect import OPTION_NAMES
from chairlift.engine.requests.answers import Answer, GivenOptions
from tests.support.http import healthy_neighbour
from tests.support.processes import eventually, logged

FORKING = """
import gc, os, sys
from chairlift import ChairliftError, Client, launch

client = launch(sys.argv[1], device="none")
stream = client.stream("Hi", max_tokens=30_000)
next(stream)
if os.fork() == 0:
    for call in (client.info, lambda: next(client.stream("Hi")), lambda: list(stream)):
        try:
            call()
        except ChairliftError as error:
            print("fork()" in str(error))
    with Client(client.endpoint) as own:
        print(len(own.generate("Hi", max_tokens=3).token_ids))
    if sys.argv[2] == "close":
        client.close()
    del client, stream, call
    gc.collect()
    sys.exit()
os.wait()
stream.close()
print(len(client.generate("Hi", max_tokens=5).token_ids), client.health().healthy)
client.close()
"""
STOPPED = """
import sys
from chairlift import Client

with Client(sys.argv[1], timeout=2) as client:
    stream = client.stream("Hi", max_tokens=20_000)
    tokens = len(next(stream).token_ids)
    print(flush=True)
    print(tokens + sum(len(delta.token_ids) for delta in stream))
"""


def test_the_keywords_that_editors_offer_are_the_options():
    assert GivenOptions.__annotations__.keys() == OPTION_NAMES | {"request_id", "model"}


@pytest.mark.parametrize("ending", ["exit", pytest.param("close", marks=pytest.mark.slow)])
def test_a_forked_child_is_told_to_make_its_own_client_and_leaves_the_parents_engine_alone(tiny, ending):
    output = subprocess.check_output([sys.executable, "-P", "-c", FORKING, tiny, ending], text=True, timeout=120)
    assert output.split() == ["True", "True", "True", "3", "5", "True"]


@pytest.mark.slow
def test_a_stream_goes_on_after_its_client_and_engine_are_stopped_for_longer_than_the_timeout(tiny):
    with launch(tiny, device="none") as engine:
        log = engine.info().log
        with subprocess.Popen([sys.executable, "-P", "-c", STOPPED, engine.endpoint], stdout=subprocess.PIPE) as reader:
            reader.stdout.readline()
            frontend = psutil.Process(engine.pid)
            frontend.suspend()
            time.sleep(0.3)  # The client reads all that there is.
            reader.send_signal(signal.SIGSTOP)
            time.sleep(4)
            assert logged(log, "request_ended") == []
            reader.send_signal(signal.SIGCONT)
            time.sleep(0.3)
            frontend.resume()
            assert reader.stdout.read() == b"20000\n"


@pytest.mark.slow
async def test_eight_thousand_streams_that_are_cancelled_at_once_are_all_aborted(tiny):
    with launch(tiny, device="cpu", max_num_seqs=2) as engine:
        log = engine.info().log
        options = {"max_tokens": 3000, "ignore_eos": True, "seed": 1}
        expected = engine.generate("Hi", **options).token_ids
        neighbour = engine.stream("Hi", **options)
        async with AsyncClient(engine.endpoint) as client:
            streams = [client.events("a", max_tokens=30_000, ignore_eos=True) for _ in range(8000)]
            first = next(neighbour)
            await asyncio.gather(*map(anext, streams))
            await asyncio.gather(*(stream.aclose() for stream in streams))
            eventually(lambda: len(logged(log, "request_ended")) == 8002)
        assert len(logged(log, "request_ended", reason="abort")) > 7990  # A few had the time to finish.
        assert [token for delta in (first, *neighbour) for token in delta.token_ids] == expected
        assert len(logged(log, "actor_started", actor="scheduler")) == 1


def test_many_prompts_share_one_copy_of_a_large_option(client):
    option = {"choice": [f"v{number}" for number in range(1000)]}
    with healthy_neighbour(client):
        results = client.generate_many(["a"] * 5, structured_outputs=option, max_tokens=1)
    assert results[0].options.structured_outputs == option
    assert len({id(result.options.structured_outputs) for result in results}) == 1


def test_a_resume_counts_the_tokens_of_choices_that_had_finished(client):
    options = {"n": 2, "max_tokens": 10, "ignore_eos": True, "seed": 1}
    whole = client.generate("Hi", **options)
    finished, unfinished = (choice.token_ids for choice in whole.choices)
    answer = Answer(options)
    answer.record(Accepted(0, 1, [], Options(**options)))
    answer.record(Delta(0, "", finished, index=0, finish_reason="length"))
    answer.record(Delta(0, "", unfinished[:4], index=1))
    with pytest.raises(RequestError) as caught:
        answer.record(RequestError("Gone.", "unavailable").as_event(0))
    assert caught.value.resume["resume"] == [10, unfinished[:4]]

    deltas = list(client.stream("Hi", **caught.value.resume))
    assert [token for delta in deltas for token in delta.token_ids] == unfinished[4:]
    assert deltas[-1].usage.completion_tokens == whole.usage.completion_tokens == 20


async def test_deltas_merge_only_once_their_reader_is_far_behind():
    inbox = Inbox()
    for token in range(100):
        inbox.put(Delta(0, "", [token]))
    inbox.put(Delta(0, "", [100], finish_reason="length", usage=Usage(1, 101)))
    expected = [*([token] for token in range(DEFAULT_MAX_UNMERGED)), list(range(DEFAULT_MAX_UNMERGED, 100)), [100]]
    assert [(await inbox.get()).token_ids for _ in expected] == expected

    for token in range(2):
        inbox.put(Delta(0, "", [token]))
    assert [(await inbox.get()).token_ids for _ in range(2)] == [[0], [1]]
