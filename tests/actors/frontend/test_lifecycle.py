"""Starting and stopping."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from chairlift import Client, RequestError, StartError, launch
from chairlift.engine.settings import DEFAULT_MODEL
from tests.support.checkpoints import edit_json
from tests.support.processes import chairlift, eventually, is_gone, logged, serving

ACTORS = {"frontend", "tokenizer", "scheduler", "executor", "detokenizer", "gateway"}


@pytest.fixture
def temp():
    """A folder with a path short enough for sockets."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
@pytest.mark.parametrize("moment", ["loading", "serving"])
def test_a_signal_leaves_no_process_and_no_socket_file(tiny, temp, number, moment):
    environment = os.environ | {"XDG_STATE_HOME": str(temp)}
    with serving(tiny, "--bind", "tcp://127.0.0.1:*", wait=moment == "serving", env=environment) as (process, _):
        children = eventually(lambda: len(found := psutil.Process(process.pid).children()) == 4 and found)
        assert list(temp.glob("*/chairlift*"))
        process.send_signal(number)
        assert process.wait(20) == (-number if number == signal.SIGKILL else 0)
        eventually(lambda: all(map(is_gone, children)), seconds=10)
        complaints = [line for line in process.stderr if '"event": "draining"' not in line]
        assert (complaints, list(temp.glob("*/chairlift*"))) == ([], [])


def test_each_actor_is_a_process_of_its_own_and_only_the_executor_loads_torch(client):
    started = {event["actor"]: event["pid"] for event in logged(client.info().log, "actor_started")}
    assert (set(started), len(set(started.values()))) == (ACTORS, 6)
    maps = {actor: psutil.Process(pid).memory_maps() for actor, pid in started.items()}
    assert [actor for actor in maps if any("libtorch" in each.path for each in maps[actor])] == ["executor"]


def test_an_engine_ends_with_the_program_that_launched_it(tiny):
    code = f"import chairlift, time; c = chairlift.launch({str(tiny)!r}); print(c.pid, flush=True); time.sleep(60)"
    with subprocess.Popen([sys.executable, "-P", "-c", code], stdout=subprocess.PIPE) as program:
        frontend = psutil.Process(int(program.stdout.readline()))
        processes = [frontend, *frontend.children()]
        program.kill()
    assert eventually(lambda: all(map(is_gone, processes)), seconds=10)


def test_a_stream_fails_clearly_when_its_engine_is_killed(tiny):
    with serving(tiny, "--bind", "tcp://127.0.0.1:*") as (process, endpoint), Client(endpoint) as client:
        stream = client.stream("Hi", max_tokens=30_000, ignore_eos=True)
        next(stream)
        process.kill()
        with pytest.raises(RequestError, match="has gone") as caught:
            list(stream)
        assert caught.value.retry


def assert_refused(message, *arguments):
    result = chairlift("serve", "--bind", "tcp://127.0.0.1:*", *arguments)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1), result.stderr
    assert message in result.stderr


def test_a_failed_start_gives_one_clear_message(tiny, tmp_path, monkeypatch):
    edit_json(shutil.copytree(tiny, tmp_path / "other") / "config.json", architectures=["MambaForCausalLM"])
    assert_refused("MambaForCausalLM is not supported", tmp_path / "other")
    assert_refused("There is no folder", tmp_path / "missing")
    assert_refused("has no config.json", tmp_path)
    assert_refused("Too little memory", tiny, "--kv-cache-tokens", 10**12)
    assert_refused("above this model's limit", tiny, "--max-model-len", 10**6)
    assert_refused("--max-num-seqs", tiny, "--max-num-seqs", 0)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert_refused("nobody/nothing is not a folder, and cannot be downloaded", "nobody/nothing")


@pytest.mark.parametrize("kind", ["tcp", "ipc"])
def test_an_address_in_use_is_refused(tiny, temp, kind):
    with socket.socket(socket.AF_INET if kind == "tcp" else socket.AF_UNIX) as taken:
        taken.bind(("127.0.0.1", 0) if kind == "tcp" else f"{temp}/socket")
        taken.listen()
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}" if kind == "tcp" else f"ipc://{temp}/socket"
        assert_refused("the address is in use", tiny, "--bind", address)


def test_launch_raises_what_serve_would_print(tiny, tmp_path):
    (shutil.copytree(tiny, tmp_path / "cut") / "model.safetensors").write_bytes(b"half a download")
    with pytest.raises(StartError, match=r"Cannot read .*model\.safetensors"):
        launch(tmp_path / "cut")
    with pytest.raises(StartError, match="max_seqs"):
        launch(tiny, max_seqs=4)


def test_a_model_that_is_cached_is_found_without_asking_the_hub(real_client, monkeypatch):
    from chairlift.actors.runtime import downloads, hub

    monkeypatch.setattr(hub, "list_repository", lambda *_: pytest.fail("it went online"))
    assert (downloads.find_model(DEFAULT_MODEL, None) / "model.safetensors").is_file()


def test_an_engine_ends_with_a_launcher_that_had_sigint_blocked(tiny):
    code = (
        "import os, signal, sys, chairlift; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT]);"
        "client = chairlift.launch(sys.argv[1], device='none'); print(client.pid, flush=True); os._exit(0)"
    )
    with subprocess.Popen([sys.executable, "-c", code, tiny], stdout=subprocess.PIPE) as launcher:
        engine = psutil.Process(int(launcher.stdout.readline()))
    assert eventually(lambda: is_gone(engine))
