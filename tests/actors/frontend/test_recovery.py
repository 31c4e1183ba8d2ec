import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from chairlift import Client, RequestError, launch
from tests.support.http import fetch
from tests.support.processes import eventually, logged, pid_of, serving

LONG = {"max_tokens": 2000, "seed": 1, "ignore_eos": True, "logprobs": True, "presence_penalty": 0.5, "stop": "zzzz"}
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine(tiny):
    # Drafts from an earlier twin could end a stream before the kill.
    with launch(tiny, device="cpu", http="127.0.0.1:0", hang_seconds=3, share_outputs="none") as client:
        yield client


def signal_actor(client, actor, number=signal.SIGKILL):
    os.kill(pid_of(client.info().log, actor), number)


def joined(first, rest):
    for delta in rest:
        first.extend(delta)
    return first.text, first.token_ids, first.logprobs, first.usage.completion_tokens


@pytest.mark.parametrize(("actor", "number"), [
    *((actor, signal.SIGKILL) for actor in ("tokenizer", "scheduler", "executor", "detokenizer")),
    ("scheduler", signal.SIGSTOP), pytest.param("executor", signal.SIGSTOP, marks=pytest.mark.slow),
])  # fmt: skip
def test_a_stream_goes_on_unchanged_when_an_actor_dies_or_hangs(engine, actor, number):
    log = engine.info().log
    expected = engine.generate("Hello", **LONG)
    pid = pid_of(log, actor)
    epochs = len(logged(log, "engine_ready"))
    stream = engine.stream("Hello", **LONG)
    first = next(stream)
    os.kill(pid, number)
    if number == signal.SIGSTOP:  # The signal takes a moment to arrive.
        eventually(lambda: fetch(engine, "/health")[0] == 503)
    assert joined(first, stream) == (expected.text, expected.token_ids, expected.logprobs, 2000)
    again = engine.generate("Hello", **LONG)
    assert again.token_ids == expected.token_ids
    assert pid_of(log, actor) != pid
    assert fetch(engine, "/health")[0] == 200
    eventually(lambda: logged(log, "request_ended", request=again.request))
    (ended,) = logged(log, "request_ended", request=expected.request + 1)
    died = logged(log, "actor_died", name=actor)[-1]["ts"]
    assert died < ended["ts"]
    restarts = 0 if actor.endswith("tokenizer") else 1
    assert len(logged(log, "engine_ready")) == epochs + restarts
    admissions = logged(log, "request_admitted", request=expected.request + 1)
    assert len([each for each in admissions if each["ts"] > died]) == restarts


def test_the_gateway_is_restarted_and_other_streams_do_not_notice(engine):
    epochs = len(logged(engine.info().log, "engine_ready"))
    signal_actor(engine, "gateway")
    assert eventually(lambda: logged(engine.info().log, "gateway_died"))
    assert fetch(engine, "/v1/completions", {"prompt": "Hi"})[0] == 200
    assert len(logged(engine.info().log, "engine_ready")) == epochs


@pytest.mark.slow
def test_a_step_that_is_merely_long_is_not_taken_for_a_hang():
    with launch(device="cpu", hang_seconds=1, max_num_batched_tokens=8192, threads=1) as client:
        log = client.info().log
        for token, length in enumerate((1000, 2000, 4000, 8000), 100):  # Until one is long enough for this machine.
            client.generate([token] * length, max_tokens=1)
            (step,) = eventually(lambda length=length: logged(log, "step", tokens=length))
            if step["seconds"] > 2:
                break
        assert step["seconds"] > 2
        assert logged(log, "actor_died") == []


def test_no_stream_goes_on_with_other_weights_and_it_can_resume_on_another_engine(tiny, tmp_path, engine):
    folder, log = shutil.copytree(tiny, tmp_path / "model"), tmp_path / "log"
    options = LONG | {"seed": None, "n": 2}
    with (
        serving(folder, "--bind", "tcp://127.0.0.1:*", "--log", log) as (_, endpoint),
        Client(endpoint) as client,
    ):
        stream = client.stream("Hello", **options)
        deltas = [next(stream)]
        (folder / "model.safetensors").touch()
        os.kill(pid_of(log, "executor"), signal.SIGKILL)
        with pytest.raises(RequestError, match="files have changed") as caught:
            deltas.extend(stream)
        assert client.health().state == "failed"
    deltas += engine.stream("Hello", **caught.value.resume)
    expected = engine.generate("Hello", **options | {"seed": caught.value.resume["seed"]})
    for index, choice in enumerate(expected.choices):
        assert "".join(delta.text for delta in deltas if delta.index == index) == choice.text
    assert deltas[-1].usage.completion_tokens == 4000


def test_if_restarts_keep_failing_every_client_is_told_and_the_server_exits(tiny, tmp_path):
    with serving(tiny, "--bind", "tcp://127.0.0.1:*", "--log", tmp_path / "log") as (process, endpoint):
        parent, others = (
            psutil.Process(process.pid),
            {pid_of(tmp_path / "log", name) for name in ("tokenizer", "scheduler", "detokenizer")},
        )
        with Client(endpoint) as client, ThreadPoolExecutor() as pool:
            stream = client.stream("Hi", **ENDLESS)
            next(stream)
            reading = pool.submit(list, stream)
            while not reading.done():
                for child in [child for child in parent.children() if child.pid not in others]:
                    child.kill()
                time.sleep(0.1)
            with pytest.raises(RequestError, match="restarts in a row"):
                reading.result()
        assert process.wait(20) == 1


@pytest.mark.parametrize("signals", [1, 2])
def test_sigterm_lets_live_requests_finish_and_a_second_does_not_wait(tiny, signals):
    with launch(tiny, device="cpu", http="127.0.0.1:0") as client:
        stream = client.stream("Hello", **LONG | {"max_tokens": 3000 * signals**3})
        first = next(stream)
        os.kill(client.pid, signal.SIGTERM)
        eventually(lambda: not client.health().healthy)
        assert fetch(client, "/v1/completions", {"prompt": "Hi"})[0] == 503
        if signals == 1:
            assert joined(first, stream)[-1] == 3000
        else:
            os.kill(client.pid, signal.SIGTERM)
            with pytest.raises(RequestError, match="has stopped"):
                list(stream)
