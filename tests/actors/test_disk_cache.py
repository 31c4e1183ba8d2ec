"""The prefix cache on disk, through real processes."""

import json
import os
import random
import signal
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from chairlift import launch
from chairlift.engine.tracing.explanations import explain_request
from chairlift.engine.tracing.summary import summarise
from chairlift.engine.tracing.trace import Trace
from chairlift.engine.tracing.waits import Waits
from tests.support.checkpoints import save_tiny_model
from tests.support.disk_engines import bytes_on_disk, damage_a_file
from tests.support.engines import random_prompt
from tests.support.processes import eventually, logged, pid_of

PROMPT = random_prompt(2000)
WHOLE_BLOCKS = 1984  # The prompt's tokens in whole blocks.
OPTIONS = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": True}


def bits(answer):
    return answer.token_ids, answer.logprobs


def wait_for_writes(log):
    """The log is written in batches, so it lags behind the writes."""
    eventually(lambda: logged(log, "disk_write"))
    count = 0
    while count != (count := len(logged(log, "disk_write"))):
        time.sleep(0.5)


def test_a_new_server_finds_the_prompt_and_reports_the_hit(tiny, tmp_path):
    with launch(tiny, device="cpu", prefix_cache_dir=tmp_path / "cache", prefix_cache_gb=1.5) as client:
        assert client.info().disk_cache == f"up to 1.5 GB of prefixes in {tmp_path}/cache"
        first = client.generate(PROMPT, **OPTIONS)
    log = tmp_path / "log"
    with launch(tiny, device="cpu", prefix_cache_dir=tmp_path / "cache", http="127.0.0.1:0", log=log) as client:
        body = json.dumps({"prompt": PROMPT[:1000], "max_tokens": 1}).encode()
        request = urllib.request.Request(f"{client.url}/v1/completions", body, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as response:
            details = json.load(response)["usage"]["prompt_tokens_details"]
        assert details == {"cached_tokens": 992, "disk_cached_tokens": 992}
        again = client.generate(PROMPT, **OPTIONS)
        assert bits(again) == bits(first)
        assert (again.usage.cached_tokens, again.usage.disk_cached_tokens) == (WHOLE_BLOCKS, 992)
        with urllib.request.urlopen(f"{client.url}/metrics") as response:
            lines = [line for line in response.read().decode().splitlines() if not line.startswith("#")]
    metrics = {line.partition("{")[0]: float(line.split()[-1]) for line in lines}
    assert metrics["vllm:prefix_cache_hits_total"] == 992
    assert metrics["vllm:external_prefix_cache_hits_total"] == WHOLE_BLOCKS

    trace = Trace.read(log)
    assert summarise(trace)["disk_cached_tokens"] == WHOLE_BLOCKS
    (run,) = trace.runs
    for traced in run.requests.values():
        assert "disk" in [wait["cause"] for wait in explain_request(run, traced, Waits(run))["waits"]]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "gemma4-small"])
def test_a_stream_resumes_from_the_disk_after_its_executor_is_killed(name, tmp_path):
    """The model is split over two processes, or has a draft model."""
    model = save_tiny_model(name, tmp_path / "model")
    settings = {"tensor_parallel_size": 2} if name == "qwen3.5" else {"draft_model": model}
    log = tmp_path / "log"
    options = OPTIONS | {"max_tokens": 500}
    # Drafts from an earlier twin could end a stream before the kill.
    with launch(model, device="cpu", log=log, share_outputs="none", **settings) as client:
        first = client.generate(PROMPT[:500], **options)
        wait_for_writes(log)
        executor = pid_of(log, "executor")
        tokens, logprobs = [], []
        for delta in client.stream(PROMPT[:500], **options):
            if not tokens:
                os.kill(executor, signal.SIGKILL)
            tokens += delta.token_ids
            logprobs += delta.logprobs
    assert (tokens, logprobs) == bits(first)
    assert logged(log, "disk_read")[-1]["tokens"] >= 480


@pytest.mark.slow
def test_two_servers_share_a_tiny_folder_through_kills_and_damage(tiny, tmp_path):
    rng = random.Random(0)
    directory = tmp_path / "cache"
    bound = 1_500_000
    settings = {"device": "cpu", "threads": 1, "kv_cache_tokens": 2048, "prefix_cache_dir": directory}
    logs = [tmp_path / "first.log", tmp_path / "second.log"]
    prompts = [random_prompt(900, seed) for seed in range(4)]
    with launch(tiny, device="cpu", prefix_cache=False) as cold:
        expected = [bits(cold.generate(prompt, **OPTIONS)) for prompt in prompts]
    with (
        launch(tiny, log=logs[0], prefix_cache_gb=bound / 1e9, **settings) as first,
        launch(tiny, log=logs[1], prefix_cache_gb=bound / 1e9, **settings) as second,
        ThreadPoolExecutor(8) as pool,
    ):

        def check(client, index, salt):
            answer = client.generate(prompts[index], cache_salt=salt, **OPTIONS)
            assert bits(answer) == expected[index]
            return answer.usage.disk_cached_tokens

        disk_hits = 0
        for round_number in range(24):
            victim = pid_of(logs[round_number // 8 % 2], "executor")
            jobs = [(rng.choice([first, second]), rng.randrange(4), rng.choice("ab")) for _ in range(6)]
            checks = [pool.submit(check, *job) for job in jobs]
            time.sleep(rng.uniform(0, 0.03))
            damage_a_file(directory, rng)
            if round_number % 8 == 4:
                os.kill(victim, signal.SIGKILL)
            disk_hits += sum(each.result() > 0 for each in checks)
    assert disk_hits > 5
    assert bound / 2 < bytes_on_disk(directory) <= bound
