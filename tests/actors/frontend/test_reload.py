"""SIGHUP, and what the server says of itself meanwhile."""

import contextlib
import json
import os
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

from chairlift import Client, launch
from tests.support.checkpoints import save_checkpoint
from tests.support.http import chunks_of, fetch, streamed_ids
from tests.support.processes import FAULTS, eventually, logged, serving

pytestmark = pytest.mark.slow

LONG = {"max_tokens": 3000, "seed": 1, "ignore_eos": True}
OUTCOMES = ("reload_done", "reload_failed", "reload_unchanged")


def is_actor(process, name):
    with contextlib.suppress(psutil.NoSuchProcess):  # One of an old engine's has just ended.
        return name in process.cmdline()
    return False


class Server:
    def __init__(self, folder, settings):
        self.config = folder / "config.yaml"
        self.log = folder / "log"
        self.switches = folder / "switches"
        self._settings = {
            "bind": "tcp://127.0.0.1:*",
            "port": 0,
            "log": str(self.log),
            "threads": 1,
            "hang-seconds": 600,
            "share-outputs": "none",  # Drafts from an earlier twin could end a stream before it is held.
        } | settings

    @contextlib.contextmanager
    def running(self, **variables):
        self.configure()
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        with serving("--config", self.config, "--no-log-requests", wait=False, env=environment) as (self.process, _):
            _, _, endpoint, _, url = self.process.stdout.readline().split()
            self.url = url.removesuffix("/v1")
            with Client(endpoint) as self.client:
                yield self
            self.process.terminate()
            assert self.process.wait(30) == 0

    def running_with_switches(self, **variables):
        """While a file exists in `self.switches`, the fault of that name is on. See tests/support/faults."""
        self.switches.mkdir()
        path = os.pathsep.join([str(FAULTS), *filter(None, [os.environ.get("PYTHONPATH")])])
        return self.running(PYTHONPATH=path, FAULT_SWITCHES=self.switches, **variables)

    def actors(self, name):
        """The oldest first."""
        children = [each for each in psutil.Process(self.process.pid).children() if is_actor(each, name)]
        return sorted(children, key=psutil.Process.create_time)

    def configure(self, **changes):
        self.config.write_text(yaml.safe_dump(self._settings | changes))

    def hang_up(self, **changes):
        self.configure(**changes)
        self.process.send_signal(signal.SIGHUP)

    def outcome(self):
        """The console's last line about a reload."""
        events = (json.loads(line) for line in self.process.stderr if line.startswith("{"))
        return next(event for event in events if event["event"] in OUTCOMES)

    def reload(self, **changes):
        self.hang_up(**changes)
        return self.outcome()

    @contextlib.contextmanager
    def held_stream(self):
        """A stream that is live until the block ends, since its executor is paused. Gives the list of its tokens."""
        stream = self.client.stream("Hello", **LONG)
        tokens = list(next(stream).token_ids)
        executor = self.actors("executor")[-1]
        executor.suspend()
        try:
            yield tokens
        finally:
            executor.resume()
        tokens += [token for delta in stream for token in delta.token_ids]


def test_a_live_stream_ends_on_the_old_model_while_the_new_one_serves(tiny, tmp_path):
    other = save_checkpoint(tmp_path / "other", "qwen2")
    with launch(other, device="cpu") as twin:
        new_answer = twin.generate("Hello", **LONG | {"max_tokens": 20}).token_ids
    with Server(tmp_path, {"model": str(tiny), "served_model_name": "old"}).running() as server:
        old_answer = server.client.generate("Hello", **LONG).token_ids
        assert fetch(server, "/v1/completions", {"model": "old", "prompt": "Hi"})[0] == 200
        with server.held_stream() as tokens:
            outcome = server.reload(model=str(other), served_model_name=["new", "alias"])
            assert outcome["event"] == "reload_done"
            assert server.client.generate("Hello", **LONG | {"max_tokens": 20}).token_ids == new_answer
            assert [model["id"] for model in fetch(server, "/v1/models")[1]["data"]] == ["new", "alias"]
            assert fetch(server, "/v1/completions", {"model": "alias", "prompt": "Hi"})[1]["model"] == "new"
            assert logged(server.log, "engine_stopped") == []
        assert tokens == old_answer != new_answer
        eventually(lambda: len(psutil.Process(server.process.pid).children()) == 5)


