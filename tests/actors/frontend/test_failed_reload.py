"""Reloads that fail or are disturbed, and engines whose files have changed when their executor dies."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from chairlift import RequestError
from tests.actors.frontend.test_reload import LONG, Server
from tests.support.adapters import save_adapter
from tests.support.checkpoints import errors, load_reference, save_checkpoint
from tests.support.engines import random_prompt
from tests.support.http import fetch
from tests.support.processes import eventually, logged

pytestmark = pytest.mark.slow

PROMPT = random_prompt(20)
SHORT = {"max_tokens": 8, "temperature": 0, "logprobs": True, "ignore_eos": True}
WEIGHTS = "model.safetensors"


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def reload_during_a_copy(server, model):
    copied = threading.Event()

    def keep_writing():  # As a download does that has set the file's size first.
        while not copied.wait(0.1):
            os.utime(model / WEIGHTS)

    with ThreadPoolExecutor() as pool:
        pool.submit(keep_writing)
        try:
            return server.reload()
        finally:
            copied.set()


def test_without_room_for_both_the_files_are_checked_first_and_the_old_engine_comes_back_as_it_was(model, tmp_path):
    adapter = save_adapter(model, tmp_path / "adapter")
    weights = (model / WEIGHTS).read_bytes()
    with Server(tmp_path, {"model": str(model), "lora-modules": [f"a={adapter}"]}).running_with_switches() as server:
        (server.switches / "no-room").touch()
        expected = server.client.generate(PROMPT, model="a", **SHORT).logprobs
        (model / WEIGHTS).unlink()
        (model / WEIGHTS).write_bytes(weights[:-100])
        assert str(model / WEIGHTS) in server.reload()["message"]

        (model / WEIGHTS).write_bytes(weights)
        assert "still being copied" in reload_during_a_copy(server, model)["message"]
        assert len(logged(server.log, "actor_started", actor="executor")) == 1

        save_adapter(model, adapter, seed=1)
        assert "Too little memory" in server.reload(kv_cache_tokens=10**12)["message"]
        assert server.client.generate(PROMPT, model="a", **SHORT).logprobs == expected


def test_if_the_old_engine_is_lost_while_the_new_one_loads_its_waiting_requests_move_there(model, tmp_path):
    other = save_checkpoint(tmp_path / "other", "llama", max_position_embeddings=32_768, seed=1)
    with Server(tmp_path, {"model": str(model)}).running_with_switches() as server, ThreadPoolExecutor() as pool:
        stream = server.client.stream("Hello", **LONG | {"max_tokens": 30_000})
        next(stream)
        (executor,) = server.actors("executor")
        executor.suspend()
        waiting = [pool.submit(server.client.generate, PROMPT, **SHORT)]
        eventually(lambda: len(logged(server.log, "request_accepted")) == 2)

        shutil.copyfile(other / WEIGHTS, model / WEIGHTS)
        (server.switches / "slow-start").touch()
        server.hang_up()
        eventually(lambda: logged(server.log, "reload_started"))
        executor.kill()
        with pytest.raises(RequestError, match="files have changed") as caught:
            list(stream)
        assert caught.value.retry
        assert caught.value.resume
        waiting.append(pool.submit(server.client.generate, PROMPT, **SHORT))
        (server.switches / "slow-start").unlink()
        for result in (each.result() for each in waiting):
            assert max(errors(load_reference(other), PROMPT, result.token_ids, result.logprobs)) < 0.02
        assert server.outcome()["event"] == "reload_done"

        (model / WEIGHTS).write_bytes(b"half a copy")  # No engine can start now, and the server waits for a reload.
        server.actors("executor")[-1].kill()
        eventually(lambda: fetch(server, "/live")[0] == 503)
        assert server.reload()["event"] == "reload_failed"
        shutil.copyfile(other / WEIGHTS, model / WEIGHTS)
        (server.switches / "no-room").touch()
        eventually(lambda: len(logged(server.log, "engine_stopped")) == 2)
        assert "still being copied" in reload_during_a_copy(server, model)["message"]
        assert server.reload(model=str(other))["event"] == "reload_done"
        assert server.client.generate(PROMPT, **SHORT).logprobs == waiting[0].result().logprobs


def test_a_stream_outlives_its_executor_after_all_files_are_deleted_and_the_draft_is_written_over(model, tmp_path):
    draft = shutil.copytree(model, tmp_path / "draft")
    with Server(tmp_path, {"model": str(model), "draft-model": str(draft)}).running() as server:
        expected = server.client.generate("Hello", **LONG).token_ids
        with (draft / WEIGHTS).open("r+b") as draft_weights:
            shutil.rmtree(model)
            shutil.rmtree(draft)
            for starts, damage in ((2, draft_weights.flush), (3, draft_weights.truncate)):
                damage()
                stream = server.client.stream("Hello", **LONG)
                tokens = list(next(stream).token_ids)
                server.actors("executor")[0].kill()
                assert tokens + [token for delta in stream for token in delta.token_ids] == expected
                # The stream may have ended before the kill. The next damage must not meet an executor that is loading.
                eventually(lambda starts=starts: len(logged(server.log, "engine_ready")) == starts)
        assert [each["draft_cache"] for each in logged(server.log, "engine_ready")] == ["paged", "paged", None]
