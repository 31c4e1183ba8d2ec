"""LoRA adapters in a running server: by name, across reloads, and through a crash."""

import shutil

import pytest

from chairlift import RequestError, StartError, launch
from tests.actors.frontend.test_reload import Server
from tests.support.adapters import DENSE, save_adapter, with_adapter
from tests.support.checkpoints import errors, load_reference, save_tiny_model
from tests.support.engines import random_prompt
from tests.support.http import fetch
from tests.support.processes import logged

pytestmark = pytest.mark.slow

PROMPT = random_prompt(70)
SHORT = {"max_tokens": 8, "temperature": 0, "logprobs": True, "ignore_eos": True}
LONG = {"max_tokens": 1500, "seed": 1, "ignore_eos": True}


def matches_peft(base, adapter, result):
    reference = with_adapter(load_reference(base), adapter)
    return max(errors(reference, PROMPT, result.token_ids, result.logprobs)) < 0.02


def test_a_reload_changes_adapters_in_the_running_engine_and_a_live_stream_keeps_its_own(tiny, tmp_path):
    first, second, third = (save_adapter(tiny, tmp_path / str(seed), seed) for seed in range(3))
    served = shutil.copytree(first, tmp_path / "served")
    settings = {"model": str(tiny), "served-model-name": "base", "lora-modules": {"a": str(served), "b": str(second)}}
    with Server(tmp_path, settings).running() as server:
        client = server.client
        assert matches_peft(tiny, first, client.generate(PROMPT, model="a", **SHORT))
        assert matches_peft(tiny, second, client.generate(PROMPT, model="b", **SHORT))
        _, answer = fetch(server, "/v1/completions", {"model": "b", "prompt": PROMPT, **SHORT, "logprobs": 0})
        assert answer["model"] == "b"
        over_http = answer["choices"][0]["logprobs"]["token_logprobs"]
        assert over_http == pytest.approx(client.generate(PROMPT, model="b", **SHORT).logprobs)
        expected = client.generate("Hello", model="a", **LONG).token_ids
        assert server.reload()["event"] == "reload_unchanged"

        (executor,) = server.actors("executor")
        stream = client.stream("Hello", model="a", **LONG)
        tokens = list(next(stream).token_ids)
        executor.suspend()
        shutil.copytree(third, served, dirs_exist_ok=True)
        assert server.reload()["event"] == "reload_done"
        executor.kill()
        tokens += [token for delta in stream for token in delta.token_ids]
        assert tokens == expected
        assert matches_peft(tiny, third, client.generate(PROMPT, model="a", **SHORT))

        client.generate(PROMPT, model="b", **SHORT)
        shutil.copytree(first, served, dirs_exist_ok=True)
        modules = [f"a={served}", {"name": "c", "path": str(second)}]
        assert server.reload(**{"lora-modules": modules})["event"] == "reload_done"
        assert [model["id"] for model in fetch(server, "/v1/models")[1]["data"]] == ["base", "a", "c"]
        changed, renamed = (client.generate(PROMPT, model=name, **SHORT) for name in "ac")
        assert matches_peft(tiny, first, changed)
        assert (changed.usage.cached_tokens, renamed.usage.cached_tokens) == (0, 64)
        with pytest.raises(RequestError) as refusal:
            client.generate(PROMPT, model="b")
        assert refusal.value.reason == "model_not_found"

        dora = save_adapter(tiny, tmp_path / "dora", use_dora=True)
        assert "adapter d cannot be served. It uses DoRA" in server.reload(**{"lora-modules": [f"d={dora}"]})["message"]
        assert client.generate(PROMPT, model="a", **SHORT).logprobs == changed.logprobs
        assert server.reload(**{"lora-modules": []})["event"] == "reload_done"
        assert len(logged(server.log, "engine_started")) == 1

        wide = save_adapter(tiny, tmp_path / "wide", r=24)
        assert server.reload(**{"lora-modules": [f"wide={wide}"]})["event"] == "reload_done"
        assert matches_peft(tiny, wide, client.generate(PROMPT, model="wide", **SHORT))


def test_two_ranks_match_peft(tmp_path):
    base = save_tiny_model("qwen3.5", tmp_path / "base")
    modules = [*DENSE, "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
    adapter = save_adapter(base, tmp_path / "adapter", target_modules=modules)
    with launch(base, device="cpu", dtype="float32", tensor_parallel_size=2, lora_modules={"a": adapter}) as client:
        assert matches_peft(base, adapter, client.generate(PROMPT, model="a", **SHORT))


def test_a_start_is_refused_for_a_missing_folder_or_too_high_a_rank(tiny, tmp_path):
    with pytest.raises(StartError, match=r"adapter a cannot be served\. There is no folder"):
        launch(tiny, lora_modules={"a": tmp_path / "none"})
    with pytest.raises(StartError, match="rank is 8, and --max-lora-rank is 4"):
        launch(tiny, lora_modules={"a": save_adapter(tiny, tmp_path)}, max_lora_rank=4)
