"""Heavy, faulty and unlucky requests, each beside a healthy tenant's streams."""

import asyncio
import contextlib
import os
import resource
import signal
import socket
from pathlib import Path

import msgpack
import psutil
import pytest
import zmq

from chairlift import AsyncClient, Client, RequestError, launch
from chairlift.actors.runtime.keys import add_key
from tests.support.checkpoints import TEMPLATE, save_checkpoint
from tests.support.http import fetch
from tests.support.neighbour import deaths, healthy_streams
from tests.support.processes import FAULTS, eventually, logged, pid_of, run_isolated, serving

LOOPBACK = {"bind": "tcp://127.0.0.1:*", "http": "127.0.0.1:0", "device": "cpu"}
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine(tiny):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(FAULTS), prepend=os.pathsep)
        client = launch(tiny, max_queued_tokens=200_000, max_queued_requests=20_000, threads=1, **LOOPBACK)
    with client:
        yield client


def metric(engine, name):
    lines = engine.health(metrics=True).metrics.splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))


def memory_of_actors(engine):
    frontend = psutil.Process(engine.pid)
    return sum(process.memory_info().rss for process in (frontend, *frontend.children()))


@pytest.mark.parametrize("actor", ["TOKENIZER", "SCHEDULER", "EXECUTOR", "DETOKENIZER"])
def test_an_exception_in_handling_a_request_fails_it_and_restarts_nothing(engine, actor):
    with healthy_streams(engine):
        failed = engine.generate_many(["a"] * 3, cache_salt=f"RAISE IN THE {actor}", structured_outputs={"regex": "a"})
    assert [(error.code, actor.lower() in str(error)) for error in failed] == [("internal", True)] * 3


@pytest.mark.parametrize(
    "actor",
    ["TOKENIZER", "DETOKENIZER", *(pytest.param(each, marks=pytest.mark.slow) for each in ("SCHEDULER", "EXECUTOR"))],
)
def test_three_requests_that_each_kill_an_actor_fail_and_the_others_finish(engine, actor):
    each = [{"cache_salt": f"DIE IN THE {actor}"}, {}] * 3
    with healthy_streams(engine, restarts=True):
        results = engine.generate_many(["Hi"] * 6, each, max_tokens=5, ignore_eos=True)
    assert [(error.code, error.retry) for error in results[::2]] == [("internal", False)] * 3
    assert [len(result.token_ids) for result in results[1::2]] == [5] * 3


async def test_a_prompt_counts_once_for_all_its_choices(engine):
    async with AsyncClient(engine.endpoint) as noisy:
        events = noisy.events([5] * 30_000, n=128, max_tokens=1, priority=100)
        await anext(events)
        with healthy_streams(engine):  # Counted for each choice, it would be 19 times the engine's limit.
            await events.aclose()


def test_a_request_that_can_never_fit_is_too_large(tiny):
    with launch(tiny, device="none", max_queued_requests=8, max_queued_tokens=100, http="127.0.0.1:0") as small:
        for prompt, options in (("a" * 101, {}), ("a", {"n": 9})):
            with pytest.raises(RequestError, match="The request needs") as caught:
                small.generate(prompt, max_tokens=1, **options)
            assert (caught.value.code, caught.value.retry) == ("too_large", False)
            assert fetch(small, "/v1/completions", {"prompt": prompt, **options})[0] == 413
        assert len(small.generate("a" * 90, n=8, max_tokens=1).choices) == 8


def test_equal_options_are_held_once(engine):
    schema = {"enum": [f"value {number}" for number in range(15_000)]}
    body = {"prompt": ["a"] * 200, "max_tokens": 1, "structured_outputs": {"json": schema}}
    assert fetch(engine, "/v1/completions", body | {"prompt": "a"})[0] == 200
    before = memory_of_actors(engine)
    with healthy_streams(engine):
        status, reply = fetch(engine, "/v1/completions", body)
    assert (status, len(reply["choices"])) == (200, 200)
    assert memory_of_actors(engine) - before < 100 << 20


def test_hundreds_of_different_grammars_are_each_obeyed(engine):
    each = [{"structured_outputs": {"choice": [str(number)]}} for number in range(600)]
    with healthy_streams(engine):
        results = engine.generate_many(["a"] * 600, each)
    assert [result.text for result in results] == list(map(str, range(600)))


def test_long_stops_that_the_output_nearly_matches_are_watched_for_all_choices(engine):
    stops = ["a" * (999 - number) + "b" + "a" * number for number in range(64)]
    with healthy_streams(engine):
        result = engine.generate("a", n=32, stop=stops, logit_bias={ord("a"): 100}, max_tokens=1100)
    assert {choice.text for choice in result.choices} == {"a" * 1100}


async def test_thousands_of_streams_are_aborted_when_their_connection_closes(engine):
    context = zmq.Context.instance()
    with healthy_streams(engine):
        with context.socket(zmq.DEALER) as noisy:
            noisy.connect(engine.endpoint)
            for id in range(8000):
                options = ENDLESS | {"priority": 100}
                noisy.send(msgpack.packb({"type": "generate", "id": id, "prompt": [1], "options": options}))
            await asyncio.to_thread(eventually, lambda: metric(engine, "num_requests_waiting") > 7900, 120)
        eventually(lambda: metric(engine, "num_requests_waiting") + metric(engine, "num_requests_running") <= 1, 60)


