"""A draft head in a whole engine, with its processes and everything else at once."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from chairlift import launch
from tests.support.adapters import save_adapter
from tests.support.checkpoints import save_tiny_model
from tests.support.draft_heads import add_mtp_head, save_assistant
from tests.support.engines import random_prompt
from tests.support.processes import eventually, logged, pid_of
from tests.support.vision_families import WIDE, load_vision_reference, save_vision_model

pytestmark = pytest.mark.slow

SHARED = random_prompt(300)
# A random head agrees often with its model if they may choose between only a few tokens.
OPTIONS = {"max_tokens": 300, "logprobs": True, "temperature": 4, "seed": 1, "logit_bias": dict.fromkeys(b"abc", 40.0)}


def ask_all(client, requests, while_streaming=lambda: None):
    def ask(request):
        prompt, options = request
        stream = client.stream(prompt, **OPTIONS | options)
        whole = next(stream)
        if request is requests[0]:
            while_streaming()
        for delta in stream:
            whole.extend(delta)
        return whole.token_ids, whole.logprobs

    with ThreadPoolExecutor(len(requests)) as threads:
        return list(threads.map(ask, requests))


@pytest.mark.parametrize("kind", ["mtp", "assistant"])
def test_answers_are_those_without_drafts_with_images_adapters_grammars_preemption_the_disk_and_kills(kind, tmp_path):
    requests = [
        ([*SHARED, 1], {}),
        ([*SHARED, 2], {"model": "tuned", "repetition_penalty": 1.2}),
        ([*SHARED, 3], {"structured_outputs": {"regex": "([abc]{3}-and-){30}"}}),
    ]
    if kind == "mtp":
        model = add_mtp_head(save_vision_model("qwen3.5", tmp_path / "model"), load_vision_reference)
        requests.append(([{"role": "user", "content": [WIDE, "What is this?"]}], {}))
        drafting = {}
    else:
        model = save_tiny_model("gemma4-large", tmp_path / "model")
        drafting = {"draft_model": save_assistant(model, tmp_path / "head")}
    settings = {"device": "cpu", "threads": 1, "lora_modules": [f"tuned={save_adapter(model, tmp_path / 'adapter')}"]}
    with launch(model, speculate=False, prefix_cache=False, **settings) as plain:
        expected = ask_all(plain, requests)

    log = tmp_path / "log"
    with launch(model, kv_cache_tokens=1024, log=log, **settings, **drafting) as client:
        assert ask_all(client, requests) == expected
        eventually(lambda: logged(log, "disk_write"))
        executor = pid_of(log, "executor")
        assert ask_all(client, requests, lambda: os.kill(executor, signal.SIGKILL)) == expected
    ready = logged(log, "engine_ready")
    assert [each["draft_cache"] for each in ready] == ["head", "head"]
    head_steps = [step for step in logged(log, "step") if step["draft_seconds"] and step["ended"] > ready[-1]["ts"]]
    assert any(any(step["accepted"]) for step in head_steps)
    assert logged(log, "request_preempted")
    assert logged(log, "disk_read")