def test_a_bad_config_leaves_the_old_engine_serving_and_a_fixed_setting_is_named(tiny, tmp_path):
    cut = shutil.copytree(tiny, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes(b"half a download")
    with Server(tmp_path, {"model": str(tiny)}).running() as server:
        expected = streamed_ids(server)
        for changes, cause in [
            ({"max-num-seqs": "many"}, "--max-num-seqs"),
            ({"model": "/no/such/folder"}, "/no/such/folder"),
            ({"model": str(cut)}, "model.safetensors"),
        ]:
            outcome = server.reload(**changes)
            assert outcome["event"] == "reload_failed"
            assert cause in outcome["message"]
            assert streamed_ids(server) == expected
        assert server.reload(port=1)["event"] == "reload_unchanged"
        assert eventually(lambda: logged(server.log, "reload_needs_restart"))[0]["settings"] == ["port"]
        assert len(logged(server.log, "engine_ready")) == 1
        assert len(psutil.Process(server.process.pid).children()) == 5


@pytest.mark.parametrize(("device", "outcome"), [("none", "reload_done"), ("cpu", "reload_failed")])
def test_without_room_for_both_new_requests_wait_for_the_new_engine_or_the_old(tiny, tmp_path, device, outcome):
    """No machine has room for such a KV cache. Only an engine without a model can start with it."""
    with Server(tmp_path, {"model": str(tiny)}).running() as server, ThreadPoolExecutor() as pool:
        with server.held_stream() as tokens:
            server.hang_up(device=device, kv_cache_tokens=10**12)
            eventually(lambda: logged(server.log, "reload_waiting"))
            over_zeromq = pool.submit(server.client.generate, "Hello", **LONG | {"max_tokens": 20})
            over_http = pool.submit(streamed_ids, server)
            eventually(lambda: len(logged(server.log, "request_received")) == 3)
            assert server.client.health().state == "loading"
            assert len(logged(server.log, "actor_started", actor="executor")) == 1
        assert server.outcome()["event"] == outcome
        assert (len(tokens), len(over_http.result()), len(over_zeromq.result().token_ids)) == (3000, 200, 20)
        assert (over_zeromq.result().token_ids == tokens[:20]) == (outcome == "reload_failed")


def test_twenty_reloads_under_load_lose_and_refuse_nothing(tiny, tmp_path):
    finished = threading.Event()
    short = {"prompt": "Hi", "max_tokens": 10, "ignore_eos": True}

    def over_http():
        status, text = fetch(server, "/v1/completions", short | {"stream": True, "return_token_ids": True})
        assert status == 200, text
        return sum(len(chunk["choices"][0]["token_ids"]) for chunk in chunks_of(text))

    def over_zeromq():
        return len(server.client.generate(**short).token_ids)

    def repeat(request):
        lengths = []
        while not finished.wait(0.05):
            lengths.append(request())
        return lengths

    with Server(tmp_path, {"model": str(tiny), "device": "none"}).running() as server, ThreadPoolExecutor() as pool:
        assert over_http() == over_zeromq() == 10
        descriptors = psutil.Process(server.process.pid).num_fds()
        loads = [pool.submit(repeat, request) for request in (over_http, over_zeromq)]
        try:
            for count in range(10):  # Short requests cross one switch, and are held up behind a stream in the next.
                assert server.reload(max_num_seqs=8 + count)["event"] == "reload_done"
                with server.held_stream() as tokens:
                    assert server.reload(max_num_seqs=100 + count)["event"] == "reload_done"
                assert len(tokens) == LONG["max_tokens"]
        finally:
            finished.set()
        assert [set(load.result()) for load in loads] == [{10}, {10}]
        eventually(lambda: len(psutil.Process(server.process.pid).children()) == 5)
        assert psutil.Process(server.process.pid).num_fds() <= descriptors + 5
    assert len({each["run"] for each in logged(server.log, "request_ended")}) >= 20


def test_a_second_server_finds_a_free_zeromq_port(tiny):
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Then something else holds it.
            stack.enter_context(socket.create_server(("127.0.0.1", 5555)))
        _, endpoint = stack.enter_context(serving(tiny, "--port", 0, "--device", "none"))
        assert not endpoint.endswith(":5555")
        with Client(endpoint) as client:
            assert client.health().state == "ready"