@pytest.mark.parametrize("size", [17 << 20, (64 << 20) + 1], ids=["too many values", "too many bytes"])
def test_a_message_of_many_frames_is_refused_and_one_frame_past_the_limit_closes_the_connection(engine, size):
    with healthy_streams(engine), zmq.Context.instance().socket(zmq.DEALER) as noisy:
        noisy.linger = 0
        disconnects = noisy.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        noisy.connect(engine.endpoint)
        noisy.send_multipart([bytes(15 << 20)] * 4)
        assert noisy.poll(30_000)
        assert "one frame" in msgpack.unpackb(noisy.recv())[0]["message"]
        noisy.send(bytes(size))
        assert disconnects.poll(30_000)
        noisy.disable_monitor()
        disconnects.close()


@pytest.mark.slow
def test_a_client_that_never_reads_its_large_replies_is_dropped_at_a_bound(engine):
    options = {"max_tokens": 1, "chat_template_kwargs": {"padding": "a" * (4 << 20)}}
    with healthy_streams(engine), zmq.Context.instance().socket(zmq.DEALER) as noisy:
        noisy.rcvhwm = 1
        noisy.rcvtimeo = 30_000
        noisy.connect(engine.endpoint)
        noisy.send(msgpack.packb({"type": "generate", "id": "live", "prompt": [1], "options": ENDLESS}))
        for id in range(60):
            noisy.send(msgpack.packb({"type": "generate", "id": id, "prompt": [1], "options": options}))
        eventually(lambda: logged(engine.info().log, "request_ended", reason="overloaded"), 60)
        while not (errors := [event for event in msgpack.unpackb(noisy.recv()) if event["type"] == "error"]):
            pass
    assert (errors[0]["id"], "backlog is full" in errors[0]["message"]) == (None, True)


def test_a_resumed_request_reports_all_its_tokens_and_a_prompt_hits_the_cache_only_once(engine):
    prompt = list(range(70))
    options = {"n": 3, "seed": 1, "max_tokens": 40, "ignore_eos": True}
    whole = engine.generate(prompt, **options)
    before = metric(engine, "prefix_cache_hits_total")
    assert engine.generate(prompt, **options).usage.cached_tokens == 64
    assert metric(engine, "prefix_cache_hits_total") - before == 64
    resume = [40, whole.choices[1].token_ids[:39], whole.choices[2].token_ids[:5]]
    usage = engine.generate(prompt, resume=resume, **options).usage
    assert (usage.completion_tokens, usage.cached_tokens) == (120, 70)


def test_a_recurrent_model_finds_a_system_prompt_in_the_second_chat(tmp_path):
    layers = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
    with launch(save_checkpoint(tmp_path, "qwen3_5_text", **layers), device="cpu") as client:
        chats = [[{"role": "system", "content": "s" * 100}, {"role": "user", "content": each * 80}] for each in "ab"]
        assert [client.generate(chat, max_tokens=1).usage.cached_tokens for chat in chats] == [0, 96]


def test_serving_and_recovery_go_on_when_the_operators_files_are_gone(tiny, tmp_path):
    key = add_key(tmp_path / "keys.json", "one")
    files = {"keys": tmp_path / "keys.json", "chat_template": tmp_path / "template.jinja"}
    files["chat_template"].write_text(TEMPLATE)
    with launch(tiny, **files, **LOOPBACK) as engine, healthy_streams(engine, key, restarts=True):
        for file in files.values():
            file.unlink()
        log = engine.info().log
        for count, actor in enumerate(("gateway", "detokenizer", "tokenizer", "scheduler"), 1):
            pid = pid_of(log, actor)
            os.kill(pid, signal.SIGKILL)
            eventually(lambda count=count: len(deaths(engine)) == count)
            assert fetch(engine, "/v1/completions", {"prompt": "Hi"}, Authorization=f"Bearer {key}")[0] == 200
        assert fetch(engine, "/v1/completions", {"prompt": "Hi"})[0] == 401
        with Client(engine.endpoint) as keyless, pytest.raises(RequestError, match="needs a key"):
            keyless.generate("Hi")


def test_idle_connections_cannot_take_the_descriptors_that_a_restart_needs(tiny, tmp_path):
    def limit_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    arguments = (tiny, "--bind", "tcp://127.0.0.1:*", "--device", "none", "--log", tmp_path / "log")
    with serving(*arguments, preexec_fn=limit_descriptors) as (_, endpoint), Client(endpoint) as client:
        stream = client.stream("Hi", **ENDLESS)
        first = next(stream)
        address = ("127.0.0.1", int(endpoint.rpartition(":")[2]))
        with contextlib.ExitStack() as stack:
            idle = [stack.enter_context(socket.create_connection(address, timeout=30)) for _ in range(400)]
            while idle[-1].recv(100):  # The last one is hung up on.
                pass
            os.kill(pid_of(tmp_path / "log", "scheduler"), signal.SIGKILL)
            assert len(first.token_ids) + sum(len(delta.token_ids) for delta in stream) == 30_000
            assert len(client.generate("Hi", max_tokens=3).token_ids) == 3
        assert len(logged(tmp_path / "log", "engine_ready")) == 2
        with Client(endpoint) as newcomer:
            eventually(lambda: is_served(newcomer))


def is_served(client):
    with contextlib.suppress(RequestError):
        return client.generate("Hi", max_tokens=1)
    return None


@pytest.mark.slow
def test_a_client_whose_host_vanishes_has_its_work_stopped_and_a_paused_one_does_not(tiny, tmp_path):
    run_isolated(Path(__file__).with_name("vanishing_host.py"), tiny, tmp_path)
